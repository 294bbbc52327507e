"""Reads scattered cells of a map, such as a diagonal, without computing the block that holds them all."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec import ALL, block_cells
from ..expression.cells import distinct, even_parts
from .lazy import Lazy
from .limits import check_fits


def as_index(arrays: dict[int, np.ndarray], ndim: int) -> tuple[Any, ...]:
    return tuple(torch.from_numpy(np.array(arrays[dim])) if dim in arrays else ALL for dim in range(ndim))


def pick_cells(a: Lazy, arrays: dict[int, np.ndarray], joint: tuple[int, ...], place: int) -> Tensor:
    """Indexes with `arrays`, given by dimension, a few neighbouring cells at a time.

    The arrays broadcast to the shape `joint`, which starts at dimension `place` of the result.
    """
    rest = [size for dim, size in enumerate(a.shape) if dim not in arrays]
    check_fits([*rest[:place], *joint, *rest[place:]], a.node.dtype, a.node.device)
    flat = {dim: np.broadcast_to(array, joint).ravel() for dim, array in arrays.items()}
    parts = []
    # The cells wasted grow with the square of the side, so a few planes do not get a whole block.
    side = max(16, math.isqrt(block_cells(a.node.device) // max(64, a.node.shape[0])))
    spanned = math.prod(int(np.ptp(positions)) + 1 for positions in flat.values() if len(positions))
    if spanned <= 2 * math.prod(joint):  # most of a block is wanted
        side = math.prod(joint)
    for some in even_parts(math.prod(joint), side):
        block, places = a, {}
        for dim, positions in flat.items():
            wanted, inverse = distinct(positions[some.start : some.stop])
            block, places[dim] = block.take(dim, wanted), np.asarray(inverse, dtype=np.int64)
        parts.append(block.dense()[as_index(places, a.ndim)])
    return torch.cat(parts, place).unflatten(place, joint)
