"""One suite against float64, for every build of the kernel and for the reference."""

import functools
import importlib
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_attn_scores as hfa
from hf_attn_scores.maps.tensor import in_fp32
from hf_attn_scores.spec import Edits, Logits

from ..support import oracle
from ..support.oracle import Problem, assert_close, converted, problems
from ..support.shares import examples
from . import properties
from .properties import gradients


@examples(150)
@given(problem=problems)
def test_output_and_probabilities(backend, problem):
    properties.check_output_and_probabilities(backend, problem)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@examples(40)
@given(problem=problems)
def test_half_precision_errs_at_most_twice_as_much_as_torch(backend, dtype, problem):
    properties.check_half_precision_errs_at_most_twice_as_much_as_torch(backend, dtype, problem)


@examples(80)
@given(problem=problems, count=st.integers(1, 40))
def test_readouts(backend, problem, count):
    properties.check_readouts(backend, problem, count)


@examples(80)
@given(problem=problems, with_map=st.booleans())
def test_gradients(backend, problem, with_map):
    properties.check_gradients(backend, problem, with_map)


def random_edits(problem):
    """One to three, which steer some keys and hide others. Any axis may broadcast."""
    generator = torch.Generator().manual_seed(problem.seed)
    count, *is_whole = (int(torch.randint(3, (), generator=generator)) for _ in range(5))
    sizes = problem.batch, problem.kv_heads * problem.group, problem.queries, problem.batch
    *rows, batch = (size if whole else 1 for size, whole in zip(sizes, is_whole))
    bias = torch.randn(batch, 1, count + 1, problem.keys, generator=generator)
    bias = bias.masked_fill(bias < -1, -torch.inf).masked_fill(bias.abs() < 0.3, 0)
    return torch.rand(*rows, count + 1, generator=generator) < 0.6, bias


def edited(rows, added, **inputs):
    function = importlib.import_module("hf_attn_scores.attention.function")
    with mock.patch.object(function, "Logits", functools.partial(Logits, edits=Edits(rows, added))):
        return hfa.attention(**inputs)


def with_edits_in_the_mask(rows, added, mask, **inputs):
    dense = torch.where(rows[..., None], added[:, :, None], 0).sum(-2)
    if mask is not None:
        dense = dense.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else dense + mask
    return oracle.attention(**inputs, mask=dense)


@examples(60)
@given(problem=problems)
def test_edits_equal_the_same_bias_in_a_dense_mask(backend, problem):
    rows, added = random_edits(problem)
    inputs = {**problem.inputs(), "rows": rows, "added": added}
    out, a = edited(**inputs, backend=backend)
    expected_out, p = with_edits_in_the_mask(**converted(inputs, torch.float64))
    assert_close(out, expected_out)
    assert_close(a, p)
    assert (a.dense()[p == 0] == 0).all()
    assert_close(hfa.entropy(a), oracle.entropy(p))
    assert_close(a.sum(-2), p.sum(-2))
    assert_close(a.topk(1).values, p.topk(1).values)
    assert_close(a[:, -1:, 1::2, ::3].amax(-1), p[:, -1:, 1::2, ::3].amax(-1))
    ours = gradients(edited, {**converted(inputs, requires_grad=True), "backend": backend}, problem.seed % 2)
    exact = gradients(with_edits_in_the_mask, converted(inputs, torch.float64, requires_grad=True), problem.seed % 2)
    scale = (problem.queries * problem.group * problem.value_size / 64) ** 0.5
    for actual, expected in zip(ours, exact, strict=True):
        assert_close(actual, expected, 1e-5 * max(1, scale))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_edits_err_at_most_twice_as_much_as_torch(backend, dtype):
    problem = Problem(queries=111, keys=111, size=64, seed=3)
    inputs, (rows, added) = converted(problem.inputs(dtype), requires_grad=True), random_edits(problem)
    inputs |= {"rows": rows, "added": added.requires_grad_()}
    ours = gradients(edited, {**inputs, "backend": backend}, False)
    plain = gradients(with_edits_in_the_mask, inputs, False)
    exact = gradients(with_edits_in_the_mask, converted(inputs, torch.float64, requires_grad=True), False)
    for actual, theirs, truth in zip(ours, plain, exact, strict=True):
        assert (actual - truth).abs().max() <= 2 * (theirs - truth).abs().max()


@examples(25)
@given(problem=problems)
def test_the_gradient_with_respect_to_the_map(backend, problem):
    inputs = problem.inputs()
    ours = hfa.attention(**converted(inputs, requires_grad=True), backend=backend)
    exact = oracle.attention(**converted(inputs, torch.float64, requires_grad=True))
    (lazy,), (dense,) = (torch.autograd.grad(out.sin().sum(), a) for out, a in (ours, exact))
    assert isinstance(lazy, hfa.AttentionMap)
    assert_close(lazy, dense, 1e-5 * max(1, problem.value_size**0.5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gradients_err_at_most_twice_as_much_as_torch(backend, dtype):
    properties.check_half_precision_gradients_err_at_most_twice_as_much_as_torch(backend, dtype)


@examples(60)
@given(problem=problems, dropout=st.sampled_from([0, 0, 0.25]))
def test_bf16_products_differ_from_fp32_ones_only_by_rounding_the_weights(backend, problem, dropout):
    properties.check_bf16_products_differ_from_fp32_ones_only_by_rounding_the_weights(backend, problem, dropout)


@examples(25)
@given(problem=problems)
def test_dropout_drops_the_same_cells_forwards_and_backwards(backend, problem):
    properties.check_dropout_drops_the_same_cells_forwards_and_backwards(backend, problem)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_query_stays_in_its_own_row(backend, queries, poison):
    properties.check_a_bad_query_stays_in_its_own_row(backend, queries, poison)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_under_padding_changes_no_gradient(backend, dtype):
    properties.check_nan_under_padding_changes_no_gradient(backend, dtype)


@pytest.mark.parametrize("queries", [1, 70])
def test_nan_under_padding_is_never_read(backend, queries):
    properties.check_nan_under_padding_is_never_read(backend, queries)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("scale", [0.3, 3e4, -7e7])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_rows_of_huge_logits_still_sum_to_one(backend, queries, scale, dtype, tolerance):
    inputs = Problem(queries=queries, keys=200, scale=scale).inputs(dtype)
    inputs |= {name: (inputs[name] * 40).round() for name in "qk"}  # so that their products are exact
    out, a = hfa.attention(**inputs, backend=backend)
    p = in_fp32(a).dense()
    assert_close(p.sum(-1), torch.ones(a.shape[:3]), tolerance)
    assert_close(a.float().sum(-2), p.sum(-2))
    assert_close(out, p @ inputs["v"].float().repeat_interleave(2, 1), tolerance)
