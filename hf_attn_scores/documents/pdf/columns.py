"""Tells columns that are read one after the other from the columns of a table, which are read across."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from .geometry import Interval, Line, Phrase, flat, leading, merged
from .phrases import has_label, is_label, is_number, is_wordy, starts_in_lower_case

_LONGEST_ADDRESS, _MOST_GUTTERS = 8, 24
_WIDEST_LEADING = 1.2


class Gutter(NamedTuple):
    """Marks a blank strip that runs down through ``lines[start:end]``."""

    start: int
    end: int
    left: float
    right: float


def sides(lines: Sequence[Line], x: float) -> tuple[list[Line], list[Line]]:
    cuts = [(line, bisect.bisect(line, x, key=lambda phrase: phrase.left)) for line in lines]
    return [line[:cut] for line, cut in cuts if cut], [line[cut:] for line, cut in cuts if cut < len(line)]


def prose_gutter(lines: Sequence[Line]) -> Gutter | None:
    """Finds the longest gutter that has a column of running text beside it."""
    longest = sorted(_gutters(lines), key=lambda gutter: gutter.start - gutter.end)[:_MOST_GUTTERS]
    for gutter in sorted((_fitted(lines, each) for each in longest), key=lambda gutter: gutter.start - gutter.end):
        beside, x = lines[gutter.start : gutter.end], (gutter.left + gutter.right) / 2
        left, right = sides(beside, x)
        if not left or not right or _has_numbers_beside(beside, x):
            continue
        prose = _is_prose([line[-1] for line in left]), _is_prose([line[0] for line in right])
        if all(prose) and (_are_drawn_apart(left, right) or min(len(left), len(right)) > 2):
            return gutter
        if any(prose) and len(left if prose[0] else right) > 3 and _are_drawn_apart(left, right):
            return gutter
    return None


def _has_numbers_beside(lines: Sequence[Line], x: float) -> bool:
    """Whether the gutter is one of a table, or follows the numbers of the lines."""
    left, right = sides(lines, x)
    return 2 * sum(is_number(line[0]) for line in right) > len(right) or 2 * sum(
        is_number(before) for before, _ in _pairs(lines, x)
    ) > len(left)


def _pairs(lines: Sequence[Line], x: float) -> list[tuple[Phrase, Phrase]]:
    """Gives the phrases that face each other across `x`."""
    return [(left[0][-1], right[0][0]) for left, right in (sides([line], x) for line in lines) if left and right]


def _gutters(lines: Sequence[Line]) -> Iterator[Gutter]:
    left, right = min(line[0].left for line in lines), max(each.right for each in flat(lines))
    running: dict[Interval, int] = {}
    for number, line in enumerate(lines):
        inked = [(left, left), *merged((each.left, each.right) for each in line), (right, right)]
        narrowest = 0.7 * min(each.size for each in line)
        blanks = [(a[1], b[0]) for a, b in itertools.pairwise(inked) if b[0] - a[1] >= narrowest]
        following = dict.fromkeys(blanks, number)
        for (low, high), start in running.items():
            near = blanks[max(bisect.bisect(blanks, (low,)) - 1, 0) : bisect.bisect(blanks, (high,))]
            rest = [(max(low, a), min(high, b)) for a, b in near if min(high, b) - max(low, a) >= narrowest]
            for strip in rest:
                following[strip] = min(start, following.get(strip, start))
            if not rest and number - start > 1 and left < low and high < right:
                yield Gutter(start, number, low, high)
        running = following
    yield from (Gutter(start, len(lines), a, b) for (a, b), start in running.items() if left < a and b < right)


def _fitted(lines: Sequence[Line], gutter: Gutter) -> Gutter:
    """Starts the columns at the top of their text, and leaves out a running head or a table that shares the gutter."""
    first, x = gutter.start, (gutter.left + gutter.right) / 2
    while (
        first
        and leading(lines[first - 1], lines[first]) <= _WIDEST_LEADING
        and not any(each.left < x < each.right for each in lines[first - 1])
    ):
        first -= 1
    cuts = [n for n in range(first + 1, gutter.end) if leading(lines[n - 1], lines[n]) > _WIDEST_LEADING]
    wordy = [
        (start, end)
        for start, end in itertools.pairwise([first, *cuts, gutter.end])
        if end - start > 1
        and 4 * sum(map(is_wordy, flat(lines[start:end]))) > len(flat(lines[start:end]))
        and not _has_numbers_beside(lines[start:end], x)
    ]
    return gutter._replace(start=wordy[0][0], end=wordy[-1][1]) if wordy else gutter


def _is_prose(column: Sequence[Phrase]) -> bool:
    wordy = [each for each in column if is_wordy(each)]
    flowing = sum(starts_in_lower_case(each) or each.text.lower() == each.text.upper() for each in wordy)
    return len(wordy) >= max(2, 0.4 * len(column)) and flowing >= 0.25 * len(wordy)


def _are_drawn_apart(left: Sequence[Line], right: Sequence[Line]) -> bool:
    """Whether the file draws one side and then the other. It draws a table a row at a time."""
    drawn = sorted((each.order, side) for side, lines in enumerate((left, right)) for each in flat(lines))
    switches = sum(a[1] != b[1] for a, b in itertools.pairwise(drawn))
    return switches <= max(1, min(len(left), len(right)) // 3)


def are_independent(lines: Sequence[Line], x: float) -> bool:
    """Whether what stands on the two sides of `x` are blocks of their own, such as two addresses."""
    left, right = sides(lines, x)
    pairs = _pairs(lines, x)
    if not left or not right:
        return False

    def mostly(test: Callable[[Phrase, Phrase], bool]) -> bool:
        return 2 * sum(test(*pair) for pair in pairs) > len(pairs)

    if mostly(lambda a, b: is_label(a) and not is_label(b) and not has_label(b)):
        return False
    if mostly(lambda a, b: is_label(b) or has_label(b)):
        return True
    if mostly(lambda a, b: is_number(b) or (b.runs[0].is_value and not a.runs[-1].is_value)):
        return False
    if mostly(lambda a, b: has_label(a)):
        return True
    if min(len(left), len(right)) > 1 and _are_drawn_apart(left, right):
        return len(pairs) <= _LONGEST_ADDRESS or len(pairs) < 0.7 * min(len(left), len(right))
    is_two_columns = all(len(line) == 1 for line in left + right)
    return is_two_columns and 2 < len(lines) <= _LONGEST_ADDRESS and _is_address(left) and _is_address(right)


def _is_address(block: Sequence[Line]) -> bool:
    """Whether a name comes first, and then a line with both a number and words, as a street or a postcode has."""
    numbered = [any(map(str.isdigit, line[0].text)) and " " in line[0].text for line in block]
    is_list = len(block) > 4 and all(numbered[1:-1])
    return not numbered[0] and any(numbered) and not is_list and not any(map(is_number, flat(block[:3])))
