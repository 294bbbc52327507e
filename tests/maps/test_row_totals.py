"""Row sums and maxima come from the forward pass, and scaled maps stay in the kernels. Both agree with the cells."""

import copy
import random

import pytest
import torch
from hypothesis import given

import hf_attn_scores as hfa
from hf_attn_scores.backends.cpu import abi
from hf_attn_scores.maps.tensor import in_fp32

from ..support import oracle
from ..support.models import batch, generate, small
from ..support.oracle import Problem, assert_close, converted, problems
from ..support.shares import examples
from ..support.twins import assert_same, twins

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOTALS = [
    "a.max()",
    "torch.max(a.float())",
    "a.amax(-1)",
    "a.amax((0, 2, 3))",
    "a.sum(-1)",
    "a.sum()",
    "a.mean(-1, keepdim=True)",
    "a.mT.sum(-2)",
    "a.mT.amax(-2)",
    "a[1, 1:, 3::2].amax(-1)",
    "a[:, [3, 0, 0], -1:].sum(-1)",
    "torch.stack([a, a.flip(1)]).amax(-1)",
    "torch.cat([a, a.flip(2)], 2).mean(1).sum(-1)",
    "(a / a.sum(-1, keepdim=True)).amax(-1)",
    "(2 * a).sum(-1)",
    "hfa.sink_mass(a)",
]


@pytest.fixture
def passes(monkeypatch):
    """The names of the kernels that have multiplied queries by keys."""
    names, run = [], abi.Call.run

    def counted(call, library, name):
        if call._operands["q"][1].numel():
            names.append(name.removeprefix("hfa_"))
        run(call, library, name)

    monkeypatch.setattr(abi.Call, "run", counted)
    return names


def run(expression, a, **names):
    return eval(expression, {"torch": torch, "hfa": hfa, "a": a, **names})


def assert_maxima_are_cells(a):
    for each in (a, in_fp32(a)):
        assert (each == each.max()).any() and (each == each.amax(-1, keepdim=True)).any(-1).all()


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("expression", TOTALS)
def test_totals_of_whole_rows_take_no_pass(passes, expression, requires_grad):
    a, p, _ = twins(requires_grad=requires_grad, sinks=True, window=9)
    passes.clear()
    assert_same(run(expression, a), run(expression, p))
    assert not passes


@examples(30)
@given(problem=problems)
def test_totals_agree_with_the_cells(backend, problem):
    inputs = problem.inputs(DTYPES[problem.seed % 3])
    a = hfa.attention(**inputs, backend=backend)[1]
    p = oracle.attention(**converted(inputs, torch.float64))[1]
    for part in ((...,), (-1, slice(-1, None)), (..., slice(-1, None), slice(None)), (..., slice(-20, None))):
        assert_close(in_fp32(a)[part].amax(-1), p[part].amax(-1))
        assert_close(in_fp32(a)[part].sum(-1), p[part].sum(-1))
        assert_maxima_are_cells(a[part])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])  # planned calls, and sinks with a window
def test_a_model_s_prompt_and_steps_have_their_totals(passes, kind, dtype):
    steps = generate(small(kind, "flash_scores").to(dtype), batch(40), 12).attentions
    maps = [layers[-1] for layers in steps]
    passes.clear()
    totals = [(in_fp32(a).amax(-1), in_fp32(a).sum(-1)) for a in maps]
    assert not passes
    for a, (peaks, sums) in zip(maps, totals):
        assert_close(peaks, in_fp32(a).dense().amax(-1))
        assert_close(sums, in_fp32(a).dense().sum(-1))
        assert_maxima_are_cells(a)


def test_an_edited_map_has_the_totals_of_its_own_cells():
    model = small("llama", "flash_scores")
    with hfa.edit(model, keys=[0, 3]), torch.no_grad():
        a = model(**batch(40, padding=0), output_attentions=True).attentions[0]
    assert not a[..., 3].any()
    assert_close(a.sum(-1), a.dense().sum(-1))
    assert_maxima_are_cells(a)


def test_totals_follow_writes_and_no_write_reaches_them():
    a, p, _ = twins()
    a.amax(-1).zero_(), a.sum(-1).zero_(), hfa.max_logit(a).zero_()
    assert_same((a.amax(-1), a.sum(-1)), (p.amax(-1), p.sum(-1)))
    for each in (a, p):
        each[..., 0] = 0
        each[0, 0, 5].mul_(3)
    assert_same((a.amax(-1), a.sum(-1), a.max()), (p.amax(-1), p.sum(-1), p.max()))


def test_totals_of_rows_that_are_masked_or_not_numbers(backend):
    inputs = Problem(mask="rows", causal=False).inputs()
    inputs["mask"][:3, 0] = torch.tensor([False, True, True])
    inputs["q"][0, 0, 1, 0], inputs["q"][0, 1, 2, 0] = torch.nan, torch.inf
    a, p = hfa.attention(**inputs, backend=backend)[1], oracle.attention(**inputs)[1]
    assert p[0, 0, 1].isnan().all() and not p[:, :, 0].any()
    for expression in ("a.amax(-1)", "a.sum(-1)", "a.max()", "(a / a.sum(-1, keepdim=True)).sum(-2)"):
        assert_same(run(expression, a), run(expression, p))


def test_a_map_with_no_peaks_takes_a_pass_and_a_file_holds_none(passes, tmp_path):
    inputs = Problem(queries=100, keys=100).inputs()
    a, p = hfa.attention(**inputs)[1], oracle.attention(**inputs)[1]
    hfa.save(a, tmp_path / "map")
    for other in (hfa.load(tmp_path / "map"), hfa.attention(**inputs, backend="torch")[1]):
        passes.clear()
        assert_same((other.amax(-1), other.sum(-1), other.sum(-1)), (p.amax(-1), p.sum(-1), p.sum(-1)))
        assert passes == ["spans", "forward"]
        assert_maxima_are_cells(other)
    assert torch.equal(copy.deepcopy(a).amax(-1), a.amax(-1))
    hfa.save(a[..., 50:], tmp_path / "slice")
    peak = hfa.max_logit(a)[0, 0, -1].numpy().tobytes()
    assert peak not in (tmp_path / "slice").read_bytes() + (tmp_path / "map").read_bytes()


SOURCES = [
    "a",
    "a[..., 1:]",
    "a.mT",
    "a.mean(1, True)",
    "a.flip(1, 2)",
    "torch.cat([a, a[..., 2:, :]], 2)",
    "a.float()",
]
SCALINGS = [
    "a / (a.sum(-1, keepdim=True) + 0.01)",
    "a / (a.sum(-2, keepdim=True) + 0.01)",
    "rows * a",
    "a * columns",
    "torch.div(a, 3)",
    "a.mul(rows - 1)",
    "(columns - 1) * a",
    "a * (rows > 1)",
    "a * heads",
    "a / rows * columns",
    "rows / (a + 1)",
    "a * (rows * columns)",
    "a * rows.where(rows > 0.6, torch.inf)",
    "a / columns.where(columns > 0.6, 0)",
    "a.div(1e-2, rounding_mode='floor') * 0",
]
READS = [
    "a.sum(-1)",
    "a.mean(-2)",
    "a.amax(-1)",
    "a.amax(-2)",
    "a.topk(3).values",
    "a[-1:, :, 1:, ::2].sum(-1)",
    "a.mean(1).sum(-2)",
    "a @ torch.ones(a.shape[-1], dtype=a.dtype)",
    "torch.ones(a.shape[-2], dtype=a.dtype) @ a",
    "hfa.span_mass(a, [(0, 4), (2, 20)])",
    "hfa.entropy(a.abs() if signed else a)",
]


def scaled(a, source, scaling):
    """The scaled map, and the factors that it may have used."""
    a, generator = run(source, a), torch.Generator().manual_seed(0)
    shapes = {"rows": (*a.shape[:-1], 1), "columns": (a.shape[1], 1, a.shape[-1]), "heads": (a.shape[1], 1, 1)}
    names = {name: (torch.rand(shape, generator=generator) + 0.5).to(a.dtype) for name, shape in shapes.items()}
    names = {name: each.requires_grad_() for name, each in names.items()}
    return run(scaling, a, **names), list(names.values())


@examples(150)
@given(problem=problems)
def test_a_scaled_map_reads_as_its_dense_twin(problem):
    choose = random.Random(problem.seed).choice
    source, scaling, read = choose(SOURCES), choose(SCALINGS), choose(READS)
    problem.queries, problem.keys, problem.size = choose([21, 40, 70]), choose([21, 33, 100]), 8
    are_inputs_tracked = choose([False, True])

    def results(attention, dtype):
        inputs = converted(problem.inputs(), dtype, are_inputs_tracked)
        a, leaves = scaled(attention(**inputs)[1], source.replace(".float()", f".to({dtype})"), scaling)
        with torch.no_grad():
            untracked = run(read, a, signed="- 1" in scaling)
        result = run(read, a, signed="- 1" in scaling)
        if "where" in scaling or "floor" in scaling or "entropy" in read or not result.requires_grad:
            return untracked, result  # infinite slopes, or ties among zeros
        leaves += [inputs["q"], inputs["k"]] if are_inputs_tracked else []
        loss = (result * torch.randn(result.shape, generator=torch.Generator().manual_seed(0))).sum()
        return untracked, result, *torch.autograd.grad(loss, leaves, materialize_grads=True)

    ours, exact = results(hfa.attention, torch.float32), results(oracle.attention, torch.float64)
    for actual, expected in zip(ours, exact, strict=True):
        assert_same(actual.double(), expected, 1e-5 * max(1, float(expected.detach().nan_to_num(0, 0, 0).abs().max())))


@pytest.mark.parametrize("factor", [0.5, 2])
def test_a_scaled_row_with_an_infinite_cell_has_its_formula_s_entropy(factor):
    a, p, _ = twins()
    assert hfa.entropy(p / 0 * factor).isneginf().any()
    assert_same(hfa.entropy(a / 0 * factor), hfa.entropy(p / 0 * factor))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scaling", SCALINGS[:10])
def test_a_scaled_map_s_maxima_are_its_cells(dtype, scaling):
    with torch.no_grad():
        a = scaled(twins(dtype, sinks=True)[0], "a", scaling)[0]
        for dim in (-1, -2):
            assert torch.equal(a.amax(dim), a.dense().amax(dim))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("expression", "kernels"),
    [
        ("(a / a.sum(-1, keepdim=True)).sum(-2)", ["columns"]),
        ("(a / a.sum(-1, keepdim=True)).mean(1).mean(-2)", ["columns"]),
        ("(a / a.sum(-1, keepdim=True)).topk(2)", ["top_k"]),
        ("(a / a.sum(-2, keepdim=True)).sum(-1)", ["columns", "forward"]),
        ("a.div_(a.sum(-1, keepdim=True)).sum(-2)", ["columns"]),
        ("hfa.pool(a * 2, 4)", ["spans"]),
        ("(a * torch.arange(1, 38)).amax(-2)", ["columns"]),
        ("(a * torch.arange(37)).sum(-1)", ["forward"]),
        ("hfa.entropy(a / a.amax(-1, keepdim=True))", ["forward"]),
    ],
)
def test_a_scaled_map_stays_in_the_kernels(passes, expression, kernels, dtype):
    a = twins(dtype, sinks=True)[0]
    passes.clear()
    run(expression, a)
    assert passes == kernels
