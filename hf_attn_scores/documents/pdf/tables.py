"""Finds the columns and rows of a table that has no grid, from how its phrases line up."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Iterator, Sequence

from .geometry import Interval, Line, Phrase, flat, leading, lines_of, merged
from .phrases import has_label, is_label, is_number, starts_in_lower_case
from .wording import Passage, reads_leftwards

Row = dict[int, list[Phrase]]  # by column


def columns_of(lines: Sequence[Line]) -> list[Interval]:
    """Gives the extent of each column. A phrase that spans several does not join them."""
    columns: list[Interval] = []
    for line in sorted(lines, key=len, reverse=True):
        fitting = [(each.left, each.right) for each in line if len(columns_under(each, columns)) < 2]
        columns = merged(columns + fitting)
    # A heading may be centred over cells that keep to one side, and not overlap any.
    users = [set[int]() for _ in columns]
    for number, line in enumerate(lines):
        for phrase in line:
            users[columns_under(phrase, columns)[0]].add(number)
    for number in reversed(range(len(columns)) if len(lines) > 2 else ()):
        sides = [n for n in (number - 1, number + 1) if 0 <= n < len(columns) and 0 not in users[n]]
        if users[number] == {0} and sides:
            side = min(sides, key=lambda n: max(columns[n][0] - columns[number][1], columns[number][0] - columns[n][1]))
            low, high = sorted((side, number))
            columns[low : high + 1] = [(columns[low][0], columns[high][1])]
            users[low : high + 1] = [users[low] | users[high]]
    return columns


def columns_under(phrase: Phrase, columns: Sequence[Interval]) -> range:
    first = bisect.bisect_left(columns, phrase.left, key=lambda column: column[1])
    return range(first, bisect.bisect_right(columns, phrase.right, key=lambda column: column[0]))


def rows_of(lines: Sequence[Line], columns: Sequence[Interval]) -> Iterator[Passage]:
    """Gives a row for each line, with the other lines of its wrapped cells."""
    by_line = [_by_column(line, columns) for line in lines]
    gaps = [leading(above, below) for above, below in itertools.pairwise(lines)]
    # Each full line is in a row of its own, so that many of the gaps, the widest, are between rows.
    most = max(map(len, by_line))
    between_rows = sorted(gaps, reverse=True)[: max(sum(len(row) == most for row in by_line) - 1, 1)]
    usual = statistics.median_low(between_rows or [0])
    rows = by_line[:1]
    for row, gap in zip(by_line[1:], gaps):
        if _continues(rows[-1], row, most, gap, usual):
            for column, phrases in row.items():
                rows[-1].setdefault(column, []).extend(phrases)
        else:
            rows.append(row)
    leftwards = reads_leftwards(flat(lines))
    for row in rows:
        cells = [lines_of(row.get(column, ())) for column in range(len(columns))]
        yield row_from(cells[::-1] if leftwards else cells)


def row_from(cells: list[list[Line]], repeated: frozenset[int] = frozenset()) -> Passage:
    """Makes a row, or a form line where there is only a label and its value."""
    filled = [cell for cell in cells if cell]
    if len(cells) == len(filled) == 2 and is_label(filled[0][-1][-1]) and not repeated:
        return Passage([filled[0] + filled[1]])
    return Passage(cells, repeated=repeated)


def _by_column(line: Line, columns: Sequence[Interval]) -> Row:
    row: Row = {}
    for phrase in line:
        row.setdefault(min(columns_under(phrase, columns).start, len(columns) - 1), []).append(phrase)
    return row


def _continues(row: Row, line: Row, most: int, gap: float, usual: float) -> bool:
    shared = row.keys() & line.keys()
    if any(is_number(row[column][-1]) and is_number(line[column][0]) for column in shared):
        return False
    if gap < -0.1:  # a cell is centred beside two lines
        return True
    phrases = flat(line.values())
    if gap > 0.7 or any(is_label(each) or has_label(each) for each in phrases if min(line) == 0 and len(line) > 1):
        return False
    if gap < usual - 0.15:
        return len(line) < most or len(row) < most
    is_rest = len(line) < most and len(shared) == len(line) and not any(map(is_number, phrases))
    is_hyphenated = any(row[column][-1].text.endswith(("-", ",")) for column in shared)
    return is_rest and (is_hyphenated or all(map(starts_in_lower_case, phrases)) or (len(line) == 1 and 0 not in line))
