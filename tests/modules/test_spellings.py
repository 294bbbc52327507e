"""Attention that is written out gives what it gave before, whatever its spelling."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import hf_attn_scores as hfa
from hf_attn_scores.maps.expression.factors import Factors
from hf_attn_scores.modules import unbuilt

from ..support import spellings
from ..support.oracle import assert_close
from ..support.sizes import LargestTensor
from ..support.spellings import Spelling, WrittenOut

USUAL = [
    Spelling(**{"mask": "tril == 0", step: name})
    for step, table in zip(
        Spelling._fields,
        (spellings.PRODUCTS, spellings.SCALES, spellings.BIASES, spellings.MASKS, spellings.SOFTMAXES, spellings.USES),
    )
    for name in table
]


def everything_is_large(patch):
    patch.setattr("hf_attn_scores.maps.reading.limits._LARGEST_PLAIN_RESULT", 0)
    patch.setattr(unbuilt, "_SHORTEST_SIDE", 20)
    patch.setattr(unbuilt, "_FEWEST_CELLS", 0)


def results_of(layer, x):
    x = x.clone().requires_grad_()
    out, weights = layer(x)
    loss = out.sin().sum() + (weights[:, :, -1] ** 2).sum()
    return out, weights, *torch.autograd.grad(loss, [x, *layer.parameters()], materialize_grads=True)


def assert_as_it_was(spelling, tokens):
    layer, x = WrittenOut(spelling), torch.randn(2, tokens, 16)
    expected = results_of(layer, x)
    with hfa.record(layer) as maps:
        found = results_of(layer, x)
        with torch.inference_mode():
            inferred = layer(x)
    assert isinstance(found[1], hfa.AttentionMap) and len(maps[""]) == 2
    for ours, theirs in zip((*found, *inferred, *maps[""]), (*expected, *expected[:2], expected[1], expected[1])):
        assert_close(ours.dense() if isinstance(ours, hfa.AttentionMap) else ours, theirs, 1e-4)


@settings(max_examples=150)
@given(st.integers(0, 1 << 30), st.sampled_from([8, 23, 41]))
def test_a_drawn_spelling_equals_its_plain_run(seed, tokens):
    torch.manual_seed(seed)
    with pytest.MonkeyPatch.context() as patch:
        if tokens > 8 and seed % 3:
            everything_is_large(patch)
        assert_as_it_was(Spelling.drawn(seed), tokens)


@pytest.mark.parametrize("spelling", USUAL, ids="/".join)
def test_a_usual_spelling_is_one_call_of_the_kernel(spelling, monkeypatch):
    monkeypatch.setattr("hf_attn_scores.maps.reading.limits._LARGEST_PLAIN_RESULT", 0)
    layer, x = WrittenOut(spelling), torch.randn(2, 2100, 16)
    with torch.no_grad(), hfa.enable(layer), LargestTensor() as largest:
        node = layer(x)[1]._held.node
    assert isinstance(node, Factors) and node.logits.q.shape[3] == 8 and node.has_run
    streams_a_pass = spelling.softmax == "less the maximum" or node.has_rule
    assert largest.cells < (2 * 2100**2 if streams_a_pass else 2100 * 100)


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("softmax", [*spellings.SOFTMAXES, "by hand", "boosted"])
@pytest.mark.parametrize("use", ["@", "bmm", "values first"])
def test_the_gradient_of_the_weights_is_eagers(softmax, use, is_large, monkeypatch):
    if is_large:
        everything_is_large(monkeypatch)
    layer, x = WrittenOut(Spelling(mask="full", softmax=softmax, use=use)), torch.randn(2, 23, 16)
    out, weights = layer(x)
    (expected,) = torch.autograd.grad(out.sin().sum(), weights)
    hooked = []
    layer.dropout.register_forward_pre_hook(lambda _, args: args[0].register_hook(hooked.append) and None)
    with hfa.record(layer) as maps:
        out, weights = layer(x)
    found = torch.autograd.grad(out.sin().sum(), [weights, maps[""][0]])
    for gradient in (*found, *hooked):
        assert isinstance(gradient, hfa.AttentionMap)
        assert_close(gradient.dense(), expected, 1e-4)
    assert len(hooked) == 1


@pytest.mark.parametrize("softmax", ["method", "boosted"])
def test_a_gradient_that_would_be_partial_is_refused(softmax, nothing_is_small):
    layer = WrittenOut(Spelling(softmax=softmax))
    with hfa.enable(layer):
        out, weights = layer(torch.randn(2, 23, 16))
    with pytest.raises(RuntimeError, match="the loss reads that same map"):
        torch.autograd.grad(out.sum() + weights[:, :, -1].square().sum(), weights)


@pytest.mark.parametrize("softmax", ["method", "boosted"])
def test_dropout_drops_the_same_cells_in_the_output_the_map_and_the_gradients(softmax, nothing_is_small):
    layer, x = WrittenOut(Spelling(softmax=softmax), dropout=0.25), torch.randn(2, 64, 16)
    twin, dropped = copy.deepcopy(layer), []
    layer.dropout.register_forward_hook(lambda _, args, result: dropped.append(result))
    with hfa.enable(layer):
        found = results_of(layer, x)
    kept = dropped[0].dense() > 0
    assert 0.72 < kept.float().mean() < 0.78
    twin.dropout.register_forward_hook(lambda _, args, result: args[0] * kept / 0.75)
    for ours, theirs in zip(found, results_of(twin, x)):
        assert_close(ours.dense() if isinstance(ours, hfa.AttentionMap) else ours, theirs, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("by_autocast", [False, True])
def test_half_precision_keeps_its_dtypes_and_is_no_less_exact(dtype, by_autocast):
    layer, x = WrittenOut(Spelling(mask="tril == 0", softmax="functional")), torch.randn(2, 40, 16)
    exact = layer(x)
    layer, x = (layer, x) if by_autocast else (layer.to(dtype), x.to(dtype))
    with torch.autocast("cpu", dtype, by_autocast):
        plain = layer(x)
        with hfa.enable(layer):
            found = layer(x)
    for ours, theirs, truth in zip(found, plain, exact):
        assert ours.dtype == theirs.dtype
        assert (ours.float() - truth).abs().max() <= 2 * (theirs.float() - truth).abs().max()
