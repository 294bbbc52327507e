"""Lets a DynamicCache grow in place. Otherwise it copies all its keys for each token, a third of a long step.

The cache and its layers stay Transformers' own objects. For the length of a block, a layer's tokens lie in a `Room`,
and it has no `keys` or `values`. Asking for either ends that for good, and gives the layer ordinary tensors again.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from ..attention.keys.rooms import Room, can_hold
from ..torch_compat import is_transforming
from . import compat

_STATES = ("keys", "values")
_GROWTH = "_hf_attn_scores_growth"


class _Growth:
    """Replaces `update` and `get_seq_length` of one cache layer, so that it grows in a `Room`, until `end`."""

    def __init__(self, layer: Any) -> None:
        self._layer, self._is_new = layer, True
        self._lock = threading.RLock()  # any thread may ask for the keys
        self.room: Room | None = None
        methods = {"update": self.update, "get_seq_length": self.get_seq_length, "__getstate__": self._state_of_layer}
        self._stand_ins: dict[str, Any] = {**methods, _GROWTH: self}
        vars(layer).update(self._stand_ins)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if not torch.compiler.is_dynamo_compiling():
            with self._lock:
                in_use: tuple[Tensor, ...] = ()
                if not (torch.is_grad_enabled() or is_transforming()):
                    room = self._opened(key_states, value_states) if self._is_new else self._room_with_the_tokens()
                    if room and not (in_use := room.recall()) and room.append(key_states, value_states):
                        return room.lent
                self.end(in_use)
        return type(self._layer).update(self._layer, key_states, value_states, *args, **kwargs)

    def get_seq_length(self) -> int:
        room = None if torch.compiler.is_dynamo_compiling() else self._room_with_the_tokens()
        return room.length if room else type(self._layer).get_seq_length(self._layer)

    def _room_with_the_tokens(self) -> Room | None:
        """The room, unless the layer has been given other tensors, or marked as empty."""
        state = vars(self._layer)
        return None if "keys" in state or "values" in state or not state["is_initialized"] else self.room

    def _opened(self, key_states: Tensor, value_states: Tensor) -> Room | None:
        """Moves what the layer holds to a room, if one can take it."""
        layer, self._is_new = self._layer, False
        if not (can_hold(key_states) and can_hold(value_states)):
            return None
        if not layer.is_initialized:
            layer.lazy_initialization(key_states, value_states)
        held = layer.keys, layer.values
        if all(each.shape == (0,) for each in held):
            self.room = Room(key_states.to(held[0].dtype), value_states.to(held[1].dtype))
        elif all(map(can_hold, held)) and (room := Room(*held)).append(*held):
            self.room = room
        if self.room:
            del layer.keys, layer.values
        return self.room

    def _state_of_layer(self) -> dict[str, Any]:
        """The layer's `__getstate__`. It ends the growth, so that a copy or a pickle holds nothing of ours."""
        self.end()
        return vars(self._layer)

    def end(self, in_use: tuple[Tensor, ...] = (), is_last_step: bool = False) -> None:
        """Gives the layer its tensors and methods back. `in_use` is what `Room.recall` returned, if it was called."""
        with self._lock:
            room, state = self.room, vars(self._layer)
            if room is not None:
                in_use = in_use or room.recall()
                if is_last_step and not in_use:
                    tensors: tuple[Tensor, ...] = room.without_spare_room()
                elif is_last_step or not in_use:
                    tensors = tuple(t.clone(memory_format=torch.contiguous_format) for t in in_use or room.tokens())
                else:  # the layer is still attending, and a write on either side must reach the other
                    tensors = in_use
                for name, tensor in zip(_STATES, tensors):
                    state.setdefault(name, tensor)
            for name, stand_in in self._stand_ins.items():
                if state.get(name) is stand_in:  # a stand-in that other code has wrapped must stay
                    del state[name]
            self.room, self._stand_ins, self._is_new = None, {}, False


class _OnDemand:
    """`keys` or `values` of a layer that is growing. Python asks the class only when the layer itself has none."""

    def __init__(self, name: str, place: int) -> None:
        self._name, self._place = name, place

    def __get__(self, layer: Any, _: type | None = None) -> Any:
        growth = getattr(layer, _GROWTH, None)
        if growth is not None:
            if torch.compiler.is_dynamo_compiling():
                return growth.room.lent[self._place]
            growth.end()
        if layer is None or self._name not in vars(layer):
            raise AttributeError(self._name)
        return vars(layer)[self._name]


def _gives_states_on_demand(layer_class: type) -> bool:
    """Whether no subclass has put a `keys` or `values` of its own in front of ours."""
    return all(isinstance(inspect.getattr_static(layer_class, name, None), _OnDemand) for name in _STATES)


def has_keys(layer: Any) -> bool:
    """Whether a cache's layer holds keys. Asking the layer itself would end its growth."""
    growth = getattr(layer, _GROWTH, None)
    return (growth is not None and growth.room is not None) or getattr(layer, "keys", None) is not None


def register() -> None:
    for place, name in enumerate(_STATES):
        setattr(DynamicLayer, name, _OnDemand(name, place))
    compat.intercept_decoding(_decode_with_growing_cache)


@contextlib.contextmanager
def growing(cache: Any) -> Iterator[None]:
    """A block within which the cache's layers grow in place on the CPU, if they do nothing but add tokens."""
    cache = getattr(cache, "self_attention_cache", cache)
    with contextlib.ExitStack() as stack:
        for layer in cache.layers if isinstance(cache, DynamicCache) else ():
            if compat.only_appends(layer) and _gives_states_on_demand(type(layer)):
                stack.callback(_Growth(layer).end, is_last_step=True)
        yield


def _decode_with_growing_cache(original: compat.Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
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
