"""Helpers with which rules inspect their arguments, and the two stand-ins on which torch works out a result."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...spec import compute_dtype
from ..expression.nodes import is_half
from ..memory.layouts import new_layout
from ..reading.lazy import Lazy, NeedsDenseError
from ..tensor import AttentionMap, as_held, in_fp32, layout_of, unwrap


def lazy_of(operand: Any) -> Lazy:
    """Unwraps a map whose query axis and key axis are dimensions of their own. Anything else needs dense values."""
    if not isinstance(operand, AttentionMap) or (lazy := unwrap(operand)).merged is not None:
        raise NeedsDenseError
    return lazy


def stand_in(operand: Any) -> Any:
    """A meta tensor of an operand's shape, on which torch works out shapes, strides and errors."""
    if isinstance(operand, Lazy):
        return new_layout(operand.outer_shape, operand.node.dtype)
    if isinstance(operand, AttentionMap):
        return layout_of(operand)
    if isinstance(operand, Tensor):
        return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype, device="meta")
    return operand


def sample(operand: Any) -> Any:
    """One cell with an operand's dtype, device and number of dimensions, on which torch works out dtypes."""
    operand = as_held(operand) if isinstance(operand, AttentionMap) else operand
    if isinstance(operand, Lazy):
        return torch.ones((1,) * operand.ndim, dtype=operand.node.dtype, device=operand.node.device)
    return operand.new_ones((1,) * operand.dim()) if isinstance(operand, Tensor) else operand


def widened(operand: Tensor, dtype: torch.dtype) -> Tensor:
    """`operand` in the dtype in which a result of `dtype` is worked out. A map is not rounded on the way."""
    return (in_fp32(operand) if is_half(operand.dtype) else operand).to(compute_dtype(dtype))


def is_merged(operand: Any) -> bool:
    return isinstance(operand, AttentionMap) and as_held(operand).merged is not None
