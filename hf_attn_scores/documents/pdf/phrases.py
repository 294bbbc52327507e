"""Cuts each line where a gap or a rule parts two cells or columns, and tells labels, numbers and prose apart."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
from collections.abc import Callable, Sequence

from .geometry import Line, Phrase, Rule, Run, leading, lines_of
from .wording import WIDE

_NARROWEST_GAP, _WIDEST_SPACE, _WIDEST_STRETCHED_SPACE = 0.45, 0.75, 2.5  # in font sizes
LIST_MARK = re.compile(
    r"(?:[-*\u2013•◦▪‣●○■➢❖\ufffd]|\(?(?:\d{1,2}(?:\.\d{1,2})*|[a-z]|[ivx]{2,4})[.)]|\[\d+\])(?= |$)"
)
_TICKS = "[x]", "[ ]"
_NUMBER = re.compile(r"(?:[A-Z]{3} ?)?[^\w]{0,4}\d[\d\W]*(?:[^\W\d]{1,3}\.?)?")
_LABELLED = re.compile(r"[^\W\d][^:\uff1a,;]{0,40}(?:: |\uff1a)\s*\S")
_LEADER = re.compile(r"(?:[._\u2026\xb7] ?){4}")


def is_number(phrase: Phrase) -> bool:
    return len(phrase.text) < 40 and bool(_NUMBER.fullmatch(phrase.text))


def is_label(phrase: Phrase) -> bool:
    return phrase.text.endswith((":", "\uff1a"))


def has_label(phrase: Phrase) -> bool:
    """Whether it is a form line by itself, such as "Date: 2 May"."""
    return bool(_LABELLED.match(phrase.text))


def has_leader(phrase: Phrase) -> bool:
    return bool(_LEADER.search(phrase.text))


def is_wordy(phrase: Phrase) -> bool:
    return phrase.right - phrase.left >= 9 * phrase.size and (len(phrase.runs) >= 4 or bool(WIDE.search(phrase.text)))


def starts_in_lower_case(phrase: Phrase) -> bool:
    word = phrase.runs[0].text.rstrip(".,;)").replace("-", "")
    return word.isalpha() and word[0].islower()


def jumps_in(phrase: Phrase) -> list[float]:
    """Gives the places inside a phrase to which the file jumps, where it would otherwise print a space."""
    return [run.left for last, run in itertools.pairwise(phrase.runs) if abs(run.order - last.order) > 1]


def phrases_of(runs: Sequence[Run], upright_rules: Sequence[Rule]) -> list[Phrase]:
    """Cuts at each gap that may part two cells, and then closes those that the lines round them do not bear out."""
    lines = [_cut(_without_blanks(line), upright_rules) for line in lines_of(Phrase([run]) for run in runs)]
    phrases = []
    for number, line in enumerate(lines):
        above = [each for each in lines[max(number - 4, 0) : number][::-1] if leading(each, line) < 3]
        below = [each for each in lines[number + 1 : number + 5] if leading(line, each) < 3]
        phrases += _joined(line, functools.partial(_is_space, line, (above, below), upright_rules))
    return phrases


def _without_blanks(words: Line) -> Line:
    """Drops the line of underscores that a value is typed over."""
    values = [word for word in words if word.runs[0].is_value and word.text.strip("_")]
    return [
        word
        for word in words
        if word.text.strip("_") or not any(each.left < word.right and word.left < each.right for each in values)
    ]


def _joined(line: Line, belong_together: Callable[[Phrase, Phrase], bool]) -> Line:
    groups = [list(line[0].runs)]
    for left, right in itertools.pairwise(line):
        if belong_together(left, right):
            groups[-1] += right.runs
        else:
            groups.append(list(right.runs))
    return [Phrase(runs) for runs in groups]


def _is_ruled_off(left: Phrase, right: Phrase, rules: Sequence[Rule]) -> bool:
    between = rules[bisect.bisect(rules, (left.right - 1,)) : bisect.bisect(rules, (right.left + 1,))]
    shortest = 2 * left.size if left.text in _TICKS else 0  # a check box has sides of its own
    return any(
        rule.start <= left.top + 1 and left.baseline <= rule.end and rule.end - rule.start > shortest
        for rule in between
    )


def _cut(words: Line, rules: Sequence[Rule]) -> Line:
    is_tabular = sum(b.left - a.right > 1.5 * a.size for a, b in itertools.pairwise(words)) > 1

    def are_close(left: Phrase, right: Phrase) -> bool:
        size = max(left.size, right.size) if left.runs[0].shift or right.runs[0].shift else min(left.size, right.size)
        gap, letter = right.left - left.right, (left.right - left.left) / len(left.text)
        # Cells may be little more than a space apart, but the file jumps from one to the next.
        is_jump = abs(right.order - left.order) > 1 or (is_number(left) and is_number(right))
        is_typewritten = abs(gap - letter) < 0.02 * size and gap > 0.58 * size
        is_narrow = (
            is_tabular and is_jump and not (is_typewritten or left.text[-1] in "$€£:" or starts_in_lower_case(right))
        )
        return gap <= (_NARROWEST_GAP if is_narrow else _WIDEST_SPACE) * size and not _is_ruled_off(left, right, rules)

    return _joined(words, are_close)


def _is_space(line: Line, near: Sequence[list[Line]], rules: Sequence[Rule], left: Phrase, right: Phrase) -> bool:
    """Whether a gap is inside a phrase: in a justified line, after a bullet, round dots or before a field's value."""
    width = (right.left - left.right) / left.size
    is_flush = any(len(other) == 1 and abs(other[0].right - line[-1].right) < 0.5 for side in near for other in side)
    is_justified = is_flush and starts_in_lower_case(right)
    if width > _WIDEST_STRETCHED_SPACE * (1 + is_justified) or _is_ruled_off(left, right, rules):
        return False
    if left.text in _TICKS or right.runs[0].is_value:
        return left.runs[-1].is_value != right.runs[0].is_value and right.runs[0].text not in _TICKS
    if LIST_MARK.fullmatch(left.text) and not is_number(right) and left.text not in "-\u2013":
        return True
    if _LEADER.match(right.text) or _LEADER.match(left.text[::-1]):
        return True
    if left.runs[-1].is_value or (is_number(left) and is_number(right)):
        return False
    sharing, crossings = zip(*(_lines_sharing(left, right, lines) for lines in near))
    if is_justified and any(crossings) and sum(sharing) < 3:
        return True
    others = (b.left - a.right for a, b in itertools.pairwise(line) if a is not left)
    is_even = starts_in_lower_case(right) and any(abs(each - width * left.size) < 0.1 for each in others)
    if (all(crossings) and width < 1.5 and (is_wordy(left) or is_wordy(right))) or (is_even and any(crossings)):
        return sum(sharing) < 2
    may_be_cells = (is_wordy(left) and is_wordy(right)) or len(line) > 3
    return not any(sharing) and (width < 1.5 or any(crossings) or not may_be_cells)


def _lines_sharing(left: Phrase, right: Phrase, lines: list[Line]) -> tuple[int, bool]:
    """Follows a gap up or down: how many lines have it too, and whether one then runs across it."""
    count = 0
    for line in lines:
        first = bisect.bisect(line, left.right, key=lambda phrase: phrase.right)
        last = bisect.bisect_left(line, right.left, key=lambda phrase: phrase.left)
        edges = [left.right, *(x for each in line[first:last] for x in (each.left, each.right)), right.left]
        if any(abs(x - right.left) < 0.1 for each in line[first:last] for x in jumps_in(each)):
            count += 1  # its cells nearly touch
            continue
        if max(end - start for start, end in zip(edges[::2], edges[1::2])) < 0.4 * left.size:
            return count, True
        is_in_line = any(abs(each.left - right.left) < 0.5 for each in line[max(last - 1, 0) : last + 1])
        count += is_in_line or (last > 0 and first < len(line) and len(line) > 1)
    return count, False
