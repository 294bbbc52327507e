"""Defines the pieces of text that a page is put together from, and how they are measured. Down is positive."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

from ..document import Box

Interval = tuple[float, float]


@dataclasses.dataclass(slots=True)
class Run:
    """Holds a word, or the part of one that has one baseline and one style."""

    text: str
    box: Box  # on the page as it is displayed. The other places are on the page turned so that this text is upright
    left: float
    right: float
    baseline: float
    size: float
    order: int  # in which the file draws. The runs of a word share a number, a space adds 1, and a jump adds 2
    angle: int = 0
    shift: int = 0  # 1 in a superscript, and -1 in a subscript
    is_struck: bool = False
    is_value: bool = False  # of a form field


class Phrase:
    """Holds the runs of a line that no wide gap parts, from the left: a cell, a label or a line of one column."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.left, self.right = runs[0].left, max(run.right for run in runs)
        longest = max(runs, key=lambda run: (not run.shift, len(run.text)))
        self.baseline, self.size, self.order = longest.baseline, longest.size, min(run.order for run in runs)
        self.top, self.bottom = self.baseline - 0.75 * self.size, self.baseline + 0.2 * self.size
        self.text = " ".join(run.text for run in runs)  # enough to tell its kind by. `wording` spells it


Line = list[Phrase]


class Rule(NamedTuple):
    """Holds a straight line on the page, level or upright."""

    place: float
    start: float
    end: float


class Rules(NamedTuple):
    level: list[Rule]
    upright: list[Rule]


def turned(box: Box, angle: int) -> Box:
    """Gives the bounds of a box once the page is turned so that text at `angle` degrees is upright."""
    if not angle:
        return box
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    return bounds((x * cos + y * sin, y * cos - x * sin) for x in box[::2] for y in box[1::2])


def bounds(points: Iterable[tuple[float, float]]) -> Box:
    xs, ys = zip(*points)
    return min(xs), min(ys), max(xs), max(ys)


def union(boxes: Iterable[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes)
    return min(lefts), min(tops), max(rights), max(bottoms)


def holds_middle(outer: Box, inner: Box) -> bool:
    return outer[0] <= (inner[0] + inner[2]) / 2 <= outer[2] and outer[1] <= (inner[1] + inner[3]) / 2 <= outer[3]


def merged(intervals: Iterable[Interval], slack: float = 0.0) -> list[Interval]:
    """Joins the intervals that overlap, or come within `slack` of each other."""
    result: list[Interval] = []
    for start, end in sorted(intervals):
        if result and start <= result[-1][1] + slack:
            result[-1] = result[-1][0], max(result[-1][1], end)
        else:
            result.append((start, end))
    return result


def lines_of(phrases: Iterable[Phrase]) -> list[Line]:
    """Groups the phrases that share a baseline, from the top and from the left."""
    lines: list[Line] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.baseline):
        if lines and phrase.baseline - lines[-1][0].baseline <= 0.35 * min(phrase.size, lines[-1][0].size):
            lines[-1].append(phrase)
        else:
            lines.append([phrase])
    return [sorted(line, key=lambda phrase: phrase.left) for line in lines]


def flat(lines: Iterable[Line]) -> list[Phrase]:
    return [phrase for line in lines for phrase in line]


def leading(above: Line, below: Line) -> float:
    """The blank height between two lines, in font sizes."""
    blank = min(phrase.top for phrase in below) - max(phrase.bottom for phrase in above)
    return blank / min(above[0].size, below[0].size)
