"""`edit` reaches attention that a model writes out, and refuses a change that it cannot place."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hf_attn_scores as hfa

from ..support.networks import GPT, Function, changed_by_hooks, tokens
from ..support.oracle import assert_close
from ..support.spellings import Spelling, WrittenOut


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("options", [{}, {"queries": slice(10, None), "layers": [1], "heads": [0, 2]}])
def test_edit_hides_keys_as_a_hook_does(is_fused, options):
    def hide(number, weights):
        is_edited = torch.zeros(4, 20, 20, dtype=torch.bool)
        if number in options.get("layers", [0, 1]):
            is_edited[options.get("heads", slice(None)), options.get("queries", slice(None)), 3:5] = True
        return F.normalize(weights.masked_fill(is_edited, 0), 1, -1)

    model = GPT(is_fused)
    with hfa.edit(model, keys=[3, -16], **options):
        assert_close(model(tokens()), changed_by_hooks(GPT(), hide)(tokens()), 1e-4)


@pytest.mark.parametrize("is_large", [False, True])
def test_edit_reaches_an_unusual_spelling(is_large, request):
    if is_large:
        request.getfixturevalue("nothing_is_small")
    layer, x = WrittenOut(Spelling(mask="full", softmax="boosted")), torch.randn(2, 20, 16)
    expected = F.normalize(layer(x)[1].index_fill(-1, torch.tensor([0]), 0), 1, -1)
    with hfa.edit(layer, keys=[0]):
        assert_close(layer(x)[1].dense(), expected, 1e-5)


@pytest.mark.parametrize("options", [{"queries": [0]}, {"keys": [-2]}])
def test_edit_refuses_positions_that_a_cache_of_the_models_own_hides(options):
    layer, k = Function(lambda q: F.scaled_dot_product_attention(q, k, k)), torch.randn(1, 2, 9, 4)
    with pytest.raises(ValueError, match="cannot tell which token each query"), hfa.edit(layer, **options):
        layer(k[:, :, -1:])


def test_a_change_that_may_not_be_meant_or_would_not_hold_is_refused():
    class Attention(nn.Module):
        def forward(self, x):
            return (e := (x @ x.mT).exp()) / (e.sum(-1, True) + 1e-6) @ x

    x = torch.randn(1, 9, 32)
    matcher, hard = (
        Function(lambda x: (x @ x.mT).softmax(-1)),
        Function(lambda x: ((s := x @ x.mT).argmax(-1), s.softmax(-1) @ x)),
    )
    with (
        pytest.raises(ValueError, match="softmax in '1' that met no values"),
        hfa.patch(model := nn.Sequential(GPT().blocks[0], matcher), torch.detach),
    ):
        model(x)
    with (
        pytest.raises(ValueError, match="cannot reach '1'"),
        hfa.patch(model := nn.Sequential(GPT().blocks[0], Attention()), torch.detach),
    ):
        model(x)
    with pytest.raises(ValueError, match="chooses keys by their scores"), hfa.edit(hard, keys=[2]):
        hard(x)


def test_edit_refuses_to_name_heads_that_a_map_has_mixed_with_blocks():
    layer = Function(lambda x: (x @ x.mT).softmax(-1) @ x)
    layer.num_heads = 2
    with pytest.raises(ValueError, match=r"states 2, and its map is \[1, 6, 9, 9\]"), hfa.edit(layer, heads=[0]):
        layer(torch.randn(1, 2, 3, 9, 4))
