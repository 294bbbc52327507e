"""Where a view would lie in the memory of eager's tensor. A layout is a meta tensor: only sizes, strides and an offset.

Running a torch call on layouts tells whether eager would give a view or a copy, and which cells a view shares.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..expression import nodes
from ..expression.cells import Cells, simplify
from ..expression.row_nodes import Tiles
from ..reading.lazy import Lazy


def new_layout(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def geometry_of(layout: Tensor) -> tuple[object, ...]:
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


def has_repeats(layout: Tensor) -> bool:
    """Whether a view may show a cell twice, as `expand` and `unfold` can."""
    reach = 0
    for stride, size in sorted(zip(layout.stride(), layout.shape)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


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


class Strided(NamedTuple):
    """The arguments of `as_strided`."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Box(NamedTuple):
    """A block of a map, as its first and last index along each dimension."""

    first: Sequence[int]
    last: Sequence[int]

    @property
    def shape(self) -> list[int]:
        return [last - first + 1 for first, last in zip(self.first, self.last)]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def meets(self, other: Box) -> bool:
        for first, last, other_first, other_last in zip(*self, *other):
            if first > other_last or other_first > last:
                return False
        return True


def _steps_in(distance: int, strides: Sequence[int]) -> list[int]:
    """A distance in memory as a count for each of the descending `strides`, followed by the remainder."""
    steps = []
    for stride in strides:
        count, distance = divmod(distance, stride)
        steps.append(count)
    return [*steps, distance]


def located(inner: Tensor, outer: Tensor, strides: Sequence[int]) -> Strided | None:
    """The view `inner` as a view of a copy of `outer` with these `strides`, or None if it is not inside `outer`."""
    dims: list[tuple[int, int, int]] = []  # stride, size and the copy's stride. Those with no gap between are joined
    for stride, size, own in sorted(zip(outer.stride(), outer.shape, strides)):
        if dims and size > 1 and (stride, own) == (dims[0][0] * dims[0][1], dims[0][2] * dims[0][1]):
            dims[0] = dims[0][0], dims[0][1] * size, dims[0][2]
        elif size > 1 and stride:
            dims.insert(0, (stride, size, own))
    start, radix = int(inner.storage_offset()) - int(outer.storage_offset()), [stride for stride, _, _ in dims]
    if start < 0 or inner.dtype != outer.dtype:
        return None
    first = last = _steps_in(start, radix)
    moves = [_steps_in(stride if size > 1 else 0, radix) for size, stride in zip(inner.shape, inner.stride())]
    for size, move in zip(inner.shape, moves):
        last = [index + (size - 1) * step for index, step in zip(last, move)]
    if last[-1] or any(index >= size for index, (_, size, _) in zip(last, dims)):
        return None
    offset, *new_strides = (sum(step * own for step, (_, _, own) in zip(steps, dims)) for steps in (first, *moves))
    return Strided(inner.shape, [stride if size > 1 else 1 for size, stride in zip(inner.shape, new_strides)], offset)


class Frame:
    """Turns places in the memory of eager's tensor into cells of a node. The map must fill that memory with no gaps."""

    def __init__(self, lazy: Lazy, layout: Tensor) -> None:
        self._shape, self.axes, self._layout = lazy.shape, lazy.axes, layout
        self._latest: tuple[Tensor | None, Box] = None, Box((), ())  # one call asks for a box several times

    @functools.cached_property
    def _strides(self) -> tuple[int, ...]:
        return self._layout.view(self._shape).stride()

    @functools.cached_property
    def _outermost_first(self) -> list[tuple[int, int]]:
        """Each dimension of more than one cell, with its stride."""
        dims = [(dim, stride) for dim, stride in enumerate(self._strides) if self._shape[dim] > 1 and stride]
        return sorted(dims, key=lambda each: -each[1])

    def _index_at(self, offset: int) -> list[int]:
        index = [0] * len(self._shape)
        for dim, stride in self._outermost_first:
            index[dim], offset = divmod(offset, stride)
        return index

    def box(self, layout: Tensor) -> Box:
        """A block that holds all the cells at `layout`, which are not none, and seldom many more."""
        known, box = self._latest
        if known is not layout:
            self._latest = _, box = layout, self._box(layout)
        return box

    def _box(self, layout: Tensor) -> Box:
        if layout.itemsize != self._layout.itemsize:
            return Box([0] * len(self._shape), [size - 1 for size in self._shape])
        first = self._index_at(int(layout.storage_offset()))
        last = list(first)
        for size, stride in zip(layout.shape, layout.stride()):
            for dim, step in enumerate(self._index_at(stride) if size > 1 else ()):
                last[dim] += (size - 1) * step
        carried = 0
        for dim, _ in reversed(self._outermost_first):  # a view that runs past the end of a row goes on in the next
            carried, last[dim] = divmod(last[dim] + carried, self._shape[dim])
            if carried:
                first[dim], last[dim] = 0, self._shape[dim] - 1
        return Box(first, last)

    def layout_of(self, box: Box) -> Tensor:
        offset = sum(index * stride for index, stride in zip(box.first, self._strides))
        return self._layout.as_strided(box.shape, self._strides, offset)

    def cells_of(self, box: Box) -> Cells:
        spans = [range(first, last + 1) for first, last in zip(*box)]
        planes = np.zeros((), dtype=np.int64)
        for dim, span in enumerate(spans):
            planes = planes if dim in self.axes else planes[..., None] * self._shape[dim] + np.asarray(span)
        return Cells(simplify(planes.ravel()), spans[self.axes[0]], spans[self.axes[1]])

    def whole(self, node: nodes.Node) -> tuple[Lazy, Tensor]:
        """All of the memory, and its layout."""
        return Lazy(node, self._shape, self.axes), self._layout.view(self._shape)

    def block(self, node: nodes.Node, box: Box) -> Lazy:
        return Lazy(nodes.view(node, self.cells_of(box)), tuple(box.shape), self.axes)

    def cells_at(self, offsets: np.ndarray) -> list[np.ndarray]:
        """The plane, row and column that lie at each of `offsets`."""
        cells = [np.zeros_like(offsets)] * 3
        for dim, (size, stride) in enumerate(zip(self._shape, self._strides)):
            axis = 1 + self.axes.index(dim) if dim in self.axes else 0
            cells[axis] = cells[axis] * size + offsets // max(stride, 1) % max(size, 1)
        return cells

    def view(self, node: nodes.Node, layout: Tensor, like: Lazy) -> Lazy:
        """The part of `node` at `layout`, held as `like` is. Its rows run along the node's, and so do its columns."""
        layout = layout.view(like.shape)
        corners = self.cells_at(offsets_of(layout, without=like.axes).ravel())
        size = [like.shape[axis] for axis in like.axes]
        steps = [
            layout.stride(axis) // self._strides[own] if count > 1 and layout.numel() else 0
            for axis, own, count in zip(like.axes, self.axes, size)
        ]
        if layout.numel() == 0:
            node = nodes.view(node, Cells._make(simplify(np.zeros(n, np.int64)) for n in (len(corners[0]), *size)))
        elif any(np.ptp(index) for index in corners[1:]):
            node = Tiles([node], Cells._make(corners), steps, size)
        else:
            rows, columns = (simplify(c[0] + np.arange(n) * step) for c, n, step in zip(corners[1:], size, steps))
            node = nodes.view(node, Cells(simplify(corners[0]), rows, columns))
        return dataclasses.replace(like, node=node)
