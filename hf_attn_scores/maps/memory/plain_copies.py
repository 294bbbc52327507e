"""The plain tensors that stand for views of a map, such as its rows, and an index of where they lie in it."""

from __future__ import annotations

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...torch_compat import storage_handle, storage_use_count
from ...transforms import outside_inference_mode
from ..expression.nodes import Node
from ..expression.operators import with_values_of
from .layouts import Box, Strided, compact_strides, geometry_of, located
from .snapshots import Checksums, Duplicate, is_checksummed

_FEWEST_SLOTS = 16


@dataclasses.dataclass(eq=False)
class Track:
    """The latest node of one autograd history. A map and its detached views have one each."""

    node: Node
    writes: int  # how many of the memory's writes `node` includes


def _laid_out(values: Tensor, layout: Tensor) -> Tensor:
    """`values`, which nobody else uses, in memory of their own that is contiguous just where `layout` is."""
    may_stay = is_checksummed(values) and values.is_contiguous() and layout.is_contiguous() and not values.requires_grad
    if may_stay and not values.is_inference() and values.untyped_storage().nbytes() == values.nbytes:
        return values.detach()
    room = values.new_empty_strided(layout.shape, compact_strides(layout))
    if (size := room.untyped_storage().nbytes()) > room.nbytes:  # a pickle writes the gaps between cells too
        room.as_strided((size // room.itemsize,), (1,)).zero_()
    room.copy_(values.detach())
    return with_values_of(values, room) if values.requires_grad else room


class PlainCopy:
    """The values of a map at `layout` in memory of their own, with a snapshot by which writes to them are found.

    It must not refer to the map's `Memory`: a cycle would keep queries and keys until the next garbage collection.
    """

    def __init__(self, track: Track, values: Tensor, layout: Tensor, box: Box) -> None:
        self.track, self.layout, self.box = track, layout, box
        with outside_inference_mode():
            self.values = _laid_out(values, layout)
            self._storage = self.values.untyped_storage()
            uses = self._uses()
            own = self.values
            self.snapshot = Checksums(own) if is_checksummed(values) else Duplicate(own, values.detach())
        self._own_uses = _USES_OF_A_NEW_TENSOR + self._uses() - uses
        self._grad_fn = self.values.grad_fn
        self.is_overlapped = self.is_known_changed = False
        self._views: list[weakref.ref[Tensor]] = []
        self._most_views = _FEWEST_SLOTS

    def _uses(self) -> int:
        return storage_use_count(storage_handle(self._storage))

    def is_in_use(self, apart_from: int = 0) -> bool:
        """Whether more than `apart_from` tensors or arrays of the user's share this copy's memory."""
        return self._uses() - apart_from > self._own_uses

    def part_at(self, layout: Tensor) -> Strided | None:
        """Where the cells at `layout` lie in `values`, if they are all there."""
        if geometry_of(layout) == geometry_of(self.layout):
            return Strided(self.values.shape, self.values.stride(), 0)
        return located(layout, self.layout, self.values.stride())

    def handed_out(self, view: Tensor) -> Tensor:
        """Remembers a view of `values` that the user gets."""
        if len(self._views) >= self._most_views:
            self._views = [each for each in self._views if each() is not None]
            self._most_views = _FEWEST_SLOTS + 2 * len(self._views)
        self._views.append(weakref.ref(view))
        return view

    def views(self) -> list[Tensor]:
        return [view for each in self._views if (view := each()) is not None]

    def has_unknown_views(self) -> bool:
        """Whether the copy is used by arrays, or by tensors that the user made from its `views`."""
        return self.is_in_use(len(self.views()))

    def has_new_history(self) -> bool:
        return self.values.grad_fn is not self._grad_fn

    def has_changed(self, part: Strided | None = None) -> bool:
        self.is_known_changed = self.is_known_changed or self.has_new_history() or self.snapshot.has_changed(part)
        return self.is_known_changed

    def settle(self, part: Strided | None = None) -> None:
        """Notes that the map now has these values too."""
        self.snapshot.renew(part)
        self._grad_fn, self.is_known_changed = self.values.grad_fn, False


def _uses_of_a_new_tensor() -> int:
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return storage_use_count(storage_handle(storage))


_USES_OF_A_NEW_TENSOR = _uses_of_a_new_tensor()


class PlainCopies:
    """A map's plain copies, oldest first. Those near a place are found in one comparison of arrays."""

    def __init__(self) -> None:
        self._by_id: dict[int, PlainCopy] = {}
        self._table = np.empty((0, 0), dtype=np.int64)  # a column of id and box for each. Stale ones stay a while
        self._filled, self._lock = 0, threading.Lock()
        self._hull: Box | None = None  # of every copy so far. A loop's next row lies outside, and needs no search

    def __len__(self) -> int:
        return len(self._by_id)

    def __iter__(self) -> Iterator[PlainCopy]:
        return iter(list(self._by_id.values()))

    def newest(self, count: int) -> list[PlainCopy]:
        return list(itertools.islice(reversed(self._by_id.values()), count))

    def add(self, copy: PlainCopy) -> None:
        with self._lock:
            if id(copy) not in self._by_id:
                first, last = self._hull or copy.box
                self._hull = Box(list(map(min, first, copy.box.first)), list(map(max, last, copy.box.last)))
                self._by_id[id(copy)] = copy
                self._index(copy)

    def _index(self, copy: PlainCopy) -> None:
        if len(self) <= _FEWEST_SLOTS:  # so few are looked at one by one
            self._filled = self._table.shape[1]
            return
        is_full = self._filled == self._table.shape[1]
        if is_full:
            self._table = np.empty((1 + 2 * len(copy.box.first), _FEWEST_SLOTS + 2 * len(self)), dtype=np.int64)
            self._filled = 0
        for each in self if is_full else (copy,):
            self._table[:, self._filled] = (id(each), *each.box.first, *(-last for last in each.box.last))
            self._filled += 1

    def drop(self, copy: PlainCopy) -> None:
        self._by_id.pop(id(copy), None)

    def near(self, box: Box) -> list[PlainCopy]:
        """The copies whose boxes meet `box`."""
        if self._hull is None or not self._hull.meets(box):
            return []
        found = list(self._by_id.values()) if len(self) <= _FEWEST_SLOTS else self._looked_up(box)
        return [copy for copy in found if copy.box.meets(box)]  # an id may have passed to another copy

    def _looked_up(self, box: Box) -> list[PlainCopy]:
        with self._lock:
            table = self._table[:, : self._filled]
        bounds = np.array([*box.last, *(-first for first in box.first)])
        ids = table[0, (table[1:] <= bounds[:, None]).all(0)].tolist()
        return [copy for each in dict.fromkeys(ids) if (copy := self._by_id.get(each)) is not None]
