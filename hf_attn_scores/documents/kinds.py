"""Tells what kind of file some bytes are, and says how to convert a kind that has no reader."""

from __future__ import annotations

import re
from typing import Literal

Kind = Literal["text", "html", "word", "pdf"]

_PAGE_START = re.compile(
    rb"\s*(?:(?:<\?xml[^>]*>|<!--(?:(?!-->).)*-->)\s*)*<(?:!doctype\s+html|html|head|body|meta|title)[\s>]", re.I | re.S
)
_FRAGMENT_START = re.compile(rb"\s*<(?:p|div|table|h[1-6]|[uo]l|article|section|main|span|style|script)[\s>]", re.I)
_PICTURE_START = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II[*+]\0|MM\0[*+]|RIFF....WEBP|BM....\0\0\0\0", re.S)
_SIGNATURES = {
    rb"\xd0\xcf\x11\xe0": "is an old Office file (.doc, .xls, .ppt) or has a password. "
    "Save it as .docx, PDF or CSV, with no password.",
    rb"\0\0\0.ftyp(?:hei|avi|mif)": "is a HEIC or AVIF picture. Save it as PNG or JPEG.",
    rb"(?:\xef\xbb\xbf)?\s*\{\\rtf": "is an RTF file. Save it as .docx or PDF.",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": "is compressed. Unpack it first.",
    rb"PK\x03\x04.{26}mimetypeapplication/vnd\.oasis": "is an OpenDocument file. Save it as .docx, PDF or CSV.",
    rb"PK\x03\x04.{26}mimetypeapplication/epub": "is an EPUB book. Convert it to .docx, PDF or HTML.",
    rb"From: <Saved by|MIME-Version: 1\.0\s+Content-Type: multipart/related": "is a web archive (.mhtml). "
    "Save the page as HTML or PDF.",
}


class PictureError(ValueError):
    """Says that a file can be seen, but has no text to read."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}. Trace it with a vision-language model (in Python, `read_images`), or run OCR on it first."
        )


def is_pdf(data: bytes) -> bool:
    return b"%PDF-" in data[:1024] and not _PICTURE_START.match(data)


def kind_of(data: bytes, suffix: str) -> Kind:
    """Goes by the first bytes, and by the name's `suffix` only where they leave it open."""
    if not data:
        raise ValueError("is empty, so it has no text in it.")
    if _PICTURE_START.match(data):
        raise PictureError("is a picture, so it is not text")
    for signature, refusal in _SIGNATURES.items():
        if re.match(signature, data, re.S):
            raise ValueError(refusal)
    start = data[:4096].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xfe\xff \t\r\n")  # so that UTF-16 matches too
    if start.startswith(b"%PDF-"):
        return "pdf"
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "word"  # whose reader names any other kind of zip file
    if suffix in (".html", ".htm", ".xhtml") or _PAGE_START.match(start):
        return "html"
    if _FRAGMENT_START.match(start) and suffix not in (".txt", ".md", ".markdown", ".xml"):
        return "html"
    return "pdf" if suffix == ".pdf" else "word" if suffix == ".docx" else "text"
