"""What a map shares with its views, so that a write to one is seen by all.

Nodes never change, and a write puts a new one in `Memory`. A plain result that would be a view of eager's tensor, such
as a row or an array, is a copy that the memory watches: before any cells are read or written, it takes in what was
written to the copies that hold them. A view that lies inside another shares its copy. One that only crosses another is
synced with it at each use.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ...spec import unexpand
from ...torch_compat import base_of, is_transforming, share_memory
from ..expression import patches, trees
from ..expression.nodes import Node
from ..reading.lazy import Lazy, pick_cells
from ..reading.limits import check_fits
from .layouts import Frame, Strided, geometry_of, has_repeats, located, offsets_of
from .plain_copies import PlainCopies, PlainCopy, Track
from .snapshots import SMALL_BYTES, differing
from .synced import synced, synced_array

_BYTES_BETWEEN_SWEEPS, _BYTES_OF_BOOKKEEPING = 8 << 20, 2 << 10
# A write makes a map's next node from its latest, so two at once would lose one. Maps may be written into each other.
one_write_at_a_time = threading.RLock()


@contextlib.contextmanager
def keeping_history() -> Iterator[None]:
    """Turns autograd on, so that catching up with a write keeps its history under any mode."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


class Memory:
    """What a map and its views share in place of eager's storage: the latest node, and the plain copies to watch."""

    def __init__(self, lazy: Lazy, layout: Tensor) -> None:
        self.frame, self.latest, self.writes = Frame(lazy, layout), lazy.node, 0
        self.copies = PlainCopies()
        self.at_hand: tuple[Any, PlainCopy] | None = None  # (key, copy): the block that a loop over rows is reading

    def copies_near(self, layout: Tensor) -> list[PlainCopy]:
        return self.copies.near(self.frame.box(layout)) if self.copies and layout.numel() else []

    def catch_up(self, layout: Tensor) -> None:
        """Brings into the map whatever has been written to plain copies of the cells at `layout`."""
        changed: list[PlainCopy] = []
        seen: set[int] = set()
        pending = [layout]
        while pending:  # a changed copy will be passed on to its neighbours, so their own changes must come too
            place = pending.pop()
            for copy in self.copies_near(place):
                if id(copy) in seen:
                    continue
                is_dropped = not copy.is_in_use()
                if copy.has_changed(None if is_dropped else copy.part_at(place)):
                    changed.append(copy)
                    seen.add(id(copy))
                    pending.append(copy.layout)
                elif is_dropped and not self._is_held(copy):
                    self.copies.drop(copy)
        if changed:
            with one_write_at_a_time, keeping_history():
                self._take_in([copy for copy in changed if copy.has_changed()])  # or another thread has taken it in

    def catch_up_with_autograd(self) -> None:
        """Brings in the writes that autograd recorded, which takes no look at any values."""
        for copy in self.copies:
            if copy.has_new_history():
                self.catch_up(copy.layout)

    def _take_in(self, changed: list[PlainCopy]) -> None:
        """Writes the copies' changed cells to the map, and updates the other copies that hold those cells."""
        masks = [self._changed_cells(copy) for copy in changed]
        neighbours = [[each for each in self.copies.near(copy.box) if each is not copy] for copy in changed]
        is_contested = [any(each.is_known_changed for each in near) for near in neighbours]
        _refuse_conflicts([(copy, mask) for copy, mask, shared in zip(changed, masks, is_contested) if shared])
        for copy, mask, shared in zip(changed, masks, is_contested):
            history = History(self, copy.track)
            node = None if shared else self._with_block(history.node, copy, mask)
            if node is None:
                cells = self.frame.cells_at(offsets_of(copy.layout)[mask.numpy(force=True)])
                positions = np.ravel_multi_index(cells, self.latest.shape)
                node = patches.scattered(history.node, positions, copy.values[mask])
            history.put(node, copy.has_new_history())
            copy.settle()
        for copy in changed:
            self.refresh_copies(copy.layout, but=copy)

    def _changed_cells(self, copy: PlainCopy) -> Tensor:
        if copy.values.dtype != copy.track.node.dtype:
            raise RuntimeError("A view of an attention map as another dtype was changed. Change a.dense() instead.")
        if copy.has_new_history():
            return torch.ones_like(copy.values, dtype=torch.bool)
        with torch.no_grad():
            before = copy.snapshot.before
            return differing(copy.values, History(self, copy.track).read(copy.layout) if before is None else before)

    def _with_block(self, node: Node, copy: PlainCopy, mask: Tensor) -> Node | None:
        """`node` patched with a whole large copy, or None if listing the changed cells takes less memory."""
        if copy.values.nbytes <= SMALL_BYTES or 4 * int(mask.count_nonzero()) < mask.numel():
            return None
        if (part := copy.part_at(self.frame.layout_of(copy.box))) is None:
            return None
        patch = Lazy.of_tensor(copy.values.as_strided(*part), self.frame.axes, copy=True)
        return patches.patched(node, self.frame.cells_of(copy.box), patch.node)

    def refresh_copies(self, written: Tensor, but: PlainCopy | None = None) -> None:
        """Updates the copies of the cells at the layout `written`, with which `catch_up` came before the write."""
        self.at_hand = None  # or each write would have to refresh it
        with keeping_history():
            for copy in self.copies_near(written):
                if not copy.is_in_use() and not copy.has_changed():
                    self.copies.drop(copy)
                elif copy is not but:
                    part = copy.part_at(cells := unexpand(written))
                    target = copy.values if part is None else copy.values.as_strided(*part)
                    target.copy_(History(self, copy.track).read(copy.layout if part is None else cells))
                    copy.settle(part)

    def drop_if_unused(self, copy: PlainCopy, ending: int = 0) -> None:
        """Lets go of a copy that nobody holds, unless it has a write to bring in."""
        # Another thread may take a view of it during the comparison.
        if not (self._is_held(copy, ending) or copy.has_changed() or self._is_held(copy, ending)):
            self.copies.drop(copy)

    def _is_held(self, copy: PlainCopy, ending: int = 0) -> bool:
        at_hand = self.at_hand
        return copy.is_in_use(ending) or (at_hand is not None and at_hand[1] is copy)


def _refuse_conflicts(changes: list[tuple[PlainCopy, Tensor]]) -> None:
    offsets = [np.unique(offsets_of(copy.layout)[mask.numpy(force=True)]) for copy, mask in changes]
    if offsets and len(np.unique(np.concatenate(offsets))) < sum(map(len, offsets)):
        raise RuntimeError(
            "Two views of this attention map, such as two of `np.asarray`, were both changed at the same cell, and "
            "neither saw the other's change. Take the second view after writing to the first."
        )


class _Link(NamedTuple):
    """The `Link` of a synced view, which lies in `copy` and covers at most the cells at `layout`."""

    memory: Memory
    copy: PlainCopy
    layout: Tensor

    def catch_up(self) -> None:
        self.memory.catch_up(self.layout)

    def for_export(self, view: Tensor) -> Tensor:
        memory, home, result = self.memory, self.copy, view
        for other in sorted(memory.copies_near(self.layout), key=lambda each: -each.values.numel()):
            outer = other.part_at(self.copy.layout) if other.is_in_use() and not view.requires_grad else None
            if outer and other is not home and (part := located(view, self.copy.values, outer.strides)):
                home, result = other, other.values.detach().as_strided(part[0], part[1], part[2] + outer.offset)
                break
        _sync_neighbours(memory, home, self.layout)
        return result

    def finished(self, array: np.ndarray) -> np.ndarray:
        others = (each for each in self.memory.copies_near(self.layout) if not share_memory(each.values, array.base))
        return synced_array(array, self) if any(each.has_unknown_views() for each in others) else array


def _sync_neighbours(memory: Memory, exported: PlainCopy, layout: Tensor) -> None:
    """An array cannot pass on its writes or fetch others', so the tensors that overlap it must do both."""
    for copy in memory.copies_near(layout):
        for view in copy.views() if copy is not exported else ():
            synced(view, _Link(memory, copy, copy.layout))


class History(NamedTuple):
    """The values of a `Memory` with one autograd history. Views share theirs, and `detach` starts another."""

    memory: Memory
    track: Track

    @staticmethod
    def starting(memory: Memory, node: Node, writes: int | None = None) -> History:
        """A new history from `node`, which includes the memory's first `writes` writes, by default all."""
        return History(memory, Track(node, memory.writes if writes is None else writes))

    @property
    def node(self) -> Node:
        memory, track = self
        if track.writes != memory.writes:
            track.node, track.writes = patches.with_values_of(track.node, memory.latest), memory.writes
        return track.node

    def detached(self) -> History:
        """A history of the same memory with no gradient."""
        node = self.node
        return History.starting(self.memory, trees.detached(node) if node.requires_grad else node)

    def put(self, node: Node, is_recorded: bool) -> None:
        memory, track = self
        track.node = memory.latest = node if is_recorded else patches.with_values_of(self.node, node)
        track.writes = memory.writes = memory.writes + 1

    def read(self, layout: Tensor) -> Tensor:
        """Computes the plain values that a view at `layout` would have."""
        node, frame = self.node, self.memory.frame
        if layout.itemsize != node.dtype.itemsize:
            raise RuntimeError("A view of an attention map as another dtype cannot follow it. Take one of a.dense().")
        if layout.numel() and (box := frame.box(layout)).size <= 4 * layout.numel():
            block = frame.block(node, box).dense()
            if part := located(layout, frame.layout_of(box).view(layout.dtype), block.stride()):
                return _as_dtype(block.as_strided(part.shape, part.strides, part.offset), layout.dtype)
        check_fits(layout.shape, torch.int64, torch.device("cpu"))
        cells = frame.cells_at(offsets_of(layout).ravel())
        values = pick_cells(Lazy(node, node.shape, (1, 2)), dict(enumerate(cells)), (layout.numel(),), 0)
        return _as_dtype(values.view(layout.shape), layout.dtype)

    def layout_of(self, plain: Tensor) -> Tensor | None:
        """Where a plain tensor lies in the map, if it is all of the newest copy."""
        (copy,) = self.memory.copies.newest(1) or (None,)
        if copy is None or copy.track is not self.track or base_of(plain) is not copy.values:
            return None
        return copy.layout if geometry_of(plain) == geometry_of(copy.values) else None

    def watch(self, layout: Tensor, read: Callable[[], Tensor], is_exported: bool = False) -> Tensor:
        """Gives a plain view of the cells at `layout`, whose changes will reach the map and the other views.

        `read` gives their values, but for any writes that wait in copies. A view that `is_exported` becomes an array.
        """
        if layout.numel() == 0:
            return read()
        copy = self._host(layout, is_exported) or self._new_copy(*self._without_repeats(layout, read))
        values = copy.values.detach() if is_exported else copy.values
        # Never `values` itself, so that the count of its storage's users tells whether the view lives.
        view = values[...] if layout is copy.layout else values.as_strided(*cast(Strided, copy.part_at(layout)))
        self.memory.copies.add(copy)  # only once it is in use, or another thread's sweep could drop it
        return self.tied(view, copy, layout, is_exported)

    def copy_at(self, layout: Tensor, read: Callable[[], Tensor]) -> PlainCopy:
        """A copy of just the cells at `layout`, for the caller to keep at hand. `read` is as for `watch`."""
        host = self._host(layout, is_exported=False)
        return host if host and geometry_of(host.layout) == geometry_of(layout) else self._new_copy(layout, read)

    def tied(self, view: Tensor, copy: PlainCopy, layout: Tensor, is_exported: bool = False) -> Tensor:
        """Ties a view of `copy`, which lies at `layout` in the map, to the other views that hold some of its cells."""
        memory = self.memory
        others = [each for each in memory.copies_near(layout) if each is not copy] if copy.is_overlapped else []
        if others:
            memory.catch_up(layout)
        if is_exported:
            _sync_neighbours(memory, copy, layout)
        elif any(each.is_in_use() for each in others):
            synced(view, _Link(memory, copy, layout))
        return copy.handed_out(view)

    def _without_repeats(self, layout: Tensor, read: Callable[[], Tensor]) -> tuple[Tensor, Callable[[], Tensor]]:
        """What to copy for a view, so that a cell that it shows twice has one place in memory."""
        if not has_repeats(layout):
            return layout, read
        if not has_repeats(cells := unexpand(layout)):
            return cells, lambda: read()[tuple(map(slice, cells.shape))]
        block = self.memory.frame.layout_of(self.memory.frame.box(layout))
        return (block, lambda: self.read(block)) if located(layout, block, block.stride()) else (layout, read)

    def _host(self, layout: Tensor, is_exported: bool) -> PlainCopy | None:
        """A copy in use whose memory a view at `layout` can share."""
        if not (near := self.memory.copies_near(layout)):
            return None
        fit = [each for each in near if each.is_in_use()]
        if not is_exported:
            if is_transforming() or self.node.requires_grad:  # a gradient would tie the views' graphs together
                return None
            most = max(SMALL_BYTES, 2 * layout.nbytes)  # a row must not keep a whole map's values alive
            fit = [each for each in fit if each.track is self.track and each.values.nbytes <= most]
        return max((each for each in fit if each.part_at(layout)), key=lambda each: each.values.numel(), default=None)

    def _new_copy(self, layout: Tensor, read: Callable[[], Tensor]) -> PlainCopy:
        """Copies the cells at `layout`, for the caller to add to the memory's. `read` is as for `watch`."""
        memory, box, writes = self.memory, self.memory.frame.box(layout), self.memory.writes
        for recent in memory.copies.newest(2):  # a loop still holds the row before this one
            if recent.values.is_cpu:  # a GPU would have to be waited for
                memory.drop_if_unused(recent)
        if near := memory.copies.near(box):
            memory.catch_up(layout)
        values = read() if memory.writes == writes else self.read(layout)
        check_fits(values.shape, values.dtype, values.device)
        copy = PlainCopy(self.track, values, layout, box)
        if is_transforming() and forward_ad.unpack_dual(values).tangent is not None:
            copy.values.copy_(values)
        for each in near:
            each.is_overlapped = copy.is_overlapped = True
        _sweeper.note(memory, values.nbytes)
        return copy

    def array_of(self, view: Tensor, array: np.ndarray, layout: Tensor) -> np.ndarray:
        """Finishes an array that torch made from the exported `view`, which lies at `layout`."""
        copy = next(each for each in self.memory.copies_near(layout) if share_memory(view, each.values))
        weakref.finalize(array.base, _on_array_gone, weakref.ref(self.memory), weakref.ref(copy)).atexit = False
        return _Link(self.memory, copy, layout).finished(array)


def _on_array_gone(memory: weakref.ref[Memory], copy: weakref.ref[PlainCopy]) -> None:
    owner, held = memory(), copy()
    if owner is not None and held is not None:
        owner.drop_if_unused(held, ending=1)


def _as_dtype(values: Tensor, dtype: torch.dtype) -> Tensor:
    return values if values.dtype == dtype else values.view(dtype)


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
                    for copy in each.copies:
                        each.drop_if_unused(copy)
                self._memories = weakref.WeakSet(each for each in self._memories if each.copies)
                # The more are in use, the rarer the sweeps, which keeps their total cost linear.
                in_use = sum(len(each.copies) for each in self._memories)
                self._allowance = _BYTES_BETWEEN_SWEEPS + in_use * _BYTES_OF_BOOKKEEPING
            self._memories.add(memory)


_sweeper = _Sweeper()
