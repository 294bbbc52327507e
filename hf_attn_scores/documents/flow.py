"""Gathers runs of text into paragraphs, and spells the superscripts and struck words among them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from .limits import CHARACTERS
from .spelling import are_two_numbers, lowered, raised
from .tally import Tally

Mark = Literal["struck", "raised", "lowered"]
Marks = tuple[Mark, ...]  # the outermost first

_GAP, _SEAM = "\0", "\1"
_LONGEST_SCRIPT = 40  # anything longer is small print, not an exponent
_INVISIBLE = re.compile("[\0-\x08\x0b-\x1f\xad\u200b\u2060\ufeff]")
_GAPS = re.compile(r"[\0\1]+")
_CLOSING = re.compile(r"[\s)\]]|[.,;:!?](?!\d)")


class Paragraph(NamedTuple):
    text: str
    kind: Literal["paragraph", "heading", "item", "row"] = "paragraph"
    number: int = 0  # a heading's level, or a row's number in its table
    region: str | None = None  # such as "header" or "footnote 2", if it is not in the body


class Flow:
    """Holds the paragraphs of a body, a cell or a note, and the runs of the paragraph that is still open."""

    def __init__(self, tally: Tally) -> None:
        self.paragraphs: list[Paragraph] = []
        self.list_mark = ""  # goes before the next paragraph that has text
        self._runs: list[tuple[str, Marks]] = []
        self._last_size = 0.0
        self._tally = tally

    def write(self, text: str, marks: Marks = (), size: float = 0) -> None:
        """Adds a run. Spaces in a row become one, so spaces that must all stay are written as no-break spaces."""
        self._tally.spend(CHARACTERS, len(text))
        if not (text := _INVISIBLE.sub("", text).replace("\u2011", "-")):
            return
        last, last_marks = next((run for run in reversed(self._runs) if run[0] != _SEAM), ("", ()))
        if marks == last_marks and are_two_numbers(last, self._last_size or size, text, size or self._last_size):
            self._runs.append((" ", marks))
        self._runs.append((text, marks))
        self._last_size = size

    def gap(self) -> None:
        """Keeps what comes next from fusing with what came before."""
        self._runs.append((_GAP, ()))

    def write_apart(self, text: str, marks: Marks = ()) -> None:
        self.gap()
        self.write(text, marks)
        self.gap()

    def seam(self) -> None:
        """Marks where two boxes may meet. It is a gap only where a word plainly ends, as in "daily|10:00"."""
        self._runs.append((_SEAM, ()))

    def extend(self, paragraphs: Sequence[Paragraph]) -> None:
        """Adds finished paragraphs, the first of which takes the list mark that is waiting."""
        if paragraphs:
            first, *rest = paragraphs
            self.paragraphs += first._replace(text=f"{self.list_mark} {first.text}".lstrip()), *rest
            self.list_mark = ""

    def has_text(self) -> bool:
        return any(text.strip(" \0\1") for text, _ in self._runs)

    def end_paragraph(self, heading_level: int = 0) -> None:
        if not self._runs:
            return
        text = re.sub(" +", " ", _GAPS.sub(_space_for_gap, _spelled(self._runs)))
        text = re.sub(" ?\n ?", "\n", text).replace("\xa0", " ").strip()
        self._runs = []
        if text:
            self._tally.spend(CHARACTERS, len(self.list_mark))
            kind: Literal["heading", "item", "paragraph"]
            kind = "heading" if heading_level else "item" if self.list_mark else "paragraph"
            self.paragraphs.append(Paragraph(f"{self.list_mark} {text}".lstrip(), kind, heading_level))
            self.list_mark = ""


def in_region(paragraphs: Sequence[Paragraph], region: str) -> list[Paragraph]:
    return [paragraph._replace(region=paragraph.region or region) for paragraph in paragraphs]


def _spelled(runs: Sequence[tuple[str, Marks]], depth: int = 0) -> str:
    """Joins neighbours before it spells them, since a word processor may cut one exponent into several runs."""
    pieces = []
    for mark, group in itertools.groupby(runs, lambda run: run[1][depth : depth + 1]):
        alike = list(group)
        pieces.append(_marked(_spelled(alike, depth + 1), mark[0]) if mark else "".join(text for text, _ in alike))
    return "".join(pieces)


def _marked(text: str, mark: Mark) -> str:
    core = text.strip().strip(_GAP)
    if not core:
        return text
    if mark == "struck":
        return text.replace(core, f"{_GAP}~~{core}~~{_GAP}")
    if len(core) > _LONGEST_SCRIPT:
        return f"{_GAP}{text}{_GAP}"
    if core[0] + core[-1] == "[]":  # a note's mark, which its brackets keep apart
        return text
    return raised(text) if mark == "raised" else lowered(text)


def _space_for_gap(gap: re.Match[str]) -> str:
    before, after = gap.string[max(0, gap.start() - 1) : gap.start()], gap.string[gap.end() : gap.end() + 1]
    if _GAP not in gap[0]:
        return " " * (before.islower() and (after.isupper() or after.isdigit()))
    return "" if before.isspace() or before in "([" or _CLOSING.match(gap.string, gap.end()) else " "
