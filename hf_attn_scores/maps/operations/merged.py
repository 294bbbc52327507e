"""Translates calls on a merged map, such as ``a.flatten()``, to the shape that the map is held in.

A rule names one of these as its `merged` argument.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reading.lazy import NeedsDenseError
from ..tensor import AttentionMap, unwrap, wrap
from . import views
from .operands import is_merged, stand_in
from .rules import Function


def unmerged(attention: AttentionMap) -> tuple[AttentionMap, list[range]]:
    """A merged map in the shape that it is held in, and for each of the user's dimensions the held ones it merges."""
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


def cell_by_cell(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Translates a function whose result has its operands' shape, or is no tensor."""
    if function is torch.where and len(args) + len(kwargs) == 1:  # that form gives indices
        raise NeedsDenseError
    operands, shape = alike([*args, *kwargs.values()])
    result = function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :])))
    return result.reshape(shape) if shape and isinstance(result, Tensor) else result


def along_dims(place: int = 0, default: int | None = None, takes_many: bool = False) -> Function:
    """Translates a function whose `dim` is at `place` among the arguments after the map, and may be a tuple or not."""
    return functools.partial(_along_dims, place, default, takes_many)


def _along_dims(
    place: int, default: int | None, takes_many: bool, function: Function, a: Any, /, *rest: Any, **kwargs: Any
) -> Any:
    if not is_merged(a) or any(isinstance(each, Tensor) for each in rest):
        raise NeedsDenseError
    name, (inner, groups), args = function.__name__, unmerged(a), list(rest)
    layouts = function(stand_in(a), *args, **kwargs)
    dim = args[place] if len(args) > place else kwargs.get("dim", default)
    if name == "linalg_norm" and kwargs.get("ord", args[0] if args else None) is not None:
        raise NeedsDenseError  # its meaning depends on the number of dimensions
    if dim is None or isinstance(dim, bool) or np.size(dim) == 0:
        results = function(inner, *args, **kwargs)
    else:
        dims = [each for outer in np.ravel(dim) for each in groups[outer]]
        if len(dims) > 1 and not takes_many:
            results = _extremes(name, inner, dims, *args, **kwargs)
        else:
            given, inner_dim = len(args) > place, dims[0] if len(dims) == 1 else tuple(dims)
            args[place : place + 1] = [inner_dim] * given
            results = function(inner, *args, **(kwargs if given else {**kwargs, "dim": inner_dim}))
    return views.each_of(results, lambda result, layout: result.reshape(layout.shape), layouts)


def _extremes(name: str, inner: AttentionMap, dims: list[int], *args: Any, **kwargs: Any) -> Any:
    """Finds the largest or smallest cells over merged dimensions: the best of each row, then the best of those."""
    first, last = dims[0], dims[-1]
    if name not in ("topk", "max", "min", "argmax", "argmin") or last not in unwrap(inner).axes:
        raise NeedsDenseError
    options = dict(zip(("k", "dim", "largest"), args)) | kwargs

    def best(values: Tensor, dim: int) -> Any:
        if name == "topk":
            return values.topk(min(options["k"], values.shape[dim]), dim, options.get("largest", True))
        return getattr(torch, name[-3:])(values, dim, keepdim=True)

    if name == "topk" and options["k"] >= inner.shape[last]:
        raise NeedsDenseError
    candidates, columns = best(inner, last)
    result = best(candidates.flatten(first, last), first)
    rows = result.indices // max(1, candidates.shape[last])
    indices = rows * inner.shape[last] + columns.flatten(first, last).gather(first, result.indices)
    return indices if name.startswith("arg") else type(result)((result.values, indices))
