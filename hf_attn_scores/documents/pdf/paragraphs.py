"""Joins the lines of one column that were wrapped, and leaves each other line by itself."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from .geometry import Line, Phrase, leading
from .phrases import LIST_MARK, has_label, has_leader, is_wordy, starts_in_lower_case
from .wording import WIDE, Passage, reads_leftwards

_SENTENCE_END = re.compile(r"[.!?\u061f]\W?$|[^\W\dA-Z]{2}[.!?\u061f] [^\W\da-z]|\u3002")
_NARROWEST_PROSE, _WIDEST_ADDRESS = 9, 24  # in font sizes


def paragraphs_of(phrases: Sequence[Phrase]) -> Iterator[Passage]:
    """Groups phrases that lie one under the other."""
    is_running_text = 4 * sum(map(starts_in_lower_case, phrases)) >= max(len(phrases), 20)
    for stack in _stacks(phrases):
        left, right = min(each.left for each in stack), max(each.right for each in stack)
        is_prose = (
            is_running_text
            or 3 * sum(map(starts_in_lower_case, stack)) >= len(stack)
            or any(is_wordy(each) and _SENTENCE_END.search(each.text) and len(each.runs) > 5 for each in stack)
        )
        is_list = bool(LIST_MARK.match(stack[0].text)) or sum(bool(LIST_MARK.match(each.text)) for each in stack) > 1
        paragraphs: list[list[Line]] = [[[stack[0]]]]
        for above, below in itertools.pairwise(stack):
            # A sentence may end in a number at the start of a line, which looks like the mark of an item.
            ends_sentence = is_prose and not is_list and above.text[-1].isalpha() and below.text[0].isdigit()
            if (ends_sentence or not LIST_MARK.match(below.text) or _ends_in_hyphen(above)) and _wraps(
                above, below, left, right, is_prose
            ):
                paragraphs[-1].append([below])
            else:
                paragraphs.append([[below]])
        for lines in paragraphs:
            first = lines[0][0]
            is_whole = len(lines) == 1 and (has_leader(first) or not _SENTENCE_END.search(first.text))
            yield Passage([lines], is_whole)


def _stacks(phrases: Sequence[Phrase]) -> Iterator[Sequence[Phrase]]:
    """Cuts where the size changes, or the space is more than the lines round it have."""
    gaps = [leading([above], [below]) for above, below in itertools.pairwise(phrases)]
    start = 0
    for number, (above, below) in enumerate(itertools.pairwise(phrases)):
        usual = max(min(gaps[max(number - 1, 0) : number + 2]), 0.2)
        if (
            gaps[number] > min(usual + 0.3, 1.6 if starts_in_lower_case(below) else 1.1)
            or abs(above.size - below.size) > 0.08 * above.size
            or max(above.left, below.left) > min(above.right, below.right) + 2 * above.size
        ):
            yield phrases[start : number + 1]
            start = number + 1
    if phrases:
        yield phrases[start:]


def _ends_in_hyphen(phrase: Phrase) -> bool:
    return phrase.text[-1] in "-\u2010" and phrase.text[-2:-1].isalnum()


def _wraps(above: Phrase, below: Phrase, left: float, right: float, is_prose: bool) -> bool:
    """Whether a line ends only because the next word did not fit between the margins."""
    if has_leader(above) or above.runs[-1].is_value or below.runs[-1].is_value:
        return False
    if _ends_in_hyphen(above):
        return True
    leftwards, is_wide = reads_leftwards([above]), bool(WIDE.match(below.text))
    word = below.runs[-1 if leftwards else 0]
    room = above.left - left if leftwards else right - above.right
    if room > (0 if is_wide else word.right - word.left) + max(above.size, 0.08 * (right - left)):
        return False
    if starts_in_lower_case(below):
        return is_wordy(above) or (is_prose and len(above.runs) > 1)
    width = (above.right - above.left) / above.size
    is_long = width >= (_WIDEST_ADDRESS / 2 if is_wide else _WIDEST_ADDRESS)
    if has_label(below) and (has_label(above) or not (is_long or (is_prose and above.text[-1].isalpha()))):
        return False
    return is_long or (is_prose and width >= _NARROWEST_PROSE)
