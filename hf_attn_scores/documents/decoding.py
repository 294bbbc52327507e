"""Turns bytes into text. This is the only place that chooses an encoding."""

from __future__ import annotations

import codecs

from .document import Document
from .limits import TEXT_BYTES

SAMPLE_BYTES = 1 << 18  # of an older encoding, these take chardet a few seconds


def encoding_of(data: bytes, declared: str | None = None) -> tuple[str, list[str]]:
    """Names the encoding of a file that begins with `data`, with a note if the name is a guess."""
    import chardet

    if declared and data.isascii():
        return declared, []
    if _is_utf8(data):
        return "utf-8", []
    if declared and not data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return declared, []
    # Lines of ASCII say nothing of the encoding, and a long run of them would fill the sample.
    start = (
        0 if b"\0" in data[:4096] else next((n for n in range(0, len(data), 64) if not data[n : n + 64].isascii()), 0)
    )
    start = max(0, start - 4096)
    name = chardet.detect(data[start : start + SAMPLE_BYTES], max_bytes=SAMPLE_BYTES)["encoding"]
    if name is None:
        raise ValueError("is not text, a PDF, a .docx file, RTF or HTML. If it is text, name its --encoding.")
    is_sure = name.lower().startswith(("utf", "ascii"))  # a few accents in a short text fit several encodings
    return name, [] if is_sure else [f"the encoding is a guess, {name}, which --encoding overrules"]


def _is_utf8(data: bytes) -> bool:
    """Tolerates stray bytes, for which every detector gives up the whole file to another encoding."""
    if b"\0" in data[:4096:2] and b"\0" in data[:8] or data[:4096].count(0) * 20 > len(data[:4096]):
        return False  # UTF-16 or UTF-32, which can also be valid UTF-8
    text = data.decode("utf-8", "ignore")
    stray = len(data) - len(text.encode())
    return len(text) - len(text.encode("ascii", "ignore")) >= stray


def decode(data: bytes, encoding: str | None = None, declared: str | None = None) -> Document:
    """Gives text with no byte-order mark and \\n at the end of each line. `encoding` is the user's, and is strict."""
    TEXT_BYTES.check(len(data))
    name, notes = (encoding, []) if encoding else encoding_of(data, declared)
    try:
        text = data.decode(name, "strict" if encoding else "replace")
    except UnicodeError as error:
        raise undecodable(error) from None
    if lost := text.count("\ufffd"):
        notes.append(f"{lost:,} unreadable character{'s' * (lost > 1)}, shown as \ufffd")
    document = Document(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    document.unread = tuple(notes)
    return document


def undecodable(error: UnicodeError) -> ValueError:
    return ValueError(f"could not be read ({error}). Name its encoding with --encoding.")
