"""A map knows its layer, batch items, heads and positions, and says unknown where an operation has lost them."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_attn_scores as hfa
from hf_attn_scores.maps.expression.describing import origin_of
from hf_attn_scores.maps.expression.origins import NO_TOKEN, UNKNOWN, LayerName
from hf_attn_scores.maps.saving import encoding
from hf_attn_scores.maps.tensor import unwrap
from hf_attn_scores.viewer.items import items_of

from ..support.models import assert_same_maps, batch, generate, small


def origin(attention):
    return origin_of(unwrap(attention).node)


@pytest.mark.parametrize("tracks_gradients", [False, True])
@pytest.mark.parametrize("is_a_copy", [False, True])
def test_a_layer_s_map(tracks_gradients, is_a_copy):
    model = copy.deepcopy(small()) if is_a_copy else small()
    with torch.set_grad_enabled(tracks_gradients), hfa.record(model, origin) as recorded:
        attention = model(**batch(5), output_attentions=True).attentions[1]
    for found in (origin(attention), origin(attention.detach().double()), recorded[1][0]):
        assert found.layers == (LayerName("model.layers.1.self_attn", 1, False),) * 8 and found.is_shares
        assert found.items.tolist() == [0] * 4 + [1] * 4 and found.heads.tolist() == [0, 1, 2, 3] * 2
        assert found.rows.tolist() == found.columns.tolist() == [0, 1, 2, 3, 4]


@torch.no_grad()
def test_a_name_starts_at_the_whole_model_and_follows_its_blocks():
    model = small(num_hidden_layers=3, use_cache=False)
    assert origin(model.model(**batch(), output_attentions=True).attentions[2]).layers[0].path.startswith("model.")
    del model.model.layers[0]
    assert origin(model(**batch(), output_attentions=True).attentions[1]).layers[0].number == 1


@pytest.mark.parametrize("cache", [None, "static"])
def test_each_step_knows_its_tokens_under_a_window_and_without(cache):
    model = small("gemma2")
    output = generate(model, batch(3, padding=1), 4, cache_implementation=cache)
    for end, (windowed, whole) in enumerate(output.attentions, 3):
        for attention, first in ((windowed, max(0, end - 4)), (whole, 0)):
            found, unused = origin(attention), attention.shape[3] - (end - first)
            assert found.rows[-1] == end - 1 and found.columns.tolist() == [*range(first, end), *[NO_TOKEN] * unused]
    stitched = origin(hfa.stitch(output)[1])
    assert stitched.rows.tolist() == stitched.columns.tolist() == list(range(6)) and stitched.layers[0].number == 1


@torch.no_grad()
def test_a_mask_from_compiled_code_leaves_the_cache_to_tell():
    model, ids = small("mistral", num_hidden_layers=1), batch(7)["input_ids"]
    cache = model(ids[:, :6]).past_key_values
    step = torch.compile(model, backend="eager")(ids[:, 6:], past_key_values=cache, output_attentions=True)
    assert origin(step.attentions[0]).columns.tolist() == [3, 4, 5, 6]


def test_a_gradient_has_its_map_s_record_but_holds_no_shares():
    output = small()(**batch(5), output_attentions=True)
    found = origin(torch.autograd.grad(output.logits.sum(), output.attentions[1])[0][1, 2:, 3:])
    assert (found.layers[0].number, found.heads.tolist(), found.rows.tolist()) == (1, [2, 3], [3, 4])
    assert not found.is_shares


def test_steps_that_were_saved_are_stitched_with_no_cache(tmp_path):
    output = generate(small("gemma2"), batch(3, padding=1), 4)
    hfa.save({"sequences": output.sequences, "attentions": output.attentions}, tmp_path / "steps")
    assert_same_maps(hfa.stitch(hfa.load(tmp_path / "steps")), [each.dense() for each in hfa.stitch(output)])


@pytest.mark.parametrize("source", ["a model", "attention"])
def test_a_saved_slice_is_shown_with_the_whole_input_s_tokens(source, layers):
    whole = layers[0][:1] if source == "a model" else hfa.attention(*torch.randn(3, 1, 2, 6, 8))[1]
    (item,) = items_of(pickle.loads(pickle.dumps(whole[:, :, 4:, 1:])), [f" {c}" for c in "abcdef"], None, None)
    assert (item.rows.tokens, item.keys.tokens) == ([" e", " f"], [" b", " c", " d", " e", " f"])


def test_a_record_that_does_not_fit_its_map_is_damage(layers):
    description, tensors = encoding.encode(unwrap(layers[0]))
    document = json.loads(description)
    next(iter(document["origins"].values()))["rows"] = [[1, 2**40]]
    with pytest.raises(ValueError, match="record does not fit"):
        encoding.decode(json.dumps(document), tensors)


def test_cross_attention_has_the_decoder_s_rows_and_the_encoder_s_columns():
    found = origin(generate(small("t5"), batch(5, side="right"), 3).cross_attentions[2][1])
    assert found.layers[0] == LayerName("decoder.block.1.layer.1.EncDecAttention", None, True)
    assert found.rows.tolist() == [2] and found.columns.tolist() == [0, 1, 2, 3, 4]


@pytest.fixture(scope="module")
def layers():
    with torch.no_grad():
        return small()(**batch(6, padding=0), output_attentions=True).attentions


def test_what_mixes_cells_leaves_unknown(layers, nothing_is_small):
    first, second = layers
    mean, product = origin(torch.stack(layers).mean(0)[1]), origin(first[:, :, 2:] @ second[..., :3])
    assert mean.layers == (None,) * 4 and mean.heads.tolist() == [0, 1, 2, 3] and mean.is_shares
    assert origin(first.mean(1)).heads.tolist() == [UNKNOWN] * 2 and not origin(first.sum(1)).is_shares
    assert product.rows.tolist() == [2, 3, 4, 5] and product.columns.tolist() == [0, 1, 2] and not product.is_shares
    assert origin(first[..., 1:] - first[..., :-1]).columns.tolist() == [UNKNOWN] * 5
    assert origin(first * torch.ones(6)).columns.tolist() == list(range(6)) and not origin(first * 2).is_shares
    padded = origin(F.pad(first, (1, 0)))
    assert padded.columns.tolist() == [UNKNOWN, *range(6)] and padded.rows.tolist() == list(range(6))
    assert origin(hfa.attention(*torch.randn(3, 1, 2, 4, 8))[1]).layers == (None, None)


MOVES = [
    lambda a, n: a.flip(n % 4),
    lambda a, n: a.narrow(n % 4, 0, max(1, a.shape[n % 4] - 1)),
    lambda a, n: a.index_select(n % 4, torch.tensor([a.shape[n % 4] - 1, 0])),
    lambda a, n: torch.cat([a, a.flip(n % 4)], n % 4),
    lambda a, n: a.transpose(0, 1),
    lambda a, n: a.double().clone(),
    lambda a, n: pickle.loads(pickle.dumps(a)),
    lambda a, n: a.mT.clone().mT,
]


@settings(max_examples=100, deadline=None, derandomize=True)
@given(moves=st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 3)), max_size=6), joined=st.integers(0, 1))
def test_after_any_rearrangement_each_cell_is_the_one_that_its_record_names(layers, moves, joined):
    attention, dense = torch.cat(layers, joined), torch.stack([each.dense() for each in layers])
    for move, number in moves:
        attention = move(attention, number)
    found = origin(attention)
    numbers = np.array([layer.number for layer in found.layers])
    assert min(each.min() for each in (found.items, found.heads, found.rows, found.columns)) >= 0
    named = dense[numbers, found.items, found.heads][:, found.rows][:, :, found.columns]
    assert torch.allclose(attention.dense().flatten(0, 1).float(), named, atol=1e-6)
