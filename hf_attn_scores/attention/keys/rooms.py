"""Memory in which a KV cache grows in place, and which the maps of all its steps read, with no copy and no comparison.

Tokens are only ever added, so what a map shows stays as it is. The layer that attends gets a loan: keys and values that
are copy-on-write, so that torch moves them to memory of their own before any write, and before it gives their address.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ...backends.cpu.plan import CpuPlan
from ...backends.plans import Totals
from ...lasting_copies import compact_copy
from ...maps.expression.factors import KeyBuffer, room_for, with_room
from ...spec import Logits
from ...torch_compat import is_copy_on_write, lazy_clone, storage_handle, storage_use_count
from ...transforms import outside_inference_mode
from .holding import Holding, KeyStore

_lenders: dict[int, Room] = {}  # by the id of the keys in each room's present loan


def room_behind(keys: Tensor, values: Tensor) -> Room | None:
    """The room whose present loan is `keys` and `values`, unless the model has changed either."""
    room = _lenders.get(id(keys))
    if room is None or not (lent := room.lent):  # another thread may just have recalled them
        return None
    if values is not lent[1] or not (is_copy_on_write(keys) and is_copy_on_write(values)):
        return None
    return room if keys.is_set_to(room.twins[0]) and values.is_set_to(room.twins[1]) else None


def can_hold(states: Tensor) -> bool:
    """Whether a room can take these keys or values."""
    return type(states) is Tensor and states.is_cpu and states.dim() == 4 and states.numel() > 0


def _has_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return storage_use_count(storage_handle(storage)) > 2  # the tensor and `storage` are two


class Room:
    """One layer's keys and values [B,H,tokens,D] on the CPU, with zeros after them for the tokens to come.

    A room starts empty. Its owner must call `recall` before each `append`, and before dropping the room.
    """

    __slots__ = ("_kind", "_slots", "_sources", "_strides", "buffer", "layout", "length", "lent", "memory", "twins")

    def __init__(self, *like: Tensor) -> None:
        self.memory = tuple(each.new_empty(*each.shape[:2], 0, each.shape[3]) for each in like)  # only for reading
        self.buffer, self.length = KeyBuffer(self.memory[0]), 0
        self.layout: tuple[Any, ...] = (0,)  # the capacity, and then all else that tells how `memory` is laid out
        self.lent: tuple[Tensor, ...] = ()  # the present loan
        self.twins: tuple[Tensor, ...] = ()  # aliases of the loan, which `.data = ...` and `transpose_` do not change
        self._kind: tuple[Any, ...] = ()  # the types, shapes and dtypes that `append` last accepted

    def append(self, k: Tensor, v: Tensor) -> bool:
        """Adds tokens and makes a new loan. Returns False if their shape, dtype or device does not fit."""
        kind = type(k), type(v), k.shape, v.shape, k.dtype, v.dtype, k.is_cpu, v.is_cpu
        if kind != self._kind:
            if not all(_fits(new, k, held) for new, held in zip((k, v), self.memory)):
                return False
            self._kind = kind
        start = self.length
        if (stop := start + kind[2][2]) > self.layout[0]:
            self._move(room_for(stop))
        loan = []
        for new, shape, slot, source, strides in zip((k, v), kind[2:4], self._slots, self._sources, self._strides):
            batch, heads, _, size = shape
            slot.as_strided_(shape, strides, start * size).copy_(new)
            loan.append(lazy_clone(source.as_strided_((batch, heads, stop, size), strides)))
        keys, values = loan
        self.lent, self.twins, self.length, _lenders[id(keys)] = (keys, values), (keys.data, values.data), stop, self
        return True

    def recall(self) -> tuple[Tensor, ...]:
        """Ends the present loan. Returns its keys and values if somebody has changed them, or still holds either.

        The room must then take no more tokens, since saving a tensor writes its whole storage.
        """
        lent, twins = self.lent, self.twins
        if not lent:
            return ()
        is_changed = room_behind(*lent) is not self
        del _lenders[id(lent[0])]
        self.lent = ()
        if is_changed:
            return lent
        references = weakref.ref(lent[0]), weakref.ref(lent[1])
        del lent
        if not (_has_views(twins[0]) or _has_views(twins[1])):
            return ()
        return tuple(twin if (held := reference()) is None else held for reference, twin in zip(references, twins))

    def tokens(self) -> tuple[Tensor, ...]:
        """The keys and values, for a kernel to read: unlike a loan's, their address is taken without a copy."""
        return tuple(each.narrow(2, 0, self.length) for each in self.memory)

    def without_spare_room(self) -> tuple[Tensor, ...]:
        """Gives up the spare room for good. Returns contiguous keys and values, copy-on-write as a loan is."""
        self.twins = ()
        self._move(self.length)
        return tuple(map(lazy_clone, self._sources))

    def _move(self, capacity: int) -> None:
        with outside_inference_mode():
            self._sources = tuple(with_room(each[:, :, : self.length], capacity) for each in self.memory)
            # Second storages over the same memory, which never become copy-on-write, and keep the memory alive.
            self.memory = tuple(map(torch.from_dlpack, self._sources))
            # Writes go through aliases with their own version counters, since autograd may have saved a map's keys.
            self._slots = tuple(each.data for each in self.memory)
        self.buffer.tensor, self._strides = self.memory[0], tuple(each.stride() for each in self._sources)
        self.layout = capacity, *(part for each in self.memory for part in (each.dtype, *each.shape))


def _fits(states: Tensor, k: Tensor, held: Tensor) -> bool:
    """Whether keys or values have as many tokens as `k`, and `torch.cat` would join them to `held` in its dtype."""
    batch, heads, _, size = held.shape
    has_shape = can_hold(states) and states.shape == (batch, heads, k.shape[2], size)
    return has_shape and torch.promote_types(states.dtype, held.dtype) == held.dtype


class RoomKeeper:
    """The `Keeper` for keys that lie in a room."""

    def __init__(self, logits: Logits, plan: CpuPlan | None) -> None:
        self.form, self._count = logits.form, logits.k.shape[2]
        self._copy_queries = compact_copy if plan is None else plan.copy_queries

    def __call__(self, room: KeyStore, q: Tensor, k: Tensor, totals: Totals) -> Holding:
        assert type(room) is Room
        return Holding(self._copy_queries(q), self.form, self._count, room.buffer)
