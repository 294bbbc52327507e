"""Where the queries and keys of one call lie in the sequence. Edits and the record of a map both start from this.

Transformers tells the mask function, and the mask carries that to the layer. A layer that is given another mask is told
nothing, so there its cache is looked for among its callers.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ..modules.checkpoints import callers
from . import compat
from .growing_cache import has_keys
from .masks.compact import CompactMask, Offsets


def offsets_of(module: nn.Module, is_cross: bool, mask: Any, queries: int, keys: int) -> Offsets:
    """Finds the positions of a call's first query and first key. A position that cannot be known is None."""
    stated: Offsets | None = getattr(mask, "offsets", None)
    if is_cross:
        return Offsets(_first_row_of_decoder(module, queries), 0, queries, keys, False)
    if stated is not None and stated.queries == queries and stated.keys == keys:
        return stated
    if queries == keys:
        return Offsets(0, 0, queries, keys)
    if (cache := nearest_cache()) is not None:
        return _offsets_in(cache, module, queries, keys)
    if getattr(module, "is_causal", False):
        return Offsets(None, None, queries, keys)
    if queries < keys and not compat.class_routes_attention(type(module)):  # it has a memory of its own kind
        is_in_transformers = any(isinstance(each, PreTrainedModel) for each in _callers_values())
        return Offsets(None, None if is_in_transformers else 0, queries, keys, False)
    return Offsets(0, 0, queries, keys, False)  # it pools its queries or its keys


def _callers_values() -> Iterator[Any]:
    """The variables and keyword arguments of the calling modules, nearest first, up to the innermost model's."""
    for frame in callers():
        # To read a frame's variables keeps them alive after a `del`, so the user's own functions are left alone.
        if "self" in frame.f_code.co_varnames and isinstance((names := frame.f_locals).get("self"), nn.Module):
            for value in list(names.values()):
                yield from value.values() if type(value) is dict else (value,)
            if isinstance(names["self"], PreTrainedModel):
                return


def nearest_cache() -> Any:
    """The cache of the running model's self-attention, if it has one."""
    cache = next((each for each in _callers_values() if issubclass(type(each), Cache)), None)
    return getattr(cache, "self_attention_cache", cache)


def _first_row_of_decoder(module: nn.Module, queries: int) -> int | Tensor | None:
    """The position of cross-attention's first query, which is that of the self-attention in its block."""
    has_cache = False
    for value in _callers_values():
        if type(value) is CompactMask and value.offsets is not None and value.offsets.queries == queries:
            return value.offsets.first_row
        if issubclass(type(value), Cache):
            if hasattr(value, "self_attention_cache"):  # here self-attention comes first, so its cache has these tokens
                layer = _layer_in(value.self_attention_cache, module)
                return 0 if layer is None else layer.get_seq_length() - queries
            has_cache = True
    return None if has_cache else 0


def _layer_in(cache: Any, module: nn.Module) -> Any:
    """The module's own layer of the cache, or else the first, which has taken in the present tokens too."""
    layers, number = getattr(cache, "layers", ()), getattr(module, "layer_idx", None)
    own = layers[number : number + 1] if isinstance(number, int) else ()
    return next((layer for layer in (*own, *layers) if has_keys(layer)), None)


def capacity_of(cache_layer: Any) -> int | None:
    """The slots of a static layer of a cache, or the window of a sliding one."""
    return vars(cache_layer).get("max_cache_len") or vars(cache_layer).get("sliding_window")


def _offsets_in(cache: Any, module: nn.Module, queries: int, keys: int) -> Offsets:
    read = (_layer_in(cache, module) or cache).get_seq_length()
    layers = getattr(cache, "layers", ())
    has_slots = any(vars(layer).get("max_cache_len") == keys for layer in layers)
    if isinstance(read, Tensor) and has_slots:  # to read a static cache's length would wait for the device
        return Offsets(read - queries, 0, queries, keys)
    read = int(read)
    if keys == read or (keys > read and has_slots):
        return Offsets(read - queries, 0, queries, keys)
    if keys < read and keys - queries + 1 in map(capacity_of, layers):  # a sliding cache holds the latest keys
        return Offsets(read - queries, read - keys, queries, keys)
    return Offsets(read - queries if read >= queries else None, None, queries, keys)
