"""Tells which glyphs a person sees, by rendering the page with and without them.

One test thus covers white on white, clipping, hidden layers, render modes, and boxes that were painted over text.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..document import Box
from .drawing import Drawing
from .geometry import holds_middle, union
from .glyphs import Glyph, glyphs_of

_SCALE, _MOST_PIXELS = 1.5, 8e6
_BATCHES = 8  # the bits of a byte
_FAINTEST_LETTER, _FAINTEST_DOT, _FAINTEST_INK = 8, 2, 60  # of 255
_SMALLEST_FONT = 1.2


class Sight(NamedTuple):
    shown: list[Glyph]
    hidden: list[Glyph]
    is_scan: bool = False  # `shown` has the hidden text that OCR has laid over a picture


def sight_of(drawing: Drawing, glyphs: list[Glyph]) -> Sight:
    """Sorts a page's glyphs by whether they show."""
    if not glyphs:
        return Sight([], [])
    canvas = _Canvas(drawing)
    shown, hidden = _sorted_out(canvas, glyphs, {glyph.owner for glyph in glyphs})
    if len(hidden) > len(shown) and (scanned := _over_ink(canvas, hidden)):
        return Sight(sorted(shown + scanned, key=lambda glyph: glyph.index), [], True)
    if restored := _restored(drawing, glyphs, hidden):
        owners = {glyph.owner for glyph in restored}
        more, _ = _sorted_out(canvas, restored, owners | {glyph.owner for glyph in glyphs})
        shown = [glyph for glyph in shown if glyph.owner not in owners] + more
    return Sight(sorted(shown, key=lambda glyph: glyph.index), hidden)


def _sorted_out(canvas: _Canvas, glyphs: list[Glyph], owners: set[int]) -> tuple[list[Glyph], list[Glyph]]:
    shown: list[Glyph] = []
    hidden: list[Glyph] = []
    # PDFium gives no glyphs for a second copy of a text, so the first, which may be a white shadow, stands for both.
    copies = canvas.drawing.texts.keys() - owners
    for batch in canvas.batches(glyphs):
        pixels = canvas.render(copies | {glyph.owner for glyph in batch})
        change = np.maximum(pixels, canvas.blank) - np.minimum(pixels, canvas.blank)
        for glyph in batch:
            faintest = _FAINTEST_LETTER if glyph.text.isalnum() else _FAINTEST_DOT
            shows = change[canvas.window(glyph.ink)].max(initial=0) >= faintest and glyph.size >= _SMALLEST_FONT
            (shown if shows else hidden).append(glyph)
    return shown, hidden


def _restored(drawing: Drawing, glyphs: list[Glyph], hidden: list[Glyph]) -> list[Glyph]:
    """Reads again the texts that lie over hidden ones. Of 990 over a whited-out 940, PDFium gives only one 9."""
    if not hidden:
        return []
    drawing.show_only(drawing.texts.keys() - {glyph.owner for glyph in hidden})
    again = glyphs_of(drawing, drawing.page.get_textpage())
    gains = Counter(glyph.owner for glyph in again) - Counter(glyph.owner for glyph in glyphs)
    restored = [glyph for glyph in again if glyph.owner in gains]
    for glyph in restored:
        glyph.index, glyph.order = glyph.index + glyphs[-1].index + 1, glyph.order + glyphs[-1].order + 2
    return restored


def _over_ink(canvas: _Canvas, hidden: list[Glyph]) -> list[Glyph]:
    """Picks the glyphs whose text lies where a picture has marks."""

    def is_inked(box: Box) -> bool:
        if not any(holds_middle(picture, box) for picture in canvas.drawing.pictures):
            return False
        pixels = canvas.blank[canvas.window(box)]
        return bool(pixels.size and np.ptp(pixels, axis=(0, 1)).max() >= _FAINTEST_INK)

    boxes: dict[int, list[Box]] = {}
    for glyph in hidden:
        boxes.setdefault(glyph.owner, []).append(glyph.box)
    inked = {owner for owner, own in boxes.items() if is_inked(union(own))}
    return [glyph for glyph in hidden if glyph.owner in inked]


class _Canvas:
    def __init__(self, drawing: Drawing) -> None:
        self.drawing = drawing
        width, height = drawing.page.get_size()
        self.scale = min(_SCALE, math.sqrt(_MOST_PIXELS / (width * height)))
        self.shape = math.ceil(height * self.scale), math.ceil(width * self.scale)
        self.down, self.across = self.shape[0] / height, self.shape[1] / width

        self.blank = self.render(set())

    def render(self, owners: set[int]) -> np.ndarray:
        self.drawing.show_only(owners)
        return self.drawing.page.render(self.scale, may_draw_forms=False, draw_annots=False).to_numpy().copy()

    def window(self, box: Box) -> tuple[slice, slice]:
        top, bottom, left, right = box[1] * self.down, box[3] * self.down, box[0] * self.across, box[2] * self.across
        return slice(max(int(top), 0), max(int(bottom + 1), 0)), slice(max(int(left), 0), max(int(right + 1), 0))

    def batches(self, glyphs: Sequence[Glyph]) -> list[list[Glyph]]:
        """Deals out the text objects so that none in a batch touch, lest one's ink be credited to another."""
        taken, numbers = np.zeros(self.shape, np.uint8), dict[int, int]()
        batches: dict[int, list[Glyph]] = {}
        for glyph in glyphs:
            if glyph.owner not in numbers:
                area = taken[self.window(self.drawing.texts[glyph.owner][1])]
                used = int(np.bitwise_or.reduce(area, axis=None))
                numbers[glyph.owner] = next((n for n in range(_BATCHES) if not used >> n & 1), _BATCHES - 1)
                area |= 1 << numbers[glyph.owner]
            batches.setdefault(numbers[glyph.owner], []).append(glyph)
        return list(batches.values())
