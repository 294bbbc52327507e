"""The shortest way through a layer, for a decoding step on a cache that grows in place.

Such a step's attention takes microseconds, and the Python around it runs cold. So once a layer's call has been read and
planned, the next layer of the pass only checks that it asks for the same.
"""

from __future__ import annotations

from typing import Any, cast

import torch
from torch import Tensor, nn

from ..attention.keys.holding import Holding
from ..attention.keys.rooms import Room, RoomKeeper
from ..maps.reading.lazy import Lazy
from ..maps.tensor import AttentionMap, empty_shell
from ..torch_compat import is_transforming
from .calls import Call
from .keywords import KEYWORDS_WITH_TENSORS
from .layer_state import LayerState
from .masks.compact import CompactMask
from .origins import origin_of_call

_SHELLS_AT_ONCE = 16  # in a loop, each costs a fraction of what it costs alone


def signature_of(
    module: nn.Module, layer: LayerState, room: Room, q: Tensor, mask: Any, keywords: dict[str, Any], *options: Any
) -> tuple[Any, ...] | None:
    """All that tells two layers' calls under one mask apart, or None if this one needs the ordinary way."""
    if type(mask) is not CompactMask or mask.values is not None or layer.listeners or layer.edits or layer.muted_in:
        return None
    if type(q) is not Tensor or q.requires_grad or is_transforming() or torch.is_autocast_enabled("cpu"):
        return None
    if not (q.is_cpu and KEYWORDS_WITH_TENSORS.isdisjoint(keywords)):
        return None
    return type(module), q.shape, q.stride(), q.dtype, room.length, room.layout, keywords.get("softcap"), options


class _LateMap(tuple[Any, ...]):
    """What a map is made from when it is first read. One tuple is the least that a layer can leave."""

    __slots__ = ()

    def __call__(self) -> Lazy:
        q, form, keys, totals, shape, dtype, origin = self
        return Holding(q, form, shape[3], keys).lazy(totals, shape, dtype, origin)


class Step:
    """A planned call that needed no cast. The mask carries it from layer to layer."""

    __slots__ = ("_dtype", "_form", "_plan", "_shape", "_shells", "signature")

    def __init__(self, signature: tuple[Any, ...], call: Call, dtype: torch.dtype) -> None:
        self.signature, self._shape, self._dtype = signature, call.shape, dtype
        self._plan: Any = call.plan
        self._form = call.keeper and cast(RoomKeeper, call.keeper).form  # with a mask of its own, if maps are wanted
        self._shells: list[AttentionMap] = []

    def run(
        self, module: nn.Module, layer: LayerState, room: Room, q: Tensor, mask: CompactMask
    ) -> tuple[Tensor, Tensor | None]:
        """Does what `flash_scores_attention` does."""
        out, totals = self._plan.forward(q, *room.memory)  # a plan takes only addresses from these
        if self._form is None:
            return out, None
        shape, dtype = self._shape, self._dtype
        if not self._shells:
            self._shells = [empty_shell(shape, dtype, device) for device in [q.device] * _SHELLS_AT_ONCE]
        weights, origin = self._shells.pop(), origin_of_call(module, layer, mask, shape)
        weights._make = _LateMap((self._plan.copy_queries(q), self._form, room.buffer, totals, shape, dtype, origin))
        return out, weights
