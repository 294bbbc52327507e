"""SDPA, nn.MultiheadAttention and torch's Transformer layers, with all their arguments."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import hf_attn_scores as hfa

from ..support.networks import GPT, Function, tokens
from ..support.oracle import assert_close
from ..support.sizes import LargestTensor

LOWEST = torch.finfo(torch.float32).min


def drawn_call(seed):
    choose = random.Random(seed).choice
    leading, (queries, keys) = (
        choose([(), (3,), (2, 4), (2, 4), (2, 3, 4)]),
        choose([(9, 9), (1, 40), (40, 7), (7, 40)]),
    )
    is_grouped = len(leading) > 1 and choose([False, True])
    of_keys = (*leading[:-1], 2) if is_grouped else choose([leading, leading, leading[1:]])
    q, k, v = (
        torch.randn(*leading, queries, 8),
        torch.randn(*of_keys, keys, 8),
        torch.randn(*of_keys, keys, choose([8, 5])),
    )
    first = torch.arange(keys) == 0
    masks = [
        {},
        {"is_causal": True},
        {"attn_mask": (torch.rand(queries, keys) < 0.5) | first},
        {"attn_mask": (torch.rand(*leading[:1], *[1] * len(leading[1:]), 1, keys) < 0.5) | first},
        {"attn_mask": torch.randn(*leading[-1:], queries, keys).requires_grad_()},
        {"attn_mask": torch.full((queries, keys), -math.inf).triu(2)},
        {"attn_mask": torch.full((queries, keys), LOWEST).triu(1) + (torch.arange(keys) < 2) * LOWEST / 4},
        {"attn_mask": causal_lower_right(queries, keys) if queries <= keys else None},
    ]
    return [each.requires_grad_() for each in (q, k, v)], {
        "scale": choose([None, 0.7]),
        "enable_gqa": is_grouped,
        **choose(masks),
    }


@settings(max_examples=200)
@given(st.integers(0, 1 << 30))
def test_a_drawn_call_of_sdpa_gives_its_output_gradients_and_weights(seed):
    torch.manual_seed(seed)
    (q, k, v), options = drawn_call(seed)
    layer = Function(lambda *factors: F.scaled_dot_product_attention(*factors, **options))
    inputs = [each for each in (q, k, v, options.get("attn_mask")) if getattr(each, "requires_grad", False)]
    with sdpa_kernel(SDPBackend.MATH):  # the fused kernel's gradient is wrong in a row that a finite mask covers
        expected = layer(q, k, v)
    with hfa.record(layer) as maps:
        out = layer(q, k, v)
    with hfa.enable(layer), torch.no_grad():
        repeated = [layer(q.detach(), k.detach(), v.detach()) for _ in range(2)]
    weights = layer(q, k, torch.eye(k.shape[-2]).expand(*k.shape[:-1], -1))
    for each in (out, *repeated):
        assert_close(each, expected, 1e-5)
    assert_close(maps[""][0].dense().view(weights.shape), weights, 1e-5)
    for ours, theirs in zip(*(torch.autograd.grad(each.sin().sum(), inputs) for each in (out, expected))):
        assert_close(ours, theirs, 1e-4)


@pytest.mark.parametrize("shapes", [[(2, 4, 8), (2, 4, 7), (2, 4, 8)], [(2, 3, 4, 8), (2, 2, 4, 8), (2, 2, 4, 8)]])
def test_a_bad_call_of_sdpa_gets_torchs_own_error(shapes):
    layer = Function(F.scaled_dot_product_attention)
    with hfa.enable(layer), pytest.raises(RuntimeError, match="size"):
        layer(*map(torch.randn, shapes))


def test_dropout_in_sdpa_is_applied_after_the_map_is_taken():
    q = torch.randn(1, 2, 200, 8)
    layer = Function(lambda: F.scaled_dot_product_attention(q, q, torch.eye(200).expand(1, 2, -1, -1), dropout_p=0.25))
    with hfa.record(layer) as maps:
        dropped = layer()
    kept = dropped > 0
    assert 0.73 < kept.float().mean() < 0.77
    assert_close(dropped, maps[""][0].dense() * kept / 0.75, 1e-5)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True}, {"add_bias_kv": True, "add_zero_attn": True}, {"kdim": 6, "vdim": 6}]
)
@pytest.mark.parametrize("masks", ["", "causal", "padding", "causal padding", "for each head"])
def test_multi_head_attention_is_as_it_was(options, masks, need_weights):
    layer = nn.MultiheadAttention(16, 4, **options).eval()
    x = torch.randn((3, 10, 16) if options.get("batch_first") else (10, 3, 16), requires_grad=True)
    inputs, given = (x, *[x[..., :6] if "kdim" in options else x] * 2), {}
    if "causal" in masks:
        given |= {"attn_mask": torch.ones(10, 10, dtype=torch.bool).triu(1)}
    if "padding" in masks:
        given |= {"key_padding_mask": torch.arange(10) >= torch.tensor([[10], [7], [4]])}
    if masks == "for each head":
        given |= {"attn_mask": torch.randn(12, 10, 10)}
    expected, weights = layer(*inputs, **given, average_attn_weights=False)
    with hfa.record(layer) as maps:
        out, mean = layer(*inputs, **given, need_weights=need_weights)
    assert_close(out, expected, 1e-5)
    assert_close(maps[0][0].dense(), weights, 1e-5)
    assert_close(*(torch.autograd.grad(each.sin().sum(), x)[0] for each in (out, expected)), 1e-5)
    if need_weights:
        assert_close(mean.dense(), weights.mean(1), 1e-5)


@pytest.mark.parametrize("with_grad", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_torchs_transformer_is_as_it_was_with_and_without_its_fast_paths(with_grad):
    model = nn.Transformer(16, 4, 2, 2, 32, batch_first=True).eval()
    source, target = torch.randn(2, 12, 16), torch.randn(2, 7, 16)
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(7),
        "src_key_padding_mask": torch.arange(12) >= torch.tensor([[11], [8]]),
    }
    with torch.set_grad_enabled(with_grad):
        expected = model(source, target, **masks)
        with hfa.record(model) as maps:
            assert_close(model(source, target, **masks), expected, 1e-5)
    shapes = {path: tuple(each[0].shape[2:]) for path, each in maps.items() if ".1." in path}
    assert shapes == {
        "encoder.layers.1.self_attn": (12, 12),
        "decoder.layers.1.self_attn": (7, 7),
        "decoder.layers.1.multihead_attn": (7, 12),
    }
    assert maps["encoder.layers.0.self_attn"][0][1, :, :, 8:].max() == 0


@pytest.mark.parametrize("need_weights", [False, True])
def test_masks_that_are_made_on_the_spot_for_torchs_layers_are_never_built(need_weights):
    attention, x = nn.MultiheadAttention(8, 2, batch_first=True), torch.randn(2, 3000, 8)
    padding = torch.zeros(2, 3000).masked_fill(torch.arange(3000) >= torch.tensor([[3000], [2500]]), -math.inf)

    def attend():
        mask = nn.Transformer.generate_square_subsequent_mask(3000)
        return attention(x, x, x, padding, need_weights, mask)[0]

    layer = Function(attend)
    layer.attention = attention
    with torch.no_grad():
        with hfa.record(layer, hfa.entropy), LargestTensor() as largest:
            out = layer()
        assert_close(out, layer(), 1e-5)
    assert largest.cells < 3000 * 100


def test_a_model_that_calls_sdpa_gives_the_maps_of_its_written_out_twin():
    found = []
    for model in (GPT(is_fused=True), GPT()):
        with hfa.record(model, values=True) as results:
            model(tokens())
        found.append([each for layer in (0, 1) for each in results[layer][0]])
    assert found[0][1].shape == (2, 4, 20, 8)
    for ours, theirs in zip(*found):
        assert_close(ours + 0, theirs + 0, 1e-5)
