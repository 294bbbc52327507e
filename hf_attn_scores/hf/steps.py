"""The shortest way through a layer, for a decoding step on a cache that grows in place.

Such a step's attention takes microseconds, and the Python around it runs cold. So once a layer's call has been read and
planned, the next layer of the pass only checks that it asks for the same.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..attention.keys.holding import Holding, LateCall, Queries
from ..attention.keys.rooms import Room, RoomKeeper
from ..attention.planned import CheckedCall
from ..backends.cpu.plan import CpuPlan
from ..backends.plans import Totals
from ..maps.expression.factors import KeyBuffer
from ..maps.reading.lazy import Lazy
from ..maps.tensor import AttentionMap, empty_shell
from ..spec import LogitForm
from ..torch_compat import is_transforming
from .keywords import KEYWORDS_WITH_TENSORS
from .layer_state import LayerState
from .masks.compact import CompactMask
from .origins import origin_of_call

_SHELLS_AT_ONCE = 16  # empty maps are several times cheaper to make in one loop than one in each layer


def signature_of(
    module: nn.Module, layer: LayerState, room: Room, q: Tensor, mask: Any, keywords: dict[str, Any], *options: Any
) -> tuple[Any, ...] | None:
    """A key that is equal for two layers' calls under one mask if one plan serves both. None rules a repeat out."""
    if type(mask) is not CompactMask or mask.values is not None or layer.muted_in:
        return None
    if layer.listeners or layer.edits or layer.patches:
        return None
    if type(q) is not Tensor or q.requires_grad or is_transforming() or torch.is_autocast_enabled("cpu"):
        return None
    if not (q.is_cpu and KEYWORDS_WITH_TENSORS.isdisjoint(keywords)):
        return None
    return type(module), q.shape, q.stride(), q.dtype, room.length, room.layout, keywords.get("softcap"), options


def _lazy_in_room(q: Queries, form: LogitForm, keys: KeyBuffer, totals: Totals, shape: Any, *rest: Any) -> Lazy:
    return Holding(q, form, shape[3], keys).lazy(totals, shape, *rest)


class RepeatedStep:
    """A layer's planned call, which the mask carries to the next layers. Its inputs needed no cast."""

    __slots__ = ("_dtype", "_form", "_plan", "_shape", "_shells", "signature")

    def __init__(self, signature: tuple[Any, ...], call: CheckedCall, dtype: torch.dtype) -> None:
        assert isinstance(call.plan, CpuPlan)
        self.signature, self._plan, self._shape, self._dtype = signature, call.plan, call.shape, dtype
        self._form = call.keeper.form if isinstance(call.keeper, RoomKeeper) else None  # None if no map is wanted
        self._shells: list[AttentionMap] = []

    def run(
        self, module: nn.Module, layer: LayerState, room: Room, q: Tensor, mask: CompactMask
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the output [B,Q,H,Dv] and the map, as `flash_scores_attention` does."""
        out, totals = self._plan.forward(q, *room.memory)  # a plan takes only the addresses of keys and values
        if self._form is None:
            return out, None
        shape, dtype = self._shape, self._dtype
        if not self._shells:
            self._shells = [empty_shell(shape, dtype, device) for device in [q.device] * _SHELLS_AT_ONCE]
        weights, origin = self._shells.pop(), origin_of_call(module, layer, mask, shape)
        queries = self._plan.copy_queries(q)
        weights._make = LateCall((_lazy_in_room, queries, self._form, room.buffer, totals, shape, dtype, origin))
        return out, weights
