"""Order statistics: top k, medians, quantiles and histograms. Those of a whole map count its cells by blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..expression.cells import Cells
from ..expression.evaluation import evaluate
from ..reading import formulas
from ..reading.lazy import Lazy, NeedsDenseError
from ..reading.limits import is_small
from ..tensor import AttentionMap, unwrap
from .merged import along_dims
from .operands import is_merged, lazy_of
from .reductions import read_along, with_indices
from .rules import Function, composes, handles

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


@handles("topk", merged=along_dims(1, default=-1))
def _top_k(function: Function, a: Lazy, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    dim = a.dim(dim)
    if not 0 <= k <= a.shape[dim]:
        raise RuntimeError(f"Cannot take the top {k} along a dimension of size {a.shape[dim]}.")
    readout = formulas.top_k(k) if largest else formulas.of_rows(lambda block: block.topk(k, largest=False))
    return torch.return_types.topk(read_along(a, dim, True, readout))


@handles("quantile", merged=along_dims(1))
def _quantile(function: Function, a: Lazy, q: Any, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor:
    if getattr(q, "requires_grad", False):
        raise NeedsDenseError
    if np.ndim(q):
        return torch.stack([_quantile(function, a, float(each), dim, keepdim, **options) for each in q])
    return read_along(a, a.dim(dim), keepdim, formulas.of_rows(lambda block: block.quantile(q, -1, True, **options)))[0]


@composes("median", merged=along_dims())
def _median(function: Function, a: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is not None:
        return torch.return_types.median(with_indices(lazy := lazy_of(a), "median", lazy.dim(dim), keepdim))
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
    if not is_merged(a):
        readout = formulas.of_rows(lambda block: block.kthvalue(k, -1, keepdim=True))
        return torch.return_types.kthvalue(read_along(lazy := lazy_of(a), lazy.dim(dim), keepdim, readout))
    if a.dim() > 1:
        return along_dims(1)(function, a, k, dim, keepdim)
    _check_countable(a)
    if dim not in (0, -1) or not 1 <= k <= len(a) or a.isnan().any():
        raise NeedsDenseError
    index = (a.detach() - _kth_smallest(a, k)).nan_to_num(0).abs().argmin(0, keepdim=True)
    return torch.return_types.kthvalue((a[index], index) if keepdim else (a[index][0], index[0]))


@composes("histc")
def _histogram(function: Function, a: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    _check_countable(a)
    low, high = (min, max) if min != max else (float(a.detach().min()), float(a.detach().max()))
    # A block is small enough for its counts to be exact in floating point.
    return torch.as_tensor(sum(block.float().histc(bins, low, high).long() for block in _blocks(a))).to(a.dtype)
