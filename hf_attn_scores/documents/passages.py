"""Cuts a text into the pieces that an answer can be traced to: sentences, rows, form lines, headings and list items."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from .document import blocks_of

Span = tuple[int, int]

_LONGEST = 500
_NARROWEST_WRAP, _FULL_LINE = 40, 0.75  # a wrapped line fills this share of its paragraph's width, with the next word
_FOOTNOTE_MARKS = re.compile(r"(?<=[.!?])(?:[\u00b2\u00b3\u00b9\u2070-\u207e]|\^\([^()]{1,12}\)|\[[^][]{1,24}\])+(?= )")
_ENCLOSING = re.compile(
    r"""[][(){}"\u00ab\u00bb\u2018\u201a-\u201e\u300c-\u300f\uff08\uff09]|(?<!\w)['\u2019]|['\u2019](?!\w)"""
)
_OPENING = re.compile(r"(?:(?<= )\S+|\u00ab |[\u201c\u300c\u300e\uff08]+)$")
_LETTERS = re.compile(r"[^\W\d]+")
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
    for start, end, is_whole in _blocks(text):
        yield from itertools.pairwise([start, *(() if is_whole else _sentence_starts(text, start, end)), end])


def _blocks(text: str) -> Iterator[tuple[int, int, bool]]:
    """Yields the blocks that a file had, or that plain text's lines make, and whether each is one piece."""
    if blocks := blocks_of(text):
        yield from (block[:3] for block in blocks)
        return
    for start, end in (run for paragraph in _PARAGRAPH.finditer(text) for run in _runs_of_lines(paragraph)):
        yield start, end, text[start:end].lstrip().startswith(("|", "#")) or "\t" in text[start:end].strip()


def _sentence_starts(text: str, start: int, end: int) -> Iterator[int]:
    """Finds where each sentence of a block begins, apart from the first."""
    import sentencex

    start = mark.end() if (mark := _LIST_MARK.match(text, start, end)) else start
    line = re.sub(r"[\s\ud800-\udfff]", " ", text[start:end])
    line = _FOOTNOTE_MARKS.sub(lambda marks: " " * len(marks[0]), line)
    # sentencex never cuts inside quotes or brackets, so one that is left open would join many sentences.
    bare, words = _ENCLOSING.sub(" ", line), set(_LETTERS.findall(line))
    # The language is unknown. English rules serve most scripts, and German's keep ordinals whole, as in "3. Mai".
    english, german = (
        {x["start_index"] for x in sentencex.get_sentence_boundaries(name, bare)} for name in ("en", "de")
    )
    for cut in sorted(english - {0}):
        first = _LETTERS.match(bare, cut)
        # German capitalises nouns, so a word that is also found in lower case is none, and begins a sentence.
        is_agreed = cut in german or (first is not None and first[0].lower() in words)
        opening = _OPENING.search(line, max(0, cut - 4), cut)
        begins = opening.start() if opening else cut
        if line[begins : begins + 1].isdigit() or (is_agreed and not bare[cut : cut + 1].islower()):
            yield start + begins


def _runs_of_lines(paragraph: re.Match[str]) -> Iterator[Span]:
    """Cuts a paragraph at each end of a line that is not there only because the line was full."""
    lines = paragraph[0].removesuffix("\n").split("\n")
    width, is_prose = max(map(_width, lines)), bool(re.search(r"[.!?](?:\s|$)", paragraph[0]))
    # Lines with no full stop among them, none of which goes on in lower case, are a list however full they are.
    is_list = not re.search(r"[.!?,;\u3002\u0964]", paragraph[0]) and all(x.lstrip()[:1].isupper() for x in lines)
    start = position = paragraph.start()
    for line, following in itertools.pairwise(lines):
        position += len(line) + 1
        if is_list or not _wraps(line[-_LONGEST:], following[:_LONGEST], width, is_prose):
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
