"""Spells lines of runs as text, in reading order, and keeps the box of each word."""

from __future__ import annotations

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from ..document import Box, Part, Word
from ..spelling import lowered, raised, row_of
from .geometry import Line, Phrase, Run, flat, lines_of, union
from .glyphs import is_right_to_left

WIDE = re.compile("[\u2e80-\u9fff\uff00-\uff60]")  # Chinese and Japanese have no spaces, and break a line anywhere
WORD = re.compile(r"[^\W\d_]+(?:[-\u2010][^\W\d_]+)*")
_BRACKETS = {bracket: pair for pair in ("()", "[]", "{}") for bracket in pair}
_LEADER = re.compile(r"([._\u2026\xb7])(?: ?\1){4,}")


class Passage(NamedTuple):
    """Holds a paragraph, a lone line or a row before it is spelled. Only a row has several cells."""

    cells: Sequence[Sequence[Line]]
    is_whole: bool = True
    repeated: Set[int] = frozenset()  # the cells that span this place, and are printed in an earlier row or column


class _Token(NamedTuple):
    text: str
    box: Box | None = None


_SPACE = _Token(" ")
_Piece = tuple[str, Run | None]  # a run or a part of one, or a space


def part_of(passage: Passage, vocabulary: Set[str]) -> Part:
    """Spells a passage. `vocabulary` has the document's words, which tell a word break from a word's own hyphen."""
    cells = [_cell(lines, vocabulary, in_row=len(passage.cells) > 1) for lines in passage.cells]
    texts = ["".join(token.text for token in cell) for cell in cells]
    text, words = row_of(texts) if len(cells) > 1 else texts[0], []
    end = 0
    for number, (cell, cell_text) in enumerate(zip(cells, texts)):
        end = text.index(cell_text, end)
        for token in cell:
            end += len(token.text)
            if token.box and number not in passage.repeated:
                words.append(Word(end - len(token.text), end, token.box))
    return Part(text, passage.is_whole, words=words)


def plain(runs: Iterable[Run]) -> str:
    return "".join(token.text for token in _cell(lines_of(Phrase([run]) for run in runs), frozenset()))


def reads_leftwards(phrases: Iterable[Phrase]) -> bool:
    letters = [each for phrase in phrases for each in phrase.text if each.isalpha()]
    return 2 * sum(map(is_right_to_left, letters)) > len(letters)


def touch(left: Run, right: Run, is_in_order: bool = True) -> bool:
    """Whether two runs are parts of one word. PDFium misplaces the spaces of a line that has Arabic or Hebrew."""
    if left.is_value or right.is_value or left.is_struck != right.is_struck:
        return False
    gap = (right.left - left.right) / max(left.size, right.size)
    if left.shift or right.shift:
        return gap < 0.2
    spaces = abs(left.order - right.order)
    if not is_in_order:  # a joined letter or a mirrored bracket may be measured by its ink alone
        leftward = is_right_to_left(left.text) + is_right_to_left(right.text)
        return -0.3 < gap < (0.5 if leftward == 2 and not spaces else 0.2 if leftward else 0.12)
    is_level = abs(left.baseline - right.baseline) <= 0.25 * max(left.size, right.size)
    # Some programs put a space of no width after a ligature. An italic f leans over a real one.
    widest = {0: 0.5, 1: -0.1 if left.text[-1] == "f" else 0.02}.get(spaces, 0.12)
    if not spaces and max(len(left.text), len(right.text)) > 2 and (left.text[-1] + right.text[0]).isalnum():
        widest = 0.2  # only letters that stand singly are spaced wider
    are_numbers = left.text[-1].isdigit() and right.text[0].isdigit()
    if are_numbers and (spaces == 1 or abs(left.size - right.size) > 0.1 * left.size):
        return False
    return is_level and -0.3 < gap < widest


def _cell(lines: Sequence[Line], vocabulary: Set[str], in_row: bool = False) -> list[_Token]:
    tokens: list[_Token] = []
    leftwards = reads_leftwards(flat(lines))
    for line in lines:
        following = list(_line(_with_short_leaders([run for phrase in line for run in phrase.runs]), leftwards))
        if tokens:
            last, first = tokens[-1].text, following[0].text
            if _is_word_break(last, first, vocabulary):
                tokens[-1] = tokens[-1]._replace(text=last[:-1])
            elif in_row and last[-1].isdigit() and first[0].isdigit():
                tokens.append(_Token("; "))  # lest 12 over 500 read as 12 500
            elif not _runs_on(last, first):
                tokens.append(_SPACE)
        tokens += following
    return [token._replace(text=token.text.replace("|", "\\|")) for token in tokens] if in_row else tokens


def _with_short_leaders(runs: list[Run]) -> list[Run]:
    """Makes one run of a row of spaced dots."""
    result: list[Run] = []
    for is_dot, group in itertools.groupby(runs, lambda run: run.text == "."):
        alike = list(group)
        if is_dot and len(alike) > 4:
            alike = [dataclasses.replace(alike[1], text="...", order=-2)]
        result += alike
    return result


def _runs_on(last: str, first: str) -> bool:
    """Whether a line was broken where there is no space: after a hyphen, in a web address, or in Chinese."""
    if last[-1] in "-\u2010\u2013" and last[-2:-1].isalnum():
        return first not in ("and", "or", "und", "oder")
    return last.endswith("://") or bool(WIDE.match(last[-1]) and WIDE.match(first))


def _is_word_break(last: str, first: str, vocabulary: Set[str]) -> bool:
    """Whether a hyphen can go, because the document also has the word whole and never with the hyphen."""
    if last[-1] not in "-\u2010" or not last[-2:-1].isalpha() or not (tail := WORD.match(first)):
        return False
    head, rest = WORD.findall(last[-100:])[-1].lower(), tail[0].lower()
    return head + rest in vocabulary and f"{head}{last[-1]}{rest}" not in vocabulary


def _line(runs: list[Run], leftwards: bool) -> Iterator[_Token]:
    """Spells runs that are given from the left."""
    pieces: list[_Piece] = []
    is_mixed = leftwards or any(is_right_to_left(run.text) for run in runs)
    for last, run in zip([None, *runs], runs):
        if last and not touch(last, run, not is_mixed):
            pieces.append((" ", None))
        pieces.append((run.text, run))
    if is_mixed:
        pieces = _in_reading_order(pieces, leftwards)
    # A space between two runs of one style belongs to them, so that "~~a b~~" is marked once.
    styles = [(run.shift, run.is_struck) if run else None for _, run in pieces]
    for number, style in enumerate(styles):
        if style is None:
            is_inside = 0 < number < len(styles) - 1 and styles[number - 1] == styles[number + 1]
            styles[number] = styles[number - 1] if is_inside else (0, False)
    for style, group in itertools.groupby(zip(styles, pieces), lambda each: each[0]):
        tokens = [_Token(_LEADER.sub(r"\1\1\1", text), run.box if run else None) for _, (text, run) in group]
        if style and any(style):
            text = "".join(token.text for token in tokens)
            text = raised(text) if style[0] > 0 else lowered(text) if style[0] else text
            tokens = [_Token(f"~~{text}~~" if style[1] else text, union(token.box for token in tokens if token.box))]
        yield from tokens


def _in_reading_order(pieces: list[_Piece], leftwards: bool) -> list[_Piece]:
    """Undoes the bidirectional algorithm: Latin words and numbers keep their order inside Arabic or Hebrew."""
    pieces = [(part, run) for text, run in pieces for part in _split_marks(text, run)]
    kinds = "".join(map(_direction, (text for text, _ in pieces)))
    if leftwards:
        pieces = _reversed(pieces, kinds)
    else:
        for stretch in re.finditer("R(?:[^L]*R)?", kinds):
            pieces[stretch.start() : stretch.end()] = _reversed(pieces[stretch.start() : stretch.end()], stretch[0])
    return pieces


def _split_marks(text: str, run: Run | None) -> list[str]:
    """Parts the punctuation at the ends of a word from it, as each mark is placed by the line's direction."""
    if not run or run.is_value or is_right_to_left(text):
        return [text]
    return re.findall(r"[-+$€£#]?\w(?:.*[\w%])?|.", text)


def _direction(text: str) -> str:
    kinds = set(map(unicodedata.bidirectional, text))
    return "R" if kinds & {"R", "AL"} else "L" if "L" in kinds else "1" if kinds & {"EN", "AN"} else " "


def _reversed(pieces: list[_Piece], kinds: str) -> list[_Piece]:
    units = [pieces[unit.start() : unit.end()] for unit in re.finditer("L(?:[^R]*[L1])?|1+|.", kinds)]
    pieces = [piece for unit in reversed(units) for piece in unit]
    texts = [" ", *(text for text, _ in pieces), " "]
    # Files disagree on whether a mirrored bracket stands for its shape or its meaning, so its spaces decide.
    for number, (text, run) in enumerate(pieces):
        if text in _BRACKETS and (texts[number] == " ") != (texts[number + 2] == " "):
            pieces[number] = _BRACKETS[text][texts[number] != " "], run
        elif text in _BRACKETS and texts[number + 2] in ".,:;\u060c":
            pieces[number] = _BRACKETS[text][1], run
    return pieces
