"""A node with a tensor's shape: the form in which operations see a map."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec import ALL, block_cells, unexpand
from ..expression import nodes, trees
from ..expression.cells import COLUMNS, ROWS, Cells, Index, distinct, even_parts, simplify
from ..expression.factors import Factors
from ..expression.nodes import Node
from . import formulas, streaming
from .limits import check_fits, limit_for


class NeedsDenseError(Exception):
    """Says that a torch call has no lazy form, so it must run on the map's dense values."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Lazy:
    """A node seen as a tensor of any number of dimensions.

    The node's rows and columns lie along `axes`. Its planes run through the other dimensions in order.
    """

    node: Node
    shape: tuple[int, ...]
    axes: tuple[int, int]
    merged: tuple[int, ...] | None = None  # the shape that users see, if a reshape has merged an axis with others

    @staticmethod
    def of_planes(node: Node, leading: Sequence[int]) -> Lazy:
        return Lazy(node, (*leading, *node.shape[1:]), (len(leading), len(leading) + 1))

    @staticmethod
    def of_tensor(tensor: Tensor, axes: tuple[int, int], copy: bool) -> Lazy:
        compact = unexpand(tensor).movedim(axes, (-2, -1))
        if copy:
            compact = compact.clone(memory_format=torch.contiguous_format)
        values = compact.reshape(math.prod(compact.shape[:-2]), *compact.shape[-2:])
        node = nodes.Dense(values, (len(values), tensor.shape[axes[0]], tensor.shape[axes[1]]))
        ids = np.arange(len(values)).reshape(*compact.shape[:-2], 1, 1)
        ids = np.broadcast_to(np.moveaxis(ids, (-2, -1), axes), _flattened(tensor.shape, axes))
        return Lazy(node, (), axes).rearranged(ids, axes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def outer_shape(self) -> tuple[int, ...]:
        return self.shape if self.merged is None else self.merged

    @property
    def leading(self) -> tuple[int, ...]:
        return tuple(size for dim, size in enumerate(self.shape) if dim not in self.axes)

    def dim(self, dim: Any) -> int:
        if not isinstance(dim, int | np.integer) or isinstance(dim, bool):
            raise NeedsDenseError
        if not -self.ndim <= dim < self.ndim:
            raise IndexError(f"Dimension {dim} is out of range for an attention map of shape {list(self.shape)}.")
        return int(dim) % self.ndim

    def plane_ids(self) -> np.ndarray:
        """The planes' numbers, in this shape with both axes of size 1. NumPy rearranges them for `rearranged`."""
        return np.arange(self.node.shape[0]).reshape(_flattened(self.shape, self.axes))

    def rearranged(
        self, ids: np.ndarray, axes: tuple[int, int], rows: Index | None = None, columns: Index | None = None
    ) -> Lazy:
        """A view with the planes that `ids` numbers (see `plane_ids`), and with these rows and columns."""
        _, all_rows, all_columns = Cells.all(self.node.shape)
        rows, columns = all_rows if rows is None else rows, all_columns if columns is None else columns
        shape = list(ids.shape)
        shape[axes[0]], shape[axes[1]] = len(rows), len(columns)
        return Lazy(nodes.view(self.node, Cells(simplify(ids.flatten()), rows, columns)), tuple(shape), axes)

    def take(self, dim: int, index: Index) -> Lazy:
        index = simplify(index)
        if dim not in self.axes:
            return self.rearranged(self.plane_ids().take(np.asarray(index, dtype=np.int64), dim), self.axes)
        cells = Cells.all(self.node.shape).along(ROWS if dim == self.axes[0] else COLUMNS, index)
        return Lazy(nodes.view(self.node, cells), (*self.shape[:dim], len(index), *self.shape[dim + 1 :]), self.axes)

    def broadcast_to(self, shape: Sequence[int]) -> Lazy:
        if tuple(shape) == self.shape:
            return self
        added = len(shape) - self.ndim
        axes = self.axes[0] + added, self.axes[1] + added
        rows, columns = (
            None if shape[axis] == size else simplify(np.zeros(shape[axis], dtype=np.int64))
            for axis, size in zip(axes, self.node.shape[1:])
        )
        return self.rearranged(np.broadcast_to(self.plane_ids(), _flattened(shape, axes)), axes, rows, columns)

    def with_node(self, node: Node) -> Lazy:
        return Lazy(node, self.shape, self.axes, self.merged)

    def unmerged(self) -> Lazy:
        return Lazy(self.node, self.shape, self.axes)

    def with_columns_along(self, dim: int) -> Lazy:
        """The same tensor, held so that `dim`, which is one of the two axes, is the node's columns."""
        if dim not in self.axes:
            raise NeedsDenseError
        return self if dim == self.axes[1] else Lazy(self.node.transposed(), self.shape, self.axes[::-1])

    def with_axes(self, axes: tuple[int, int]) -> Lazy:
        if set(axes) != set(self.axes):
            raise NeedsDenseError
        return self.with_columns_along(axes[1])

    def read(self, dim: int, readout: streaming.Readout, operand: Tensor | None = None) -> tuple[Tensor, ...]:
        """Runs a readout along `dim`. The results are plain, and have this shape apart from the size of `dim`."""
        lazy = self.with_columns_along(dim)
        return tuple(map(lazy._shaped, streaming.read(lazy.node, readout, operand)))

    def _shaped(self, planes: Tensor) -> Tensor:
        shaped = planes.reshape(*self.leading, *planes.shape[1:])
        is_in_order = self.axes == (self.ndim - 2, self.ndim - 1)
        return (shaped if is_in_order else shaped.movedim((-2, -1), self.axes)).contiguous()

    def dense(self, cause: str | None = None) -> Tensor:
        """Computes every value, within the dense limit. `cause` names the operation that asked, if the user did not."""
        dtype = self.node.dtype
        check_fits(self.outer_shape, dtype, self.node.device, cause)
        if self.merged is not None:
            return self.unmerged().dense().view(self.merged)
        if (block := _in_one_call(self.node)) is not None:
            return self._shaped(block)
        # A block of a `Dense` node is a view of the node's tensor, which the caller must not be able to change.
        is_view = any(isinstance(node, nodes.Dense) for node in trees.walk(self.node))
        axis = self.axes[0] if ROWS in self.node.whole_axes else self.axes[1]
        return self.read(axis, formulas.of_rows(lambda block: block.to(dtype, copy=is_view)))[0]


def _in_one_call(node: Node) -> Tensor | None:
    """The node's values from a single call of a kernel, or None if they have to be streamed."""
    source, cells = (node.children[0], node.cells) if isinstance(node, nodes.View) else (node, Cells.all(node.shape))
    if not isinstance(source, Factors) or source.dtype == torch.float64:
        return None
    if source.dtype != torch.float32:
        # Kernels write fp32. The CPU rounds it faster a block at a time, and a GPU all at once, given room for both.
        size = math.prod(cells.shape) * (torch.float32.itemsize + source.dtype.itemsize)
        if source.device.type == "cpu" or size > limit_for(size, source.device):
            return None
    block = source.block_in_one_call(cells)
    return None if block is None else block.to(source.dtype)


def _flattened(shape: Sequence[int], axes: tuple[int, int]) -> tuple[int, ...]:
    return tuple(1 if dim in axes else size for dim, size in enumerate(shape))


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
