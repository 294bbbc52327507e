"""The KV cache of an Engine. DynamicCache copies all that it holds for each token, a third of a long step on a CPU."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from transformers import DynamicCache, DynamicLayer

_SPARE_TOKENS = 256


class _GrowingLayer(DynamicLayer):
    """Writes new tokens into spare room. It never writes into the tensors that it starts from."""

    keys: Any
    values: Any
    _room: tuple[Tensor, ...] = ()

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        new, start = (key_states, value_states), self.get_seq_length()
        stop = start + key_states.shape[2]
        if not self._room or self._room[0].shape[2] < stop:
            self._room = tuple(each.new_empty(*each.shape[:2], stop + _SPARE_TOKENS, each.shape[3]) for each in new)
            for room, old in zip(self._room, (self.keys, self.values) if start else ()):
                room[:, :, :start] = old
        for room, states in zip(self._room, new):
            room[:, :, start:stop] = states
        self.keys, self.values = (room[:, :, :stop] for room in self._room)
        return self.keys, self.values


def growing_cache(source: Any = None, tokens: int = 0) -> DynamicCache:
    """Makes a cache that begins with the first `tokens` of `source`, which stays as it is."""
    cache = DynamicCache()
    cache.layer_class_to_replicate = _GrowingLayer
    for old in source.layers if tokens else ():
        cache.layers.append(layer := _GrowingLayer())
        if old.is_initialized:
            layer.lazy_initialization(old.keys, old.values)
            layer.keys, layer.values = old.keys[:, :, :tokens], old.values[:, :, :tokens]
    return cache
