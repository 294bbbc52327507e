"""Keeps, for each head and score, the texts in which one token scored highest."""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from ..engines.selection import Head
from ..viewer.tokens import pieces_from_ids

_TOKENS_BEFORE, _TOKENS_AFTER = 16, 6
_ROUNDING = 1e-4  # a score below this is no example, as for the sink mass of a model with no sinks


class Excerpt(NamedTuple):
    """Shows one token with the words around it. ``str`` gives them all.

    Attributes:
        position: The token's place among its text's tokens, special ones included.
        before: The text of up to 16 tokens before it.
        token: Its own text. For a token that is part of a character, that is the character.
        after: The text of up to 6 tokens after it.

    Example:
        >>> profile = hfa.profile_heads(model, tokenizer, ["Say one two and one two"], examples=1, progress=False)
        >>> query = max(profile, key=lambda head: head.induction).examples["induction"][0].query
        >>> query.position, str(query)
        (5, 'Say one two and one two')
    """

    position: int
    before: str
    token: str
    after: str

    def __str__(self) -> str:
        return self.before + self.token + self.after


class HeadExample(NamedTuple):
    """Describes the token of one text at which a head's score was highest.

    Attributes:
        row: The text's number in the dataset, from 0, with blank texts counted.
        score: The score at that token.
        query: The token.
        key: The token that the score is about, or for entropy, sink mass and distance, the one looked at most.
        weight: The share of the query's attention that went to `key`.

    Example:
        >>> texts = ["Nothing repeats here.", "Mr Dursley left, and Mr Dursley came back."]
        >>> profile = hfa.profile_heads(model, tokenizer, texts, examples=1, progress=False)
        >>> max(profile, key=lambda head: head.induction).examples["induction"][0].row
        1
    """

    row: int
    score: float
    query: Excerpt
    key: Excerpt
    weight: float


class Batch:
    """Holds the texts of one forward pass, and decodes only those from which an example is taken."""

    def __init__(self, tokenizer: Any, rows: Sequence[int], sequences: Sequence[list[int]]) -> None:
        self.rows = rows
        self._pieces_of = functools.cache(lambda item: pieces_from_ids(tokenizer, sequences[item]))

    def excerpt(self, item: int, position: int) -> Excerpt:
        pieces = self._pieces_of(item)
        holder = next((n for n in range(position, len(pieces)) if pieces[n]), position)
        before, after = pieces[max(0, position - _TOKENS_BEFORE) : position], pieces[holder + 1 :][:_TOKENS_AFTER]
        return Excerpt(position, "".join(before), pieces[holder], "".join(after))


class BestExamples:
    """Keeps the `count` best texts for each head and score. An excerpt stands for its text, so the size is fixed."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._kept: dict[Head, dict[str, list[HeadExample]]] = {}

    def add(self, batch: Batch, layer: int, name: str, scores: Tensor, keys: Tensor, weights: Tensor) -> None:
        """Takes a score of each row, the key that it is about and the weight on that. All are [B,H,Q]."""
        best, positions = scores.nan_to_num(0).max(2, keepdim=True)
        found = best, positions, *(each.expand_as(scores).gather(2, positions) for each in (keys, weights))
        for head, by_item in enumerate(zip(*(each[..., 0].T.tolist() for each in found))):
            kept = self._kept.setdefault((layer, head), {}).setdefault(name, [])
            for item, (score, position, key, weight) in enumerate(zip(*by_item)):
                if score > (kept[-1].score if len(kept) == self._count else _ROUNDING):
                    excerpts = batch.excerpt(item, position), batch.excerpt(item, key)
                    kept.append(HeadExample(batch.rows[item], score, *excerpts, weight))
                    kept.sort(key=lambda each: -each.score)  # of equals, the earliest stays first
                    del kept[self._count :]

    def by_head(self, shards: int) -> dict[Head, dict[str, list[HeadExample]]]:
        """The examples of all heads. Each of `shards` consecutive processes has its own heads."""
        if shards == 1:
            return self._kept
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, self._kept)
        first, counts = dist.get_rank() // shards * shards, collections.Counter(layer for layer, _ in self._kept)
        return {
            (layer, shard * counts[layer] + head): examples
            for shard, own in enumerate(everyone[first : first + shards])
            for (layer, head), examples in own.items()
        }
