"""Indexing with integers alone, as in a Python loop over heads, rows and cells, at about a plain tensor's speed.

``a[0]`` and ``a[0][h]`` are maps that work out their nodes only if they are used otherwise. A row is a view of a
watched plain copy of a small part of the map around it, which is kept at hand for the next row.
"""

from __future__ import annotations

import collections
import math
import weakref
from typing import Any

import torch
from torch import Tensor

from ..memory.plain_copies import PlainCopy
from ..memory.sharing import History, Memory
from ..memory.snapshots import SMALL_BYTES
from ..reading.lazy import Lazy

Path = tuple[int, ...]

_MOST_AT_HAND = 64
_with_a_part_at_hand: collections.deque[weakref.ref[Memory]] = collections.deque()


class IndexedMap:
    """A map [..., rows, columns] as it was when integers first indexed it. The maps picked from it refer to this."""

    def __init__(self, lazy: Lazy, layout: Tensor, history: History, writes: int, requires_grad: bool) -> None:
        self.lazy, self.layout, self.history, self.writes = lazy, layout, history, writes
        self.shape, self.strides, self.offset = lazy.shape, layout.stride(), int(layout.storage_offset())
        self.leading, node = lazy.ndim - 2, lazy.node
        self.is_served = lazy.merged is None and lazy.axes == (self.leading, self.leading + 1) and 0 not in self.shape
        self.is_served &= 0 not in self.strides and not node.whole_axes and not node.has_product
        self.is_served &= history.node.requires_grad == node.requires_grad == requires_grad
        # How many integers pick the part that is copied. A gradient would tie the rows of a larger one together.
        fitting = (d for d in range(self.leading + 1) if math.prod(self.shape[d:]) * node.dtype.itemsize <= SMALL_BYTES)
        self.depth = self.leading + 1 if node.requires_grad else next(fitting, self.leading + 1)

    def follow(self, path: Path, offset: int, index: Path) -> tuple[Path, int] | None:
        """The path and storage offset after indexing further with `index`, or None if that needs the general rule."""
        if not self.is_served or len(path) + len(index) > len(self.shape) or self.history.memory.writes != self.writes:
            return None
        if self.lazy.node.requires_grad and not torch.is_grad_enabled():
            return None
        for position in index:
            size = self.shape[len(path)]
            if not -size <= position < size:
                return None
            offset += position % size * self.strides[len(path)]
            path += (position % size,)
        return path, offset

    def lazy_at(self, path: Path) -> Lazy:
        lazy, planes = self.lazy, path[: self.leading]
        axes = self.leading - len(planes), self.leading - len(planes) + 1
        rows = range(path[-1], path[-1] + 1) if len(path) > self.leading else None
        return lazy.rearranged(lazy.plane_ids()[planes], axes, rows) if path else lazy

    def plain_at(self, path: Path) -> Tensor:
        """The row or the cell at `path`, as a view of the watched copy of the part around it."""
        history = self.history
        memory, part, held = history.memory, path[: self.depth], history.memory.at_hand
        if held is not None and held[0][0] is self.layout and held[0][1:] == (history.track, part):
            copy = held[1]
        else:
            memory.at_hand = None
            copy = history.copy_at(self.layout[part], lambda: self._values_at(part))
            _keep_at_hand(memory, (self.layout, history.track, part), copy)
        view = copy.values[path[self.depth :]]
        if copy.is_overlapped and len(memory.copies) > 1:
            return history.tied(view, copy, self.layout[path])
        return copy.handed_out(view)

    def _values_at(self, path: Path) -> Tensor:
        values = self.lazy_at(path).dense()
        return values[0] if len(path) > self.leading else values


def _keep_at_hand(memory: Memory, key: Any, copy: PlainCopy) -> None:
    memory.at_hand = key, copy
    memory.copies.add(copy)
    _with_a_part_at_hand.append(weakref.ref(memory))
    if len(_with_a_part_at_hand) > _MOST_AT_HAND:
        oldest = _with_a_part_at_hand.popleft()()
        if oldest is not None and oldest is not memory:
            oldest.at_hand = None
