"""Inference on the CPU repeats a plan, which must not differ from an ordinary call."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hf_attn_scores.attention import planned
from hf_attn_scores.backends import plans as planner
from hf_attn_scores.backends.cpu import CpuBackend
from hf_attn_scores.hf import forward
from hf_attn_scores.maps.tensor import in_fp32

from ..support.models import batch, generate, small


@pytest.fixture
def plans(monkeypatch):
    made, new_plan = [], planner.plan_for
    monkeypatch.setattr(planner, "plan_for", lambda *args: made.append(new_plan(*args)) or made[-1])
    monkeypatch.setattr(planned, "calls", {})
    return made


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("kind", "options"), [("llama", {}), ("llama", {"num_beams": 2}), ("gemma2", {}), ("gpt2", {})]
)
def test_generate_gives_the_same_bits_either_way(monkeypatch, plans, kind, options, dtype):
    model = small(kind).to(dtype)
    short = generate(model, batch(), steps=40, output_logits=True, **options)
    assert len(plans) >= 40 and all(plans)
    monkeypatch.setattr(planner, "layout_of", lambda *_: None)
    general = generate(model, batch(), steps=40, output_logits=True, **options)
    assert all(map(torch.equal, short.logits, general.logits))
    for ours, theirs in zip(short.attentions, general.attentions, strict=True):
        assert all(a.dtype == dtype and torch.equal(a.dense(), b.dense()) for a, b in zip(ours, theirs, strict=True))


@torch.no_grad()
def test_layers_share_one_plan_but_not_their_scales(plans):
    small(num_hidden_layers=3)(**batch())
    small("bert")(batch()["input_ids"])
    assert len(plans) == 2
    model, eager = (small("gpt2", each, scale_attn_by_inverse_layer_idx=True) for each in ("flash_scores", "eager"))
    ours, theirs = (each(**batch(padding=0), output_attentions=True).attentions[1] for each in (model, eager))
    torch.testing.assert_close(ours.dense(), theirs)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
@pytest.mark.parametrize("gaps", ["none", "between rows", "shared by heads"])
def test_a_map_keeps_its_own_queries_however_they_are_laid_out(plans, order, gaps):
    sizes = (2, 4, 5)
    stored = torch.randn(*(sizes[axis] for axis in order), 8 if gaps == "none" else 24)
    q = stored.permute(*order, 3)[..., :8]
    q = q[:, :1].expand(q.shape) if gaps == "shared by heads" else q
    k = torch.randn(2, 4, 5, 8)
    expected = (q.double() @ k.double().mT).softmax(-1).float()
    _, weights = forward.flash_scores_attention(
        torch.nn.Identity(), q, k, k, scaling=1.0, is_causal=False, output_attentions=True
    )
    stored.zero_()
    assert plans[0] is not None
    torch.testing.assert_close(weights.dense(), expected)


def test_a_first_read_in_inference_mode_leaves_tensors_that_autograd_accepts():
    with torch.no_grad():
        weights = small()(**batch(), output_attentions=True).attentions[0]
    with torch.inference_mode():
        assert weights.backend == "cpu"
    assert not any(each.is_inference() for each in weights._held.node.tensors())


@given(st.integers(0, 1), st.integers(0, 2), st.integers(0, 699), st.integers(0, 63), st.booleans())
def test_a_change_to_any_one_element_ends_the_sharing_of_keys(item, head, key, column, tokens_first):
    k = torch.randn(2, 700, 3, 64).transpose(1, 2) if tokens_first else torch.randn(2, 3, 700, 64)
    kept = torch.zeros(2, 3, 720, 64)
    kept[:, :, :690] = k[:, :, :690]
    k[item, head, key, column] += 1
    assert CpuBackend().extend(kept, k, 0, 0, 690, 700) == (700 if key >= 690 else key)
    assert torch.equal(kept[:, :, :700], k) if key >= 690 else not kept[:, :, 690:].any()


def test_keys_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="Cannot extend"):
        CpuBackend().extend(torch.zeros(1, 1, 4, 8), torch.zeros(1, 1, 5, 8), 0, 0, 4, 5)


CHANGES = {
    "none": lambda k: k,
    "one bit": lambda k: k.view(torch.int16)[1, 1, 333, 5].bitwise_xor_(1),
    "a sign in every key": lambda k: k[..., 1].neg_(),
    "two keys swapped": lambda k: k.copy_(k[:, :, [1, 0, *range(2, k.shape[2])]]),
    "heads swapped": lambda k: k.copy_(k.flip(1)),
    "sequences swapped": lambda k: k.copy_(k.flip(0)),
    "columns rolled": lambda k: k.copy_(k.roll(2, -1)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 64), (torch.bfloat16, 38)])
def test_a_checksum_spares_the_comparison_only_of_unchanged_keys(backend, monkeypatch, dtype, size, change):
    if backend != "cpu":
        pytest.skip("only the CPU kernel takes checksums")
    compared, extend = [], CpuBackend.extend
    monkeypatch.setattr(CpuBackend, "extend", lambda *args: compared.append(args[5] - args[4]) or extend(*args))
    layer, cache, maps = torch.nn.Identity(), torch.randn(2, 2, 700, size).to(dtype), []
    for keys in (696, 697, 698):
        if keys == 698:
            CHANGES[change](cache), compared.clear()
        q, k = torch.randn(2, 6, 1, size).to(dtype), cache[:, :, :keys]
        weights = forward.flash_scores_attention(layer, q, k, k, scaling=0.2, output_attentions=True)[1]
        maps.append((weights, (0.2 * q.float() @ k.float().repeat_interleave(3, 1).mT).softmax(-1)))
    assert (sum(compared) == 0) == (change == "none")
    for weights, expected in maps:
        torch.testing.assert_close(in_fp32(weights).dense(), expected)
