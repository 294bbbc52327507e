"""Puts a page's phrases in reading order, as paragraphs, lines and rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from .columns import are_independent, prose_gutter, sides
from .geometry import Interval, Line, Phrase, Rules, Run, flat, leading, lines_of, merged
from .grids import Grid, Place, grids_of
from .paragraphs import paragraphs_of
from .phrases import has_label, is_number
from .tables import columns_of, columns_under, row_from, rows_of
from .wording import Passage, reads_leftwards

_DEEPEST = 12  # of columns within columns
_TALLEST_CELL = 12  # in lines


class _Table(Phrase):
    """Stands for a ruled table, already read, among the phrases of its page."""

    def __init__(self, grid: Grid, inside: list[Phrase], passages: list[Passage]) -> None:
        size, top = min(each.size for each in inside), min(each.top for each in inside)
        left, right = min(each.left for each in inside), max(each.right for each in inside)
        order = min(each.order for each in inside)
        super().__init__([Run(" ", (left, top, right, top), left, right, top + 0.75 * size, size, order)])
        self.passages = passages


def passages_of(phrases: list[Phrase], rules: Rules) -> list[Passage]:
    for grid in grids_of(rules):
        cells: dict[Place | None, list[Phrase]] = {}
        for phrase in phrases:
            cells.setdefault(grid.place_of(phrase), []).append(phrase)
        filled = {place: inside for place, inside in cells.items() if place}
        if len({column for _, column in filled}) > 1:
            phrases = [*cells.get(None, ()), _Table(grid, flat(filled.values()), list(_ruled_rows(grid, filled)))]
    return list(_region(lines_of(phrases), 0))


def _ruled_rows(grid: Grid, filled: dict[Place, list[Phrase]]) -> Iterator[Passage]:
    columns = sorted({column for _, column in filled}, reverse=reads_leftwards(flat(filled.values())))
    for row in sorted({row for row, _ in filled}):
        places = [grid.cells[row, column] for column in columns]
        cells = [lines_of(filled.get(place, ())) if place[1] == n else [] for n, place in zip(columns, places)]
        repeated = frozenset(n for n, place in enumerate(places) if place[0] < row)
        own = [cell for n, cell in enumerate(cells) if cell and n not in repeated]
        if any(isinstance(each, _Table) for cell in own for each in flat(cell)) or _are_panels(own):
            yield from (passage for cell in own for passage in _region(cell, 1))
        elif sum(len(cell) > 1 for cell in own) > 1 and any(_is_list_of_numbers(cell) for cell in own):
            lines = lines_of(flat(line for cell in own for line in cell))  # no rules part these rows
            yield from rows_of(lines, [(grid.xs[n], grid.xs[n + 1] - 0.01) for n in sorted(columns)])
        else:
            yield row_from(
                [[] if n in repeated and len(cell) > _TALLEST_CELL else cell for n, cell in enumerate(cells)], repeated
            )


def _is_list_of_numbers(cell: list[Line]) -> bool:
    return len(cell) > 1 and all(is_number(line[0]) for line in cell[-2:]) and len(cell[-1]) == 1


def _are_panels(cells: list[list[Line]]) -> bool:
    """Whether the cells only frame blocks of the page, such as two addresses."""
    if any(_is_list_of_numbers(cell) for cell in cells):
        return False
    return all(len(cell) > 2 for cell in cells) or any(
        len(cell) > _TALLEST_CELL or sum(len(line) > 1 or has_label(line[0]) for line in cell) > 2 for cell in cells
    )


def _region(lines: list[Line], depth: int) -> Iterator[Passage]:
    while len(lines) > 1 and depth < _DEEPEST and (gutter := prose_gutter(lines)):
        yield from _region(lines[: gutter.start], depth + 1)
        yield from _in_turn(lines[gutter.start : gutter.end], (gutter.left + gutter.right) / 2, depth)
        lines, depth = lines[gutter.end :], depth + 1
    for is_plain, sections in itertools.groupby(_sections(lines), _is_plain):
        if is_plain:
            yield from paragraphs_of([line[0] for section in sections for line in section])
        else:
            yield from (passage for section in sections for passage in _section(section, depth))


def _in_turn(lines: Sequence[Line], x: float, depth: int) -> Iterator[Passage]:
    for side in sides(lines, x)[:: -1 if reads_leftwards(flat(lines)) else 1]:
        yield from _region(lines_of(flat(side)), depth + 1)


def _is_plain(section: list[Line]) -> bool:
    return len(section) == len(section[0]) == 1 and not isinstance(section[0][0], _Table)


def _sections(lines: list[Line]) -> Iterator[list[Line]]:
    """Groups the lines that share columns. Any other line is a section by itself."""
    start = 0
    while start < len(lines):
        end, columns = start + 1, merged((each.left, each.right) for each in lines[start])
        widest = len(columns)
        while end < len(lines) and _belongs(lines, start, end, columns, widest):
            fitting = [(each.left, each.right) for each in lines[end] if len(columns_under(each, columns)) < 2]
            is_finer = end == start + 1 and len(lines[end]) > widest
            columns = columns_of(lines[start : end + 1]) if is_finer else merged(columns + fitting)
            widest, end = max(widest, len(lines[end])), end + 1
        yield lines[start:end]
        start = end


def _belongs(lines: list[Line], start: int, number: int, columns: list[Interval], widest: int) -> bool:
    line, gap = lines[number], leading(lines[number - 1], lines[number])
    if any(isinstance(each, _Table) for each in line + lines[number - 1]):
        return False
    under = [columns_under(each, columns) for each in line]
    if len(columns) == 1:  # only the first line of a block or a cell that is beside the next
        return gap < -0.1 and not all(under)
    spans = any(len(each) > 1 for each in under)
    splits = any(a and b and a[-1] == b[0] for a, b in itertools.pairwise(under))
    if number == start + 1:
        if len(line) == 1:
            return gap < 0.9 and not spans
        return gap < 1.5 or (gap < 3 and len(line) == widest and not spans and not splits)
    before = max(leading(*pair) for pair in itertools.pairwise(lines[max(start, number - 6) : number]))
    if spans or splits:
        return widest > 2 and 1 < len(line) <= widest and gap < before + 0.3
    if widest > 2 and len(line) > 1 and all(under):
        return gap < before + 0.3 or (gap < 3 and any(map(is_number, line)))
    return gap < before + (0.3 if len(line) > widest else 0.6) or (gap < 1 and len(line) <= widest)


def _section(lines: list[Line], depth: int) -> Iterator[Passage]:
    if any(isinstance(each, _Table) for each in lines[0]):
        for phrase in lines[0]:
            yield from phrase.passages if isinstance(phrase, _Table) else paragraphs_of([phrase])
        return
    inked = merged((each.left, each.right) for each in flat(lines))
    for (_, left), (right, _) in itertools.pairwise(inked if depth < _DEEPEST else ()):
        if are_independent(lines, (left + right) / 2):
            yield from _in_turn(lines, (left + right) / 2, depth)
            return
    yield from rows_of(lines, columns_of(lines))
