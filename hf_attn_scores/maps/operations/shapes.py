"""Permuting, reshaping and repeating. torch works out each result's shape on a stand-in, and raises its own errors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reading.lazy import Lazy, NeedsDenseError, handles

Function = Callable[..., Any]


def permute(a: Lazy, order: Sequence[int]) -> Lazy:
    return a.rearranged(a.plane_ids().transpose(order), (order.index(a.axes[0]), order.index(a.axes[1])))


def unsqueeze(a: Lazy, dim: int) -> Lazy:
    rows, columns = (axis + (axis >= dim) for axis in a.axes)
    return Lazy(a.node, (*a.shape[:dim], 1, *a.shape[dim:]), (rows, columns))


def squeeze(a: Lazy, dims: Sequence[int]) -> Lazy | Tensor:
    shape = tuple(size for dim, size in enumerate(a.shape) if dim not in dims)
    if a.axes[0] in dims or a.axes[1] in dims:
        return a.dense().reshape(shape)
    rows, columns = (axis - sum(dim < axis for dim in dims) for axis in a.axes)
    return Lazy(a.node, shape, (rows, columns))


@handles("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "adjoint")
@handles(Tensor.T.__get__, Tensor.mT.__get__, Tensor.H.__get__, Tensor.mH.__get__)  # type: ignore[attr-defined]
def permute_dims(function: Function, a: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    numbered = torch.empty(tuple(range(a.ndim)), device="cpu")  # each dimension's size is its number
    return permute(a, function(numbered, *args, **kwargs).shape)


@handles("unsqueeze")
def _unsqueeze(function: Function, a: Lazy, dim: int) -> Lazy:
    return unsqueeze(a, dim % function(a.twin(), dim).dim())


@handles("squeeze")
def _squeeze(function: Function, a: Lazy, *dims: Any, dim: Any = None) -> Lazy | Tensor:
    named = dims if dim is None else (dim,)
    chosen = [a.dim(d) for d in np.ravel(named)] if named else range(a.ndim)
    return squeeze(a, [d for d in chosen if a.shape[d] == 1])


def _twins(arguments: Sequence[Any]) -> list[Any]:
    return [argument.twin() if isinstance(argument, Lazy) else argument for argument in arguments]


@handles("view", "reshape", "flatten", "unflatten", "ravel", "view_as", "reshape_as")
def _reshape(function: Function, a: Lazy | Tensor, *args: Any, **kwargs: Any) -> Lazy | Tensor:
    """Handles a reshape that leaves the query axis and the key axis whole. composites/reshapes.py has the others."""
    if not isinstance(a, Lazy):
        return function(a, *_twins(args), **kwargs)
    result = function(a.twin(), *_twins(args), **kwargs)
    shape = tuple(result.shape)
    if result.dtype != a.node.dtype or 0 in shape:
        raise NeedsDenseError
    # An axis survives if some dimension has its size and as many cells before it.
    found: dict[int, int] = {}
    limit = len(shape)
    for axis in sorted(a.axes, reverse=True):
        before = math.prod(a.shape[:axis])
        matches = [dim for dim in range(limit) if shape[dim] == a.shape[axis] and math.prod(shape[:dim]) == before]
        if not matches:
            raise NeedsDenseError
        limit = found[axis] = matches[-1]
    return Lazy(a.node, shape, (found[a.axes[0]], found[a.axes[1]]))


@handles("expand", "expand_as", "broadcast_to")
def expand(function: Function, a: Lazy | Tensor, *args: Any, **kwargs: Any) -> Lazy | Tensor:
    if not isinstance(a, Lazy):
        return function(a, *_twins(args), **kwargs)
    return a.broadcast_to(function(a.twin(), *_twins(args), **kwargs).shape)


@handles("repeat", "tile")
def _repeat(function: Function, a: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    repeats = function(a.sample(), *args, **kwargs).shape
    while a.ndim < len(repeats):
        a = unsqueeze(a, 0)
    for dim, count in enumerate(repeats):
        a = a.take(dim, np.tile(np.arange(a.shape[dim]), count))
    return a


@handles("flip")
def _flip(function: Function, a: Lazy, *args: Any, dims: Any = ()) -> Lazy:
    chosen = np.ravel(args or dims).tolist()
    a.sample().flip(chosen)
    for dim in map(a.dim, chosen):
        a = a.take(dim, range(a.shape[dim])[::-1])
    return a


@handles("roll")
def _roll(function: Function, a: Lazy, shifts: Any, dims: Any = ()) -> Lazy:
    if np.size(dims) == 0:
        raise NeedsDenseError
    a.sample().roll(shifts, dims)
    for shift, dim in zip(np.ravel(shifts), map(a.dim, np.ravel(dims))):
        a = a.take(dim, np.roll(np.arange(a.shape[dim]), shift))
    return a
