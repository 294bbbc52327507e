"""Turns bytes into text. This is the only place that chooses an encoding."""

from __future__ import annotations

import codecs
import re

from .document import Document
from .limits import TEXT_BYTES

SAMPLE_BYTES = 1 << 18  # of an older encoding, these take chardet a few seconds
_START = 4096
_WIDE_MARKS = codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE
_NOT_ASCII = re.compile(rb"[\0\x1b\x80-\xff]")


def decode(data: bytes, encoding: str | None = None, declared: str | None = None) -> Document:
    """Gives text with no byte-order mark and \\n at the end of each line. `encoding` is the user's, and is strict."""
    TEXT_BYTES.check(len(data))
    name, notes = (encoding, []) if encoding else encoding_of(data, declared)
    try:
        text = data.decode(name, "strict" if encoding else "replace")
    except UnicodeError as error:
        raise undecodable(error) from None
    document = Document(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    document.unread = (*notes, *notes_on_stray_bytes(text))
    return document


def encoding_of(data: bytes, declared: str | None = None) -> tuple[str, list[str]]:
    """Names the encoding of a file that begins with `data`, with a note if the name is a guess."""
    import chardet

    if _is_utf8(data):
        return "utf-8", []
    if declared:
        return declared, []
    # ASCII says nothing of the encoding, and a long run of it would fill the sample.
    start = max(0, first.start() - _START) if (first := _NOT_ASCII.search(data)) else 0
    name = chardet.detect(data[start : start + SAMPLE_BYTES], max_bytes=SAMPLE_BYTES)["encoding"]
    if name is None:
        raise ValueError("is not text, a PDF, a .docx file, RTF or HTML. If it is text, name its --encoding.")
    is_sure = name.lower().startswith(("utf", "ascii"))  # a few accents in a short text fit several encodings
    return name, [] if is_sure else [f"any character that {name} gets wrong (it is a guess; --encoding overrules it)"]


def _is_utf8(data: bytes) -> bool:
    """Tolerates stray bytes, over which every detector gives the whole file to another encoding."""
    if data.startswith(codecs.BOM_UTF8):
        return True
    # UTF-16, UTF-32 and ISO-2022-JP can pass for UTF-8.
    start = data[:_START]
    if start.startswith(_WIDE_MARKS) or start.count(0) > 1 + len(start) // 50 or (b"\x1b$B" in data and data.isascii()):
        return False
    text = data.decode("utf-8", "ignore")
    return len(text) - len(text.encode("ascii", "ignore")) >= len(data) - len(text.encode())


def notes_on_stray_bytes(text: str) -> list[str]:
    count = text.count("\ufffd")
    return [f"{count:,} damaged character{'s' * (count > 1)}, shown as \ufffd"] if count else []


def undecodable(error: UnicodeError) -> ValueError:
    return ValueError(f"could not be read ({error}). Name its encoding with --encoding.")
