"""Cutting a text into the pieces that an answer can be traced to."""

from __future__ import annotations

import itertools
import re

Span = tuple[int, int]

_LONGEST = 500
_NOT_AN_END = "".join(
    rf"(?<!\b{word}\.)" for word in ("Mr", "Mrs", "Ms", "Dr", "St", "No", "vs", r"e\.g", r"i\.e", "[A-Z]")
)
_BREAK = re.compile(
    rf"(?<=[.!?]){_NOT_AN_END}[\"'\u201d\u2019)\]]*\s+(?![a-z\s])"  # the end of a sentence
    r"|(?<=[\u3002\uff01\uff1f])"  # the same in Chinese and Japanese
    r"|\n\s*\n"  # a paragraph
    r"|\n(?=[ \t]*[-*\u2022] )"  # an item of a list
)


def sentence_spans(text: str) -> list[Span]:
    """Without the whitespace around each. A very long one, such as a log or a table, is cut at lines or words."""
    edges = [0, *(match.end() for match in _BREAK.finditer(text)), len(text)]
    spans = []
    for start, end in (part for span in itertools.pairwise(edges) for part in _shortened(text, *span)):
        if stripped := text[start:end].strip():
            start = text.index(stripped[0], start)
            spans.append((start, start + len(stripped)))
    return spans


def _shortened(text: str, start: int, end: int) -> list[Span]:
    if end - start <= _LONGEST:
        return [(start, end)]
    lines = re.compile(rf"[^\n]{{1,{_LONGEST}}}(?:\s|$)|[^\n]{{1,{_LONGEST}}}")
    return [match.span() for match in lines.finditer(text, start, end)]
