"""Cuts each line where a gap or a rule parts two cells or columns, and tells labels, numbers and prose apart."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Callable, Sequence

from .geometry import Line, Phrase, Rule, Run, flat, leading, lines_of
from .wording import WIDE

_WIDEST_SPACE, _WIDEST_STRETCHED_SPACE = 0.75, 2.5  # in font sizes
LIST_MARK = re.compile(
    r"(?:[-*\u2013•◦▪‣●○■➢❖\ufffd]|\(?(?:\d{1,2}(?:\.\d{1,2})*|[a-z]|[ivx]{2,4})[.)]|\[\d+\])(?= |$)"
)
_NUMBER = re.compile(r"(?:[A-Z]{3} ?)?[^\w]{0,4}\d[\d\W]*(?:[^\W\d]{1,3}\.?)?")
_LABELLED = re.compile(r"[^\W\d][^:\uff1a,;]{0,40}(?:: |\uff1a)\s*\S")
_LEADER = re.compile(r"(?:[._\u2026\xb7] ?){4}")


def is_number(phrase: Phrase) -> bool:
    return len(phrase.text) < 40 and bool(_NUMBER.fullmatch(phrase.text))


def is_label(phrase: Phrase) -> bool:
    return phrase.text.endswith((":", "\uff1a")) or (phrase.text.startswith(":") and len(phrase.text) > 1)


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


def phrases_of(runs: Sequence[Run], upright_rules: Sequence[Rule]) -> list[Phrase]:
    by_word = lines_of(Phrase([run]) for run in _without_blanks(runs))
    lines = [_joined(line, lambda a, b: _are_close(a, b, upright_rules)) for line in by_word]
    result = []
    for number, line in enumerate(lines):
        nearby = lines[max(number - 4, 0) : number] + lines[number + 1 : number + 5]
        near = [other for other in nearby if max(leading(other, line), leading(line, other)) < 2]
        result.append(_with_stretched_spaces(line, near, upright_rules))
    return flat(result)


def _without_blanks(runs: Sequence[Run]) -> list[Run]:
    """Drops the line of underscores that a value is typed over."""
    values = [run for run in runs if run.is_value]
    return [
        run
        for run in runs
        if run.text.strip("_")
        or not any(each.baseline == run.baseline and each.left < run.right and run.left < each.right for each in values)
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
    return any(rule.start <= left.top + 1 and left.baseline <= rule.end for rule in between)


def _are_close(left: Phrase, right: Phrase, rules: Sequence[Rule]) -> bool:
    size = max(left.size, right.size) if left.runs[0].shift or right.runs[0].shift else min(left.size, right.size)
    return right.left - left.right <= _WIDEST_SPACE * size and not _is_ruled_off(left, right, rules)


def _with_stretched_spaces(line: Line, near: list[Line], rules: Sequence[Rule]) -> Line:
    """Closes the gaps of a justified line, and those after a bullet and round a row of dots."""
    gaps = [(a.right, b.left) for other in near for a, b in itertools.pairwise(other)]
    gaps.sort()

    def is_space(left: Phrase, right: Phrase) -> bool:
        width = right.left - left.right
        if width > _WIDEST_STRETCHED_SPACE * left.size or _is_ruled_off(left, right, rules):
            return False
        if LIST_MARK.fullmatch(left.text) and not is_number(right) and left.text not in "-\u2013":
            return True
        if (
            _LEADER.match(right.text)
            or _LEADER.match(left.text[::-1])
            or (left.text[0] == "[" and left.runs[-1].is_value)
        ):
            return True
        if is_number(left) and is_number(right):
            return False
        others = [b.left - a.right for a, b in itertools.pairwise(line) if a is not left]
        if starts_in_lower_case(right) and len(right.runs) == 1 and any(abs(each - width) < 0.1 for each in others):
            return not any(abs(end - right.left) < 0.1 for _, end in gaps)
        return (
            not any(min(end, right.left) - max(start, left.right) > 0.5 * left.size for start, end in gaps)
            and (width < 1.5 * left.size or not (is_wordy(left) and is_wordy(right)))
            and not _faces_a_margin(left, right, near)
        )

    return _joined(line, is_space)


def _faces_a_margin(left: Phrase, right: Phrase, near: list[Line]) -> bool:
    """Whether a gap is a gutter, beside which the lines of the two columns are not level."""
    phrases, middle = flat(near), (left.right + right.left) / 2
    is_crossed = any(each.left < middle < each.right for each in phrases)
    return not is_crossed and any(abs(each.left - right.left) < 0.5 for each in phrases)
