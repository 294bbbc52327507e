"""Helpers with which composites inspect their arguments and bring them to one form."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...spec import compute_dtype
from ..expression.nodes import is_half
from ..memory.layouts import new_layout
from ..reading.lazy import Lazy, NeedsDenseError
from ..tensor import AttentionMap, in_fp32, unwrap, wrap


def lazy_of(operand: Any) -> Lazy:
    """Unwraps a map whose query axis and key axis are dimensions of their own. Anything else needs dense values."""
    if not isinstance(operand, AttentionMap) or (lazy := unwrap(operand)).merged is not None:
        raise NeedsDenseError
    return lazy


def stand_in(tensor: Tensor) -> Tensor:
    """A contiguous tensor of this shape and dtype with no values. torch works out shapes and errors on it."""
    return new_layout(tensor.shape, tensor.dtype)


def widened(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """`operand` in the dtype in which a result of `dtype` is worked out. A map is not rounded on the way."""
    return (in_fp32(operand) if is_half(operand.dtype) else operand).to(compute_dtype(dtype))


def is_merged(operand: Any) -> bool:
    return isinstance(operand, AttentionMap) and operand._held.merged is not None


def unmerged(attention: AttentionMap) -> tuple[AttentionMap, list[range]]:
    """A merged map in the shape that it is held in, and which dimensions of that make up each of its own."""
    lazy, groups, end = unwrap(attention), [], 0
    for size in lazy.outer_shape:
        start, end = end, end + 1
        while end < lazy.ndim and math.prod(lazy.shape[start:end]) < size:
            end += 1
        groups.append(range(start, end))
    if end != lazy.ndim or tuple(math.prod(lazy.shape[dim] for dim in group) for group in groups) != lazy.outer_shape:
        raise NeedsDenseError
    return wrap(lazy.unmerged()), groups


def alike(operands: Sequence[Any]) -> tuple[list[Any], tuple[int, ...] | None]:
    """Unmerges the operands of an elementwise call, and gives the shape that its result must then take."""
    model = next(filter(is_merged, operands), None)
    if model is None:
        return list(operands), None
    inner, groups = unmerged(model)

    def split(operand: Tensor) -> Tensor:
        sizes = (1,) * (model.dim() - operand.dim()) + tuple(operand.shape)
        if len(sizes) > model.dim() or any(size not in (1, own) for size, own in zip(sizes, model.shape)):
            raise NeedsDenseError
        result = operand.reshape([1 if size == 1 else inner.shape[d] for size, g in zip(sizes, groups) for d in g])
        if is_merged(result):
            raise NeedsDenseError
        return result

    return [split(each) if isinstance(each, Tensor) and each.dim() else each for each in operands], tuple(model.shape)
