"""Gives a model's map queries, keys and a mask of its own, so that it never changes, with as few copies as it can."""

from __future__ import annotations

from ...backends.cpu.plan import CpuPlan
from ...backends.plans import Plan
from ...backends.triton.plan import TritonPlan
from ...lasting_copies import can_compare, with_own_mask
from ...spec import Logits
from .device import DeviceKeeper
from .holding import CopyingKeeper, Keeper, KeyStore, LatestKeys
from .host import HostKeeper
from .rooms import RoomKeeper

__all__ = ["Keeper", "KeyStore", "LatestKeys", "keeper_for"]


def keeper_for(logits: Logits, requires_grad: bool, plan: Plan | None = None, is_in_room: bool = False) -> Keeper:
    """Chooses how the maps of calls like this one get their tensors. A `plan` makes the keeper quicker."""
    logits = with_own_mask(logits)
    if requires_grad or not can_compare(logits.k):
        return CopyingKeeper(logits)
    if not logits.k.is_cpu:
        assert not isinstance(plan, CpuPlan)
        return DeviceKeeper(logits, plan)
    assert not isinstance(plan, TritonPlan)
    return RoomKeeper(logits, plan) if is_in_room else HostKeeper(logits, plan)
