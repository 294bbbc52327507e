"""Turns bytes into text. This is the only place that chooses an encoding."""

from __future__ import annotations

from .document import Document
from .limits import TEXT_BYTES


def decode(data: bytes, encoding: str | None = None, is_html: bool = False) -> Document:
    """Gives text with no byte-order mark and \\n at the end of each line. `encoding` is the user's."""
    TEXT_BYTES.check(len(data))
    name, notes = (encoding, []) if encoding else encoding_of(data, is_html)
    try:
        text = data.decode(name)
    except UnicodeError as error:
        raise undecodable(error) from None
    document = Document(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    document.unread = tuple(notes)
    return document


def encoding_of(data: bytes, is_html: bool = False) -> tuple[str, list[str]]:
    """Names the encoding of some bytes, with a note if the name is a guess."""
    from bs4 import UnicodeDammit

    # Pages that say ISO-8859-1 mean Windows-1252, which has the euro sign and the curly quotes.
    found = UnicodeDammit(data, user_encodings=["utf-8"], is_html=is_html, exclude_encodings=["iso-8859-1"])
    name, text = found.original_encoding or "", found.unicode_markup or ""
    if not name or text.count("\0") * 300 > len(text) or "\x1b$B" in text:
        raise ValueError("is not text, a PDF, a .docx file or HTML. If it is text, name its --encoding.")
    if name.startswith("utf") or name == found.declared_html_encoding:
        return name, []
    _refuse_damaged_utf8(data)
    return name, [f"any character that {name} gets wrong (it is a guess; --encoding overrules it)"]


def _refuse_damaged_utf8(data: bytes) -> None:
    """One stray byte makes the whole of a file pass for another encoding, in which all its accents are garbled."""
    text = data.decode("utf-8", "replace")
    damaged = text.count("\ufffd")
    if len(text) - len(text.encode("ascii", "ignore")) >= 3 * damaged:
        line = text.count("\n", 0, text.find("\ufffd")) + 1
        raise ValueError(f"is UTF-8 with a damaged byte in line {line}. Mend that, or name another --encoding.")


def undecodable(error: UnicodeError) -> ValueError:
    return ValueError(f"could not be read ({error}). Name its encoding with --encoding.")
