"""hf_attn_scores.record: readouts that run inside each layer, so that no map outlives it."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import factors_of, map_of
from ..autograd import Attended
from ..spec import Logits
from ..transforms import is_transforming
from .keeping import kept_factors, take_ownership
from .layers import AttentionLayers, layer_path

Listener = Callable[[Tensor], None]

_listeners: dict[int, tuple[Listener, ...]] = {}  # by the module's id
_lock = threading.Lock()


class Results(Mapping[str, list[Any]]):
    """For each recorded module's path, a list with one result a forward pass. A layer's number works as a key too."""

    def __init__(self, layers: AttentionLayers, paths: list[str]) -> None:
        self._numbered = layers.numbered
        self._lists: dict[str, list[Any]] = {path: [] for path in paths}

    def __getitem__(self, layer: str | int) -> list[Any]:
        path = layer if isinstance(layer, str) else layer_path(self._numbered, layer)
        if path not in self._lists:
            raise KeyError(f"{layer!r} was not recorded. These were: {', '.join(self._lists)}.")
        return self._lists[path]

    def __iter__(self) -> Iterator[str]:
        return iter(self._lists)

    def __len__(self) -> int:
        return len(self._lists)

    def __repr__(self) -> str:
        return f"Results({len(self)} layers, {max(map(len, self._lists.values()), default=0)} forward passes)"


@contextlib.contextmanager
def record(
    model: nn.Module, fn: Callable[[Any], Any], layers: Iterable[int | str] | int | str | None = None
) -> Iterator[Results]:
    """Call `fn` on each layer's attention map while the model runs, and keep only what it returns.

    Yields the results: ``results[12]`` is a list for layer 12, with one entry a forward pass. Entropy, varentropy,
    sink mass and max logit come out of the forward pass itself, or share one more pass where a GPU vendor's kernel ran.

    Args:
        model: A model that was loaded with ``attn_implementation="flash_scores"``.
        fn: Takes an AttentionMap [B, H, Q, K].
        layers: Module paths, or numbers of the decoder's self-attention layers (or of the only stack). By default
            every attention module.
    """
    if not callable(fn):
        raise TypeError(f"`fn` must be a function of an attention map, such as hf_attn_scores.entropy, not {fn!r}.")
    found = AttentionLayers(model)
    chosen = [layers] if isinstance(layers, int | str) else layers
    paths = found.running_flash_scores(None if chosen is None else list(dict.fromkeys(map(found.path_of, chosen))))
    results = Results(found, paths)

    def listener(path: str) -> Listener:
        return lambda attention: results[path].append(fn(attention))

    with listening({found.modules[path]: listener(path) for path in paths}):
        yield results


@contextlib.contextmanager
def listening(listeners: Mapping[nn.Module, Listener]) -> Iterator[None]:
    with _lock:
        for module, listener in listeners.items():
            _listeners[id(module)] = (*_listeners.get(id(module), ()), listener)
    try:
        yield
    finally:
        with _lock:
            for module, listener in listeners.items():
                _listeners[id(module)] = tuple(other for other in _listeners[id(module)] if other is not listener)
                if not _listeners[id(module)]:
                    del _listeners[id(module)]


def is_recorded(module: nn.Module) -> bool:
    return len(_listeners) > 0 and id(module) in _listeners


@torch.compiler.disable
def show(module: nn.Module, weights: Tensor | None, logits: Logits, attended: Attended, dtype: torch.dtype) -> None:
    """Calls the module's listeners with `weights`, or with a map of their own if the layer returns none."""
    listeners = _listeners.get(id(module))
    is_recomputing = torch._C._current_graph_task_id() != -1  # a checkpoint, in the backward pass
    if not listeners or is_recomputing:
        return
    if weights is None and attended.normalizer.lse.requires_grad:
        weights = map_of(kept_factors(module, logits, attended, dtype))
    if weights is not None:
        return _call(listeners, weights)
    factors = factors_of(logits, attended, dtype, None)
    survivor, weights = weakref.ref(factors), map_of(factors)
    try:
        _call(listeners, weights)
    finally:
        # The layer's own tensors have served. They are copied only if a listener kept some of the map.
        del factors, weights
        if (kept := survivor()) is not None:
            take_ownership(module, kept)


def _call(listeners: tuple[Listener, ...], weights: Tensor) -> None:
    # A checkpoint must not count what a listener saves, because its recompute leaves the listeners out.
    uncounted = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with contextlib.nullcontext() if is_transforming() else uncounted:  # torch.func allows no such hooks
        for listener in listeners:
            listener(weights)
