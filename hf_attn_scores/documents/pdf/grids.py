"""Finds the tables that rules draw, and which of their cells span rows or columns."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .geometry import Phrase, Rule, Rules, merged

_SLACK = 2.0
_MOST_CROSSINGS = 4_000_000  # a page with more is a drawing
Place = tuple[int, int]  # row and column


class Grid(NamedTuple):
    xs: list[float]
    ys: list[float]
    cells: dict[Place, Place]  # for each place, the first place of the cell that covers it

    def place_of(self, phrase: Phrase) -> Place | None:
        row = bisect.bisect(self.ys, (phrase.top + phrase.bottom) / 2) - 1
        column = bisect.bisect(self.xs, min(phrase.left + phrase.size, (phrase.left + phrase.right) / 2)) - 1
        return self.cells.get((row, column)) if (phrase.left + phrase.right) / 2 < self.xs[-1] else None


def grids_of(rules: Rules) -> list[Grid]:
    """Gives the grids of two or more columns, the smallest first."""
    grids = [_grid(*network) for network in _networks(rules) if _is_a_table(network)]
    wide = (grid for grid in grids if len(grid.xs) > 2)
    return sorted(wide, key=lambda grid: (grid.xs[-1] - grid.xs[0]) * (grid.ys[-1] - grid.ys[0]))


def _is_a_table(network: Rules) -> bool:
    """Whether two rules run right across. The boxes of a form may touch, and have none that do."""
    width = max(rule.end for rule in network.level) - min(rule.start for rule in network.level)
    return width > 4 * _SLACK and sum(rule.end - rule.start >= 0.8 * width for rule in network.level) > 1


def _networks(rules: Rules) -> Iterator[Rules]:
    """Groups the rules that are connected by crossings."""
    if not 0 < len(rules.level) * len(rules.upright) <= _MOST_CROSSINGS:
        return
    (y, left, right), (x, top, bottom) = np.array(rules.level).T[:, :, None], np.array(rules.upright).T
    crosses = (left - _SLACK <= x) & (x <= right + _SLACK) & (top - _SLACK <= y) & (y <= bottom + _SLACK)
    waiting = crosses.any(1)
    while waiting.any():
        level, upright = np.zeros_like(waiting), np.zeros(len(x), bool)
        new = np.arange(len(waiting)) == waiting.argmax()
        while new.any():
            level |= new
            reached = crosses[new].any(0) & ~upright
            upright |= reached
            new = crosses[:, reached].any(1) & ~level
        waiting &= ~level
        yield Rules(list(itertools.compress(rules.level, level)), list(itertools.compress(rules.upright, upright)))


def _grid(level: list[Rule], upright: list[Rule]) -> Grid:
    xs, ys = _edges(upright, level), _edges(level, upright)
    walls, floors = _drawn(upright, xs, ys), _drawn(level, ys, xs)
    cells: dict[Place, Place] = {}
    above: set[tuple[int, int]] = set()
    for row in range(len(ys) - 1):
        spans = set(itertools.pairwise([0, *(n for n in range(1, len(xs) - 1) if (n, row) in walls), len(xs) - 1]))
        for start, end in spans if len(xs) > 1 else ():
            is_open = (start, end) in above and not any((row, column) in floors for column in range(start, end))
            first = cells[row - 1, start] if is_open else (row, start)
            cells |= {(row, column): first for column in range(start, end)}
        above = spans
    return Grid(xs, ys, cells)


def _edges(rules: Sequence[Rule], across: Sequence[Rule]) -> list[float]:
    """Gives the places of the rules, and of the table's sides, which may be open."""
    places = [min(rule.start for rule in across), max(rule.end for rule in across), *(rule.place for rule in rules)]
    return [start for start, _ in merged(((place, place) for place in places), 2 * _SLACK)]


def _drawn(rules: Sequence[Rule], edges: list[float], across: list[float]) -> set[tuple[int, int]]:
    """Gives each (edge, stretch between two of `across`) that a rule covers."""
    middles = [(start + end) / 2 for start, end in itertools.pairwise(across)]
    return {
        (bisect.bisect(edges, rule.place) - 1, stretch)
        for rule in rules
        for stretch in range(bisect.bisect(middles, rule.start), bisect.bisect(middles, rule.end))
    }
