"""Operations along one axis that keep it: softmax, running sums, sorting and scattering."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..expression.row_nodes import Rowwise
from ..memory.layouts import new_layout
from ..reading.lazy import Lazy, NeedsDenseError
from ..tensor import AttentionMap, wrap
from .merged import along_dims
from .operands import is_merged, lazy_of, stand_in, widened
from .rules import Function, composes


def along_rows(operator: str, operands: Sequence[Tensor], dim: Any, like: Tensor, **kwargs: Any) -> Tensor:
    """Applies a function of whole rows lazily along `dim`.

    `like` is the result's layout. The operands differ in shape only along `dim`.
    """
    model = lazy_of(next((each for each in operands if isinstance(each, AttentionMap)), None))
    dim = model.dim(dim)
    model, children = model.with_columns_along(dim), []
    for each in operands:
        if (*each.shape[:dim], *each.shape[dim + 1 :]) != (*model.shape[:dim], *model.shape[dim + 1 :]):
            raise NeedsDenseError
        is_map = isinstance(each, AttentionMap)
        operand = lazy_of(each).with_axes(model.axes) if is_map else Lazy.of_tensor(each, model.axes, True)
        children.append(operand.node)
    return wrap(Lazy(Rowwise(children, operator, kwargs, like.shape[dim], like.dtype), tuple(like.shape), model.axes))


@composes("softmax", "log_softmax", F.softmax, F.log_softmax, torch.special.softmax, torch.special.log_softmax)
def _softmax(function: Function, a: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
    a, is_log = a.to(dtype or a.dtype), "log" in function.__name__
    if dim is None or not a.is_floating_point() or a.numel() == 0:
        raise NeedsDenseError
    dtype = function(a.new_ones(1), 0).dtype  # autocast may widen it
    if not is_merged(a) and lazy_of(a).dim(dim) == lazy_of(a).axes[1]:
        return along_rows("log_softmax" if is_log else "softmax", [a], dim, new_layout(a.shape, dtype))
    # Maps are read by rows, and each row would need every column whole.
    wide = widened(a, a.dtype)
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    total = shifted.exp().sum(dim, keepdim=True)
    return (shifted - total.log() if is_log else shifted.exp() / total).to(dtype)


@composes("cumsum", "cumprod", "logcumsumexp", merged=along_dims())
def _running(function: Function, a: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    a = a.to(dtype or a.dtype)
    return along_rows(function.__name__, [a], dim, new_layout(a.shape, dtype or function(a.new_ones(1), 0).dtype))


def _with_indices(name: str, a: Tensor, dim: int, **kwargs: Any) -> Any:
    parts = {"values": a.dtype, "indices": torch.int64}.items()
    results = [along_rows(f"{name}.{part}", [a], dim, new_layout(a.shape, dtype), **kwargs) for part, dtype in parts]
    return getattr(torch.return_types, name)(results)


@composes("cummax", "cummin", merged=along_dims())
def _running_extreme(function: Function, a: Tensor, dim: int) -> Any:
    return _with_indices(function.__name__, a, dim)


@composes("sort", "argsort", merged=along_dims(default=-1))
def _sort(function: Function, a: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = False) -> Any:
    result = _with_indices("sort", a, dim, descending=descending, stable=True)
    return result if function.__name__ == "sort" else result.indices


@composes("scatter", "scatter_add")
def _scatter(function: Function, a: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None) -> Tensor:
    source = value if src is None else src
    if not isinstance(source, Tensor):
        source = a.new_full((), source).expand(index.shape)
    like = function(stand_in(a), dim, stand_in(index), stand_in(source))
    if not isinstance(index, AttentionMap) and ((index < 0) | (index >= a.shape[dim])).any():
        raise RuntimeError(f"An index is out of bounds for dimension {dim} with size {a.shape[dim]}.")
    return along_rows(function.__name__, [a, index, source], dim, like)
