"""Single operations against the dense twin, and the rule for which results stay lazy."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import hf_attn_scores as hfa
from hf_attn_scores.maps.expression import evaluation
from hf_attn_scores.maps.tensor import in_fp32

from ..support.twins import assert_same, twins

LAZY = """
a[1]; a[-1, 2]; a[..., 3:20:4, :-5]; a[None, :, None]; a[:, [3, 0, 3]]; a[[1, 0], [2, 3]]; a[:, :, [5, 2, 5]]
a[..., torch.tensor([7, 1])]; a[:, :, rows[:, None], rows]; a[:, torch.tensor([True, False, True, True])]
a[..., np.arange(30) % 3 == 0]; a[:, :, 5:5]; a[torch.tensor(1)]; a[np.int64(1)]; a[0, :, rows]; a[:, :, range(3)]
a.select(1, 2); a.narrow(-1, 2, 9); a.index_select(2, rows); a.split(3, 1)[1]; a.chunk(2, dim=-1)[1]; a.unbind(1)[2]
torch.split(a, [4, 16], dim=2)[0]; list(a)[1]; a.repeat_interleave(2, dim=1); a.flip(-1); torch.flip(a, [1, 2])
a.roll(3, -1); a.permute(1, 0, 3, 2); a.permute(2, 3, 0, 1); a.transpose(1, 2); a.mT; a[0, 0].T; a.movedim(1, -1)
a.unsqueeze(-1); a[:1].squeeze(0); a[:1].squeeze(); a.flatten(0, 1); a.view(-1, 20, 30); a.reshape(2, 2, 2, 20, 30)
a.unflatten(1, (2, 2)); a[:1].expand(3, -1, -1, -1); a.repeat(2, 1, 1, 2); a.contiguous(); a.clone(); a.detach(); a.data
torch.stack([a, a * 2], 2); torch.stack((a, plain), dim=-1); torch.cat([a, plain], -1); torch.cat([plain, a], dim=2)
torch.cat([torch.tensor([]), a]); torch.vstack([a, a]); F.pad(a, (1, 2, 3, 0), value=0.5); a.to(torch.float64)
a.to("cpu", torch.float32); a.type_as(rows); a.type(torch.float64); a.bool(); a + 1; 1 - a; a**2; 2**a; -a; a / 3
1 / (a + 1); a * plain; plain * a; a * plain[0, 0, 0]; a + a.flip(2); a - a.mean(1, keepdim=True); a * np.float32(2)
a.clamp(min=0.1); a.clamp(max=plain); a.sqrt(); a.log(); torch.special.entr(a); torch.xlogy(a, a); a > 0.1; ~(a > 0.1)
(a > 0.1) & (a < 0.5); torch.where(a > 0.1, a, 0.0); a.where(plain > 0, plain); a.masked_fill(plain > 0, -1); a.tril(-2)
torch.triu(a, 3); torch.maximum(a, plain); torch.max(a, a * 2); F.relu(a - 0.1); torch.add(a, plain, alpha=2); a.mean(1)
a.sum((0, 1)); torch.mean(a, axis=0); a.amax(1); a.max(1).values; a.min(dim=0)[0]; a.std(1); a.median(1)[0]
a.var(1, unbiased=False); a.logsumexp(1); a.prod(1); (a > 0.1).any(1); (a > 0.1).sum(1); a.norm(dim=1); a.argmax(1)
a.sum(1, dtype=torch.float64); a[..., :20] + a[..., :20].mT; torch.mean(input=a, dim=1); a.diagonal(0, 0, 1)
"""
PLAIN = """
a[0, 1, 2]; a[..., -1]; a[:, :, 3, 4]; a[:, :, rows, rows]; a[0, :, 3, rows]; a[[0, 1], :, [3, 4]]; a[a > 0.4]
a[plain > 2]; a.select(2, 3); a[:, :, :1].squeeze(2); a.unbind(2)[3]; a.diagonal(2, -2, -1)
torch.diagonal(a, dim1=3, dim2=2); a[0, 0].diag(); a[0, 0].trace(); a.gather(-1, (plain[..., :3].abs() * 5).long())
(a > 0.4).nonzero(); torch.where(a > 0.4); a.sum(); a.sum(-1); a.sum(-2, keepdim=True); a.mean((1, 2)); a.mean()
a.amax((-1, -2)); a.amin(-1); a.max(); a.min(); a.max(-1); a.max(dim=-2).values; a.argmax(-1); a.argmax(); a.topk(3)
torch.topk(a, k=2, dim=-2).values; a.topk(0); a.topk(2, largest=False).values; a.kthvalue(28).values
a.median(-1).values; a.quantile(0.9, dim=-1); a.std(); a.var(-1); a.std((1, 2), keepdim=True); a.norm()
a.norm(p=1, dim=-2); torch.linalg.norm(a, dim=-1); a.logsumexp(-1); a.count_nonzero(); (a > 0.1).sum(-1); (a > 2).any()
(a >= 0).all(-1); a.mean(1).sum(-2); a.mT.sum(-1); a.permute(2, 3, 0, 1).amax(0); a @ plain.mT; a @ plain[0, 0, 0]
plain[0, 0, :, 0] @ a; plain.mT @ a; torch.matmul(plain[..., :2].mT, a.mean(1, True)); torch.bmm(a[0], plain[0].mT)
a[0, 0].mv(plain[0, 0, 0]); a.flatten(); a.reshape(2, -1); a.cumsum(-1); a.softmax(-1); a.sort(-1).values; a @ a.mT
torch.einsum("bhqk,bhqk->bh", a, plain); F.avg_pool2d(a, 2); torch.zeros_like(a); a.new_ones(3); a.numpy()
np.asarray(a); np.array(a[0, 0], dtype=np.float64); a[0, 0, :2].tolist(); a[:1, :1, :1, :1].item(); plain.to(a)
float(a[:1, :1, -1:, :1]); torch.allclose(a, a + 1e-9); torch.equal(a, plain); a.size(-1); len(a); a.ndim; a.numel()
plain.clone().copy_(a); plain.clone().add_(a); torch.add(a, 1, out=plain.clone()); plain[a > 0.4]; a.is_cuda; a.type()
"""


def cases(table):
    return [case.strip() for case in table.strip().replace("\n", ";").split(";")]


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


STREAMED = """
F.mse_loss(a, b); F.kl_div((a + 1e-9).log(), b, reduction="batchmean"); F.l1_loss(a.mean(1), b.mean(1), reduction="sum")
F.kl_div((a + 1e-9).log().view(-1, K), b.view(-1, K), reduction="none").sum(-1); F.mse_loss(a.flatten(1), b.flatten(1))
F.binary_cross_entropy(a.clamp(1e-3, 0.9), b); F.cross_entropy(a.view(-1, K), b.view(-1, K)); F.huber_loss(a, b)
F.nll_loss(a.view(-1, K), torch.arange(a.numel() // K).to(a.device) % 3)
F.cosine_similarity(a, b, dim=-1); torch.dist(a, b)
F.cosine_similarity(a.flatten(2), b.flatten(2), dim=-1); torch.dot(a.flatten(), b.flatten())
torch.where(a > 0.01, torch.zeros_like(a), a)[..., -1, :]; torch.full_like(a, 2).sum(-2); torch.einsum("bhqk->bhk", a)
torch.einsum("bhqk,bhqk->bh", a, b); torch.einsum("bhqk,kd->bqd", a, x); torch.einsum("...qk,qd,kd", a, x, x)
torch.einsum("bhii->bhi", a); torch.einsum("bhqk,bhkj->bhqj", a, b)[:, :, -1]; torch.tensordot(a, x, dims=([2], [0]))
torch.einsum("bhqk,hg->bgk", a, x[: a.shape[1]]); F.linear(a, x.T); a.softmax(-1)[..., -1, :]; a.softmax(-2)[..., 5]
a.log_softmax(1)[..., -1, :]; F.softmax(a / 0.5, dim=-1).sum(-2); a.cumsum(-1)[..., K // 2]; a.cumsum(-2)[..., -1, :]
a.sort(-1, descending=True).values[..., :5].sum(-1); a.gather(-1, a.argsort(-1)[..., -2:]).sum(-1)
a.diff()[..., -1, :]; a.cumsum(-1).amin(-2); x.T @ a.softmax(-1); a.cumsum(-2).amax(-1)
(a.sort(descending=True)[0].cumsum(-1) < 0.9).sum(-1); F.normalize(a, dim=-1).sum(-2); F.normalize(a, 1, -2)[..., 0]
F.max_pool2d(a, K // 4); F.avg_pool2d(a, K // 4, K // 8, 1); F.adaptive_avg_pool2d(a, (5, 7))
F.max_pool1d(a[0], K // 4)
F.interpolate(a, (6, 6), mode="bilinear"); F.pad(a, (1, 1, 1, 1), mode="reflect")[..., -1, :]
a.unflatten(-1, (-1, 8)).sum(-1)[:, :, -1]; a.view(*a.shape[:2], 4, -1, 4, K // 4).amax((3, 5))
a.reshape(*a.shape[:2], -1, 8, K // 8, 8).mean((3, 5)).sum(-2); (a @ b)[..., -1, :]; (a @ b @ a.mT)[..., 3]
(a.mean(1) @ b.mean(1)).sum(-2); a.flatten().topk(10).values; a.flatten(2).max(-1).values; a.view(-1).mean()
a.flatten(1).std(1); a.flatten().median(); a.flatten(2).norm(dim=-1); a.view(-1, K)[-3:]; hfa.entropy(a.flatten(0, 2))
a.flatten()[(a + b).flatten().topk(4).indices]; a.view(-1).kthvalue(a.numel() - 9).values; (a.flatten() > 0.1).sum()
torch.histc(a.detach(), 4, 0, 1); torch.distributions.Categorical(probs=a).entropy(); F.dropout(a, 0.1, False).sum(-2)
"""


def streamed_names(a, b):
    x = torch.arange(a.shape[-1] * 3, dtype=a.dtype, device=a.device).view(-1, 3).cos()
    return {"torch": torch, "F": F, "hfa": hfa, "a": a, "b": b, "x": x, "K": a.shape[-1]}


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
