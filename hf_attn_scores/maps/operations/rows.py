"""Operations along one axis that keep it: softmax, running sums, sorting, scattering and pooling."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import block_cells
from ..expression import nodes
from ..expression.cells import PLANES, Cells, even_parts
from ..expression.row_nodes import Rowwise
from ..memory.layouts import new_layout
from ..reading import formulas, streaming
from ..reading.lazy import Lazy, NeedsDenseError, composes
from ..reading.limits import check_fits
from ..tensor import AttentionMap, wrap
from .operands import is_merged, lazy_of, stand_in, widened

Function = Callable[..., Any]


def _along(operator: str, operands: Sequence[Tensor], dim: Any, like: Tensor, **kwargs: Any) -> Tensor:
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
        children.append(
            (lazy_of(each).with_axes(model.axes) if is_map else Lazy.of_tensor(each, model.axes, True)).node
        )
    return wrap(Lazy(Rowwise(children, operator, kwargs, like.shape[dim], like.dtype), tuple(like.shape), model.axes))


def _lazily_as(a: Tensor, dtype: torch.dtype | None) -> Tensor:
    return a if dtype is None else a.to(dtype)


@composes("softmax", "log_softmax", F.softmax, F.log_softmax, torch.special.softmax, torch.special.log_softmax)
def _softmax(function: Function, a: Tensor, dim: Any = None, dtype: Any = None, _stacklevel: int = 0) -> Tensor:
    a, is_log = _lazily_as(a, dtype), "log" in function.__name__
    if dim is None or not a.is_floating_point() or a.numel() == 0:
        raise NeedsDenseError
    dtype = function(a.new_ones(1), 0).dtype  # autocast may widen it
    if not is_merged(a) and lazy_of(a).dim(dim) == lazy_of(a).axes[1]:
        return _along("log_softmax" if is_log else "softmax", [a], dim, new_layout(a.shape, dtype))
    # Maps are read by rows, and each row would need every column whole.
    wide = widened(a, a.dtype)
    shifted = wide - wide.detach().amax(dim, keepdim=True)
    total = shifted.exp().sum(dim, keepdim=True)
    return (shifted - total.log() if is_log else shifted.exp() / total).to(dtype)


@composes("cumsum", "cumprod", "logcumsumexp")
def _running(function: Function, a: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    a = _lazily_as(a, dtype)
    return _along(function.__name__, [a], dim, new_layout(a.shape, dtype or function(a.new_ones(1), 0).dtype))


@composes("diff")
def _diff(function: Function, a: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    if prepend is not None or append is not None:
        a = torch.cat([each for each in (prepend, a, append) if each is not None], dim)
    return _along("diff", [a], dim, function(stand_in(a), n, dim), n=n)


def _with_indices(name: str, a: Tensor, dim: int, **kwargs: Any) -> Any:
    parts = {"values": a.dtype, "indices": torch.int64}.items()
    results = [_along(f"{name}.{part}", [a], dim, new_layout(a.shape, dtype), **kwargs) for part, dtype in parts]
    return getattr(torch.return_types, name)(results)


@composes("cummax", "cummin")
def _running_extreme(function: Function, a: Tensor, dim: int) -> Any:
    return _with_indices(function.__name__, a, dim)


@composes("sort", "argsort")
def _sort(function: Function, a: Tensor, dim: int = -1, descending: bool = False, *, stable: Any = False) -> Any:
    result = _with_indices("sort", a, dim, descending=descending, stable=True)
    return result if function.__name__ == "sort" else result.indices


@composes("gather")
def _gather(function: Function, a: Tensor, dim: int, index: Tensor) -> Tensor:
    function(stand_in(a), dim, stand_in(index))
    return _along("gather", [a, index], dim, new_layout(index.shape, a.dtype))


@composes("take_along_dim")
def _take_along_dim(function: Function, a: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None or indices.dim() != a.dim() or indices.dtype != torch.int64 or a.numel() == 0:
        raise NeedsDenseError
    shape = list(function(stand_in(a), stand_in(indices), dim).shape)
    indices = torch.where(indices < 0, indices + a.shape[dim], indices).expand(shape)
    shape[dim] = a.shape[dim]
    return a.expand(shape).gather(dim, indices)


@composes("scatter", "scatter_add")
def _scatter(function: Function, a: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None) -> Tensor:
    source = value if src is None else src
    if not isinstance(source, Tensor):
        source = a.new_full((), source).expand(index.shape)
    like = function(stand_in(a), dim, stand_in(index), stand_in(source))
    if not isinstance(index, AttentionMap) and ((index < 0) | (index >= a.shape[dim])).any():
        raise RuntimeError(f"An index is out of bounds for dimension {dim} with size {a.shape[dim]}.")
    return _along(function.__name__, [a, index, source], dim, like)


_WINDOW = ("kernel_size", "stride", "padding")
# The arguments that follow the input.
_POOLS: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys((F.avg_pool1d, F.avg_pool2d), (*_WINDOW, "ceil_mode", "count_include_pad", "divisor_override")),
    **dict.fromkeys((F.max_pool1d, F.max_pool2d), (*_WINDOW, "dilation", "ceil_mode", "return_indices")),
    **dict.fromkeys((F.adaptive_avg_pool1d, F.adaptive_avg_pool2d), ("output_size",)),
    **dict.fromkeys((F.adaptive_max_pool1d, F.adaptive_max_pool2d), ("output_size", "return_indices")),
    F.interpolate: ("size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias"),
}
_PER_AXIS = (*_WINDOW, "dilation", "output_size", "size", "scale_factor")


def _for_one_axis(options: dict[str, Any], axis: int, other_size: int) -> dict[str, Any]:
    """Options that pool `axis` of the last two as these do, and leave the other alone."""
    neutral = {"padding": 0, "output_size": other_size, "size": other_size, "scale_factor": 1.0}
    result = dict(options)
    for name in _PER_AXIS:
        if (given := options.get(name)) not in (None, (), []):
            pair = [neutral.get(name, 1)] * 2
            pair[axis] = given[axis % len(given)] if isinstance(given, Sequence) else given
            result[name] = tuple(pair)
    return result


@composes(*_POOLS)
def _pool(function: Function, a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Pools or resizes a map: along the keys as they stream by, and then along the queries of what is left."""
    options, lazy = dict(zip(_POOLS[function], args)) | kwargs, lazy_of(a)
    if options.pop("return_indices", False) or options.pop("divisor_override", None) or not a.is_floating_point():
        raise NeedsDenseError
    result, lazy = function(stand_in(a), **options), lazy.with_axes((lazy.ndim - 2, lazy.ndim - 1))
    if a.numel() == 0 or (function is F.interpolate and lazy.ndim > 4):
        raise NeedsDenseError
    check_fits(result.shape, a.dtype, a.device, function.__name__)
    if function.__name__.endswith("1d") or (function is F.interpolate and lazy.ndim == 3):
        return lazy.read(lazy.ndim - 1, formulas.of_rows(functools.partial(function, **options)))[0].to(a.dtype)

    def pooled(axis: int, block: Tensor) -> Tensor:
        return function(block[:, None], **_for_one_axis(options, axis, block.shape[2 - axis]))[:, 0]

    (planes, queries, _), parts = lazy.node.shape, []
    for some in even_parts(planes, block_cells(a.device) // (queries * result.shape[-1])):
        node = nodes.view(lazy.node, Cells.all(lazy.node.shape).along(PLANES, some))
        parts.append(pooled(0, streaming.read(node, formulas.of_rows(functools.partial(pooled, 1)))[0]).to(a.dtype))
    return torch.cat(parts).view(result.shape)
