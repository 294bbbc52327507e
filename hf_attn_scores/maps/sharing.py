"""What a map shares with its views, so that a write to one is seen by all.

Nodes never change, and a write puts a new one in `Memory`. A plain result that would be a view of eager's tensor, such
as a row, is a copy that the memory watches: it takes in what was written to the copy when the map is next used.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..torch_compat import base_of, is_transforming, storage_handle, storage_use_count, version_of
from ..transforms import outside_inference_mode
from . import patches
from .layouts import Frame, compact_strides, extent, offsets_of, place_of
from .lazy import Lazy
from .limits import check_fits
from .nodes import Node
from .ops.indexing import pick_cells

# Writes through `.data` or NumPy leave no trace but the values. While copies are few and small, those are compared.
_FEW_COPIES, SMALL_COPY_BYTES = 8, 1 << 18
_BYTES_BETWEEN_SWEEPS, _BYTES_OF_BOOKKEEPING = 8 << 20, 2 << 10


@contextlib.contextmanager
def keeping_history() -> Iterator[None]:
    """Turns autograd on, so that catching up with a write keeps its history under any mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Memory:
    """What a map and its views share in place of eager's storage: the latest node, and the plain copies to watch."""

    def __init__(self, lazy: Lazy, layout: Tensor) -> None:
        self.frame, self.latest, self.writes = Frame(lazy, layout), lazy.node, 0
        self.copies: dict[int, _Copy] = {}
        self.at_hand: tuple[Any, Tensor] | None = None  # a copy that is kept for the next row, and what it is of
        self._counter: Tensor | None = None  # the copies share its version, so one look tells if any was written to
        self._seen_version = 0

    def new_copy(self, values: Tensor, layout: Tensor) -> Tensor:
        with outside_inference_mode():
            if self._counter is None:
                self._counter = values.new_empty(0)
            copy = self._counter.detach()
            copy.data = values.new_empty_strided(layout.shape, compact_strides(layout)).copy_(values.detach())
        return copy

    def catch_up(self) -> None:
        """Brings into the map whatever has been written to its plain copies."""
        if not self.copies or self._counter is None:
            return
        was_written = version_of(self._counter) != self._seen_version
        if not was_written and len(self.copies) > _FEW_COPIES:
            return
        changes = []
        for key, copy in list(self.copies.items()):
            is_in_use = copy.is_in_use()
            is_quick = copy.values.is_cpu and (not is_in_use or copy.values.nbytes <= SMALL_COPY_BYTES)
            if (was_written or is_quick) and copy.has_changed():
                changes.append((copy, *copy.changes()))
            elif not is_in_use:
                self.copies.pop(key, None)
        if changes:
            self._take_in(changes)
        self._seen_version = version_of(self._counter)

    def _take_in(self, changes: list[tuple[_Copy, np.ndarray, Tensor]]) -> None:
        """Writes the copies' changed cells to the map, and updates the other copies that hold those cells."""
        every = np.sort(np.concatenate([np.unique(offsets) for _, offsets, _ in changes]))
        if (every[1:] == every[:-1]).any():
            raise RuntimeError(
                "Two plain views of this attention map, such as a row and a column, were both changed at the same "
                "cell, and neither saw the other's change. Take the second view after writing to the first."
            )
        with keeping_history():
            for copy, offsets, values in changes:
                history = History(self, copy.track)
                positions = np.ravel_multi_index(self.frame.cells_at(offsets), self.latest.shape)
                history.put(patches.scattered(history.node, positions, values), copy.has_new_history())
                copy.settle()
        own = {id(copy): len(offsets) for copy, offsets, _ in changes}

        def has_others_writes(copy: _Copy) -> bool:
            first, last = np.searchsorted(every, (copy.extent.start, copy.extent.stop))
            return last - first > own.get(id(copy), 0)

        self._refresh(has_others_writes)

    def refresh_copies(self, written: range) -> None:
        self._refresh(lambda copy: copy.extent.start < written.stop and written.start < copy.extent.stop)

    def _refresh(self, is_stale: Callable[[_Copy], bool]) -> None:
        self.at_hand = None  # or each write would have to refresh it
        with keeping_history():
            for key, copy in list(self.copies.items()):
                if not copy.is_in_use():
                    self.copies.pop(key, None)
                elif is_stale(copy):
                    copy.values.copy_(History(self, copy.track).read(copy.layout))
                    copy.settle()
        self._seen_version = 0 if self._counter is None else version_of(self._counter)

    def drop_unused_copies(self) -> None:
        if self._counter is not None and version_of(self._counter) == self._seen_version:
            for key, copy in list(self.copies.items()):
                if not copy.is_in_use() and not (copy.values.is_cpu and copy.has_changed()):
                    self.copies.pop(key, None)


@dataclasses.dataclass(eq=False)
class _Track:
    """The node that one autograd history has reached."""

    node: Node
    writes: int  # those of the memory that `node` has seen


class History(NamedTuple):
    """The values of a `Memory` with one autograd history. Views share theirs, and `detach` starts another."""

    memory: Memory
    track: _Track

    @staticmethod
    def starting(memory: Memory, node: Node, writes: int | None = None) -> History:
        """`node` has seen so many of the memory's `writes`, by default all."""
        return History(memory, _Track(node, memory.writes if writes is None else writes))

    @property
    def node(self) -> Node:
        memory, track = self
        if track.writes != memory.writes:
            track.node, track.writes = patches.with_values_of(track.node, memory.latest), memory.writes
        return track.node

    def put(self, node: Node, is_recorded: bool) -> None:
        memory, track = self
        track.node = memory.latest = node if is_recorded else patches.with_values_of(self.node, node)
        track.writes = memory.writes = memory.writes + 1

    def read(self, layout: Tensor) -> Tensor:
        """Computes the plain values that a view at `layout` would have."""
        check_fits(layout.shape, torch.int64, torch.device("cpu"))
        node, cells = self.node, self.memory.frame.cells_at(offsets_of(layout).ravel())
        return pick_cells(Lazy(node, node.shape, (1, 2)), dict(enumerate(cells)), (layout.numel(),), 0).view(
            layout.shape
        )

    def layout_of(self, plain: Tensor) -> Tensor | None:
        """Where a plain tensor lies in the map, if it is the latest that `watch` gave."""
        copy = next(reversed(self.memory.copies.values()), None)
        is_latest = copy is not None and copy.track is self.track and base_of(plain) is copy.values
        return copy.layout if copy is not None and is_latest and place_of(plain) == place_of(copy.values) else None

    def watch(self, values: Tensor, layout: Tensor) -> Tensor:
        """Makes a copy of `values`, which were read at `layout`, whose changes will reach the map."""
        if values.numel() == 0:
            return values
        check_fits(values.shape, values.dtype, values.device)
        memory = self.memory
        own = _Copied.apply(values, memory, layout) if values.requires_grad else memory.new_copy(values, layout)
        if is_transforming() and forward_ad.unpack_dual(values).tangent is not None:
            own.copy_(values)
        copy = _Copy(self.track, own, values.detach(), layout)
        _sweeper.note(memory, values.nbytes)
        result = own[...]  # a view, so that the count of its storage's users tells whether it lives
        memory.copies[id(copy)] = copy
        return result


class _Copied(torch.autograd.Function):
    """Makes a watched copy that passes its gradient on to the original."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, memory: Memory, layout: Tensor) -> Tensor:
        return memory.new_copy(values, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


class _Copy:
    """A plain tensor that stands for a view of a map, with its values as last seen, so that writes can be found.

    It must not refer to its memory: a cycle would keep queries and keys until the next garbage collection.
    """

    def __init__(self, track: _Track, values: Tensor, as_read: Tensor, layout: Tensor) -> None:
        self.track, self.values, self.layout, self.extent = track, values, layout, extent(layout)
        self._as_read, self._grad_fn, self._storage = as_read, values.grad_fn, values.untyped_storage()
        self._own_uses = storage_use_count(storage_handle(self._storage))

    def is_in_use(self) -> bool:
        return storage_use_count(storage_handle(self._storage)) > self._own_uses

    def settle(self) -> None:
        self._as_read, self._grad_fn = self.values.detach().clone(), self.values.grad_fn

    def has_new_history(self) -> bool:
        return self.values.grad_fn is not self._grad_fn

    def _differs(self) -> Tensor:
        return (self.values != self._as_read) & ~(self.values.isnan() & self._as_read.isnan())

    def has_changed(self) -> bool:
        return self.has_new_history() or (not torch.equal(self.values, self._as_read) and bool(self._differs().any()))

    def changes(self) -> tuple[np.ndarray, Tensor]:
        """The places in memory that were written to, and their values."""
        if self.values.dtype != self.track.node.dtype:
            raise RuntimeError("A view of an attention map as another dtype was changed. Change a.dense() instead.")
        with keeping_history():
            changed = torch.ones_like(self.values, dtype=torch.bool) if self.has_new_history() else self._differs()
            values = self.values[changed]
        return offsets_of(self.layout)[changed.numpy(force=True)], values


class _Sweeper:
    """Lets go of copies that their users have dropped, even if their maps are never used again."""

    def __init__(self) -> None:
        self._memories: weakref.WeakSet[Memory] = weakref.WeakSet()
        self._allowance, self._lock = _BYTES_BETWEEN_SWEEPS, threading.Lock()

    def note(self, memory: Memory, size: int) -> None:
        with self._lock:
            self._allowance -= size + _BYTES_OF_BOOKKEEPING
            if self._allowance < 0:
                for each in self._memories:
                    each.drop_unused_copies()
                self._memories = weakref.WeakSet(each for each in self._memories if each.copies)
                # The more are in use, the rarer the sweeps, which keeps their total cost linear.
                in_use = sum(len(each.copies) for each in self._memories)
                self._allowance = _BYTES_BETWEEN_SWEEPS + in_use * _BYTES_OF_BOOKKEEPING
            self._memories.add(memory)


_sweeper = _Sweeper()
