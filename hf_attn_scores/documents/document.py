"""Defines what a reader makes of a file: its text, with the blocks and boxes that the file had."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Box = tuple[float, float, float, float]  # left, top, right and bottom


class Word(NamedTuple):
    """Says where some characters of a text are printed, in points from the top left of their page."""

    start: int
    end: int
    box: Box


class Block(NamedTuple):
    """Marks a paragraph, heading, list item or row in a document's text. No passage crosses its ends."""

    start: int
    end: int
    is_whole: bool  # it is one passage, as a row is. Otherwise each of its sentences is
    place: str | None  # how a person finds it in a file that has neither lines nor pages


class Part(NamedTuple):
    """Holds one block as a reader finds it. The offsets of `words` count from the start of its own `text`."""

    text: str
    is_whole: bool = False
    place: str | None = None
    words: Sequence[Word] = ()
    ending: str = "\n\n"  # a page ends in a form feed, and an empty page is a part with nothing else


class Document(str):
    """Holds the text of a file. It is a string, and also keeps the file's rows, paragraphs and boxes for `trace`.

    Attributes:
        unread: A note on each kind of thing in the file that the text lacks, such as pictures or equations.

    Example:
        >>> import pathlib, tempfile
        >>> path = pathlib.Path(tempfile.mkdtemp(), "plan.html")
        >>> _ = path.write_text("<p>It holds 10<sup>3</sup> litres.</p><img src='tank.png'>")
        >>> document = hfa.read_document(path)
        >>> document.startswith("It holds 10³ litres."), len(document.unread)
        (True, 1)
    """

    unread: tuple[str, ...] = ()
    _blocks: tuple[Block, ...] = ()  # none in plain text, whose lines are all the structure that it has
    _words: tuple[Word, ...] = ()
    _pdf: bytes = b""  # the file, from which a trace draws the pages that it cites
    _is_mostly_scans: bool = False  # so its text is no more than stamps and page numbers


def document_of(parts: Iterable[Part], unread: Iterable[str] = ()) -> Document:
    texts, blocks, words, position = [], [], [], 0
    for part in parts:
        if part.text.strip():
            blocks.append(Block(position, position + len(part.text), part.is_whole, part.place))
        words += [Word(position + start, position + end, box) for start, end, box in part.words]
        texts += [part.text, part.ending]
        position += len(part.text) + len(part.ending)
    document = Document("".join(texts))
    document.unread, document._blocks, document._words = tuple(unread), tuple(blocks), tuple(words)
    return document


def pdf_of(text: str) -> bytes:
    return text._pdf if isinstance(text, Document) else b""


def blocks_of(text: str) -> Sequence[Block]:
    return text._blocks if isinstance(text, Document) else ()


def place_of(text: str, position: int) -> str | None:
    """Describes where the block that holds a character is, if its reader said."""
    number = bisect.bisect_right(blocks := blocks_of(text), position, key=lambda block: block.start)
    return blocks[number - 1].place if number else None


def box_of(text: str, start: int, end: int) -> Box | None:
    """The smallest box round ``text[start:end]`` on its page, if it was read from one."""
    words = text._words if isinstance(text, Document) else ()
    first = bisect.bisect_right(words, start, key=lambda word: word.end)
    last = bisect.bisect_left(words, end, key=lambda word: word.start)
    if first >= last:
        return None
    lefts, tops, rights, bottoms = zip(*(word.box for word in words[first:last]))
    return min(lefts), min(tops), max(rights), max(bottoms)
