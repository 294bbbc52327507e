"""Reshapes that cut the query axis or the key axis into blocks, or merge it with other dimensions."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...torch_compat import tree_map_only
from ..memory.layouts import Frame, new_layout
from ..reading.lazy import Lazy, NeedsDenseError, composes
from ..reading.limits import is_small
from ..tensor import AttentionMap, unwrap
from .operands import stand_in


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


@composes("view", "reshape", "flatten", "unflatten", "ravel", "view_as", "reshape_as", "squeeze", "unsqueeze")
def _reshape(function: Callable[..., Any], a: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Handles a reshape of a large map that cuts or merges the query axis or the key axis."""
    if not isinstance(a, AttentionMap):
        args, kwargs = tree_map_only(AttentionMap, stand_in, (args, kwargs))
        return function(a, *args, **kwargs)
    stand_ins, options = tree_map_only(AttentionMap, stand_in, ((a, *args), kwargs))
    result, lazy = function(*stand_ins, **options), unwrap(a).unmerged()
    shape = tuple(result.shape)
    if is_small(shape) or result.dtype != a.dtype or min(lazy.node.shape[1:]) < 2:
        raise NeedsDenseError
    sizes = _finest_shape(lazy, shape)
    ends = list(itertools.accumulate(sizes, operator.mul))

    def longest_part(axis: int) -> int:
        """It becomes the axis, and the other parts become planes."""
        start, end = math.prod(lazy.shape[:axis]), math.prod(lazy.shape[: axis + 1])
        return max((dim for dim in range(len(sizes)) if start < ends[dim] <= end), key=lambda dim: (sizes[dim], dim))

    axes = longest_part(lazy.axes[0]), longest_part(lazy.axes[1])
    like = Lazy(lazy.node, tuple(sizes), axes, None if len(sizes) == len(shape) else shape)
    return Frame(lazy, stand_ins[0]).view(lazy.node, new_layout(shape, a.dtype), like)
