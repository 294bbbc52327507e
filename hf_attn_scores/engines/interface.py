"""Says what an analysis may ask of Transformers, vLLM or llama.cpp, so that it is written once for all three."""

from __future__ import annotations

import bisect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..maps import readouts
from .selection import Head, Selection, check_heads


class EngineTask(NamedTuple):
    """Asks an engine to read one sequence, and says which of its attention is needed."""

    ids: list[int]
    new_tokens: int | None = None  # the longest greedy reply, or None to only read
    heads: Sequence[Head] | None = None  # distinct, and with no negative layer numbers; None is all
    first_row: int = 0
    progress: bool = False  # a bar, where the engine has one
    prompt_length: int | None = None  # how many of `ids` an encoder reads, if there is one; None is all

    def selection(self, available: Mapping[int, int]) -> Selection:
        return Selection.of(available, heads=self.heads, rows=slice(self.first_row, None))


class Observation(NamedTuple):
    """Holds some rows of one layer's attention. There may be more heads and earlier rows than were requested."""

    layer: int
    attention: Tensor  # [1, heads, positions, keys]
    heads: Sequence[int]
    positions: range
    is_windowed: bool  # the layer is known to lose sight of the first tokens
    mask_kind: Hashable = None  # equal for layers that see equally far back, where `is_windowed` may not tell
    first_key: int = 0  # above 0 if a sliding cache holds only the latest keys, and below if virtual tokens come first

    def rows_from(self, position: int, heads: list[int] | None = None) -> Tensor:
        """Returns the lazy map [heads, rows, keys] of the rows from `position` on, by default for all heads."""
        rows = slice(position - self.positions.start, None)
        if heads is None:
            return self.attention[0, :, rows]
        check_heads((head for head in heads if head not in self.heads), len(self.heads))
        return self.attention[0, [self.heads.index(head) for head in heads], rows]


Observer = Callable[[Observation], None]


class Engine(Protocol):
    """Runs a language model on one sequence, and shows its attention to an observer.

    An encoder-decoder shows its cross-attention, with each row where a decoder alone would have it.
    """

    name: str
    tokenizer: Any
    has_encoder: bool
    reuses_prefixes: bool  # a sequence that begins as the last one did is read from where they differ
    context_length: int  # of a prompt and its reply together
    longest_input: int  # with no reply, which is one less where an engine cannot read without generating

    @property
    def heads(self) -> Mapping[int, int | None]:
        """Gives the number of heads in each layer that has attention, or None if only running the layer tells."""

    def run(self, request: EngineTask, observe: Observer) -> list[int]:
        """Returns the reply, having shown `observe` each requested layer's rows in order, in one or more parts.

        The reply's last token has no row. An observer should keep what it needs of a map, and not the map.
        """

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        """The log-probability of each token of `reply`, on the host.

        `hidden` are ascending ranges of ``prompt + reply``. An engine that must delete them gives a deleted token 0.
        """


def without(ids: list[int], hidden: Sequence[range]) -> list[int]:
    """Deletes stretches of tokens, for an engine that cannot hide them."""
    bounds = [0, *(bound for each in hidden for bound in (each.start, each.stop)), len(ids)]
    return [token for start, stop in zip(bounds[::2], bounds[1::2]) for token in ids[start:stop]]


def by_deleting(
    score: Callable[[list[int], list[int]], Tensor], prompt: list[int], reply: list[int], hidden: Sequence[range]
) -> Tensor:
    """Implements `Engine.log_probabilities` with a function of a prompt and a reply that can hide nothing."""
    ids, kept = prompt + reply, without(list(range(len(prompt) + len(reply))), hidden)
    first = bisect.bisect_left(kept, len(prompt))
    scored = score([ids[each] for each in kept[:first]], [ids[each] for each in kept[first:]])
    results = scored.new_zeros(len(reply))
    results[[each - len(prompt) for each in kept[first:]]] = scored
    return results


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return next((place for place, (a, b) in enumerate(zip(first, second)) if a != b), min(len(first), len(second)))


def show_captured(
    maps: Mapping[int, Tensor], selection: Selection, mask_kinds: Mapping[int, Hashable], observe: Observer
) -> None:
    """Shows each layer in one part, for an engine that hands over its maps once the sequence has ended."""
    for layer, attention in maps.items():
        rows, length = attention.shape[2:]
        is_windowed = bool(readouts.max_logit(attention[0, 0, -1:, :1]).isinf())
        positions = range(length - rows, length)
        observe(Observation(layer, attention, selection.heads[layer], positions, is_windowed, mask_kinds[layer]))


Figures = Callable[[Tensor], Tensor]  # reduces one layer's map
Reshape = Callable[[Tensor, list[Tensor]], Tensor]  # makes new scores of the old ones and each layer's figures


class Watcher(Protocol):
    """Follows a generation that the user runs, so that a logits processor can see each step's attention."""

    def process(self, reshape: Reshape, input_ids: Any, scores: Any) -> Any:
        """Applies `reshape` to this step's scores, which come and go in the engine's own form."""

    def is_end(self, tokens: Tensor) -> Tensor:
        """Marks the end tokens among `tokens` [batch, 1]."""


def is_instance(model: Any, package: str, name: str) -> bool:
    """Checks `model` against a class without importing its package: if nobody has, nothing is an instance."""
    return package in sys.modules and isinstance(model, getattr(sys.modules[package], name, ()))
