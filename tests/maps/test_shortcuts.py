"""The quick ways to read a map give what the general way gives: eager's values, views and gradients."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.backends import matrix_units
from hf_attn_scores.backends.cpu import CpuBackend
from hf_attn_scores.maps.tensor import in_fp32, unwrap

from ..support import oracle
from ..support.models import assert_same_maps, batch, generate, pair, small
from ..support.oracle import Problem, assert_close, converted, problems
from ..support.shares import examples

FORMULAS = [
    "(a + 1).log().add(2).sum(-1)",
    "(a * (a + 1e-3).log()).sum(-2)",
    "(0.3 - a).amax(-1)",
    "(a - a.mean(1, keepdim=True)).abs().amin(-2)",
    "(a.flip(-1) + a).square().mean(-1)",
    "(a / (a.sum(-1, keepdim=True) + 1)).logsumexp(-1)",
    "(a * torch.arange(a.shape[-1])).cos().mean(-1)",
    "(a[..., 1::2, 3:] + 1).sqrt().mean(-2)",
    "torch.cat([a, a.flip(-2)], 1).exp().mean(-1)",
    "a.amax(1).sum(-2)",
    "a.mean(1).square().sum(-1)",
    "a[:, 1:].sum(1).amax(-1)",
]


@examples(25)
@given(problem=problems)
def test_formulas_skip_what_the_mask_hides(backend, small_blocks, problem):
    problem.queries, problem.keys, problem.size = max(2, min(problem.queries, 31)), max(4, min(problem.keys, 40)), 8
    problem.group = 3
    inputs = problem.inputs()
    a, p = hfa.attention(**inputs, backend=backend)[1], oracle.attention(**converted(inputs, torch.float64))[1]
    for formula in FORMULAS[problem.seed % 3 :: 3]:
        assert_close(*(eval(formula, {"torch": torch, "a": each}) for each in (a, p)), 1e-4)


def test_a_causal_formula_computes_little_more_than_half_the_cells(monkeypatch):
    cells, block = [], CpuBackend.block
    monkeypatch.setattr(CpuBackend, "block", lambda *args: cells.append((out := block(*args)).numel()) or out)
    a = hfa.attention(*torch.randn(3, 1, 8, 2048, 8), causal=True)[1]
    for dim in (-1, -2):
        cells.clear()
        (a * (a + 1e-9).log()).sum(dim)
        assert a.numel() / 2 < sum(cells) < 0.6 * a.numel()


@examples(40)
@given(problem=problems)
def test_the_kernel_over_heads(backend, problem):
    if not hasattr(kernel := backends.BACKENDS[backend], "over_heads"):
        pytest.skip("it reduces blocks in torch")
    inputs = problem.inputs()
    factors = unwrap(hfa.attention(**inputs, backend=backend)[1]).node
    p = oracle.attention(**converted(inputs, torch.float64))[1]
    assert_close(kernel.over_heads(factors.logits, factors.normalizer, True), p.amax(1, True))
    assert_close(kernel.over_heads(factors.logits, factors.normalizer, False), p.sum(1, True))


LOSSES = {
    "entropy": (hfa.entropy, oracle.entropy),
    "varentropy": (hfa.varentropy, oracle.varentropy),
    "mass": (lambda a: a.sum(-1),) * 2,
    "columns": (lambda a: a.sum(-2),) * 2,
    "spans": (
        lambda a: hfa.span_mass(a, [(0, 1), (1, a.shape[-1])]),
        lambda p: torch.stack([p[..., 0], p[..., 1:].sum(-1)], -1),
    ),
    "a formula": (lambda a: (a * (a + 0.1).log()).sum(-1),) * 2,
}


@pytest.mark.parametrize("loss", LOSSES)
@examples(12)
@given(problem=problems, is_sliced=st.booleans())
def test_gradients_of_readouts_alone(backend, loss, problem, is_sliced):
    problem.keys, problem.size = max(problem.keys, 2), min(problem.size, 100)

    def gradients(attention, readout, dtype):
        inputs = converted(problem.inputs(), dtype, requires_grad=True)
        a = attention(**inputs)[1]
        result = readout(a[:, -1:, :, 1:] if is_sliced else a)
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
        leaves = [each for name, each in inputs.items() if name != "v" and getattr(each, "requires_grad", False)]
        return torch.autograd.grad((result * weights).sum(), leaves)

    ours = gradients(lambda **inputs: hfa.attention(**inputs, backend=backend), LOSSES[loss][0], torch.float32)
    for actual, expected in zip(ours, gradients(oracle.attention, LOSSES[loss][1], torch.float64), strict=True):
        assert_close(
            actual, expected, 1e-5 * max(1, float(expected.abs().max()), (problem.queries * problem.group) ** 0.5 / 4)
        )


@pytest.mark.parametrize("loss", ["entropy", "varentropy", "columns", "spans"])
def test_a_readout_s_gradient_is_one_pass_of_the_backward_kernel(monkeypatch, loss):
    passes, backward = [], CpuBackend.backward
    monkeypatch.setattr(CpuBackend, "backward", lambda *args: passes.append(1) or backward(*args))
    monkeypatch.setattr(backends.REFERENCE, "block", None)
    a = hfa.attention(**converted(Problem().inputs(), requires_grad=True))[1]
    LOSSES[loss][0](a).square().sum().backward()
    assert len(passes) == 1


def test_a_stitched_map_makes_no_block_of_its_prompt(monkeypatch):
    ours, eager = (
        hfa.stitch(generate(small("llama", each), batch(40, padding=0), 5))[1] for each in ("flash_scores", "eager")
    )
    rows, block = [], CpuBackend.block
    monkeypatch.setattr(CpuBackend, "block", lambda *args: rows.append(args[1].shape[2]) or block(*args))
    spans = [(0, 9), (30, 42), (43, 44)]
    for read in (
        *(hfa.entropy, hfa.varentropy, lambda a: a.sum(-2), lambda a: a.amax(-2), lambda a: a.topk(3).values),
        *(lambda a: hfa.span_mass(a, spans), lambda a: hfa.pool(a, 22, "max"), lambda a: torch.ones(1, 44) @ a),
    ):
        assert_close(read(ours), read(eager))
    assert set(rows) == {1}


@pytest.mark.parametrize("tokens", [5, 200, 300])  # a copy of the whole map, of a head, and of a row
@pytest.mark.parametrize("requires_grad", [False, True])
def test_integers_pick_eager_s_cells_and_views(tokens, requires_grad):
    q = torch.randn(2, 3, tokens, 8, requires_grad=requires_grad)
    a = hfa.attention(q, q, q)[1]
    for each in (both := (a.clone(), a.dense().clone())):
        head = each[1][-1]
        head[2][1] = 7
        assert each[1, 2, 2, 1] == 7 and head.stride() == (tokens, 1) and head.storage_offset() == 5 * tokens**2
        each[:, :, 3] *= 2
        head[-1].mul_(3)
        each[1, :, :, 0].add_(1)
        each[0].unsqueeze_(0)
        assert each[0].dim() == 3
    for index in ((0, 0, 0), (1, 2, 2), (1, 2, 3), (1, -1, -1), (-1, 1, 4, 0)):
        assert_close(both[0][index], both[1][index])
    assert_close(*both)
    with pytest.raises(IndexError, match="out of bounds"):
        a[0][3]


def test_a_loop_over_cells_makes_one_block_and_keeps_no_map_alive(monkeypatch):
    blocks, block = [], CpuBackend.block
    monkeypatch.setattr(CpuBackend, "block", lambda *args: blocks.append(1) or block(*args))
    a = hfa.attention(*torch.randn(3, 1, 4, 6, 8))[1]
    cells = [[[float(a[0][h][i][j]) for j in range(6)] for i in range(6)] for h in range(4)]
    assert len(blocks) == 1 and [cells] == a.tolist()
    node = weakref.ref(unwrap(a).node)
    gc.disable()
    try:
        del a
        assert node() is None
    finally:
        gc.enable()


def test_a_repeated_decoding_call_is_right_and_notices_changed_inputs():
    for window in (None, None, 7, 7):
        q, k, v = torch.randn(2, 6, 1, 8), *torch.randn(2, 2, 2, 50, 8)
        for ours, exact in zip(
            *(each(q, k, v, causal=True, window=window) for each in (hfa.attention, oracle.attention))
        ):
            assert_close(ours, exact)
    a = hfa.attention(q, k, v, causal=True)[1]
    k.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        a.dense()


def test_matrix_units_take_the_forward_pass_of_long_plain_calls(monkeypatch):
    monkeypatch.setattr(matrix_units, "_dtypes", lambda: {torch.bfloat16})
    inputs = Problem(queries=200, keys=200, sinks=True).inputs(torch.bfloat16)
    out, a = hfa.attention(**inputs)
    exact = oracle.attention(**converted(inputs, torch.float64))
    assert a.backend == "torch"
    # In half precision torch takes a quick exponential, whose error is still a hundredth of bf16's rounding.
    assert_close(in_fp32(a), exact[1], 1e-4)
    assert_close(out, exact[0], 2e-2)
    for others in (converted(inputs, torch.float32), {**inputs, "window": 9}, Problem().inputs(torch.bfloat16)):
        assert hfa.attention(**others)[1].backend == "cpu"


@torch.no_grad()
@pytest.mark.parametrize("kind", ["llama", "bert"])
@pytest.mark.parametrize(("padding", "side"), [(0, "left"), (50, "left"), (50, "right")])
def test_matrix_units_take_a_model_s_padded_batches(monkeypatch, kind, padding, side):
    monkeypatch.setattr(matrix_units, "_dtypes", lambda: {torch.float32})
    inputs = batch(200, padding, side)
    ours, eager = (model(**inputs, output_attentions=True) for model in pair(kind))
    real = inputs["attention_mask"].bool()
    assert {each.backend for each in ours.attentions} == {"torch"}
    assert_same_maps(ours.attentions, eager.attentions, real)
    assert_close(ours.logits[real], eager.logits[real])
