"""Where a call's queries and keys lie in the sequence.

Transformers tells an attention function neither of its cache nor of `generate`, so both are found on the stack.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, Literal, NamedTuple

from torch import nn
from transformers import Cache, PreTrainedModel

from ...transforms import is_recomputing
from .. import compat
from ..layer_state import Share, state_of
from .positions import Stretch

# "text" is self-attention that may follow a cache. "whole" always reads all of its input, as an encoder does.
Role = Literal["text", "cross", "whole"]


class Place(NamedTuple):
    queries: Stretch
    keys: Stretch
    prompts: int | None  # of a running `generate`, which repeats each for its beams or samples
    share: Share | None  # of the batch, under DataParallel


class Places:
    """Places the calls that are made within one block."""

    def __init__(self) -> None:
        self._prompt_lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by cache
        self._modules_of: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()

    def of(self, module: nn.Module, role: Role, queries: int, keys: int) -> Place:
        frames = [] if is_recomputing() else list(_callers())
        cache = None if role == "whole" else _cache_in(frames)
        read = max(queries, _tokens_in(cache) if cache is not None else 0 if role == "cross" else keys)
        prompts, prompt_length = self._generating(module, frames)
        if role == "whole" or not prompt_length:
            prompt_length = read
            if cache is not None:  # a loop of the user's own: the prompt is what the cache first held
                if read == queries or cache not in self._prompt_lengths:
                    self._prompt_lengths[cache] = read
                prompt_length = self._prompt_lengths[cache]
        rows = Stretch(read - queries, queries, prompt_length)
        # A sliding cache holds the latest keys. A static one may have more slots than tokens.
        columns = Stretch(0, keys, keys) if role == "cross" else Stretch(max(0, read - keys), keys, prompt_length)
        return Place(rows, columns, prompts, state_of(module).share)

    def _generating(self, module: nn.Module, frames: list[FrameType]) -> tuple[int | None, int | None]:
        """The number and the length of the prompts in the outermost `generate` of a model that holds `module`."""
        for frame in reversed(frames):
            if frame.f_code is compat.GENERATE:
                model, prompts, length = compat.prompt_of(frame)
                if model not in self._modules_of:
                    self._modules_of[model] = set(map(id, model.modules()))
                if id(module) in self._modules_of[model]:
                    return prompts, length
        return None, None


def _callers() -> Iterator[FrameType]:
    frame = sys._getframe(2).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def _cache_in(frames: list[FrameType]) -> Any:
    """The nearest cache, within the innermost model."""
    for frame in frames:
        values = list(frame.f_locals.values())
        if (cache := next((each for each in values if issubclass(type(each), Cache)), None)) is not None:
            return cache
        if isinstance(frame.f_locals.get("self"), PreTrainedModel):
            break
    return None


def _tokens_in(cache: Any) -> int:
    """How many tokens the model has read. The first layer with keys has already taken in the present ones."""
    cache = getattr(cache, "self_attention_cache", cache)
    with_keys = (layer for layer in getattr(cache, "layers", ()) if getattr(layer, "keys", None) is not None)
    return int(next(with_keys, cache).get_seq_length())
