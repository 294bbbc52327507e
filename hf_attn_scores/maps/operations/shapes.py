"""Permuting, expanding and repeating. torch works out each result's shape on a stand-in, and raises its own errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..reading.lazy import Lazy, NeedsDenseError
from ..tensor import AttentionMap
from .merged import unmerged
from .operands import sample, stand_in
from .rules import Function, handles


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


def on_stand_ins(function: Function, a: Lazy | Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs a change of shape with a stand-in for each map. If `a` is plain, that gives the call's own result."""
    options = {name: stand_in(value) if isinstance(value, Lazy) else value for name, value in kwargs.items()}
    return function(*(stand_in(each) if isinstance(each, Lazy) else each for each in (a, *args)), **options)


def _new_order(function: Function, ndim: int, *args: Any, **kwargs: Any) -> Sequence[int]:
    numbered = torch.empty(tuple(range(ndim)), device="cpu")  # each dimension's size is its number
    return function(numbered, *args, **kwargs).shape


def _permute_merged(function: Function, a: AttentionMap, *args: Any, **kwargs: Any) -> Tensor:
    (inner, groups), order = unmerged(a), _new_order(function, a.dim(), *args, **kwargs)
    return inner.permute([dim for each in order for dim in groups[each]]).reshape([a.shape[dim] for dim in order])


@handles("permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "adjoint", merged=_permute_merged)
@handles(*(getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH")), merged=_permute_merged)
def _permute(function: Function, a: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    return permute(a, _new_order(function, a.ndim, *args, **kwargs))


@handles("expand", "expand_as", "broadcast_to", merged="same")
def _expand(function: Function, a: Lazy | Tensor, *args: Any, **kwargs: Any) -> Lazy | Tensor:
    result = on_stand_ins(function, a, *args, **kwargs)
    if not isinstance(a, Lazy):
        return result
    if a.merged is not None and result.shape != a.merged:
        raise NeedsDenseError
    return a if a.merged is not None else a.broadcast_to(result.shape)


@handles("repeat", "tile")
def _repeat(function: Function, a: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    repeats = function(sample(a), *args, **kwargs).shape
    while a.ndim < len(repeats):
        a = unsqueeze(a, 0)
    for dim, count in enumerate(repeats):
        a = a.take(dim, np.tile(np.arange(a.shape[dim]), count))
    return a


@handles("flip")
def _flip(function: Function, a: Lazy, *args: Any, dims: Any = ()) -> Lazy:
    chosen = np.ravel(args or dims).tolist()
    sample(a).flip(chosen)
    for dim in map(a.dim, chosen):
        a = a.take(dim, range(a.shape[dim])[::-1])
    return a


@handles("roll")
def _roll(function: Function, a: Lazy, shifts: Any, dims: Any = ()) -> Lazy:
    if np.size(dims) == 0:
        raise NeedsDenseError
    sample(a).roll(shifts, dims)
    for shift, dim in zip(np.ravel(shifts), map(a.dim, np.ravel(dims))):
        a = a.take(dim, np.roll(np.arange(a.shape[dim]), shift))
    return a
