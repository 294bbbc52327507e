"""Implements `read_images`, which opens a picture or a scan for a vision-language model."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from ..document import Document
from ..files import bytes_of, document_in, naming
from ..kinds import PictureError, is_pdf
from .opening import images_in, pillow

_LONGEST_SIDE = 2048  # pixels, which is 175 to the inch on A4


class Pages(tuple[Any, ...]):
    """Holds a file's pages as PIL images. It is a tuple, which `trace` takes as one document.

    Attributes:
        numbers: Each page's number in the file, from 1, unless the file is one picture. A slice keeps them.
        points: For a PDF, the width and height of each page in points, in which its sources' boxes are given.

    Example:
        >>> import pathlib, tempfile
        >>> from PIL import Image
        >>> Image.new("L", (600, 800)).save(path := pathlib.Path(tempfile.mkdtemp(), "scan.pdf"))
        >>> hfa.read_images(path).points
        ((600.0, 800.0),)
    """

    numbers: Sequence[int] = ()
    points: tuple[tuple[float, float], ...] = ()

    def __getitem__(self, index: Any) -> Any:
        if not isinstance(index, slice):
            return super().__getitem__(index)
        return _pages(super().__getitem__(index), self.numbers[index], self.points[index])


def _pages(images: Iterable[Any], numbers: Sequence[int], points: Iterable[tuple[float, float]] = ()) -> Pages:
    pages = Pages(images)
    pages.numbers, pages.points = tuple(numbers), tuple(points)
    return pages


def read_images(path: str | os.PathLike[str]) -> Pages:
    """Read a picture, or each page of a TIFF or a PDF, as a person sees it.

    A photograph is turned as its EXIF says, and what is transparent becomes white. Nothing is fetched.

    Args:
        path: A PNG, JPEG, TIFF, WebP, BMP, GIF or PDF file, with up to 50 pages of up to 64 million pixels.

    Returns:
        `Pages`, a tuple of PIL images to pass to `trace`.

    Raises:
        OSError: The file cannot be opened.
        ValueError: The file is damaged, is of another kind, or is over a limit.
        ImportError: It needs ``pip install "hf-attn-scores[documents]"``.

    Example:
        >>> import pathlib, tempfile
        >>> from PIL import Image
        >>> Image.new("RGBA", (640, 480)).save(path := pathlib.Path(tempfile.mkdtemp(), "form.png"))
        >>> [(page.mode, page.size) for page in hfa.read_images(path)]
        [('RGB', (640, 480))]
    """
    with naming(path := Path(path)):
        return _pages_in(bytes_of(path))


def read_text_or_images(path: Path, encoding: str | None, prefers_text: Callable[[], bool]) -> Document | Pages:
    """A file's text, or its pictures if it has none. A scan's stamps count as text only if `prefers_text()`."""
    with naming(path):
        data = bytes_of(path)
        with contextlib.suppress(PictureError):
            document = document_in(data, path.suffix, encoding)
            if not document._is_mostly_scans or prefers_text():
                return document
        return _pages_in(data)


def _pages_in(data: bytes) -> Pages:
    if is_pdf(data):
        return rendered(data)
    images = images_in(io.BytesIO(data))
    return _pages(images, range(1, len(images) + 1) if len(images) > 1 else ())


def rendered(pdf: bytes, numbers: list[int] | None = None, longest_side: int = _LONGEST_SIDE) -> Pages:
    """Draws some pages of a PDF, counted from 0, or all of them."""
    from ..pdf import render_pdf

    found = render_pdf(pdf, numbers, longest_side)
    images = (pillow().frombytes("RGB", each.size, each.pixels) for each in found)
    return _pages(images, [n + 1 for n in numbers or range(len(found))], (each.points for each in found))
