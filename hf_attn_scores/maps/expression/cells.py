"""Index arithmetic for saying which cells (planes, rows and columns) of a stack of matrices are wanted."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...spec import Selector, block_cells

# Positions along one axis. Not tensors, which would follow torch's default device and inference mode.
Index = range | np.ndarray

PLANES, ROWS, COLUMNS = range(3)
_ROWS_FOR_A_FULL_TILE = 64


def as_array(index: Index) -> np.ndarray:
    return np.arange(index.start, index.stop, dtype=np.int64) if isinstance(index, range) else index


def simplify(index: Index) -> Index:
    """Turns consecutive positions into a range, and any others into an array."""
    if len(index) == 0:
        return range(0)
    first = int(index[0])
    if isinstance(index, range):
        consecutive = index.step == 1 or len(index) == 1
        return range(first, first + len(index)) if consecutive else np.arange(first, index.stop, index.step)
    if index[-1] - first == len(index) - 1 and (len(index) < 3 or (index[1:] - index[:-1] == 1).all()):
        return range(first, first + len(index))
    return index


def compose(outer: Index, inner: Index) -> Index:
    """Picks from one index by another: ``outer[inner]``."""
    return simplify(outer[inner.start : inner.stop] if isinstance(inner, range) else as_array(outer)[inner])


def is_sorted(index: Index) -> bool:
    return isinstance(index, range) or bool((np.diff(index) >= 0).all())


def distinct(index: Index) -> tuple[Index, Index]:
    """Splits an index into its sorted distinct positions, and where each given one is among them."""
    if isinstance(index, range):
        return index, range(len(index))
    positions, inverse = np.unique(index, return_inverse=True)
    return simplify(positions), simplify(inverse)


def union(first: Index, second: Index) -> Index:
    """Joins two indices that are each sorted and distinct into a third that is too."""
    if isinstance(first, range) and isinstance(second, range):
        if first == second:
            return first
        if first.start <= second.stop and second.start <= first.stop:
            return range(min(first.start, second.start), max(first.stop, second.stop))
    return simplify(np.union1d(as_array(first), as_array(second)))


def union_of(indices: Sequence[Index]) -> Index:
    """Does `union` for many indices, none of them empty, in time that is linear in their number."""
    is_held = np.zeros(max(index[-1] for index in indices) + 1, dtype=bool)
    for index in indices:
        is_held[slice(index.start, index.stop) if isinstance(index, range) else index] = True
    return simplify(np.flatnonzero(is_held))


def hull(stretches: Iterable[range]) -> range:
    """The shortest range that holds every one of `stretches`."""
    filled = [each for each in stretches if each]
    return range(min(each.start for each in filled), max(each.stop for each in filled)) if filled else range(0)


def places_in(whole: Index, part: Index) -> Index:
    """The positions of `part` within `whole`, a sorted index that contains it."""
    if isinstance(whole, np.ndarray):
        return simplify(np.searchsorted(whole, as_array(part)))
    first = whole.start
    return simplify(range(part.start - first, part.stop - first) if isinstance(part, range) else part - first)


def found_in(index: Index, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether a sorted index has each position, and where."""
    if isinstance(index, range):
        return (positions >= index.start) & (positions < index.stop), positions - index.start
    places = np.searchsorted(index, positions).clip(max=len(index) - 1)
    return index[places] == positions, places


def selector(index: Index) -> Selector:
    return slice(index.start, index.stop) if isinstance(index, range) else torch.from_numpy(np.ascontiguousarray(index))


def take(tensor: Tensor, axis: int, index: Index) -> Tensor:
    if isinstance(index, range):
        return tensor if len(index) == tensor.shape[axis] else tensor.narrow(axis, index.start, len(index))
    return tensor.index_select(axis, torch.from_numpy(np.ascontiguousarray(index)).to(tensor.device))


def take_each(tensor: Tensor, indices: Sequence[Index]) -> Tensor:
    """Takes along the leading axes, apart from those that broadcast."""
    for axis in sorted(range(len(indices)), key=lambda axis: not isinstance(indices[axis], range)):  # views first
        tensor = tensor if tensor.shape[axis] == 1 else take(tensor, axis, indices[axis])
    return tensor


def even_parts(length: int, largest: int) -> Iterator[range]:
    """Cuts `length` into the fewest parts of at most `largest`, all but equal. There is always one."""
    parts = max(1, -(-length // max(1, largest)))
    return (range(length * i // parts, length * (i + 1) // parts) for i in range(parts))


class Cells(NamedTuple):
    """A block of a node: every combination of these planes, rows and columns."""

    planes: Index
    rows: Index
    columns: Index

    @staticmethod
    def all(shape: tuple[int, int, int]) -> Cells:
        return Cells(range(shape[0]), range(shape[1]), range(shape[2]))

    @staticmethod
    def enclosing(blocks: Sequence[Cells]) -> Cells:
        """The smallest block that holds every one of `blocks`."""
        return blocks[0] if len(blocks) == 1 else Cells._make(map(union_of, zip(*blocks)))

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.planes), len(self.rows), len(self.columns)

    @property
    def size(self) -> int:
        return len(self.planes) * len(self.rows) * len(self.columns)

    def is_all_of(self, shape: tuple[int, int, int]) -> bool:
        return self.shape == shape and all(isinstance(index, range) for index in self)

    def along(self, axis: int, index: Index) -> Cells:
        return Cells._make((*self[:axis], index, *self[axis + 1 :]))

    def within(self, outer: Cells) -> Cells:
        return Cells._make(map(compose, outer, self))

    def transposed(self) -> Cells:
        return Cells(self.planes, self.columns, self.rows)

    def row_blocks(self, device: torch.device) -> Iterator[tuple[tuple[slice, slice], Cells]]:
        """Blocks of whole rows, each with its place among these cells.

        A block takes enough rows for the kernels and then as many planes as fit, since planes often share work.
        """
        planes, rows, columns = self.shape
        rows_that_fit = block_cells(device) // max(1, columns)
        if device.type == "cpu" and 2 * planes * _ROWS_FOR_A_FULL_TILE <= rows_that_fit < planes * rows:
            rows_that_fit //= 2  # malloc would give a few whole blocks back to the system, to be faulted in anew
        for some_planes in even_parts(planes, rows_that_fit // max(1, min(rows, _ROWS_FOR_A_FULL_TILE))):
            for some_rows in even_parts(rows, rows_that_fit // max(1, len(some_planes))):
                place = slice(some_planes.start, some_planes.stop), slice(some_rows.start, some_rows.stop)
                yield place, Cells(compose(self.planes, some_planes), compose(self.rows, some_rows), self.columns)
