"""torch's own samples for each of its operators, with maps in place of their matrices."""

import itertools
import os
import random
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import hf_attn_scores as hfa
from hf_attn_scores.maps.operations import dispatch
from hf_attn_scores.maps.reading.lazy import Lazy
from hf_attn_scores.maps.tensor import wrap

SAMPLES = int(os.environ.get("HF_ATTN_SCORES_TEST_OP_SAMPLES", 3))
DENSE_OPERATORS = Path(__file__).with_name("fixtures") / "dense_operators.txt"
# Their results are uninitialised or sparse, or they need a GPU or a storage.
UNFIT = ("empty", "new_empty", "resize", "sparse", "to_sparse", "jiterator", "as_strided")


def is_matrix(tensor):
    return tensor.dim() >= 2 and tensor.dtype == torch.float64 and tensor.layout == torch.strided


def as_map(tensor):
    return wrap(Lazy.of_tensor(tensor, (tensor.dim() - 2, tensor.dim() - 1), copy=True))


def plain(tensor):
    return tensor.dense() if isinstance(tensor, hfa.AttentionMap) else tensor


def outcome(function, sample, convert):
    """The results, the inputs afterwards, and the gradient of a weighted sum of the results."""
    leaves = []

    def prepare(tensor):
        if tensor.requires_grad:
            leaves.append(tensor := tensor.detach().requires_grad_())
        return convert(tensor) if is_matrix(tensor) else tensor.clone()

    first, args, kwargs = inputs = tree_map_only(torch.Tensor, prepare, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    with mock.patch.object(dispatch, "_call_dense", wraps=dispatch._call_dense) as going_dense:
        results = function(first, *args, **kwargs)
    results, inputs = tree_map_only(torch.Tensor, plain, (results, inputs))
    results = sample.output_process_fn_grad(results) if leaves else results
    floats = [each for each in tree_leaves(results) if getattr(each, "requires_grad", False) and not each.is_complex()]
    loss = sum((each * torch.arange(each.numel()).cos().view(each.shape)).sum() for each in floats)
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True) if floats and leaves else ()
    tensors = [each for each in tree_leaves(inputs) if isinstance(each, torch.Tensor)]
    return (tree_leaves(results), tensors, gradients), going_dense.called


def comparisons(op, requires_grad):
    """For each sample that torch itself takes, whether it went dense."""
    torch.manual_seed(0)
    samples = itertools.islice(op.sample_inputs_func(op, "cpu", torch.float64, requires_grad), 8 * SAMPLES)
    samples = [s for s in samples if any(torch.is_tensor(t) and is_matrix(t) for t in tree_leaves((s.input, s.args)))]
    for sample in random.Random(0).sample(samples, min(SAMPLES, len(samples))):
        for function in filter(None, (op.op, op.inplace_variant)):
            try:
                expected, _ = outcome(function, sample, lambda t: t.clone(memory_format=torch.contiguous_format))
            except (RuntimeError, TypeError):
                continue
            actual, went_dense = outcome(function, sample, as_map)
            torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{text}\n{sample}")  # noqa: B023
            if function is op.op:
                yield went_dense


@pytest.mark.usefixtures("nothing_is_small")
def test_values_and_gradients_equal_the_dense_twin_s_and_no_more_operators_go_dense():
    faults, lazy, dense = {}, set(), set()
    for op in op_db:
        if op.full_name.startswith(UNFIT) or torch.float64 not in op.supported_dtypes("cpu"):
            continue
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if verdicts := list(comparisons(op, op.supports_autograd)):
                    (dense if all(verdicts) else lazy).add(op.full_name)
                # More decompositions serve with no gradient. An embedding's `max_norm` then writes, which is refused.
                if op.full_name in dense and op.supports_autograd and "embedding" not in op.full_name:
                    list(comparisons(op, requires_grad=False))
        except Exception as error:
            faults[op.full_name] = f"{type(error).__name__}: {error}"[:300]
    print(*(f"{name}: {fault}" for name, fault in faults.items()), sep="\n")
    assert not list(faults)
    assert not dense - set(DENSE_OPERATORS.read_text().split())
    assert len(lazy) >= 375, f"{len(dense)} of {len(dense | lazy)} operators go dense"
