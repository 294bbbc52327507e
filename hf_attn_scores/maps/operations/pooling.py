"""torch's pooling and resizing, which stream over a map and give a plain tensor."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import block_cells
from ..expression import nodes
from ..expression.cells import PLANES, Cells, even_parts
from ..reading import formulas, streaming
from ..reading.lazy import NeedsDenseError
from ..reading.limits import check_fits
from .operands import lazy_of, stand_in
from .rules import Function, composes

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
