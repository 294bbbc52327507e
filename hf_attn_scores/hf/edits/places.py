"""Turns where a call lies in its sequence into what an edit's positions need: above all, the end of the prompt."""

from __future__ import annotations

import dataclasses
import inspect
import weakref
from typing import Any, NamedTuple

from torch import nn
from transformers import LogitsProcessorList, StoppingCriteriaList

from ...modules.checkpoints import callers
from ...transforms import is_recomputing
from .. import compat
from ..layer_state import Share, state_of
from ..layers import virtual_tokens
from ..masks.compact import Offsets
from ..placement import nearest_cache
from ..stacks import Role
from .positions import Stretch

# A model that a logits processor or a stopping criterion runs, as for `guidance_scale`, reads another sequence.
_PROCESSING, _STOPPING = (
    inspect.unwrap(each.__call__).__code__ for each in (LogitsProcessorList, StoppingCriteriaList)
)
_UNKNOWN = (
    "`edit` cannot tell which token each {0} of {1} is: its {2} keys fit neither its mask nor its cache. "
    "Run it without a cache (use_cache=False), or name no such positions."
)
_ADDED_TOKENS = (
    "`edit` cannot tell which token each key of {0} is: it reads {1} positions for a prompt of {2}, and the others may "
    "come before or after the prompt. Name positions from the start, as its map has them."
)
_LOST_KEYS = (
    "The cache lost keys during generate (it was cut, pruned or compressed), so a position no longer means the token "
    "that it meant in the prompt. Prune the cache before generate, and give `edit` the columns that are left."
)


class CallLocation(NamedTuple):
    queries: Stretch
    keys: Stretch
    prompts: int | None  # of a running `generate`, which repeats each for its beams or samples
    share: Share | None  # of the batch, under DataParallel


@dataclasses.dataclass
class _Progress:
    """How far one layer has come in one run of `generate`."""

    prompt_length: int
    offsets: Offsets
    end: int


class CallLocator:
    """Finds where each call within one `edit` block lies in its sequence, and where that sequence's prompt ends."""

    def __init__(self, names_queries: bool, names_keys: bool, counts_back: bool) -> None:
        self._names_queries, self._names_keys, self._counts_back = names_queries, names_keys, counts_back
        self._prompt_lengths: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # by cache
        self._progress: dict[int, dict[int, _Progress]] = {}  # by the ids of a run's config and of a layer
        self._modules_of: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()

    def locate(self, module: nn.Module, role: Role, offsets: Offsets) -> CallLocation:
        first_row, first_key, queries, keys, is_one_sequence = offsets
        if first_key is None and self._names_keys:
            raise ValueError(_UNKNOWN.format("key", type(module).__name__, keys))
        if first_row is None and (self._names_queries or (self._counts_back and role != "cross")):
            raise ValueError(_UNKNOWN.format("query", type(module).__name__, keys))
        first_row, first_key = 0 if first_row is None else int(first_row), first_key or 0
        end, (run, is_prefill) = first_row + queries, self._generating(module)
        if role in ("encoder", "other"):  # it always reads the whole of its input
            prompt_length = end
        elif run is not None and run.prompt_length is not None:
            prompt_length = self._prompt_length_in(run, is_prefill, module, offsets, end)
            if (is_prefill or not run.reads_prompt_at_once) and (cache := nearest_cache()) is not None:
                self._prompt_lengths[cache] = prompt_length  # for a loop that goes on from this `generate`
        else:
            prompt_length = self._prompt_length_in_a_loop(first_row, end)
        tokens = offsets.token_columns() if self._names_keys else keys
        rows = Stretch(first_row, queries, prompt_length, queries)
        columns = Stretch(first_key, keys, prompt_length if is_one_sequence else keys, tokens)
        return CallLocation(rows, columns, run and run.prompts, state_of(module).share)

    def _prompt_length_in(
        self, run: compat.Generation, is_prefill: bool, module: nn.Module, offsets: Offsets, end: int
    ) -> int:
        """The prompt's length, with any virtual tokens: from its own pass if that was seen, or else from `generate`."""
        if id(run.config) not in self._progress:
            self._progress[id(run.config)] = {}
            weakref.finalize(run.config, self._progress.pop, id(run.config), None)
        layers = self._progress[id(run.config)]
        peft_model = getattr(run.model.prepare_inputs_for_generation, "__self__", None)
        stated = (run.prompt_length or 0) + virtual_tokens(peft_model)
        if is_prefill and run.reads_prompt_at_once:
            if end != stated and self._counts_back and not compat.class_routes_attention(type(module)):
                raise ValueError(_ADDED_TOKENS.format(type(module).__name__, end, stated))
            layers[id(module)] = _Progress(end, offsets, end)
        if (progress := layers.get(id(module))) is None:
            return stated
        # A looped model calls a layer again with the same mask.
        is_behind = end <= progress.end and offsets is not progress.offsets and not is_prefill
        if is_behind and offsets.first_row and (self._names_keys or self._names_queries):
            raise ValueError(_LOST_KEYS)
        progress.offsets, progress.end = offsets, end
        return progress.prompt_length

    def _prompt_length_in_a_loop(self, first_row: int, end: int) -> int:
        """In a loop of the user's own, the prompt ends with the first call that the block sees with that cache."""
        if (cache := nearest_cache()) is None:
            return end
        if first_row == 0 or cache not in self._prompt_lengths:
            self._prompt_lengths[cache] = end
        return self._prompt_lengths[cache]

    def _generating(self, module: nn.Module) -> tuple[compat.Generation | None, bool]:
        """The outermost `generate` of a model that holds `module`, and whether a prompt is being read."""
        found, is_prefill = None, False
        for frame in () if is_recomputing() else callers():
            if frame.f_code is _PROCESSING or frame.f_code is _STOPPING:
                break
            is_prefill = is_prefill or frame.f_code is compat.PREFILL
            if frame.f_code is compat.GENERATE and (run := compat.generation_in(frame)) is not None:
                if run.model not in self._modules_of:
                    self._modules_of[run.model] = set(map(id, run.model.modules()))
                found = run if id(module) in self._modules_of[run.model] else found
        return found, is_prefill
