"""Counts the items of Word's lists, whose printed numbers are nowhere in the file."""

from __future__ import annotations

import re
from typing import NamedTuple

from ..numerals import integer, numeral
from ..tally import Tally
from .package import Element, W, is_on, value
from .styles import Properties, Styles

_LONGEST_PATTERN = 255


class _Level(NamedTuple):
    start: int = 1
    style: str = "decimal"
    pattern: str = "-"  # such as "%1.%2)"
    restarts_after: int = 9  # an item on any of this many top levels starts it again
    is_all_digits: bool = False
    paragraph_style: str | None = None


class _List(NamedTuple):
    levels: dict[int, _Level]
    counts: dict[int, int]  # by level. Lists with one definition share them
    fresh_starts: dict[int, int]  # each holds for this list's first item on its level


class Numbering:
    def __init__(self, part: Element, styles: Styles, tally: Tally) -> None:
        self._tally, self._lists = tally, {}
        instances = {each.get(f"{W}numId"): each for each in part.iterchildren(f"{W}num")}
        definitions, links = {}, {}
        for each in part.iterchildren(f"{W}abstractNum"):
            name = each.get(f"{W}abstractNumId")
            definitions[name] = _List(_levels(each), {}, {})
            if style := value(each, "numStyleLink"):
                links[name] = value(instances.get(styles.named(style).get("numId")), "abstractNumId")
        for number, instance in instances.items():
            name = value(instance, "abstractNumId")
            if definition := definitions.get(links.get(name) or name):
                levels, starts = dict(definition.levels), {}
                for override in instance.iterchildren(f"{W}lvlOverride"):
                    levels |= _levels(override)
                    if start := value(override, "startOverride"):
                        starts[_depth(override.get(f"{W}ilvl"))] = integer(start, 1)
                self._lists[number] = _List(levels, definition.counts, starts)

    def next_mark(self, paragraph: Properties) -> str:
        """Counts a paragraph, and gives what is printed before it."""
        if paragraph.get("numId") not in self._lists:
            return ""
        levels, counts, fresh_starts = self._lists[paragraph["numId"]]
        linked = (depth for depth, level in levels.items() if level.paragraph_style == paragraph.get("style", ""))
        depth = _depth(paragraph["ilvl"]) if "ilvl" in paragraph else next(linked, 0)
        level = levels.get(depth, _Level())
        counts[depth] = fresh_starts.pop(depth, counts.get(depth, level.start - 1) + 1)
        for other, each in levels.items():
            if other < depth:
                counts.setdefault(other, each.start)
            elif other > depth and depth < each.restarts_after:
                counts.pop(other, None)

        def spelled(placeholder: re.Match[str]) -> str:
            shown = levels.get(index := int(placeholder[1]) - 1, _Level())
            style = "decimal" if level.is_all_digits and shown.style != "decimalZero" else shown.style
            return "" if style in ("none", "bullet") else numeral(counts.get(index, shown.start), style, self._tally)

        return "-" if level.style == "bullet" else re.sub("%([1-9])", spelled, level.pattern).strip()


def _depth(text: str | None) -> int:
    return min(max(integer(text, 0), 0), 8)


def _levels(parent: Element) -> dict[int, _Level]:
    return {
        _depth(level.get(f"{W}ilvl")): _Level(
            integer(value(level, "start"), 0),
            value(level, "numFmt") or "decimal",
            (value(level, "lvlText") or "")[:_LONGEST_PATTERN],
            integer(value(level, "lvlRestart"), 9),
            is_on(value(level, "isLgl")),
            value(level, "pStyle"),
        )
        for level in parent.iterchildren(f"{W}lvl")
    }
