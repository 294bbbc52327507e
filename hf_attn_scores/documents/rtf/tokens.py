"""Cuts RTF into braces, control words and text, and decodes the text by its font's code page."""

from __future__ import annotations

import codecs
import re
import struct
from collections.abc import Iterator

from ..limits import RTF_BLOCKS, RTF_CODES

Token = tuple[str, int | None, bytes]  # a control word and its number, or "" and text

_TOKEN = re.compile(
    rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|((?:[^\\{}]+|\\'[0-9a-fA-F]{2}|\\[\\{}]){1,4096})|\\(.)|([{}])", re.S
)
_BLOCK_END = re.compile(rb"\\(?:(?:par|sect|(?:nest)?(?:cell|row))(?![a-z])|[\r\n])")
_NOTE = re.compile(rb".{0,300}?\\footnote\s?(\\ftnalt)?", re.S)
_ESCAPE = re.compile(rb"\\'(..)|\\(.)|[\r\n]+")
CODE_PAGES = {
    **{77: 10000, 128: 932, 129: 949, 130: 1361, 134: 936, 136: 950, 161: 1253, 162: 1254},
    **{163: 1258, 177: 1255, 178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250},
}  # by a font's \fcharset


def tokens_of(data: bytes) -> Iterator[Token]:
    """Gives braces and control symbols as words too. The mark of an endnote has the number 1."""
    RTF_CODES.check(data.count(b"\\") + data.count(b"{"))
    RTF_BLOCKS.check(len(_BLOCK_END.findall(data)))
    data = _with_utf8_escaped(data)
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
        elif word == b"chftn":  # only the note that follows its mark says which kind it is
            note = _NOTE.match(data, position)
            yield "chftn", int(bool(note and note[1])), b""
        else:
            yield (word or symbol or brace).decode("latin-1"), int(digits) if digits else None, b""
    yield "", None, bytes(text)


def _with_utf8_escaped(data: bytes) -> bytes:
    """Scripts that fill in a template write bare UTF-8, whatever code page the file states."""
    if data.isascii() or len((text := data.decode("utf-8", "ignore")).encode()) < len(data):
        return data
    RTF_CODES.check(len(text) - len(text.encode("ascii", "ignore")))

    def escaped(run: re.Match[str]) -> str:
        units = struct.iter_unpack("<h", run[0].encode("utf-16-le"))
        return "{\\uc0" + "".join(f"\\u{unit}" for (unit,) in units) + "}"

    return re.sub("[^\0-\x7f]+", escaped, text).encode()


def decoded(text: bytes, code_page: int) -> str:
    try:
        codec = codecs.lookup({10000: "mac-roman", 65001: "utf-8"}.get(code_page, f"cp{code_page}"))
    except LookupError:
        raise ValueError(f"is RTF in code page {code_page}, which Python lacks. Save it as .docx or PDF.") from None
    return text.decode(codec.name, "replace")
