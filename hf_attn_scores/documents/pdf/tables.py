"""Finds the columns and rows of a table that has no grid, from how its phrases line up."""

from __future__ import annotations

import bisect
import itertools
import statistics
from collections.abc import Iterator, Sequence

from .geometry import Interval, Line, Phrase, flat, leading, lines_of, merged
from .paragraphs import paragraphs_of
from .phrases import has_label, has_leader, is_label, is_number, is_wordy, starts_in_lower_case
from .wording import Passage, reads_leftwards, touch

Row = dict[int, list[Phrase]]  # by column


def columns_of(lines: Sequence[Line]) -> list[Interval]:
    """Gives the extent of each column. A phrase that spans several does not join them."""
    columns: list[Interval] = []
    for line in sorted(lines, key=len, reverse=True):
        columns = widened(columns, line)
    # A heading may be centred over cells that keep to one side, and not overlap any.
    users = [set[int]() for _ in columns]
    for number, line in enumerate(lines):
        for phrase in line:
            users[min(columns_under(phrase, columns).start, len(columns) - 1)].add(number)
    for number in reversed(range(len(columns)) if len(lines) > 2 else ()):
        sides = [n for n in (number - 1, number + 1) if 0 <= n < len(columns) and 0 not in users[n]]
        if users[number] == {0} and sides:
            side = min(sides, key=lambda n: max(columns[n][0] - columns[number][1], columns[number][0] - columns[n][1]))
            low, high = sorted((side, number))
            columns[low : high + 1] = [(columns[low][0], columns[high][1])]
            users[low : high + 1] = [users[low] | users[high]]
    return columns


def widened(columns: list[Interval], line: Line) -> list[Interval]:
    """Makes room for each phrase of a line that does not reach two columns."""
    return merged(columns + [(each.left, each.right) for each in line if len(_reached(each, columns, 0)) < 2])


def columns_under(phrase: Phrase, columns: Sequence[Interval]) -> range:
    """Gives the columns that a phrase overlaps, less any that it only grazes."""
    under = _reached(phrase, columns, 0)
    return under if len(under) < 2 else _reached(phrase, columns, 0.3 * phrase.size) or under


def _reached(phrase: Phrase, columns: Sequence[Interval], margin: float) -> range:
    first = bisect.bisect_left(columns, phrase.left + margin, key=lambda column: column[1])
    return range(first, bisect.bisect_right(columns, phrase.right - margin, key=lambda column: column[0]))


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
        if _continues(rows[-1], row, columns, most, gap, usual):
            for column, phrases in row.items():
                rows[-1].setdefault(column, []).extend(phrases)
        else:
            rows.append(row)
    leftwards = reads_leftwards(flat(lines))
    for row in rows:
        cells = [lines_of(row.get(column, ())) for column in range(len(columns))]
        first = next(iter(row.values()))[0]
        if len(row) == 1 and (0 in row or has_label(first) or has_leader(first)):
            yield from paragraphs_of([Phrase([run for each in line for run in each.runs]) for line in cells[min(row)]])
        else:
            yield row_from(cells[::-1] if leftwards else cells)


def row_from(cells: list[list[Line]], repeated: frozenset[int] = frozenset()) -> Passage:
    """Makes a row, or a form line where there is only a label and its value."""
    filled = [cell for cell in cells if cell]
    if len(cells) == len(filled) == 2 and is_label(filled[0][-1][-1]) and not repeated:
        return Passage([filled[0] + filled[1]])
    return Passage(cells, repeated=repeated)


def _by_column(line: Line, columns: Sequence[Interval]) -> Row:
    row: Row = {}
    for phrase in (piece for whole in line for piece in _pieces(whole, columns, len(line) == 1)):
        row.setdefault(min(columns_under(phrase, columns).start, len(columns) - 1), []).append(phrase)
    return row


def _pieces(phrase: Phrase, columns: Sequence[Interval], is_alone: bool) -> list[Phrase]:
    """Parts cells that nearly touch, where the file jumps from one to the next or the first ends with its column."""
    groups = [[phrase.runs[0]]]
    for last, run in itertools.pairwise(phrase.runs):
        before, after = (columns_under(Phrase([each]), columns) for each in (last, run))
        if 0 < before.stop < len(columns) and after.start >= before.stop and not touch(last, run):
            is_flush = not is_alone and abs(last.right - columns[before.stop - 1][1]) < 1
            if is_flush or (after and abs(run.order - last.order) > 1):
                groups.append([])
        groups[-1].append(run)
    return list(map(Phrase, groups))


def _continues(row: Row, line: Row, columns: Sequence[Interval], most: int, gap: float, usual: float) -> bool:
    """Whether a line belongs to the row above. `most` is the cells in a full line, and `usual` the gap between rows."""
    pairs = {column: (row[column][-1], line[column][0]) for column in row.keys() & line.keys()}
    if any(is_number(above) and is_number(below) for above, below in pairs.values()):
        return False
    if gap < -0.1:  # a cell is centred beside two lines
        return True
    phrases = flat(line.values())
    if gap > 1 or (is_label(phrases[0]) and len(line) > 1):
        return False
    if gap < min(usual - 0.15, 0.7):
        return len(line) < most or len(row) < most
    if len(line) == most or len(pairs) < len(line):
        return False
    if len(line) == 1 and 0 not in line:
        return not is_number(row[min(line)][-1])
    if any(map(is_number, phrases)) or gap > 0.7:
        return False
    return (gap < 0.35 and 1 < len(line) <= most / 2) or all(
        above.text.endswith(("-", ","))
        or starts_in_lower_case(below)
        or (gap < 0.35 and is_wordy(above) and above.right + below.runs[0].right - below.left > columns[column][1])
        for column, (above, below) in pairs.items()
    )
