"""Statistics of all of a map's cells together, by counting them a block at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..expression.cells import Cells
from ..expression.evaluation import evaluate
from ..reading.lazy import NeedsDenseError, composes
from ..reading.limits import is_small
from ..tensor import AttentionMap, unwrap

Function = Callable[..., Any]

_DIGIT = 1 << 16


def _blocks(a: Tensor) -> Iterator[Tensor]:
    node = unwrap(a.detach()).node  # type: ignore[arg-type]
    return (evaluate(node, cells).to(node.dtype) for _, cells in Cells.all(node.shape).row_blocks(node.device))


def _in_order(bits: Tensor) -> Tensor:
    """Turns the bits of floats into integers that sort in the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


def _kth_smallest(a: Tensor, k: int) -> Tensor:
    """Finds the k-th smallest cell without sorting.

    One pass counts the upper halves of the values' bits, and a second the lower halves of those that are left.
    """

    def digit(of: Callable[[Tensor], Tensor], rank: int) -> tuple[int, int]:
        keys = (_in_order(block.float().reshape(-1).view(torch.int32)) for block in _blocks(a))
        totals = torch.as_tensor(sum(of(each).bincount(minlength=_DIGIT) for each in keys)).cumsum(0)
        found = int((totals < rank).sum())
        return found, rank - (int(totals[found - 1]) if found else 0)

    upper, rank = digit(lambda keys: (keys >> 16) + _DIGIT // 2, k)
    upper -= _DIGIT // 2
    lower, _ = digit(lambda keys: keys[keys >> 16 == upper] & (_DIGIT - 1), rank)
    return _in_order(torch.tensor(upper * _DIGIT + lower, dtype=torch.int32)).view(torch.float32).to(a.device, a.dtype)


def _check_countable(a: Tensor) -> None:
    is_narrow_float = a.is_floating_point() and a.itemsize <= 4
    if not isinstance(a, AttentionMap) or not is_narrow_float or is_small(a.shape):
        raise NeedsDenseError


@composes("median")
def _median(function: Function, a: Tensor) -> Tensor:
    _check_countable(a)
    if (total := a.sum()).isnan() and a.isnan().any():
        return total
    value = _kth_smallest(a, (a.numel() + 1) // 2)
    if not a.requires_grad:
        return value
    is_median = a == value
    mean = torch.where(is_median, a, 0).float().sum() / is_median.sum()  # equal cells share the gradient
    return value + (mean - mean.detach()).to(a.dtype)


@composes("kthvalue")
def _kth_value(function: Function, a: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    _check_countable(a)
    if a.dim() != 1 or dim not in (0, -1) or not 1 <= k <= len(a) or a.isnan().any():
        raise NeedsDenseError
    index = (a.detach() - _kth_smallest(a, k)).nan_to_num(0).abs().argmin(0, keepdim=True)
    return torch.return_types.kthvalue((a[index], index) if keepdim else (a[index][0], index[0]))


@composes("histc")
def _histogram(function: Function, a: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    _check_countable(a)
    low, high = (min, max) if min != max else (float(a.detach().min()), float(a.detach().max()))
    # A block is small enough for its counts to be exact in floating point.
    return torch.as_tensor(sum(block.float().histc(bins, low, high).long() for block in _blocks(a))).to(a.dtype)
