"""Where a view would lie in the memory of eager's tensor. A layout is a meta tensor: only sizes, strides and an offset.

Running a torch call on layouts tells whether eager would give a view or a copy, and which cells a view shares.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import nodes
from .cells import Cells, simplify
from .lazy import Lazy
from .row_nodes import Tiles


def new_layout(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def place_of(layout: Tensor) -> tuple[object, ...]:
    """A key that is equal for two views of the same cells, in the same order."""
    return layout.shape, layout.stride(), layout.storage_offset(), layout.dtype


def offsets_of(layout: Tensor, without: Sequence[int] = ()) -> np.ndarray:
    """Each cell's place in memory, in the layout's shape. Dimensions in `without` give only their first cell."""
    offsets = np.array(layout.storage_offset(), dtype=np.int64)
    for dim, (size, stride) in enumerate(zip(layout.shape, layout.stride())):
        offsets = offsets[..., None] + np.arange(1 if dim in without else size) * stride
    return offsets


def extent(layout: Tensor) -> range:
    """The range of memory from a layout's first cell to its last."""
    reach = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride()))
    return range(int(layout.storage_offset()), int(layout.storage_offset()) + reach + 1)


def compact_strides(layout: Tensor) -> list[int]:
    """Strides for a small copy of a view: in the same order, with gaps of one cell.

    `contiguous` and `reshape` then copy just where eager's do.
    """
    shape, strides, compact = layout.shape, layout.stride(), [1] * layout.dim()
    expected = reached = 1
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim] == 0, strides[dim], -dim)):
        if shape[dim] > 1:
            compact[dim] = reached + (strides[dim] != expected)
            expected, reached = strides[dim] * shape[dim], compact[dim] * shape[dim]
    return compact


class Frame:
    """Turns places in the memory of eager's tensor into cells of a node. The map must fill that memory with no gaps."""

    def __init__(self, lazy: Lazy, layout: Tensor) -> None:
        self._shape, self._axes, self._layout = lazy.shape, lazy.axes, layout

    def _strides(self) -> tuple[int, ...]:
        return self._layout.view(self._shape).stride()

    def cells_at(self, offsets: np.ndarray) -> list[np.ndarray]:
        """The plane, row and column that lie at each of `offsets`."""
        cells = [np.zeros_like(offsets)] * 3
        for dim, (size, stride) in enumerate(zip(self._shape, self._strides())):
            axis = 1 + self._axes.index(dim) if dim in self._axes else 0
            cells[axis] = cells[axis] * size + offsets // max(stride, 1) % max(size, 1)
        return cells

    def view(self, node: nodes.Node, layout: Tensor, like: Lazy) -> Lazy:
        """The part of `node` at `layout`, held as `like` is. Its rows run along the node's, and so do its columns."""
        layout = layout.view(like.shape)
        corners = self.cells_at(offsets_of(layout, without=like.axes).ravel())
        size = [like.shape[axis] for axis in like.axes]
        steps = [
            layout.stride(axis) // self._strides()[own] if count > 1 and layout.numel() else 0
            for axis, own, count in zip(like.axes, self._axes, size)
        ]
        if layout.numel() == 0:
            node = nodes.view(
                node, Cells._make(simplify(np.zeros(n, dtype=np.int64)) for n in (len(corners[0]), *size))
            )
        elif any(np.ptp(index) for index in corners[1:]):
            node = Tiles([node], Cells._make(corners), steps, size)
        else:
            rows, columns = (simplify(c[0] + np.arange(n) * step) for c, n, step in zip(corners[1:], size, steps))
            node = nodes.view(node, Cells(simplify(corners[0]), rows, columns))
        return dataclasses.replace(like, node=node)
