"""Puts glyphs together into words, and notes which are raised, lowered, struck out or typed into a field."""

from __future__ import annotations

import bisect
import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence

from ..document import Box
from ..spelling import are_two_numbers
from .annotations import Field
from .geometry import Interval, Rule, Run, holds_middle, merged, turned, union
from .glyphs import Glyph, is_right_to_left
from .wording import plain

# TeX prints an accent as a glyph of its own, over or under the letter.
_ACCENTS = dict(
    zip(
        "`\xb4\u02c6\u02dc¯˘˙¨˚˝ˇ\xb8\u02db",
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327\u0328",
    )
)


def runs_of(glyphs: Sequence[Glyph], level_rules: Sequence[Rule] = (), strikes: Sequence[Box] = ()) -> list[Run]:
    """Joins glyphs of one angle. `strikes` are the boxes of strike-out annotations."""
    glyphs = _with_accents(list(_without_copies(glyphs)))
    struck = _ruled_through(glyphs, level_rules)
    struck |= {glyph.index for box in strikes for glyph in glyphs if holds_middle(box, glyph.ink)}
    groups: list[list[Glyph]] = []
    for last, glyph in zip([None, *glyphs], glyphs):
        if last and _continues(last, glyph) and (last.index in struck) == (glyph.index in struck):
            groups[-1].append(glyph)
        else:
            groups.append([glyph])
    runs = [_run(group, group[0].index in struck) for group in _with_spaced_letters(groups)]
    _attach_scripts(runs)
    return runs


def _without_copies(glyphs: Sequence[Glyph]) -> Iterator[Glyph]:
    """Drops a glyph that is printed again almost in the same place, to look bold or cast a shadow."""
    seen: dict[tuple[str, int, int], list[Glyph]] = {}
    for glyph in glyphs:
        column, row = int(glyph.left // 3), int(glyph.baseline // 3)
        near = (
            each for x in (-1, 0, 1) for y in (-1, 0, 1) for each in seen.get((glyph.text, column + x, row + y), ())
        )
        if not any(
            abs(each.left - glyph.left) <= 0.35 * (glyph.right - glyph.left)
            and abs(each.baseline - glyph.baseline) <= 0.15 * glyph.size
            for each in near
        ):
            seen.setdefault((glyph.text, column, row), []).append(glyph)
            yield glyph


def _with_accents(glyphs: list[Glyph]) -> list[Glyph]:
    kept = []
    for number, glyph in enumerate(glyphs):
        mark = _ACCENTS.get(glyph.text, glyph.text)
        if unicodedata.category(mark[0]) == "Mn":
            left, _, right, _ = turned(glyph.ink, glyph.angle)
            middle, near = (left + right) / 2, glyphs[max(number - 2, 0) : number + 3]
            letters = [
                each
                for each in near
                if each.text[0].isalpha()
                and each.text not in _ACCENTS
                and each.left <= middle <= each.right
                and abs(each.baseline - glyph.baseline) < each.size
            ]
            if letters:
                letter = min(letters, key=lambda each: abs((each.left + each.right) / 2 - middle))
                letter.text = unicodedata.normalize("NFC", letter.text.replace("\u0131", "i") + mark)
                continue
        kept.append(glyph)
    return kept


def _ruled_through(glyphs: Sequence[Glyph], rules: Sequence[Rule]) -> set[int]:
    """Finds the glyphs that a rule strikes out. A chart's grid line, which runs on far past them, does not."""
    crossed: dict[Rule, list[Glyph]] = {}
    for glyph in glyphs if rules else ():
        first, last = (bisect.bisect(rules, (glyph.baseline - share * glyph.size,)) for share in (0.5, 0.15))
        for rule in rules[first:last]:
            if rule.start <= (glyph.left + glyph.right) / 2 <= rule.end:
                crossed.setdefault(rule, []).append(glyph)
    return {
        glyph.index
        for rule, under in crossed.items()
        if sum(each.right - each.left for each in under) >= 0.2 * (rule.end - rule.start)
        for glyph in under
    }


def _continues(last: Glyph, glyph: Glyph) -> bool:
    size = max(last.size, glyph.size)
    return (
        last.order == glyph.order
        and not are_two_numbers(last.text, last.size, glyph.text, glyph.size)
        and abs(last.baseline - glyph.baseline) <= 0.08 * size
        and max(glyph.left - last.right, last.left - glyph.right) <= 0.12 * size
        and is_right_to_left(last.text) == is_right_to_left(glyph.text)
        and (glyph.left >= last.left - 0.1 * size or is_right_to_left(glyph.text) or not glyph.text.isascii())
    )


def _with_spaced_letters(groups: list[list[Glyph]]) -> list[list[Glyph]]:
    """Joins a word whose letters are set wide apart, each by itself, as a heading's may be."""
    gaps = [_gap(before[-1], after[0]) for before, after in itertools.pairwise(groups)]
    # TeX prints no spaces, so its "1 2 3" looks like one spaced word.
    prints_spaces = 2 * sum(group[0].follows_a_space for group in groups) > sum(len(group) > 1 for group in groups) > 0

    def is_tracking(number: int) -> bool:
        before, after = groups[number : number + 2]
        last, glyph = before[0], after[0]
        beside = gaps[max(number - 1, 0) : number] + gaps[number + 1 : number + 2]
        is_even = any(abs(gap - gaps[number]) < 0.02 for gap in beside)
        return (
            len(before) == len(after) == 1
            and not (glyph.follows_a_space or glyph.is_math)
            and (last.owner != glyph.owner or (prints_spaces and is_even))
            and 0.1 < gaps[number] < 0.45
            and (is_even or not any(abs(gap) < 0.02 for gap in beside))  # or it is the space after a plain word
        )

    result = [list(group) for group in groups[:1]]
    for number, group in enumerate(groups[1:]):
        if is_tracking(number):
            result[-1] += group
        else:
            result.append(list(group))
    return result


def _gap(last: Glyph, glyph: Glyph) -> float:
    """The blank between two glyphs in font sizes, which is infinite if they are not level."""
    is_level = abs(last.baseline - glyph.baseline) < 0.01 * glyph.size
    return (glyph.left - last.right) / glyph.size if is_level else math.inf


def _run(glyphs: list[Glyph], is_struck: bool) -> Run:
    first = glyphs[0]
    if is_right_to_left(first.text):
        glyphs.sort(key=lambda glyph: -glyph.left - glyph.right)
    return Run(
        "".join(glyph.text for glyph in glyphs),
        union(glyph.box for glyph in glyphs),
        min(glyph.left for glyph in glyphs),
        max(glyph.right for glyph in glyphs),
        first.baseline,
        max(glyph.size for glyph in glyphs),
        first.order,
        first.angle,
        is_struck=is_struck,
    )


def _attach_scripts(runs: list[Run]) -> None:
    """Moves each superscript and subscript to the baseline of the text that it is drawn with."""
    for is_before, ordered in ((False, runs), (True, runs[::-1])):  # a footnote's mark comes before its text
        host, last = None, None
        for run in ordered:
            if host and last and not run.shift and _is_script(run, host, last, is_before):
                is_mark = len(run.text) == 1 or run.text.isdigit() or not is_before
                if is_mark and unicodedata.category(run.text[0]) != "Sc":  # a price tag raises its currency
                    run.shift = 1 if run.baseline < host.baseline else -1
                run.baseline = host.baseline
            elif not run.shift:
                host = run
            last = run


def _is_script(run: Run, host: Run, last: Run, is_before: bool) -> bool:
    rise, is_smaller = (host.baseline - run.baseline) / host.size, run.size < 0.92 * host.size
    gap = max(run.left - last.right, last.left - run.right) / host.size
    if is_smaller:
        if gap > 0.2 and not last.shift:  # small print may be centred on the large, but then it keeps its distance
            return gap < 0.45 and 0.25 < rise < 0.75 and len(run.text) <= 4
        return run.size > 0.3 * host.size and gap < 0.45 and (0.15 < rise < 0.75 or -0.55 < rise < -0.08)
    is_next = not is_before and run.size <= 1.01 * host.size and abs(run.left - last.right) < 0.15 * host.size
    return is_next and 0.2 < abs(rise) < 0.6 and len(run.text) <= 4


def close_blanks(runs: Sequence[Run], hidden: Sequence[Glyph]) -> None:
    """Widens each run over the hidden words between it and the next, lest their blank part two cells."""
    blanks: dict[int, list[Interval]] = {}
    for glyph in hidden:
        blanks.setdefault(round(glyph.baseline), []).append((glyph.left, glyph.right))
    spans = {line: merged(each, 0.5 * hidden[0].size) for line, each in blanks.items()}
    ordered = sorted(runs if hidden else (), key=lambda run: (round(run.baseline), run.left))
    for last, run in itertools.pairwise(ordered):
        line, space = spans.get(round(run.baseline), []), 0.55 * run.size
        at = bisect.bisect(line, (last.right + space,)) - 1
        is_filled = at >= 0 and last.right - space < line[at][0] and abs(line[at][1] - run.left) < space
        are_numbers = last.text[-1].isdigit() and run.text[0].isdigit()
        if is_filled and round(last.baseline) == round(run.baseline) and not are_numbers:
            last.right = max(last.right, run.left - space)


def value_of(field: Field, glyphs: Sequence[Glyph], labels: Sequence[Run], angle: int) -> Run | None:
    """Makes one run of a field, on the line of the nearest text beside it. The field's box is as displayed."""
    left, top, right, bottom = turned(field.box, angle)
    box, text, size = field.box, " ".join((field.text or "").split()), min(10.0, max(bottom - top, 4.0))
    baseline = min((top + bottom) / 2 + 0.3 * size, top + 1.5 * size)
    if glyphs:
        runs = runs_of(glyphs)
        box, text, baseline, size = union(run.box for run in runs), plain(runs), runs[0].baseline, runs[0].size
        text = text.replace(" ", "") if field.is_comb else text
        left, _, right, _ = turned(box, angle)
    if not text:
        return None
    beside = [run for run in labels if top <= run.baseline - 0.3 * run.size <= bottom]
    nearest = min(
        beside,
        key=lambda run: max(left - run.right, run.left - right, 0) + 3 * abs(run.baseline - baseline),
        default=None,
    )
    if nearest:
        baseline, size = nearest.baseline, nearest.size
    return Run(text, box, left, right, baseline, size, nearest.order if nearest else 0, angle, is_value=True)
