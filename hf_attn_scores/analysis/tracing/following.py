"""Follows what a statement copied from earlier in its reply back to the passages that it first came from.

A word was copied from an earlier statement if the traced heads looked at that word there as they chose it, or at the
token after it as they chose the next. The word then leads on to those of that statement's sources that have it.
"""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .context import Context
from .ranking import MOST_SOURCES
from .replies import Said
from .words import is_slight, words_of

_HALF_SURE = 0.05  # the attention on a word's earlier uses at which it counts as half copied
_COPIED_WORD = 8  # what one weighs against the statement's direct attention, most of which is on its other words
_LEAST_PART = 0.25  # of a passage's direct share, below which a way through the reply is left out

_Links = dict[str, dict[int, float]]  # by word, and then by the number of an earlier statement


class Route(NamedTuple):
    """Says how a statement reached one passage through the reply."""

    by_word: dict[str, float]  # the weight that each of its words brings
    copies: set[int]  # the tokens of the reply in which those words came before
    workings: set[int]  # the tokens of the reply from which its other words were worked out
    way: tuple[int, ...]  # the numbers of the statements that it passed, from the context on

    @property
    def weight(self) -> float:
        return sum(self.by_word.values())


class _Step(NamedTuple):
    word: str
    statement: int
    passage: int
    weight: float
    is_verbatim: bool


def with_routes(shares: Tensor, weights: Mapping[int, float]) -> Tensor:
    """Adds the `weights` of passages that were reached through the reply to their direct shares. All stay below 1."""
    scores = shares.clone()
    for passage, weight in weights.items():
        scores[passage] = (shares[passage] + weight) / (1 + weight)
    return scores


class Follower:
    """Takes a reply's statements in order, and remembers where each leads.

    `looks` has, for each token of the reply, the earlier tokens that the traced heads looked at most as they chose it.
    """

    def __init__(
        self, context: Context, question: str, words: dict[int, str], looks: Sequence[Mapping[int, float]]
    ) -> None:
        self._context, self._words, self._looks = context, words, looks
        self._asked = {word for word in words_of(question) if not is_slight(word)}
        self._uses: dict[str, list[int]] = defaultdict(list)
        for position, word in words.items():
            self._uses[word].append(position)
        self._said: list[Said] = []
        self._statement_of: dict[int, int] = {}  # by token
        self._sources: list[dict[int, float]] = []  # of each statement: its best passages and their scores
        self._covers: list[dict[int, float]] = []  # how much of its words those passages have
        self._routes: list[dict[int, Route]] = []

    def add(self, said: Said, shares: Tensor) -> tuple[Tensor, dict[int, Route]]:
        """Returns each passage's score for a statement with these direct `shares`, and the routes to some of them."""
        steps: dict[int, list[_Step]] = defaultdict(list)
        words = words_of(f"{said.statement.path or ''} {said.statement.text}")
        # A statement that names little but a value is about what was asked.
        is_bare = said.statement.path is None and not words & self._asked
        cover = self._context.cover(words | self._asked if is_bare else words)
        for step in self._steps(said, cover):
            steps[step.passage].append(step)
        routes = {passage: self._route(own, said.tokens.start) for passage, own in steps.items()}
        routes = {passage: route for passage, route in routes.items() if route.weight > _LEAST_PART * shares[passage]}
        scores = with_routes(shares, {passage: route.weight for passage, route in routes.items()})
        scores = self._context.without_overlaps(scores)
        values, best = (each.tolist() for each in scores.topk(min(MOST_SOURCES, len(scores))))
        self._statement_of |= dict.fromkeys(said.tokens, len(self._said))
        self._sources.append({passage: value for passage, value in zip(best, values) if value > 0})
        self._covers.append({passage: cover.get(passage, 0) for passage in best})
        self._said.append(said)
        self._routes.append(routes)
        return scores, routes

    def _steps(self, said: Said, cover: dict[int, float]) -> Iterator[_Step]:
        copied, looked = self._links(said)
        for word, links in looked.items():
            holders, copies = self._context.passages_with(word), copied.get(word, {})
            if is_slight(word) and len(holders) > max(1, len(self._context.sentences) / 3):
                continue  # such as "the"
            for number, attention in (copies if holders else links).items():
                if self._context.grids and not self._is_drafted(word, number, said):
                    continue
                sources, sureness = self._sources[number], copies.get(number, 0) / (sum(copies.values()) + _HALF_SURE)
                best = max(sources.values(), default=1)
                for passage, score in sources.items():
                    if passage in holders:
                        # A turn of phrase is copied too. Then another of its holders has more of either statement.
                        here, there = (_fit(each, passage, holders) for each in (cover, self._covers[number]))
                        fit = here**3 * there**1.5 / len(holders)
                        yield _Step(word, number, passage, _COPIED_WORD * sureness * fit * score**2 / best, True)
                    elif self._context.region_of(passage):
                        if sureness:
                            yield _Step(word, number, passage, sureness * score**2 / best, True)
                    elif not holders:
                        # A number that the context lacks was worked out. Any other such word may be a translation.
                        weight = max(attention / len(said.tokens), sureness if word.isdigit() else 0)
                        yield _Step(word, number, passage, weight * score, False)

    def _is_drafted(self, word: str, number: int, said: Said) -> bool:
        """A picture has no words to tell a turn of phrase by. Beside one, only what the thinking found is followed."""
        is_own = not is_slight(word) and word not in self._asked
        return is_own and self._said[number].statement.in_thinking and not said.statement.in_thinking

    def _links(self, said: Said) -> tuple[_Links, _Links]:
        """For each of a statement's words, the attention on each earlier statement: on that very word, and on any."""
        copied: _Links = defaultdict(lambda: defaultdict(float))
        looked: _Links = defaultdict(lambda: defaultdict(float))
        for token in (each for each in said.tokens if each in self._words):
            word, following = self._words[token], self._looks[token + 1] if token + 1 < len(self._looks) else {}
            for key, weight in [*self._looks[token].items(), *((key - 1, each) for key, each in following.items())]:
                number = self._statement_of.get(key)
                if number is not None and not _are_fields_of_one_object(said, self._said[number]):
                    looked[word][number] += weight / 2
                    if self._words.get(key) == word:
                        copied[word][number] += weight
        return copied, looked

    def _route(self, steps: list[_Step], before: int) -> Route:
        by_word: dict[str, float] = defaultdict(float)
        by_statement: dict[int, float] = defaultdict(float)
        for step in steps:
            by_word[step.word] += step.weight
            by_statement[step.statement] += step.weight
        last, heaviest = max(by_statement, key=by_statement.__getitem__), max(by_word.values())
        earlier = self._routes[last].get(steps[0].passage, Route({}, set(), set(), ()))
        route = Route(by_word, set(), set(), (*earlier.way, last))
        for word, is_verbatim in {(x.word, x.is_verbatim) for x in steps if by_word[x.word] >= heaviest / 4}:
            if is_verbatim:
                route.copies.update(self._uses_of(word, before))
            else:
                route.workings.update(earlier.workings, self._taken_from(steps[0].passage, self._said[last]))
        return route

    def _uses_of(self, word: str, before: int) -> list[int]:
        return self._uses[word][: bisect.bisect_left(self._uses[word], before)]

    def _taken_from(self, passage: int, said: Said) -> list[int]:
        """The tokens up to a statement's end that have its words from this passage alone, or all of a translation's."""
        shared = words_of(said.statement.text) & self._context.words[passage]
        own = (word for word in shared if self._context.passages_with(word) == {passage})
        return [token for word in own for token in self._uses_of(word, said.tokens.stop)] if shared else [*said.tokens]


def _fit(cover: dict[int, float], passage: int, rivals: set[int]) -> float:
    """A passage's cover against the fullest among its rivals, itself included."""
    own = cover.get(passage, 0)
    return own and own / max(cover[each] for each in cover.keys() & rivals)


def _are_fields_of_one_object(first: Said, second: Said) -> bool:
    """Fields often have equal values from different rows, so one says nothing of another's source."""
    one, other = first.statement, second.statement
    return one.path is not None and other.path is not None and one.in_thinking == other.in_thinking
