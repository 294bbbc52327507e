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
        return self.cells.get((row, column))


def grids_of(rules: Rules) -> list[Grid]:
    """Gives the grids of two or more columns, the smallest first."""
    grids = [grid for level, upright in _networks(rules) if len((grid := _grid(level, upright)).xs) > 2]
    return sorted(grids, key=lambda grid: (grid.xs[-1] - grid.xs[0]) * (grid.ys[-1] - grid.ys[0]))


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
        if level.sum() > 1:
            yield Rules(list(itertools.compress(rules.level, level)), list(itertools.compress(rules.upright, upright)))


def _grid(level: list[Rule], upright: list[Rule]) -> Grid:
    xs, ys = _edges(upright, level), _edges(level, upright)
    walls, floors = _drawn(upright, xs, ys), _drawn(level, ys, xs)
    cells: dict[Place, Place] = {}
    for row, column in itertools.product(range(len(ys) - 1), range(len(xs) - 1)):
        if column and (column, row) not in walls:
            cells[row, column] = cells[row, column - 1]
        elif row and (row, column) not in floors:
            cells[row, column] = cells[row - 1, column]
        else:
            cells[row, column] = row, column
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
