"""Cuts RTF into braces, control words and text, and decodes the text by its font's code page."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator

from ..limits import RTF_CODES

Token = tuple[str, int | None, bytes]  # a control word and its number, or "" and text

_TOKEN = re.compile(
    rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|((?:[^\\{}]+|\\'[0-9a-fA-F]{2}|\\[\\{}]){1,4096})|\\(.)|([{}])", re.S
)
_ESCAPE = re.compile(rb"\\'(..)|\\(.)|[\r\n]+")
CODE_PAGES = {
    **{77: 10000, 128: 932, 129: 949, 130: 1361, 134: 936, 136: 950, 161: 1253, 162: 1254},
    **{163: 1258, 177: 1255, 178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250},
}  # by a font's \fcharset


def tokens_of(data: bytes) -> Iterator[Token]:
    """Gives a brace as "{" or "}", and a control symbol such as \\~ as a word."""
    RTF_CODES.check(data.count(b"\\") + data.count(b"{"))
    position, text = data.index(b"{"), bytearray()
    while match := _TOKEN.match(data, position):
        word, digits, run, symbol, brace = match.groups()
        position = match.end()
        if run:
            text += _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]) if escape[1] else escape[2] or b"", run)
            continue
        if text:
            yield "", None, bytes(text)
            text.clear()
        if word == b"bin":
            position += max(int(digits or 0), 0)
        else:
            yield (word or symbol or brace).decode("latin-1"), int(digits) if digits else None, b""
    yield "", None, bytes(text)


def decoded(text: bytes, code_page: int) -> str:
    try:
        codec = codecs.lookup({10000: "mac-roman", 65001: "utf-8"}.get(code_page, f"cp{code_page}"))
    except LookupError:
        raise ValueError(f"is RTF in code page {code_page}, which Python lacks. Save it as .docx or PDF.") from None
    return text.decode(codec.name, "replace")
