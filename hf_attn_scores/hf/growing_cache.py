"""Lets a DynamicCache grow in place. By itself it copies all that it holds for each token, a third of a long step.

The cache and its layers stay Transformers' own objects. Only `update` is replaced, for the length of a block, and a
layer goes back to its own for good as soon as anything else changes its tensors.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from ..maps.keys.rooms import Room, can_hold, make_compact, room_behind
from ..torch_compat import is_transforming
from . import compat


class _Growth:
    """Stands in for the `update` of one layer, until it is ended."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._is_new = layer, True
        self._room: Room | None = None
        self._stand_ins = {"update": self.update, "__getstate__": self._state_of_layer}
        vars(layer).update(self._stand_ins)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        layer = self._layer
        if not torch.compiler.is_dynamo_compiling():
            if not (torch.is_grad_enabled() or is_transforming()):
                room = room_behind(layer.keys, layer.values) if layer.is_initialized else None
                if room is None or room is not self._room:
                    room = self._opened(key_states, value_states) if self._is_new else None
                earlier = list(map(weakref.ref, room.lent)) if room else ()
                if room and room.append(key_states, value_states):
                    layer.keys, layer.values = room.lent
                    for reference in earlier:
                        if (kept := reference()) is not None:  # by somebody who may save it
                            make_compact(kept)
                    return room.lent
            self.end()
        return type(layer).update(layer, key_states, value_states, *args, **kwargs)

    def _opened(self, key_states: Tensor, value_states: Tensor) -> Room | None:
        """A room with what the layer holds, if one can take it."""
        layer, self._is_new = self._layer, False
        if not (can_hold(key_states) and can_hold(value_states)):
            return None
        if not layer.is_initialized:
            layer.lazy_initialization(key_states, value_states)
        held = layer.keys, layer.values
        if [(each.shape, each.dtype) for each in held] == [((0,), key_states.dtype), ((0,), value_states.dtype)]:
            self._room = Room(key_states, value_states)
        elif all(map(can_hold, held)) and (room := Room(*held)).append(*held):
            self._room = room
        return self._room

    def _state_of_layer(self) -> dict[str, Any]:
        """What a copy or a pickle of the layer takes: nothing of ours, and no spare room."""
        state = {name: each for name, each in vars(self._layer).items() if getattr(each, "__self__", None) is not self}
        held = {name: state[name] for name in ("keys", "values") if state.get(name) is not None}
        return state | {name: each.clone(memory_format=torch.contiguous_format) for name, each in held.items()}

    def end(self) -> None:
        for name, stand_in in self._stand_ins.items():
            if vars(self._layer).get(name) is stand_in:  # or somebody has wrapped it
                delattr(self._layer, name)
        room, self._room, self._stand_ins, self._is_new = self._room, None, {}, False
        if room is not None:
            room.close()


@contextlib.contextmanager
def growing(cache: Any) -> Iterator[None]:
    """A block within which the cache's layers grow in place on the CPU, if they do nothing but add tokens."""
    cache = getattr(cache, "self_attention_cache", cache)
    with contextlib.ExitStack() as stack:
        for layer in cache.layers if isinstance(cache, DynamicCache) else ():
            if compat.only_appends(layer):
                stack.callback(_Growth(layer).end)
        yield


def decode_with_growing_cache(original: compat.Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs the loop of greedy search or sampling. Beams and guessed tokens would change the cache at every step."""
    if torch.compiler.is_compiling() or not compat.runs_our_attention(model):
        return original(model, *args, **kwargs)
    own = (each for each in kwargs.values() if isinstance(each, Cache) and not compat.was_passed_in(each))
    with growing(next(own, None)):
        return original(model, *args, **kwargs)


def cache_with_prefix(layers: int, source: Any, tokens: int) -> DynamicCache:
    """Makes a cache with no window that begins with the first `tokens` of `source`, which stays as it is."""
    cache = DynamicCache()
    cache.layers += [DynamicLayer() for _ in range(len(source.layers) if tokens else layers)]
    for layer, old in zip(cache.layers, source.layers if tokens else ()):
        if old.is_initialized:
            layer.lazy_initialization(old.keys, old.values)
            layer.keys, layer.values = old.keys[:, :, :tokens], old.values[:, :, :tokens]
    return cache
