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

from ...torch_compat import is_transforming
from .. import custom_functions, tensor
from ..memory.plain_copies import PlainCopy
from ..memory.sharing import History, Memory
from ..memory.snapshots import SMALL_BYTES
from ..reading.lazy import Lazy

Path = tuple[int, ...]

_MOST_AT_HAND = 64
_with_a_part_at_hand: collections.deque[weakref.ref[Memory]] = collections.deque()


class _Origin:
    """A map [..., rows, columns] as it was when it was indexed, and the same for all that is picked from it."""

    def __init__(self, attention: tensor.AttentionMap) -> None:
        self.lazy = lazy = attention._held
        self.layout = layout = attention._layout
        self.history, self.writes = tensor.history_of(attention), attention._writes
        self.shape, self.strides, self.offset = lazy.shape, layout.stride(), layout.storage_offset()
        self.leading, node = lazy.ndim - 2, lazy.node
        self.is_served = lazy.merged is None and lazy.axes == (self.leading, self.leading + 1) and 0 not in self.shape
        self.is_served &= 0 not in self.strides and not node.whole_axes and not node.has_product
        self.is_served &= self.history.node.requires_grad == node.requires_grad == tensor.is_anchored(attention)
        # How many integers pick the part that is copied. A gradient would tie the rows of a larger one together.
        fitting = (d for d in range(self.leading + 1) if math.prod(self.shape[d:]) * node.dtype.itemsize <= SMALL_BYTES)
        self.depth = self.leading + 1 if node.requires_grad else next(fitting, self.leading + 1)

    def is_of(self, attention: tensor.AttentionMap) -> bool:
        return self.lazy is attention._held and self.layout is attention._layout and self.history is attention._history

    def lazy_at(self, path: Path) -> Lazy:
        lazy, planes = self.lazy, path[: self.leading]
        axes = self.leading - len(planes), self.leading - len(planes) + 1
        rows = range(path[-1], path[-1] + 1) if len(path) > self.leading else None
        return lazy.rearranged(lazy.plane_ids()[planes], axes, rows) if path else lazy

    def map_at(self, path: Path, offset: int) -> tensor.AttentionMap:
        node, depth = self.lazy.node, len(path)
        shell = tensor.empty_shell(self.shape[depth:], node.dtype, node.device, self.strides[depth:], offset)
        vars(shell).update(_picked=(self, path, offset), _history=self.history, _writes=self.writes)
        return tensor.anchored(shell, node) if node.requires_grad else shell

    def plain_at(self, path: Path) -> Tensor:
        """The row or the cell at `path`, as a view of the watched copy of the part around it."""
        history: History = self.history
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


def pick(attention: tensor.AttentionMap, index: Any) -> Tensor | None:
    """Does ``attention[index]``, or returns None if that takes the general path."""
    if type(index) is int:
        index = (index,)
    elif type(index) is not tuple or not index or any(type(each) is not int for each in index):
        return None
    if is_transforming() or (torch.is_grad_enabled() and custom_functions.has_left_a_function(attention)):
        return None
    own = vars(attention)
    if "_picked" in own and "_held" not in own:
        origin, path, offset = own["_picked"]
    else:
        origin = own.get("_origin")
        if origin is None or not origin.is_of(attention):
            tensor.up_to_date(attention, is_read=False)
            origin = own["_origin"] = _Origin(attention)
        path, offset = (), origin.offset
    if not origin.is_served or len(path) + len(index) > len(origin.shape):
        return None
    if origin.history.memory.writes != origin.writes or (
        origin.lazy.node.requires_grad and not torch.is_grad_enabled()
    ):
        return None
    for position in index:
        size = origin.shape[len(path)]
        if not -size <= position < size:
            return None
        offset += position % size * origin.strides[len(path)]
        path += (position % size,)
    if len(path) <= origin.leading:
        return origin.map_at(path, offset)
    return origin.plain_at(path)
