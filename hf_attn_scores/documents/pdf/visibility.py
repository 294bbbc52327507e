"""Tells which glyphs a person sees, by rendering the page with and without them.

One test thus covers white on white, clipping, hidden layers, render modes, and boxes that were painted over text.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pypdfium2.raw as raw

from ..document import Box
from .drawing import Drawing
from .geometry import holds_middle, union
from .glyphs import Glyph

_SCALE, _MOST_PIXELS = 1.5, 8e6
_BATCHES = 8  # the bits of a byte
_FAINTEST_LETTER, _FAINTEST_DOT, _FAINTEST_INK = 8, 2, 60  # of 255
_SMALLEST_FONT = 1.2


def visible(drawing: Drawing, glyphs: Sequence[Glyph]) -> tuple[list[Glyph], bool]:
    """Gives the glyphs that show, and whether some are the hidden text that OCR has laid over a scan."""
    if not glyphs:
        return [], False
    canvas, shown, hidden = _Canvas(drawing), [], []
    batches = canvas.batches(glyphs)
    for handle, _ in drawing.texts.values():
        raw.FPDFPageObj_SetIsActive(handle, False)
    blank = canvas.render()
    # PDFium gives no glyphs for a second copy of a text, so the first, which may be a white shadow, stands for both.
    copies = drawing.texts.keys() - {glyph.owner for glyph in glyphs}
    for batch in batches:
        handles = [drawing.texts[owner][0] for owner in copies | {glyph.owner for glyph in batch}]
        for handle in handles:
            raw.FPDFPageObj_SetIsActive(handle, True)
        pixels = canvas.render()
        change = np.maximum(pixels, blank) - np.minimum(pixels, blank)
        for handle in handles:
            raw.FPDFPageObj_SetIsActive(handle, False)
        for glyph in batch:
            faintest = _FAINTEST_LETTER if glyph.text.isalnum() else _FAINTEST_DOT
            shows = change[canvas.window(glyph.ink)].max(initial=0) >= faintest and glyph.size >= _SMALLEST_FONT
            (shown if shows else hidden).append(glyph)
    scanned = _over_ink(drawing, canvas, blank, hidden) if len(hidden) > len(shown) else []
    return sorted(shown + scanned, key=lambda glyph: glyph.index), bool(scanned)


def _over_ink(drawing: Drawing, canvas: _Canvas, blank: np.ndarray, hidden: list[Glyph]) -> list[Glyph]:
    """Picks the glyphs whose text lies where a picture has marks."""

    def is_inked(box: Box) -> bool:
        if not any(holds_middle(picture, box) for picture in drawing.pictures):
            return False
        pixels = blank[canvas.window(box)]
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

    def render(self) -> np.ndarray:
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
