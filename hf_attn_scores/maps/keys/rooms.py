"""Memory in which a KV cache grows in place, and which the maps of all its steps read, with no copy and no comparison.

Tokens are only ever added, so what a map shows stays as it is. Everybody else is lent a copy-on-write tensor, which
torch gives memory of its own before it allows a write or hands out a pointer, by whatever route.
"""

from __future__ import annotations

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

_lenders: dict[int, Room] = {}  # by the id of the tensor that each has lent


def can_hold(states: Tensor) -> bool:
    """Whether a room can take these keys or values."""
    return type(states) is Tensor and states.is_cpu and states.dim() == 4 and states.numel() > 0


def room_behind(tensor: Tensor) -> Room | None:
    """The room that lent this tensor, if they still hold the same."""
    room = _lenders.get(id(tensor))
    return room if room is not None and is_copy_on_write(tensor) and tensor.shape == room.shape else None


def make_compact(lent: Tensor, same: Tensor | None = None) -> None:
    """Moves a loan to a storage that holds nothing else: no spare room, and no later token. `same` is such a tensor."""
    with torch.inference_mode(lent.is_inference()), torch.no_grad():
        lent.data = lent.clone(memory_format=torch.contiguous_format) if same is None else lazy_clone(same)


class Room:
    """One layer's keys or values [B,H,tokens,D] on the CPU, with zeros after them for the tokens to come.

    It starts empty, and must be closed.
    """

    __slots__ = ("_buffer", "_capacity", "_dtype", "_lent", "_slot", "_source", "_strides", "latest", "shape")

    def __init__(self, like: Tensor) -> None:
        batch, heads, _, size = like.shape
        self.shape, self._capacity, self._dtype = (batch, heads, 0, size), 0, like.dtype
        self._buffer = KeyBuffer(like.new_empty(self.shape))
        self._lent: Tensor | None = None
        self.latest = LatestKeys(in_room=self._buffer)

    def can_follow(self, held: Tensor, states: Tensor) -> bool:
        """Whether `held` is its unchanged loan, if it has made one, and `states` can be added with no conversion."""
        if self._lent is not None and room_behind(held) is not self:
            return False
        if type(states) is not Tensor or not states.is_cpu or states.dtype is not self._dtype:
            return False
        (batch, heads, _, size), shape = self.shape, states.shape
        return len(shape) == 4 and shape == (batch, heads, shape[2], size)

    def append(self, states: Tensor) -> Tensor:
        """Adds tokens, and lends a tensor of all that it holds."""
        (batch, heads, start, size), shape = self.shape, states.shape
        if (stop := start + shape[2]) > self._capacity:
            self._move(room_for(stop))
        self._slot.as_strided_(shape, self._strides, start * size).copy_(states)
        self.shape = batch, heads, stop, size
        _lenders.pop(id(self._lent), None)
        self._lent = lent = lazy_clone(self._source.as_strided_(self.shape, self._strides))
        _lenders[id(lent)] = self
        return lent

    def tokens(self) -> Tensor:
        """What it has lent, for a kernel to read: taking this tensor's address copies nothing."""
        return self._buffer.tensor.as_strided(self.shape, self._strides)

    def close(self) -> None:
        """Gives up the spare room. Its last loan becomes contiguous, and if unchanged still shares the maps' memory."""
        if (lent := self._lent) is None:
            return
        is_unchanged = room_behind(lent) is self
        del _lenders[id(lent)]
        if is_unchanged:
            self._move(self.shape[2])
        make_compact(lent, self._source if is_unchanged else None)

    def _move(self, capacity: int) -> None:
        with outside_inference_mode():
            self._source = with_room(self._buffer.tensor[:, :, : self.shape[2]], capacity)
            # Another storage over the same memory, which it keeps alive. This one never becomes copy-on-write.
            self._buffer.tensor = torch.from_dlpack(self._source)
            self._slot = self._buffer.tensor.data  # with its own version, since autograd may have saved a map's keys
        self._capacity, self._strides = capacity, self._source.stride()


class RoomKeeper:
    """The `Keeper` for keys that lie in a room."""

    def __init__(self, logits: Logits, plan: HostPlan | None) -> None:
        self._form, self._count = logits.form, logits.k.shape[2]
        self._copy_queries = compact_copy if plan is None else plan.copy_queries

    def __call__(self, latest: LatestKeys, q: Tensor, k: Tensor, totals: Any) -> Holding:
        return Holding(self._copy_queries(q), self._form, self._count, latest.in_room)
