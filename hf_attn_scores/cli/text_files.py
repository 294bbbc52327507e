"""Reads a user's document as text: a text file in any encoding, a PDF, a Word file or a web page."""

from __future__ import annotations

import importlib
import io
import re
import sys
import zipfile
from pathlib import Path
from typing import Any

import chardet

from ..terminal import printable

SAMPLE_BYTES = 1 << 18  # of an older encoding, these take chardet a few seconds
_INLINE_TAGS = ["a", "b", "strong", "i", "em", "code", "img", "s", "del", "kbd", "samp"]


def encoding_of(path: Path, data: bytes) -> str:
    """Names the encoding of a file that begins with `data`."""
    name = chardet.detect(data, max_bytes=len(data) or 1)["encoding"]
    if name is None:
        raise ValueError(f"{path} is not text, a PDF, a .docx file or HTML. If it is text, name its --encoding.")
    if not name.lower().startswith(("utf", "ascii")):  # a few accents in a short text fit several encodings
        print(f"Reading {printable(str(path))} as {name}. --encoding overrules that.", file=sys.stderr)
    return "utf-8" if name == "ascii" else name  # what follows the sample may not be ASCII


def undecodable(path: Path, error: UnicodeError) -> ValueError:
    return ValueError(f"{path} could not be read ({error}). Name its encoding with --encoding.")


def read_text(path: Path, encoding: str | None = None) -> str:
    """Returns a file's text, with no byte-order mark and \\n at the end of each line. A PDF's pages end in \\f."""
    data, suffix = path.read_bytes(), path.suffix.lower()
    if data.startswith(b"%PDF-") or suffix == ".pdf":
        return _from_pdf(path, data)
    if suffix == ".docx":
        text = _from_html(_docx_as_html(path, data))
    else:
        try:
            text = data.decode(encoding or encoding_of(path, data[:SAMPLE_BYTES])).removeprefix("\ufeff")
        except UnicodeError as error:
            raise undecodable(path, error) from None
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        text = _from_html(text) if suffix in (".html", ".htm", ".xhtml") else text
    if not text or text.isspace():
        raise ValueError(f"{path} has no text in it.")
    return text


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ImportError(f'This kind of file needs {name}: pip install "hf-attn-scores[documents]".') from None


def _from_pdf(path: Path, data: bytes) -> str:
    pdfium = _library("pypdfium2")
    try:
        pages = [page.get_textpage().get_text_bounded() for page in pdfium.PdfDocument(data)]
    except pdfium.PdfiumError as error:
        raise ValueError(f"{path} could not be read as a PDF: {error} Save it again, with no password.") from None
    if not any(page.strip() for page in pages):
        raise ValueError(f"{path} has no text in it, so it is probably a scan. Run OCR on it first, such as ocrmypdf.")
    # PDFium marks a hyphen at the end of a line, whose word it has joined.
    return "".join(re.sub("[\x02\ufffe\f]", "", page).replace("\r\n", "\n") + "\n\f" for page in pages)


def _docx_as_html(path: Path, data: bytes) -> str:
    try:
        return _library("mammoth").convert_to_html(io.BytesIO(data), convert_image=lambda image: []).value
    except (zipfile.BadZipFile, KeyError, OSError) as error:
        raise ValueError(
            f"{path} could not be read as a Word file ({error}). Save it as .docx, with no password."
        ) from None


def _from_html(markup: str) -> str:
    """Gives Markdown, in which a paragraph, a heading, a row and an item each stay apart."""
    plain = dict.fromkeys(("escape_asterisks", "escape_underscores", "escape_misc"), False)
    options = {"strip": _INLINE_TAGS, "heading_style": "atx", "bullets": "-", "table_infer_header": True, **plain}
    _library("lxml")  # Python's own parser does not close an <li> or a <p> as a browser does
    return _library("markdownify").markdownify(markup, bs4_options="lxml", **options).strip()
