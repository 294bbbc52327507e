"""Cuts a prompt's documents into passages to rank and into pieces to show, and says which tokens each has."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ...documents.document import box_of, place_of
from ...documents.passages import Span, sentence_spans
from .prompts import Prompt
from .results import Source, Statement
from .words import words_of


def owners_of(offsets: Sequence[Span], spans: Sequence[Span]) -> list[int]:
    """For each token, the last of the ascending `spans` that it overlaps, or ``len(spans)`` if there is none."""
    starts = [start for start, _ in spans]
    lasts = (bisect.bisect_left(starts, end) - 1 for _, end in offsets)
    return [last if last >= 0 and spans[last][1] > start else len(spans) for last, (start, _) in zip(lasts, offsets)]


def summed(rows: Tensor, owners: Tensor, count: int) -> Tensor:
    """Sums the last axis into `count` groups, by each token's owner. Tokens whose owner is `count` are dropped."""
    return rows.new_zeros(*rows.shape[:-1], count + 1).index_add_(-1, owners, rows)[..., :count]


class Context:
    """The part of a prompt that an answer can be traced to. All its spans are in the prompt's text."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.passages: list[Span] = []
        self._documents: list[int] = []  # of each passage
        self.pieces: list[Span] = []  # one for each token, or for the several tokens of one character
        starts = sorted({start for start, end in prompt.offsets if start < end})
        self._origins = [  # where each document would begin, had the space before it been kept
            first - (len(document.text) - len(document.text.lstrip()))
            for document, (first, _) in zip(prompt.documents, prompt.places)
        ]
        for number, ((first, last), origin) in enumerate(zip(prompt.places, self._origins)):
            own = [(origin + start, origin + end) for start, end in sentence_spans(prompt.documents[number].text)]
            self.passages += own
            self._documents += [number] * len(own)
            inner = starts[bisect.bisect_right(starts, first) : bisect.bisect_left(starts, last)]
            self.pieces += itertools.pairwise([first, *inner, last])
        self._owners = owners_of(prompt.offsets, self.passages)
        self.passage_of = torch.tensor(self._owners, device="cpu")  # the passage of each token
        self.piece_of = torch.tensor(owners_of(prompt.offsets, self.pieces), device="cpu")

    def text_of(self, passage: int) -> str:
        return self.prompt.text[slice(*self.passages[passage])]

    @functools.cached_property
    def words(self) -> list[set[str]]:
        """Those of each passage."""
        return [words_of(self.text_of(passage)) for passage in range(len(self.passages))]

    @functools.cached_property
    def _holders(self) -> dict[str, set[int]]:
        holders = defaultdict(set)
        for passage in self.all_but_the_question():
            for word in self.words[passage]:
                holders[word].add(passage)
        return holders

    def passages_with(self, word: str) -> set[int]:
        return self._holders.get(word, set())

    def cover(self, words: Iterable[str]) -> dict[int, float]:
        """How much of `words` each passage has, if any. A word is worth 1, shared among the passages that have it."""
        cover: dict[int, float] = defaultdict(float)
        for holders in map(self.passages_with, sorted(words)):
            for passage in holders:
                cover[passage] += 1 / len(holders)
        return cover

    def source(self, passage: int, score: float, through: tuple[Statement, ...] = ()) -> Source:
        number = self._documents[passage]
        name, text = self.prompt.documents[number]
        start, end = (each - self._origins[number] for each in self.passages[passage])
        page = text.count("\f", 0, start) + 1 if "\f" in text else None
        where = {"document": name, "page": page, "box": box_of(text, start, end), "place": place_of(text, start)}
        return Source(text[start:end], start, end, score, through=through, **where)

    def tokens_of(self, passages: Iterable[int]) -> list[range]:
        """The token ranges that cover `passages`, less the first token, which models use as an attention sink."""
        chosen = set(passages)
        stretches: list[range] = []
        previous = None  # the last token that is in any passage
        for position, owner in enumerate(self._owners):
            if owner in chosen and position:
                joins = previous is not None and stretches and stretches[-1].stop == previous + 1
                is_same_text = joins and self._documents[self._owners[stretches[-1][-1]]] == self._documents[owner]
                stretches.append(range(stretches.pop().start if is_same_text else position, position + 1))
            previous = position if owner < len(self.passages) else previous
        return stretches

    def all_but_the_question(self) -> list[int]:
        """Every passage, except those of the chat message that holds the question."""
        asked = self.prompt.question_document
        return [passage for passage, number in enumerate(self._documents) if number != asked]
