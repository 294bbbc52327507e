"""Cuts a text into the pieces that an answer can be traced to: sentences, rows, form lines, headings and list items."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

Span = tuple[int, int]

_LONGEST = 500
_NARROWEST_WRAP, _FULL_LINE = 40, 0.75  # a wrapped line fills this share of its paragraph's width, with the next word
_ABBREVIATIONS = "Mr", "Mrs", "Ms", "Dr", "St", "No", "vs", "v", r"e\.g", r"i\.e", "[A-Z]"
_NOT_AN_END = "".join(rf"(?<!\b{word}\.)" for word in _ABBREVIATIONS)
_SENTENCE_END = re.compile(
    rf"(?<=[.!?\u061f\u0964]){_NOT_AN_END}[\"'\u201d\u2019)\]]*\s+(?![a-z\s])"
    r"|(?<=[\u3002\uff01\uff1f])"  # Chinese and Japanese put no space after it
)
_PARAGRAPH = re.compile(r"(?:[^\S\n\f]*\S[^\n\f]*\n?)+")
_LIST_MARK = re.compile(r"\s*(?:[-*+\u2022\u25e6\u25aa]|\(?(?:\d{1,3}(?:\.\d{1,2})*|[a-z]|[ivx]{2,4})[.)])\s+")
_HEADING = re.compile(r"\s*(?:#{1,6}\s|[-=*_~`]{3,})")
_ROW = re.compile(r"\|.*\||\S\s\|\s\S|\S\t|\S {3,}\S|\S  \S.*[^.\s]  \S|(?:\D[,;]\S|\S[,;][^\s\d])")
_FORM_LINE = re.compile(r"""\s*["'*]*\w[^:=\uff1a.,;]{0,40}(?:\.?["'*]*:\**(?:\s|$)|\uff1a|\s?=\s?\S)""")
_TIME_STAMP = re.compile(r"\W?(?:\d{4}[-/]\d\d[-/]\d\d|\d\d:\d\d:\d\d)")
_WIDE = re.compile(r"[\u2e80-\ud7af\uff00-\uff60]")


def sentence_spans(text: str) -> list[Span]:
    """Finds each piece, without the space around it. A very long one is cut at lines or words."""
    spans = []
    for start, end in (part for span in _sentences(text) for part in _shortened(text, *span)):
        if stripped := text[start:end].strip():
            start = text.index(stripped[0], start)
            spans.append((start, start + len(stripped)))
    return spans


def _sentences(text: str) -> Iterator[Span]:
    for start, end in (run for paragraph in _PARAGRAPH.finditer(text) for run in _runs_of_lines(paragraph)):
        is_whole = text[start:end].lstrip().startswith(("|", "#")) or "\t" in text[start:end].strip()
        mark = _LIST_MARK.match(text, start, end)
        ends = () if is_whole else _SENTENCE_END.finditer(text, mark.end() + 1 if mark else start, end)
        yield from itertools.pairwise([start, *(match.end() for match in ends), end])


def _runs_of_lines(paragraph: re.Match[str]) -> Iterator[Span]:
    """Cuts a paragraph at each end of a line that is not there only because the line was full."""
    lines = paragraph[0].removesuffix("\n").split("\n")
    width, is_prose = max(map(_width, lines)), bool(re.search(r"[.!?](?:\s|$)", paragraph[0]))
    start = position = paragraph.start()
    for line, following in itertools.pairwise(lines):
        position += len(line) + 1
        if not _wraps(line[-_LONGEST:], following[:_LONGEST], width, is_prose):
            yield start, position
            start = position
    yield start, paragraph.end()


def _wraps(line: str, following: str, width: int, is_prose: bool) -> bool:
    def both(find: re.Pattern[str]) -> bool:
        return bool(find.match(line) and find.match(following))

    if _LIST_MARK.match(following) or _HEADING.match(line) or _HEADING.match(following):
        return False
    if both(_FORM_LINE) or both(_TIME_STAMP) or (_ROW.search(line) and _ROW.search(following)):
        return False
    is_full = (
        width >= _NARROWEST_WRAP
        and _width(line) + 1 + _width(following.lstrip().partition(" ")[0]) > _FULL_LINE * width
    )
    return is_full or (is_prose and following.lstrip()[:1].islower() and not _FORM_LINE.match(following))


def _width(line: str) -> int:
    return len(line.rstrip()) + len(_WIDE.findall(line))


def _shortened(text: str, start: int, end: int) -> list[Span]:
    if end - start <= _LONGEST:
        return [(start, end)]
    lines = re.compile(rf"[^\n]{{1,{_LONGEST}}}(?:\s|$)|[^\n]{{1,{_LONGEST}}}")
    return [match.span() for match in lines.finditer(text, start, end)]
