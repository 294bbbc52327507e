"""Puts a page's phrases in reading order, as paragraphs, lines and rows."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence

from .columns import are_independent, prose_gutter, sides
from .geometry import Interval, Line, Phrase, Rules, Run, flat, leading, lines_of, merged, union
from .grids import Grid, Place, grids_of
from .paragraphs import paragraphs_of
from .phrases import has_label, is_number, jumps_in
from .tables import columns_of, columns_under, row_from, rows_of, widened
from .wording import Passage, reads_leftwards

_DEEPEST = 12  # of columns within columns
_TALLEST_CELL = 12  # in lines
_LONGEST_HEADING = 40  # a longer text, or a number other than a year, is not repeated in each column that it spans
_AMOUNT = re.compile(
    r"[^\d.,]{0,5}(?:\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d{1,3}(?:[.' ]\d{3})+(?:,\d+)?|\d+(?:\.\d+|,\d\d)?)[^\d.,]{0,4}"
)
_THOUSANDS_AND_CENTS = re.compile(r"[.,]\d{3}[.,]\d\d\b")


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
    contents = {place: _with_whole_number(lines_of(phrases)) for place, phrases in filled.items()}
    rows = {row: [grid.cells[row, column] for column in columns] for row in sorted({row for row, _ in filled})}
    # Otherwise the columns are only where a form's boxes happen to begin, and a wide box is one value.
    has_true_columns = any(len(set(places)) == len(columns) for places in rows.values())
    for row, places in rows.items():
        own = [contents[row, column] for column in columns if (row, column) in contents]
        if (
            len(set(places)) == 1
            or any(isinstance(each, _Table) for cell in own for each in flat(cell))
            or _are_panels(own)
        ):
            yield from (passage for cell in own for passage in _region(cell, 1))
        elif sum(len(cell) > 1 for cell in own) > 1 and any(map(_is_list_of_numbers, own)):
            lines = lines_of(flat(line for cell in own for line in cell))  # no rules part these rows
            starts = [grid.xs[column] - 1 for column in sorted(columns)]
            yield from rows_of(lines, [(start, end - 0.01) for start, end in zip(starts, [*starts[1:], grid.xs[-1]])])
        else:
            cells = [contents.get(place, []) for place in places]
            repeated = frozenset(n for n, place in enumerate(places) if place != (row, columns[n]))
            for n in repeated:
                is_across = places[n][1] != columns[n]
                if len(cells[n]) > _TALLEST_CELL or (is_across and not (has_true_columns and _is_heading(cells[n]))):
                    cells[n] = []
            yield row_from(cells, repeated)


def _with_whole_number(cell: list[Line]) -> list[Line]:
    """Joins an amount that was too long for its cell. Lines that each make sense as a number stay apart."""
    runs = [run for phrase in flat(cell) for run in phrase.runs]
    pieces = [" ".join(phrase.text for phrase in line) for line in cell]
    whole = "".join(pieces)
    if (
        len(cell) < 2
        or len(pieces[0]) < max(len(pieces[-1]) - 1, 5)
        or not (_AMOUNT.fullmatch(whole) and all(re.search(r"\d", piece) for piece in pieces))
        or (all(map(_AMOUNT.fullmatch, pieces)) and not _THOUSANDS_AND_CENTS.search(whole))
        or any(run.shift or run.is_struck for run in runs)
    ):
        return cell
    return [[Phrase([dataclasses.replace(runs[0], text=whole, box=union(run.box for run in runs))])]]


def _is_heading(cell: list[Line]) -> bool:
    return sum(len(each.text) for each in flat(cell)) <= _LONGEST_HEADING and not any(
        is_number(each) and len(each.text) != 4 for each in flat(cell)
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
        while end < len(lines):
            columns = _bridged(columns, lines[end], [lines[start], *lines[max(start, end - _TALLEST_CELL) : end]])
            if not _belongs(lines, start, end, columns, widest):
                break
            is_finer = len(lines[end]) > widest
            columns = columns_of(lines[start : end + 1]) if is_finer else widened(columns, lines[end])
            widest, end = max(widest, len(lines[end])), end + 1
        yield lines[start:end]
        start = end


def _bridged(columns: list[Interval], line: Line, above: list[Line]) -> list[Interval]:
    """Joins two columns that a phrase spans and no line above has both of: a centred heading and its short cells."""
    for phrase in line:
        if len(under := columns_under(phrase, columns)) == 2 < len(columns) - 1:
            used = ({columns_under(each, columns).start for each in other} for other in above)
            if not any(each.issuperset(under) for each in used):
                columns = merged([*columns, (columns[under[0]][0], columns[under[1]][1])])
    return columns


def _belongs(lines: list[Line], start: int, number: int, columns: list[Interval], widest: int) -> bool:
    line, gap = lines[number], leading(lines[number - 1], lines[number])
    if any(isinstance(each, _Table) for each in line + lines[number - 1]):
        return False
    under = [columns_under(each, columns) for each in line]
    if len(columns) == 1:  # only the first line of a block or a cell that is beside the next
        return gap < -0.1 and not all(under)
    spans = any(len(each) > 1 for each in under)
    splits = any(a and b and a[-1] == b[0] for a, b in itertools.pairwise(under))
    if len(line) == 1 and widest > 2 and all(under) and not spans and gap < 2 and _leads_into_a_row(lines, number):
        return True
    if number == start + 1:
        if len(line) == 1:
            is_subheading = widest > 2 and any(len(each) >= widest for each in lines[number + 1 : number + 2])
            return gap < (1.5 if is_subheading else 0.9) and not spans
        end = lines[start][-1]  # the first row may have empty cells
        ends_alike = is_number(end) and is_number(line[-1]) and abs(end.right - line[-1].right) < 1
        return gap < 1.5 or (gap < 3 and not spans and not splits and (len(line) == widest or ends_alike))
    before = max(leading(*pair) for pair in itertools.pairwise(lines[max(start, number - 6) : number]))
    if spans and len(line) == 1:  # a note or a heading across the table, if the rows go on below it
        following = [columns_under(each, columns) for each in flat(lines[number + 1 : number + 2])]
        goes_on = len(set(following)) == len(following) >= max(widest - 1, 3) and all(
            len(each) == 1 for each in following
        )
        return goes_on and max(gap, leading(line, lines[number + 1])) < before + 0.3
    if splits and not spans and len(line) > widest:  # the cells above may have been too close to tell apart
        return gap < before + 0.1 and any(map(jumps_in, lines[number - 1]))
    if spans or splits:
        return widest > 2 and 1 < len(line) <= widest and gap < before + 0.3
    if widest > 2 and len(line) > 1 and all(under):
        return gap < before + 0.3 or (gap < 3 and any(map(is_number, line)))
    return gap < before + (0.3 if len(line) > widest else 0.6) or (gap < 1 and len(line) <= widest)


def _leads_into_a_row(lines: list[Line], number: int) -> bool:
    """Whether a line is the top of a wrapped cell, whose row is set level with its last line."""
    for above, below in itertools.pairwise(lines[number : number + 4]):
        if leading(above, below) > 0.6 or len(below) > 1:
            return leading(above, below) <= 0.6 and (len(below) > 2 or leading(above, below) < -0.1)
    return False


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
