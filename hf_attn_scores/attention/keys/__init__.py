"""Gives a model's map queries, keys and a mask of its own, so that it never changes, with as few copies as it can."""

from __future__ import annotations

from typing import Any

from ...spec import Logits
from .device import DeviceKeeper
from .holding import CopyingKeeper, Keeper, LatestKeys
from .host import HostKeeper
from .masks import can_compare, with_own_mask
from .rooms import RoomKeeper

__all__ = ["Keeper", "LatestKeys", "keeper_for"]


def keeper_for(logits: Logits, requires_grad: bool, plan: Any = None, is_in_room: bool = False) -> Keeper:
    """The keeper for calls like this one. It is quicker with their `plan`, if they have one."""
    logits = with_own_mask(logits)
    if requires_grad or not can_compare(logits.k):
        return CopyingKeeper(logits)
    if is_in_room:
        return RoomKeeper(logits, plan)
    return HostKeeper(logits, plan) if logits.k.is_cpu else DeviceKeeper(logits, plan)
