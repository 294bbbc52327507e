"""Implements `read_document`, which hands a file to the reader of its kind."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from .decoding import decode
from .document import Document
from .kinds import Kind, kind_of
from .limits import DEPTH, FILE_BYTES


def read_document(path: str | os.PathLike[str], encoding: str | None = None) -> Document:
    """Read the text that a person sees in a PDF, a Word (.docx) file, a web page or a text file.

    Hidden text is left out and no number changes: a superscript reads 10³, struck text reads ``~~40~~``, and each row
    of a table is whole. Nothing is fetched and nothing is printed.

    Args:
        path: The file. Its content tells its kind, and its name only where the content does not.
        encoding: The encoding of a text file or a web page, such as ``"cp1251"``. By default it is detected.

    Returns:
        A `Document`, which is a string to pass to `trace`. Its ``unread`` lists what the text lacks, such as pictures.

    Raises:
        OSError: The file cannot be opened.
        ValueError: The file has no text, is damaged, is of another kind, is over a limit on size or nesting, or is
            not in `encoding`.
        LookupError: `encoding` is not the name of an encoding.
        ImportError: This kind of file needs ``pip install "hf-attn-scores[documents]"``.

    Example:
        >>> import pathlib, tempfile
        >>> path = pathlib.Path(tempfile.mkdtemp(), "rent.html")
        >>> _ = path.write_text("<p>Rent is <del>940</del><ins>990</ins> for 25 m<sup>2</sup>.<p hidden>Draft")
        >>> hfa.read_document(path)
        'Rent is ~~940~~ 990 for 25 m².'
    """
    with naming(path := Path(path)):
        return document_in(bytes_of(path), path.suffix, encoding)


def bytes_of(path: Path) -> bytes:
    with path.open("rb") as file:
        FILE_BYTES.check(size := os.fstat(file.fileno()).st_size)
        data = file.read(size or FILE_BYTES.most + 1)  # a pipe has no size
    FILE_BYTES.check(len(data))
    return data


def document_in(data: bytes, suffix: str, encoding: str | None) -> Document:
    document = _read(kind_of(data, suffix.lower()), data, encoding)
    if not document or document.isspace():
        unread = f" Not read: {'; '.join(document.unread)}." if document.unread else ""
        raise ValueError(f"has no text in it.{unread}")
    return document


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Puts the file's name at the start of a reader's error, and says what to install if a library is missing."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path} {error}") from None
    except RecursionError:
        raise ValueError(f"{path} {DEPTH.refusal()}") from None
    except MemoryError:
        raise MemoryError(f"{path} needs more memory than is free. Save the part that you need on its own.") from None
    except ModuleNotFoundError as error:
        raise ImportError(f'{path} needs {error.name}: pip install "hf-attn-scores[documents]".') from None


def _read(kind: Kind, data: bytes, encoding: str | None) -> Document:
    if kind == "pdf":
        from .pdf import read_pdf

        return read_pdf(data)
    if kind == "word":
        from .word import read_word

        return read_word(data)
    if kind == "html":
        from .html import read_html

        return read_html(data, encoding)
    return decode(data, encoding)
