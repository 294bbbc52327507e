"""Every mask that Transformers can describe equals eager's, and the known ones are plain intervals."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import masking_utils as masks

import hf_attn_scores as hfa
from hf_attn_scores.hf.forward import flash_scores_attention
from hf_attn_scores.hf.masks import intervals
from hf_attn_scores.hf.masks.builder import build_mask
from hf_attn_scores.hf.masks.compact import unpack

from ..support import oracle
from ..support.masks import BLOCKS, LENGTH, PACKED, UNKNOWN, mask_arguments
from ..support.models import assert_same_maps, batch, pair
from ..support.oracle import Problem, assert_close
from ..support.sizes import LargestTensor

KNOWN = {
    "causal": masks.causal_mask_function,
    "bidirectional": masks.bidirectional_mask_function,
    "window": masks.sliding_window_causal_mask_function(5),
    "window both ways": masks.sliding_window_bidirectional_mask_function(5),
    "chunks": masks.chunked_causal_mask_function(6, torch.tensor([4, 0])),
    "packed": masks.and_masks(masks.causal_mask_function, masks.packed_sequence_mask_function(PACKED)),
    "images": masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(BLOCKS)),
    "images in a window": masks.or_masks(masks.sliding_window_causal_mask_function(3), masks.blockwise_overlay(BLOCKS)),
}
if hasattr(masks, "remap_positions_for_packed_sequence"):
    POSITIONS = torch.stack([torch.cat([torch.arange(7), torch.arange(30), torch.arange(3)]), torch.arange(40)])
    KNOWN["packed chunks"] = masks.and_masks(
        masks.remap_positions_for_packed_sequence(KNOWN["chunks"], POSITIONS),
        masks.packed_sequence_mask_function(PACKED),
    )


@pytest.mark.parametrize("name", [*KNOWN, *UNKNOWN])
@settings(max_examples=12)
@given(first_query=st.integers(0, 39), first_key=st.integers(0, 30), padded=st.sampled_from([None, 40, 35]))
def test_attention_under_a_mask_function_is_that_under_eager_s_mask(small_blocks, name, first_query, first_key, padded):
    padding = None if padded is None else torch.rand(2, padded) > 0.2
    given = mask_arguments({**KNOWN, **UNKNOWN}[name], first_query, first_key, attention_mask=padding)
    ours, eager = build_mask(**given), masks.eager_mask(**given)
    assert torch.equal(ours, eager)
    inputs = oracle.converted(Problem(queries=given["q_length"], keys=given["kv_length"]).inputs(), requires_grad=True)
    q, k, v = (inputs[name] for name in "qkv")
    out, a = flash_scores_attention(torch.nn.Module(), q, k, v, ours)
    expected_out, p = oracle.attention(q, k, v, mask=eager)
    assert_close(out.transpose(1, 2), expected_out)
    assert_close(a[..., 1:], p[..., 1:])
    assert_close(hfa.entropy(a), oracle.entropy(p))
    gradients = (
        torch.autograd.grad(o.square().sum() + w.square().sum(), (q, k, v)) for o, w in ((out, a), (expected_out, p))
    )
    for actual, expected in zip(*gradients):
        assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("name", KNOWN)
def test_known_masks_are_intervals_without_being_evaluated(monkeypatch, name):
    monkeypatch.delattr(intervals, "scan")
    assert unpack(build_mask(**mask_arguments(KNOWN[name])))[2:5] == (None, None, None)


def test_an_unknown_mask_keeps_its_function_only_if_it_has_holes(small_blocks):
    assert unpack(build_mask(**mask_arguments(UNKNOWN["prefix"]))).rule is None
    assert unpack(build_mask(**mask_arguments(UNKNOWN["dilated"]))).rule is not None


def test_a_mask_function_is_safe_from_changes_to_what_it_captured(small_blocks, tmp_path):
    groups, q = torch.arange(LENGTH) % 2, torch.randn(2, 1, LENGTH, 8)
    mask = build_mask(**mask_arguments(lambda b, h, q, kv: groups[q] == groups[kv]))
    a = flash_scores_attention(torch.nn.Module(), q, q, q, mask)[1]
    before = a.dense()
    groups.zero_()
    hfa.save(a, tmp_path / "a")
    assert torch.equal(a.dense(), before) and torch.equal(hfa.load(tmp_path / "a").dense(), before)


@pytest.mark.parametrize(
    ("statement", "stays_compact"),
    [
        ("m = m[:, :, -3:, :]", True),
        ("m = m[1:, :, 2:9, 4:].contiguous().detach().clone().to('cpu')", True),
        ("print(m == 0, m + 1, m.shape)", True),
        ("m = m[..., ::2]", False),
        ("m[:, :, :, :4] = 0", False),
        ("m = m.clone(); m[0, :, 5:][..., 7] = -1", False),
        ("rows = m[:, :, 5:]; m.clamp_(min=-2); m = rows", False),
        ("m[:, :, 5:].detach().zero_()", False),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_may_do_to_the_mask_what_it_does_to_eager_s(mode, statement, stays_compact):
    with mode():
        results = [{"m": make(**mask_arguments(KNOWN["window"])).clone()} for make in (build_mask, masks.eager_mask)]
        for names in results:
            exec(statement, names)
        ours, eager = (names["m"] for names in results)
        assert torch.equal(ours, eager)
        q, k = (torch.randn(len(eager), 2, length, 8) for length in eager.shape[2:])
        assert_close(
            flash_scores_attention(torch.nn.Module(), q, k, k, ours)[1], oracle.attention(q, k, k, mask=eager)[1]
        )
        assert (type(ours) is not torch.Tensor and isinstance(unpack(ours), tuple)) == stays_compact


def test_a_large_mask_that_a_model_makes_dense_is_warned_of():
    mask = build_mask(batch_size=1, q_length=5000, kv_length=5000, mask_function=masks.causal_mask_function)
    with pytest.warns(hfa.PerformanceWarning, match="N x N"):
        mask + 1


@pytest.mark.parametrize("use_cache", [False, True])
def test_packed_sequences_do_not_see_each_other(use_cache):
    (model, eager), ids = pair("mistral"), torch.arange(2, 14)[None]
    positions = torch.cat([torch.arange(5), torch.arange(7)])[None]
    # With a cache Transformers does not look for packing, and only the collator's keyword tells of it.
    keywords = {"cu_seq_lens_q": torch.tensor([0, 5, 12])} if use_cache else {}
    ours = model(ids, position_ids=positions, use_cache=use_cache, output_attentions=True, **keywords)
    alone = eager(ids[:, 5:], output_attentions=True)
    assert_close(ours.logits[:, 5:], alone.logits)
    assert_same_maps([a[:, :, 5:, 5:] for a in ours.attentions], alone.attentions)
    assert not ours.attentions[1][:, :, 5:, :5].any()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_causal_model_run_both_ways(kind):
    outputs = [model(torch.arange(2, 14)[None], output_attentions=True) for model in pair(kind, is_causal=False)]
    assert outputs[1].attentions[0].triu(1).any()
    assert_same_maps(*(output.attentions for output in outputs))


def test_sparse_indices_that_no_mask_reflects_are_applied(small_blocks):
    q, indices = torch.randn(2, 2, LENGTH, 8), torch.randint(-1, LENGTH, (2, LENGTH, 6))
    mask = build_mask(**mask_arguments(KNOWN["causal"]))
    a = flash_scores_attention(torch.nn.Module(), q, q, q, mask, indices=indices)[1]
    chosen = (indices[..., None] == torch.arange(LENGTH)).any(2)[:, None]
    assert_close(a[1:, :, 3:, 2:], oracle.attention(q, q, q, causal=True, mask=chosen)[1][1:, :, 3:, 2:])


def test_a_keyword_that_cannot_be_applied_is_refused():
    q = torch.randn(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match=r"Linear passes `block_indices`.*eager"):
        flash_scores_attention(torch.nn.Linear(1, 1), q, q, q, None, block_indices=torch.zeros(1, 1, 4, 1))


def test_with_no_mask_is_causal_decides_and_a_difference_from_eager_is_warned_of():
    q, module = torch.randn(1, 1, 4, 8), torch.nn.Module()
    module.is_causal = True
    assert flash_scores_attention(module, q, q, q, None, is_causal=False)[1].triu(1).any()
    with pytest.warns(UserWarning, match="agrees with SDPA here, not with eager"):
        assert not flash_scores_attention(module, q, q, q, None)[1].triu(1).any()


@pytest.mark.parametrize(
    "pick",
    [
        lambda mask, kept: mask[:, :, kept][:, :, :, kept],
        lambda mask, kept: mask[:, :, kept[:, None], kept],
        lambda mask, kept: mask.index_select(2, kept).index_select(-1, kept),
        lambda mask, kept: mask[:, :, torch.isin(torch.arange(mask.shape[2]), kept)][..., kept.tolist()],
    ],
)
@torch.no_grad()
def test_a_mask_that_is_indexed_with_the_tokens_that_are_kept_is_not_built(pick):
    kept, outputs = torch.tensor([0, 2, 3, *range(700, 1500)]), []

    def drop_tokens(layer, args, kwargs):
        rotations = tuple(each[:, kept] for each in kwargs["position_embeddings"])
        changes = {"attention_mask": pick(kwargs["attention_mask"], kept), "position_embeddings": rotations}
        return (args[0][:, kept],), kwargs | changes

    for model in pair():
        model.model.layers[1].register_forward_pre_hook(drop_tokens, with_kwargs=True)
        with LargestTensor() as largest:
            outputs.append((model(**batch(1500), use_cache=False).logits[:, 2:], largest.cells))
    assert_close(outputs[0][0], outputs[1][0], 1e-4)
    assert outputs[0][1] < 1500 * 300
