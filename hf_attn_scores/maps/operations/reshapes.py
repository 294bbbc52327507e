"""Reshapes, including those that cut the query axis or the key axis into blocks, or merge it with others."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np
from torch import Tensor

from ..memory.layouts import Frame, new_layout
from ..reading.lazy import Lazy, NeedsDenseError
from ..reading.limits import is_small
from .operands import stand_in
from .rules import Function, handles
from .shapes import on_stand_ins, squeeze, unsqueeze


@handles("view", "reshape", "flatten", "unflatten", "ravel", "view_as", "reshape_as", merged="same")
def _reshape(function: Function, a: Lazy | Tensor, *args: Any, **kwargs: Any) -> Lazy | Tensor:
    result = on_stand_ins(function, a, *args, **kwargs)
    if not isinstance(a, Lazy):
        return result
    if result.dtype != a.node.dtype:
        raise NeedsDenseError
    if (shape := tuple(result.shape)) == a.outer_shape:
        return a
    if a.merged is None and 0 not in shape and (axes := _surviving_axes(a, shape)):
        return Lazy(a.node, shape, axes)
    return _cut_or_merged(a.unmerged(), shape)


@handles("unsqueeze", merged="same")
def _unsqueeze(function: Function, a: Lazy, dim: int) -> Lazy | Tensor:
    if a.merged is not None:
        return _reshape(function, a, dim)
    return unsqueeze(a, dim % function(stand_in(a), dim).dim())


@handles("squeeze", merged="same")
def _squeeze(function: Function, a: Lazy, *dims: Any, dim: Any = None) -> Lazy | Tensor:
    named = dims if dim is None else (dim,)
    if a.merged is not None:
        return _reshape(function, a, *named)
    chosen = [a.dim(d) for d in np.ravel(named)] if named else range(a.ndim)
    return squeeze(a, [d for d in chosen if a.shape[d] == 1])


def _surviving_axes(a: Lazy, shape: tuple[int, ...]) -> tuple[int, int] | None:
    """Where the query and key axes are in `shape`. An axis survives in a dimension of its size and position."""
    found: dict[int, int] = {}
    limit = len(shape)
    for axis in sorted(a.axes, reverse=True):
        before = math.prod(a.shape[:axis])
        matches = [dim for dim in range(limit) if shape[dim] == a.shape[axis] and math.prod(shape[:dim]) == before]
        if not matches:
            return None
        limit = found[axis] = matches[-1]
    return found[a.axes[0]], found[a.axes[1]]


def _cut_or_merged(lazy: Lazy, shape: tuple[int, ...]) -> Lazy:
    """Reshapes a large map so that its query axis or its key axis is cut into blocks, or merged with others."""
    if is_small(shape) or min(lazy.node.shape[1:]) < 2:
        raise NeedsDenseError
    sizes = _finest_shape(lazy, shape)
    ends = list(itertools.accumulate(sizes, operator.mul))

    def longest_part(axis: int) -> int:
        """The longest of the dimensions that an axis is cut into. It becomes the axis, and the rest become planes."""
        start, end = math.prod(lazy.shape[:axis]), math.prod(lazy.shape[: axis + 1])
        return max((dim for dim in range(len(sizes)) if start < ends[dim] <= end), key=lambda dim: (sizes[dim], dim))

    axes = longest_part(lazy.axes[0]), longest_part(lazy.axes[1])
    like = Lazy(lazy.node, tuple(sizes), axes, None if len(sizes) == len(shape) else shape)
    return Frame(lazy, stand_in(lazy)).view(lazy.node, new_layout(shape, lazy.node.dtype), like)


def _finest_shape(lazy: Lazy, shape: tuple[int, ...]) -> list[int]:
    """Splits the dimensions of `shape` wherever the query axis or the key axis begins or ends inside one."""
    edges = {math.prod(lazy.shape[: axis + extra]) for axis in lazy.axes for extra in (0, 1)}
    sizes = []
    for start, end in itertools.pairwise(itertools.accumulate(shape, operator.mul, initial=1)):
        cuts = [start, *sorted(edge for edge in edges if start < edge < end), end]
        if any(later % earlier for earlier, later in itertools.pairwise(cuts)):
            raise NeedsDenseError
        sizes += [later // earlier for earlier, later in itertools.pairwise(cuts)]
    return sizes
