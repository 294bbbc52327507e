"""Single operations against the dense twin, and the rule for which results stay lazy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa
from hf_attn_scores.maps.expression import evaluation
from hf_attn_scores.maps.tensor import in_fp32

from ..support.operations import LAZY, PLAIN, STREAMED, cases, streamed_names
from ..support.twins import assert_same, twins


def both(expression):
    lazy, dense, _ = twins(queries=20, keys=30)
    names = {"torch": torch, "np": np, "F": F, "plain": torch.randn(dense.shape), "rows": torch.tensor([4, 19, 0, 4])}
    return [eval(expression, {**names, "a": a}) for a in (lazy, dense)]


@pytest.mark.parametrize("expression", cases(LAZY))
def test_stays_lazy(expression, small_blocks):
    actual, expected = both(expression)
    assert isinstance(actual, hfa.AttentionMap)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_same(actual, expected)


@pytest.mark.parametrize("expression", cases(PLAIN))
def test_gives_plain_values(expression, small_blocks):
    actual, expected = both(expression)
    assert not isinstance(actual, hfa.AttentionMap)
    assert_same(actual, expected)


@pytest.mark.parametrize(
    "expression",
    cases("""
    a[2]; a[0, 0, 0, 0, 0]; a[..., 30]; a[..., [0, 30]]; a[..., ::-1]; a[0.5]; a[[0, 1], [0, 1, 2]]; a.sum(4)
    a.topk(31); a.sum((1, 1)); a.view(7, -1); a.permute(0, 1, 2); a + torch.ones(7); torch.cat([a, a[..., 1:]])
    a @ torch.ones(7); torch.stack([a, a[:1]]); a.expand(3, -1, -1, -1); a.narrow(-1, 25, 9); a.select(1, 4); bool(a)
    """),
)
def test_what_torch_refuses_is_refused_alike(expression):
    lazy, dense, _ = twins(queries=20, keys=30)
    with pytest.raises(Exception) as refusal:
        eval(expression, {"torch": torch, "a": dense})
    with pytest.raises(refusal.type):
        eval(expression, {"torch": torch, "a": lazy})


def test_a_plain_operand_is_copied_when_it_is_captured():
    lazy, dense, _ = twins()
    weights = torch.rand(37)
    results, expected = (lazy * weights, torch.cat([lazy[0, 0], weights[None]])), dense * weights
    last_row = weights.clone()
    weights.zero_()
    assert_same(results[0], expected)
    assert_same(results[1][-1], last_row)


def test_a_half_precision_map_is_rounded_only_when_it_leaves():
    # Products of sixteenths add up exactly, in whichever order a processor's bf16 instructions take them.
    q, k = (torch.randn(2, 2, 4, 37, 16) * 16).round() / 16
    lazy = hfa.attention(q.bfloat16(), k.bfloat16(), k.bfloat16(), causal=True)[1]
    exact = hfa.attention(q, k, k, causal=True)[1].dense()
    assert torch.equal(lazy.dense(), exact.bfloat16())
    assert torch.equal(lazy.float().dense(), exact.bfloat16().float()) and torch.equal(in_fp32(lazy).dense(), exact)
    assert lazy.sum(-2).dtype == torch.bfloat16 and hfa.entropy(lazy).dtype == torch.float32
    assert (lazy == lazy.amax(-1, keepdim=True)).any(-1).all()


def test_the_deviation_of_a_constant_row_has_a_gradient_of_zero():
    lazy, dense, inputs = twins(requires_grad=True)
    assert_same(*(torch.autograd.grad(a[..., 5:].std(-1).sum(), inputs["q"]) for a in (lazy, dense)))


def test_a_running_sum_over_many_layers_works():
    lazy, dense, _ = twins()
    assert_same(sum(lazy for _ in range(250)), dense * 250, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("source", ["a", "a.float()"])
@pytest.mark.parametrize("compared", ["a", "a.float()", "torch.stack([a, a]).double()[1].mT.mT"])
def test_a_threshold_read_from_a_half_precision_map_holds_for_it(dtype, source, compared):
    names = {"torch": torch, "a": twins(dtype, causal=False)[0]}
    source, compared = eval(source, names), eval(compared, names)
    fifth, largest = (source.topk(5).values[..., at, None].to(compared.dtype) for at in (4, 0))
    assert (compared >= fifth).sum(-1).min() >= 5 and (fifth < compared).sum(-1).max() <= 4
    assert (compared == largest).any(-1).all() and not (compared > largest.max().item()).any()


@pytest.mark.parametrize("expression", cases(STREAMED))
def test_streams_with_gradients(expression, small_blocks, nothing_is_small, monkeypatch):
    dtype = torch.float32 if any(name in expression for name in ("median", "kthvalue", "histc")) else torch.float64
    (a, dense_a, inputs), (b, dense_b, _) = (
        twins(dtype, True, batch=1, group=1, queries=32, keys=32, causal=False, seed=seed) for seed in (0, 1)
    )
    monkeypatch.setenv("HF_ATTN_SCORES_DENSE_LIMIT", str(dense_a.nbytes - 1))
    actual, expected = (eval(expression, streamed_names(*pair)) for pair in ((a, b), (dense_a, dense_b)))
    assert_same(actual, expected)
    if expected.requires_grad:
        weights = torch.randn_like(expected)
        assert_same(*(torch.autograd.grad((each * weights).sum(), inputs["q"]) for each in (actual, expected)))


@pytest.mark.parametrize(
    "step",
    [
        "t + a",
        "torch.stack([t, a]).amax(0)",
        "torch.stack([t, a]).mean(0)",
        "(t.roll(1, -1) + t + t.roll(-1, -1)) / 3",
        "(F.pad(t, (1, 0))[..., :-1] + t + F.pad(t, (0, 0, 0, 1))[..., 1:, :]) / 3",
        "(t + t.mean(1, keepdim=True)) / 2",
        "(t + a).softmax(-1)",
        "a @ t",
    ],
)
@pytest.mark.parametrize("read", ["t[0, 0, -1]", "t.sum(-2)"])
def test_a_chain_costs_in_proportion_to_its_length(step, read, nothing_is_small, monkeypatch):
    lazy, dense, _ = twins(torch.float64)
    calls, task = [], evaluation._Task
    monkeypatch.setattr(evaluation, "_Task", lambda *arguments: calls.append(0) or task(*arguments))

    def run(a, rounds):
        names = {"torch": torch, "F": F, "a": a, "t": a}
        exec(f"for _ in range({rounds}): t = {step}", names)
        calls.clear()
        return eval(read, names), len(calls)

    (_, short), (result, long) = run(lazy, 40), run(lazy, 400)
    assert long <= 12 * short
    assert_same(result, run(dense, 400)[0], 1e-9)


def test_the_gradient_goes_to_the_cells_that_a_threshold_picked():
    lazy, dense, inputs = twins(requires_grad=True, causal=False)
    losses = (torch.where(a >= a.topk(3).values[..., -1:], a, 0).sum() for a in (lazy, dense))
    assert_same(*(torch.autograd.grad(loss, inputs["q"]) for loss in losses))


@pytest.mark.parametrize(
    "mix",
    [
        lambda a, w: torch.nn.functional.linear(a.permute(0, 2, 3, 1), w, w[:, 0]),
        lambda a, w: a.movedim(1, -1) @ w[0],
        lambda a, w: w @ a.transpose(1, 2),
        lambda a, w: w[0] @ a.transpose(1, 2),
    ],
)
def test_a_product_over_the_heads_stays_lazy_with_its_gradient(mix, nothing_is_small):
    q, w = torch.randn(2, 3, 20, 8, requires_grad=True), torch.randn(2, 3, requires_grad=True)
    a = hfa.attention(q, q, q)[1]
    lazy, dense = mix(a, w), mix(a.dense(), w)
    assert isinstance(lazy, hfa.AttentionMap)
    torch.testing.assert_close(lazy.dense(), dense)
    gradients = (torch.autograd.grad(each.square().sum(), (q, w), retain_graph=True) for each in (lazy, dense))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
