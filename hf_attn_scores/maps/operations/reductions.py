"""Reductions. Over heads or layers they stay lazy; over queries or keys they stream, and give a plain tensor."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..expression import nodes
from ..expression.operators import PLANE_REDUCTIONS
from ..reading import formulas
from ..reading.lazy import Lazy, NeedsDenseError
from ..reading.streaming import Readout
from . import elementwise
from .merged import along_dims, cell_by_cell
from .operands import sample
from .rules import Function, composes, handles
from .shapes import permute

_FUSED = {"sum": formulas.SUM, "amax": formulas.MAX}


def _dims(a: Lazy, dim: Any) -> list[int]:
    named = dim if isinstance(dim, list | tuple) else [dim]
    dims = sorted(map(a.dim, named)) if dim is not None and len(named) else list(range(a.ndim))
    if len(set(dims)) != len(dims):
        raise RuntimeError(f"A dimension appears more than once in {list(dim)}.")
    return dims


def _over_planes(a: Lazy, operator: str, dims: list[int], keepdim: bool, dtype: torch.dtype, **kwargs: Any) -> Lazy:
    group = math.prod(a.shape[dim] for dim in dims)
    if group == 0:
        raise NeedsDenseError
    rest = [dim for dim in range(a.ndim) if dim not in dims]
    grouped = permute(a, rest + dims)
    # A sum takes the fp32 values, as its kernel does, so that no cell depends on the size of its block.
    members = nodes.unrounded(grouped.node) if operator in ("sum", "mean") and group > 1 else grouped.node
    node = nodes.Reduced([members], operator, group, kwargs, dtype)
    if keepdim:
        return Lazy(node, tuple(1 if dim in dims else size for dim, size in enumerate(a.shape)), a.axes)
    return Lazy(node, grouped.shape[: len(rest)], grouped.axes)


def _reduce(a: Lazy, operator: str, dims: list[int], keepdim: bool, dtype: torch.dtype) -> Lazy | Tensor:
    """Reduces over any dimensions, with an operator that may be applied to its own partial results."""
    axis = next((axis for axis in a.axes[::-1] if axis in dims), None)
    if axis is None:
        return _over_planes(a, operator, dims, keepdim, dtype)
    step = "sum" if operator == "mean" else operator
    reduce = getattr(torch, step)
    merge = PLANE_REDUCTIONS[step][1]
    readout = _FUSED.get(step) or formulas.of_rows(lambda block: reduce(block, -1, keepdim=True), merge=merge)
    (result,) = a.read(axis, readout)
    for dim in dims:
        result = result if result.shape[dim] == 1 else reduce(result, dim, keepdim=True)
    if operator == "mean":
        result = result / math.prod(a.shape[dim] for dim in dims)
    return (result if keepdim else result.squeeze(dims)).to(dtype)


def read_along(a: Lazy, dim: int, keepdim: bool, readout: Readout) -> Any:
    """A readout's results in the dtypes and shapes that torch gives."""
    results = (r.to(a.node.dtype) if r.is_floating_point() else r for r in a.read(dim, readout))
    return tuple(result if keepdim else result.squeeze(dim) for result in results)


def _then(function: Function, value: Lazy | Tensor, *args: Any) -> Any:
    """Applies an elementwise function to a partial result, which may be lazy or plain."""
    return elementwise.apply(function, value, *args) if isinstance(value, Lazy) else function(value, *args)


def _rounded(value: Lazy | Tensor, dtype: torch.dtype) -> Lazy | Tensor:
    return value.with_node(nodes.cast(value.node, dtype)) if isinstance(value, Lazy) else value.to(dtype)


def _root(value: Lazy | Tensor, order: float) -> Any:
    """Takes a root whose gradient is 0 at 0, as in torch's norm and std. A plain root's is infinite there."""
    is_zero = _then(torch.eq, value, 0)
    root = _then(torch.pow, _then(torch.masked_fill, value, is_zero, 1), 1 / order)
    return _then(torch.masked_fill, root, is_zero, 0)


def _widened(a: Lazy) -> Lazy:
    return a.with_node(nodes.widened(a.node))


@handles("sum", "mean", "nansum", "any", "all", "logsumexp", "amax", "amin", merged=along_dims(takes_many=True))
@handles("prod", merged=along_dims())
def _plain(function: Function, a: Lazy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Lazy | Tensor:
    if dtype is not None:
        a = a.with_node(nodes.cast(a.node, dtype))
    operator = function.__name__
    return _reduce(a, operator, _dims(a, dim), keepdim, dtype or getattr(torch, operator)(sample(a), 0).dtype)


def with_indices(a: Lazy, name: str, dim: int, keepdim: bool) -> tuple[Any, ...]:
    """Finds the max, min or median (`name`) along `dim`, and where it is."""
    if dim not in a.axes:
        values = _over_planes(a, name if name == "median" else f"a{name}", [dim], keepdim, a.node.dtype)
        return values, _over_planes(a, f"arg{name}", [dim], keepdim, torch.int64)
    kernel = formulas.top_k(1).row_kernel if name == "max" else None
    formula = functools.partial(getattr(torch, name), dim=-1, keepdim=True)
    return read_along(a, dim, keepdim, formulas.of_rows(formula, row_kernel=kernel, picks_cells=True))


@handles("max", "min", merged=along_dims())
def _extreme(function: Function, a: Lazy, dim: Any = None, keepdim: bool = False, other: Any = None) -> Any:
    name = function.__name__
    if isinstance(dim, Lazy | Tensor) or other is not None:
        return elementwise.apply(torch.maximum if name == "max" else torch.minimum, a, dim if other is None else other)
    if dim is not None:
        return getattr(torch.return_types, name)(with_indices(a, name, a.dim(dim), keepdim))
    return _reduce(a, f"a{name}", _dims(a, None), False, a.node.dtype)


@handles("argmax", "argmin", merged=along_dims())
def _argextreme(function: Function, a: Lazy, dim: Any = None, keepdim: bool = False) -> Lazy | Tensor:
    name = function.__name__.removeprefix("arg")
    function(sample(a))
    if dim is not None:
        return with_indices(a, name, a.dim(dim), keepdim)[1]
    if a.ndim - 1 not in a.axes:
        raise NeedsDenseError
    values, columns = with_indices(_widened(a), name, a.ndim - 1, False)
    row = function(values)
    position = row * a.shape[-1] + columns.flatten()[row]
    return position.reshape((1,) * a.ndim) if keepdim else position


@handles("var", "std", merged=along_dims(takes_many=True))
def _spread(
    function: Function, a: Lazy, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Lazy | Tensor:
    if isinstance(dim, bool):  # a.var(False)
        dim, unbiased = None, dim
    if not a.node.dtype.is_floating_point:
        raise NeedsDenseError
    correction = correction if correction is not None else 1 if unbiased is None else int(unbiased)
    name, dims, wide = function.__name__, _dims(a, dim), _widened(a)
    if not set(dims) & set(a.axes):
        return _over_planes(a, name, dims, keepdim, a.node.dtype, correction=correction)
    mean = _reduce(wide, "mean", dims, True, wide.node.dtype)
    squares = _then(torch.square, _then(torch.sub, wide, mean))
    freedom = max(0, math.prod(a.shape[dim] for dim in dims) - correction)
    variance = _then(torch.div, _reduce(squares, "sum", dims, keepdim, wide.node.dtype), freedom)
    return (_root(variance, 2) if name == "std" else variance).to(a.node.dtype)


@composes("var_mean", "std_mean")
def _spread_and_mean(function: Function, a: Tensor, dim: Any = None, *, keepdim: bool = False, **options: Any) -> Any:
    if isinstance(dim, bool):
        raise NeedsDenseError
    return getattr(a, function.__name__[:3])(dim, keepdim=keepdim, **options), a.mean(dim, keepdim)


@composes("aminmax")
def _aminmax(function: Function, a: Tensor, *, dim: Any = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return torch.return_types.aminmax((a.amin(dims, keepdim), a.amax(dims, keepdim)))


@composes("nanmean")
def _nanmean(function: Function, a: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return a.nansum(dim, keepdim) / (~a.isnan()).sum(dim, keepdim)


@handles("norm", torch.linalg.vector_norm, torch.linalg.norm, merged=along_dims(1, takes_many=True))
def _norm(function: Function, a: Lazy, p: Any = None, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    order, dims = options.pop("ord", p), _dims(a, dim)
    is_matrix_norm = function is torch.linalg.norm and len(dims) > 1 and order not in (None, "fro")
    order = 2 if order in (None, "fro") else order
    if is_matrix_norm or isinstance(order, str) or order <= 0 or any(options.values()):
        raise NeedsDenseError
    dtype = torch.linalg.vector_norm(sample(a)).dtype
    sizes = _then(torch.abs, _widened(a))
    if order == math.inf:
        return _reduce(sizes, "amax", dims, keepdim, dtype)
    total = _reduce(_then(torch.pow, sizes, order), "sum", dims, keepdim, sizes.node.dtype)
    return _rounded(_root(total, order), dtype)


@handles("equal")
@handles("allclose", merged=cell_by_cell)
def _all_match(function: Function, a: Lazy | Tensor, b: Lazy | Tensor, *args: Any, **kwargs: Any) -> bool:
    exact = function.__name__ == "equal"
    if exact and tuple(a.shape) != tuple(b.shape):
        return False
    matches = elementwise.apply(torch.eq if exact else torch.isclose, a, b, *args, **kwargs)
    return bool(_reduce(matches, "all", _dims(matches, None), False, torch.bool))
