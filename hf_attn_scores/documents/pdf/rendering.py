"""Draws a PDF's pages as a viewer shows them, with their form fields and annotations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import pypdfium2 as pdfium

from ..limits import FILE_PICTURES
from .pages import RefusalError, check, opened


class Rendering(NamedTuple):
    pixels: bytes  # RGB
    size: tuple[int, int]
    points: tuple[float, float]


def render_pages(
    data: bytes, numbers: list[int] | None, longest_side: int, on_page: Callable[[], object]
) -> list[Rendering]:
    """Draws the pages with these `numbers`, from 0, or all. It calls `on_page` as a sign of life."""
    found = []
    with opened(data) as pdf:
        numbers = list(range(len(pdf))) if numbers is None else numbers
        check(len(numbers), FILE_PICTURES)
        for number in numbers:
            try:
                with contextlib.closing(pdf[number]) as page:
                    points = page.get_size()
                    image = page.render(longest_side / max(points)).to_pil().convert("RGB")
            except pdfium.PdfiumError:
                raise RefusalError(
                    f"could not be read as a PDF: page {number + 1} is damaged. Save it again."
                ) from None
            found.append(Rendering(image.tobytes(), image.size, points))
            on_page()
    return found
