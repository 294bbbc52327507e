"""Memory in which a KV cache grows in place, and which the maps of all its steps read, with no copy and no comparison.

Tokens are only ever added, so what a map shows stays as it is. Everybody else is lent a copy-on-write tensor, which
torch gives memory of its own before it allows a write or hands out a pointer, by whatever route.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ...backends.interface import HostPlan
from ...spec import Logits
from ...transforms import outside_inference_mode
from ..factors import KeyBuffer, room_for, with_room
from .copies import compact_copy
from .holding import Holding, LatestKeys

lazy_clone, is_copy_on_write = torch._lazy_clone, torch._C._is_cow_tensor

# A call into torch costs ten times as much after a layer's weights have emptied the processor's caches as in a loop.
_STEPS_PREPARED = 16

_lenders: dict[int, Room] = {}  # by the id of the keys in each loan that they hold


def room_behind(keys: Tensor, values: Tensor) -> Room | None:
    """The room that lent these last, if nobody has changed them."""
    if (room := _lenders.get(id(keys))) is None or keys is not room.lent[0] or values is not room.lent[1]:
        return None
    is_unchanged = is_copy_on_write(keys) and is_copy_on_write(values) and (keys.shape, values.shape) == room.shapes
    return room if is_unchanged else None


def can_hold(states: Tensor) -> bool:
    """Whether a room can take these keys or values."""
    return type(states) is Tensor and states.is_cpu and states.dim() == 4 and states.numel() > 0


def _make_compact(lent: Tensor, same: Tensor | None = None) -> None:
    """Moves a loan to a storage that holds nothing else: no spare room, and no later token. `same` is such a tensor."""
    with torch.inference_mode(lent.is_inference()), torch.no_grad():
        lent.data = lent.clone(memory_format=torch.contiguous_format) if same is None else lazy_clone(same)


class Room:
    """One layer's keys and values [B,H,tokens,D] on the CPU, with zeros after them for the tokens to come.

    It starts empty, and must be closed.
    """

    def __init__(self, *like: Tensor) -> None:
        self.memory = tuple(each.new_empty(*each.shape[:2], 0, each.shape[3]) for each in like)  # only for reading
        self.shapes = tuple(each.shape for each in self.memory)  # of what it holds
        self.layout: tuple[Any, ...] = ()  # with `shapes`, this tells how that lies in memory
        self.lent: tuple[Tensor, ...] = ()
        self.buffer = KeyBuffer(self.memory[0])
        self.latest = LatestKeys(in_room=self.buffer)
        self._steps: list[tuple[Any, ...]] = []  # each one's slots, loan and shapes. They are freed together too
        self._next = 0
        self._prepared_for: tuple[Any, ...] = ()
        self._earlier: list[weakref.ref[Tensor]] = []

    def append(self, k: Tensor, v: Tensor) -> bool:
        """Adds tokens and makes a new loan, unless they would have to be converted."""
        kind = type(k), type(v), k.shape, v.shape, k.dtype, v.dtype, k.is_cpu, v.is_cpu
        if self._next == len(self._steps) or kind != self._prepared_for:
            if not self._prepare(k, v):
                return False
            self._prepared_for = kind
        key_slot, value_slot, lent, shapes = self._steps[self._next]
        key_slot.copy_(k)
        value_slot.copy_(v)
        self.lent, self.shapes, self._next = lent, shapes, self._next + 1
        return True

    def tokens(self) -> tuple[Tensor, ...]:
        """What it has lent, for a kernel to read: taking the address of these copies nothing."""
        return tuple(
            each.as_strided(shape, lent.stride()) for each, shape, lent in zip(self.memory, self.shapes, self.lent)
        )

    def close(self) -> None:
        """Gives up the spare room. The last loan becomes contiguous, and if unchanged still shares the maps' memory."""
        is_unchanged = bool(self.lent) and room_behind(*self.lent) is self
        self._replace_steps([])
        if is_unchanged:
            self._move(self.shapes[0][2])
        for index, lent in enumerate(self.lent):
            _make_compact(lent, self._sources[index] if is_unchanged else None)

    def _prepare(self, *states: Tensor) -> bool:
        """Makes the tensors for a step that adds these states, and for more of the same if they are one token."""
        if not all(map(can_hold, states)):
            return False
        start, added = self.shapes[0][2], states[0].shape[2]
        for new, held in zip(states, self.memory):
            if new.dtype != held.dtype or new.shape != (*held.shape[:2], added, held.shape[3]):
                return False
        if start + added > self.memory[0].shape[2]:
            self._move(room_for(start + added))
        stop = min(start + _STEPS_PREPARED, self.memory[0].shape[2]) if added == 1 else start + added
        slots, loans, ends = [], [], range(start + added, stop + 1, added)
        for memory, source in zip(self.memory, self._sources):
            (batch, heads, _, size), strides = memory.shape, source.stride()
            # `data` has a version of its own, and autograd may have saved a map's keys.
            slots.append(memory.data[:, :, start:stop].split(added, 2))
            loans.append([lazy_clone(source.as_strided_((batch, heads, end, size), strides)) for end in ends])
        self._replace_steps([(ks, vs, (k, v), (k.shape, v.shape)) for ks, vs, k, v in zip(*slots, *loans)])
        return True

    def _replace_steps(self, steps: list[tuple[Any, ...]]) -> None:
        """Frees the earlier loans but the last. Any that somebody has kept, and may save, leave the room."""
        self._earlier += [weakref.ref(each) for step in self._steps[: self._next] for each in step[2]]
        for keys in [id(step[2][0]) for step in self._steps]:
            del _lenders[keys]
        self._steps, self._next = steps, 0
        _lenders.update((id(step[2][0]), self) for step in steps)
        for reference in self._earlier[:-2]:
            if (kept := reference()) is not None:
                _make_compact(kept)
        del self._earlier[:-2]

    def _move(self, capacity: int) -> None:
        with outside_inference_mode():
            self._sources = tuple(with_room(each[:, :, : self.shapes[0][2]], capacity) for each in self.memory)
            # Other storages over the same memory, which they keep alive. These never become copy-on-write.
            self.memory = tuple(map(torch.from_dlpack, self._sources))
        self.buffer.tensor, self.layout = self.memory[0], (capacity, *(each.dtype for each in self.memory))


class RoomKeeper:
    """The `Keeper` for keys that lie in a room."""

    def __init__(self, logits: Logits, plan: HostPlan | None) -> None:
        self.form, self._count = logits.form, logits.k.shape[2]
        self._copy_queries = compact_copy if plan is None else plan.copy_queries

    def __call__(self, latest: LatestKeys, q: Tensor, k: Tensor, totals: Any) -> Holding:
        return Holding(self._copy_queries(q), self.form, self._count, latest.in_room)
