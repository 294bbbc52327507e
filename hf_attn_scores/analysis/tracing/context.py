"""Cuts a prompt's documents into passages to rank and into pieces to show, and says which tokens each has."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...documents.document import box_of, place_of
from ...documents.passages import Span, sentence_spans
from .prompts import Prompt
from .regions import Cells, Grid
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


class Region(NamedTuple):
    picture: int
    cells: Cells


class Context:
    """The part of a prompt that an answer can be traced to. All its spans are in the prompt's text.

    Passages are numbered: first the `sentences` of the text, and then the `regions` of pictures. Those depend on the
    reply, so until it has been read, weights are kept by column: one for each sentence and for each token of a picture.
    """

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.sentences: list[Span] = []
        self._documents: list[int] = []  # of each sentence
        self.pieces: list[Span] = []  # one for each token, or for the several tokens of one character
        starts = sorted({start for start, end in prompt.offsets if start < end})
        self.origins = [  # where each document would begin, had the space before it been kept
            first - (len(document.text) - len(document.text.lstrip()))
            for document, (first, _) in zip(prompt.documents, prompt.places)
        ]
        for number, ((first, last), origin) in enumerate(zip(prompt.places, self.origins)):
            own = [(origin + start, origin + end) for start, end in sentence_spans(prompt.documents[number].text)]
            self.sentences += own
            self._documents += [number] * len(own)
            inner = starts[bisect.bisect_right(starts, first) : bisect.bisect_left(starts, last)]
            self.pieces += itertools.pairwise([first, *inner, last])
        self.patches = [position for each in prompt.pictures for position in each.tokens.positions.tolist()]
        self.pieces = sorted([*self.pieces, *(tuple(prompt.offsets[each]) for each in self.patches)])
        self.piece_of = torch.tensor(owners_of(prompt.offsets, self.pieces), device="cpu")
        self._owners = owners_of(prompt.offsets, self.sentences)
        self.columns = len(self.sentences) + len(self.patches)
        self.column_of = torch.tensor(self._owners, device="cpu")  # of each token
        self.column_of[self.column_of == len(self.sentences)] = self.columns
        self.column_of[self.patches] = torch.arange(len(self.sentences), self.columns, device="cpu")
        self.grids = [Grid(each.tokens.boxes.double().numpy()) for each in prompt.pictures]
        self.regions = [Region(number, grid.whole) for number, grid in enumerate(self.grids)]

    def __len__(self) -> int:
        return len(self.sentences) + len(self.regions)

    def region_of(self, passage: int) -> Region | None:
        return self.regions[passage - len(self.sentences)] if passage >= len(self.sentences) else None

    def text_of(self, passage: int) -> str:
        return "" if self.region_of(passage) else self.prompt.text[slice(*self.sentences[passage])]

    def by_picture(self, by_patch: Tensor) -> list[np.ndarray]:
        """Splits weights [..., patches]."""
        sizes = [len(each.tokens.positions) for each in self.prompt.pictures]
        return [each.numpy() for each in by_patch.split(sizes, -1)] if sizes else []

    def add_regions(self, by_column: Tensor, most: int) -> list[int]:
        """Makes passages of each picture's best regions under one row of weights, and returns their numbers."""
        weights = self.by_picture(by_column[len(self.sentences) :])
        found = [Region(n, cells) for n, grid in enumerate(self.grids) for cells in grid.regions(weights[n], most)]
        self.regions += [region for region in found if region not in self.regions]
        return [len(self.sentences) + self.regions.index(region) for region in found]

    def by_passage(self, by_column: Tensor) -> Tensor:
        """[rows, columns] -> [rows, passages], once every region has been added."""
        weights = self.by_picture(by_column[:, len(self.sentences) :])
        in_regions = (weights[picture] @ self.grids[picture].parts_in(cells) for picture, cells in self.regions)
        columns = (torch.from_numpy(each).float()[:, None] for each in in_regions)
        return torch.cat([by_column[:, : len(self.sentences)], *columns], 1)

    def without_overlaps(self, scores: Tensor) -> Tensor:
        """Gives 0 to each region that overlaps a better one."""
        scores, first, kept = scores.clone(), len(self.sentences), list[Region]()
        for number in scores[first:].argsort(descending=True, stable=True)[: scores[first:].count_nonzero()].tolist():
            region = self.regions[number]
            if any(region.picture == other.picture and region.cells.meets(other.cells) for other in kept):
                scores[first + number] = 0
            else:
                kept.append(region)
        return scores

    @functools.cached_property
    def words(self) -> list[set[str]]:
        """Those of each passage, once every region has been added."""
        return [words_of(self.text_of(passage)) for passage in range(len(self))]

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

    def document_of(self, sentence: int) -> int:
        return self._documents[sentence]

    def source(self, passage: int, score: float, through: tuple[Statement, ...] = ()) -> Source:
        if region := self.region_of(passage):
            image = self.prompt.pictures[region.picture].part
            box = image.own_box(self.grids[region.picture].box_of(region.cells))
            return Source(
                "", 0, 0, score, document=image.name, page=image.page, box=box, place=image.place, through=through
            )
        number = self._documents[passage]
        name, text, offset = self.prompt.documents[number]
        start, end = (each - self.origins[number] for each in self.sentences[passage])
        page = text.count("\f", 0, start) + 1 if "\f" in text else None
        where = {"document": name, "page": page, "box": box_of(text, start, end), "place": place_of(text, start)}
        return Source(text[start:end], offset + start, offset + end, score, through=through, **where)

    def tokens_of(self, passages: Iterable[int]) -> list[range]:
        """The token ranges that cover `passages`, less the first token and pictures' sinks, which models lean on."""
        chosen = set(passages)
        stretches: list[range] = []
        previous = None  # the last token that is in any passage
        for position, owner in enumerate(self._owners):
            if owner in chosen and owner < len(self.sentences) and position:
                joins = previous is not None and stretches and stretches[-1].stop == previous + 1
                is_same_text = joins and self._documents[self._owners[stretches[-1][-1]]] == self._documents[owner]
                stretches.append(range(stretches.pop().start if is_same_text else position, position + 1))
            previous = position if owner < len(self.sentences) else previous
        patches: set[int] = set()
        for picture, cells in filter(None, map(self.region_of, chosen)):
            positions = self.prompt.pictures[picture].tokens.positions.numpy()
            patches.update(positions[self.grids[picture].showing(cells)].tolist())
        return sorted([*stretches, *(range(each, each + 1) for each in patches)], key=lambda each: each.start)

    def all_but_the_question(self) -> list[int]:
        """Every sentence, except those of the chat message that holds the question, and each picture as a whole."""
        asked, first = self.prompt.question_document, len(self.sentences)
        sentences = [passage for passage, number in enumerate(self._documents) if number != asked]
        return [*sentences, *range(first, first + len(self.grids))]
