"""A map of half precision has one value for each cell, however it is read, so thresholds find what eager's find."""

import itertools

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores.maps.expression import factors

from ..support import oracle
from ..support.twins import assert_same, twins

WIDENED = [
    "a",
    "a.float()",
    "a.double()",
    "a.to(torch.float32).mT.mT",
    "a * torch.ones(1)",
    "torch.where(a >= 0, a, torch.zeros(1))",
    "torch.cat([a, torch.zeros(a.shape)])[:2]",
    "a.float().clamp(min=0)",
    "torch.stack([a, a]).float().amax(0)",
]
# name: (a threshold for each row, the fewest cells at or above it, the fewest at or below it)
THRESHOLDS = {
    "amax": (lambda x: x.amax(-1, True), 1, 37),
    "max": (lambda x: x.max(-1, True).values, 1, 37),
    "amin": (lambda x: x.amin(-1, True), 37, 1),
    "topk": (lambda x: x.topk(5).values[..., 4:], 5, 33),
    "kthvalue": (lambda x: x.kthvalue(30, -1, True).values, 8, 30),
    "sort": (lambda x: x.sort().values[..., 9:10], 28, 10),
    "quantile": (lambda x: x.float().quantile(0.5, -1, True), 19, 19),
}


@pytest.fixture(params=[torch.bfloat16, torch.float16])
def a(request):
    return twins(request.param, causal=False)[0]


@pytest.mark.parametrize("expression", WIDENED)
def test_a_threshold_holds_whether_either_side_is_lazy_or_plain(a, expression, nothing_is_small):
    wide = eval(expression, {"torch": torch, "a": a})
    assert torch.equal(wide.dense().double(), a.dense().double())
    sources = a, a.dense().float(), wide
    for source, (threshold, above, below) in itertools.product(sources, THRESHOLDS.values()):
        bars = threshold(source)
        bars = (bars.dense() if isinstance(bars, hfa.AttentionMap) else bars).to(wide.dtype)
        for values, bar in ((wide, bars), (wide[..., -1, :], bars[..., -1, :])):
            assert (values >= bar).sum(-1).min() >= above and (values <= bar).sum(-1).min() >= below
            assert (values == bar).any(-1).all() and torch.isclose(values, bar).any(-1).all()


def test_a_maximum_over_heads_is_rounded_in_its_kernel_too(a, small_blocks):
    assert torch.equal(a.float().amax(1).dense(), a.dense().float().amax(1))


@pytest.mark.parametrize(
    "read", [hfa.entropy, lambda x: x.sum(-2), lambda x: x.mean(1).sum(-2), lambda x: x.mean(1).dense()]
)
def test_sums_and_readouts_of_a_cast_take_the_fp32_values_in_a_kernel(read, monkeypatch):
    q, k = (torch.randn(2, 2, 4, 37, 16) * 16).round() / 16  # exact in bf16
    expected = read(hfa.attention(q, k, k)[1])
    lazy = hfa.attention(q.bfloat16(), k.bfloat16(), k.bfloat16())[1].float()[:, :, :]
    assert_same(read(lazy[:, :, -1:]), read(hfa.attention(q, k, k)[1][:, :, -1:]))
    monkeypatch.setattr("hf_attn_scores.spec.BLOCK_CELLS", 1500)
    monkeypatch.setattr(factors.Factors, "recipe", None)
    assert_same(read(lazy), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_map_is_never_above_its_own_maximum(dtype):
    a = hfa.attention(*torch.randn(3, 2, 4, 40, 16, dtype=dtype), causal=True)[1]
    top, dense = a.amax(-1, keepdim=True), a.dense()
    for expression in (lambda a: a - top, lambda a: top - a, lambda a: a / top, lambda a: torch.threshold(a, 0.125, 0)):
        assert torch.equal(expression(a).dense(), expression(dense))


@pytest.mark.parametrize("sink", [0.0, -4.0])
@pytest.mark.parametrize("read", [hfa.sink_mass, hfa.entropy, lambda a: a[:, 1:].sum(-2)[..., :50]])
def test_a_read_s_gradients_are_as_exact_as_torch_s_when_the_sinks_learn(read, sink):
    torch.manual_seed(0)
    inputs = *torch.randn(2, 1, 4, 200, 64).bfloat16(), sink + torch.arange(4).bfloat16() / 4

    def gradients(attend, dtype):
        q, k, sinks = leaves = [each.to(dtype, copy=True).requires_grad_() for each in inputs]
        return torch.autograd.grad(read(attend(q, k, k, causal=True, sinks=sinks)[1]).sum(), leaves)

    ways = (hfa.attention, torch.bfloat16), (oracle.attention, torch.bfloat16), (oracle.attention, torch.float64)
    for ours, plain, exact in zip(*(gradients(*way) for way in ways)):
        assert (ours - exact).norm() <= 2 * (plain - exact).norm()
