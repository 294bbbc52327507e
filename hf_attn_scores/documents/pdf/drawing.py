"""Lists what a page draws: its text objects, its pictures and its rules, in points from the top left."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterator
from typing import Any

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from ..document import Box
from .geometry import Rule, Rules, bounds, merged, turned

_THICKEST_RULE, _SHORTEST_RULE = 2.5, 3.0
_SHORTEST_SIDE = 20.0  # of a shape with curves. The bar of an outlined e is not a rule
_FEWEST_CURVES_IN_A_DRAWING = 60  # a rounded box has 12 points on curves


def address(handle: Any) -> int:
    return ctypes.addressof(handle.contents) if handle else 0


class Drawing:
    """Holds a page's objects. Those from number `first_annotation` on are the looks of annotations."""

    def __init__(self, page: pdfium.PdfPage, first_annotation: int) -> None:
        self.page = page
        left, bottom, right, top = page.get_bbox()
        self.to_display = pdfium.PdfMatrix(
            *{
                0: (1, 0, 0, -1, -left, top),
                90: (0, 1, 1, 0, -bottom, -left),
                180: (-1, 0, 0, 1, right, -bottom),
                270: (0, -1, -1, 0, top, right),
            }[page.get_rotation()]
        )
        self.texts: dict[int, tuple[Any, Box]] = {}  # by address
        self.annotation_texts: set[int] = set()
        self.pictures: list[Box] = []
        self.strokes: list[Box] = []
        self._curves = 0
        for number in range(raw.FPDFPage_CountObjects(page)):
            self._add(raw.FPDFPage_GetObject(page, number), self.to_display, number >= first_annotation)

    @property
    def has_curves(self) -> bool:
        """Whether there is a chart, a logo, or text that was turned into outlines."""
        return self._curves >= _FEWEST_CURVES_IN_A_DRAWING

    def displayed(self, box: Box) -> Box:
        """Converts a rectangle from the file's coordinates."""
        a, b, c, d, e, f = self.to_display.get()
        x0, y0 = a * box[0] + c * box[1] + e, b * box[0] + d * box[1] + f
        x1, y1 = a * box[2] + c * box[3] + e, b * box[2] + d * box[3] + f
        return min(x0, x1), min(y0, y1), max(x0, x1), max(y0, y1)

    def show_only(self, owners: set[int]) -> None:
        """Hides from PDFium's renderings and text every text object but these."""
        for owner, (handle, _) in self.texts.items():
            raw.FPDFPageObj_SetIsActive(handle, owner in owners)

    def rules(self, angle: int) -> Rules:
        """Gives the rules as text at `angle` meets them, with the pieces of each joined."""
        boxes = [turned(box, angle) for box in self.strokes] if angle % 90 == 0 else []
        level = [Rule((y0 + y1) / 2, x0, x1) for x0, y0, x1, y1 in boxes if x1 - x0 > y1 - y0]
        upright = [Rule((x0 + x1) / 2, y0, y1) for x0, y0, x1, y1 in boxes if x1 - x0 <= y1 - y0]
        return Rules(_joined(level), _joined(upright))

    def _add(self, handle: Any, outer: pdfium.PdfMatrix, is_annotation: bool) -> None:
        kind = raw.FPDFPageObj_GetType(handle)
        if kind == raw.FPDF_PAGEOBJ_FORM:  # PDFium itself bounds how deep these nest
            inner = _matrix(handle).multiply(outer)
            for number in range(raw.FPDFFormObj_CountObjects(handle)):
                self._add(raw.FPDFFormObj_GetObject(handle, number), inner, is_annotation)
        elif kind == raw.FPDF_PAGEOBJ_TEXT:
            self.texts[address(handle)] = handle, _bounds(handle, outer)
            if is_annotation:
                self.annotation_texts.add(address(handle))
        elif kind == raw.FPDF_PAGEOBJ_IMAGE:
            self.pictures.append(box := _bounds(handle, outer))
            self._add_stroke(box)  # TeX's dvips draws a rule as a picture
        elif kind == raw.FPDF_PAGEOBJ_PATH and not is_annotation:
            self._add_path(handle, _matrix(handle).multiply(outer))

    def _add_path(self, handle: Any, matrix: pdfium.PdfMatrix) -> None:
        fill, stroke = ctypes.c_int(), ctypes.c_int()
        raw.FPDFPath_GetDrawMode(handle, fill, stroke)
        is_stroked = stroke.value and _is_inked(raw.FPDFPageObj_GetStrokeColor, handle)
        if not is_stroked and not (fill.value and _is_inked(raw.FPDFPageObj_GetFillColor, handle)):
            return
        curves, outlines = self._curves, list(self._outlines(handle, matrix))
        shortest = _SHORTEST_RULE if self._curves == curves else _SHORTEST_SIDE
        for outline in outlines:
            for points in itertools.pairwise(outline) if is_stroked else [outline]:
                self._add_stroke(bounds(points), shortest)

    def _outlines(self, handle: Any, matrix: pdfium.PdfMatrix) -> Iterator[list[tuple[float, float]]]:
        """Gives each stretch of a path that is made of straight lines."""
        points: list[tuple[float, float]] = []
        x, y = ctypes.c_float(), ctypes.c_float()
        for number in range(raw.FPDFPath_CountSegments(handle)):
            segment = raw.FPDFPath_GetPathSegment(handle, number)
            raw.FPDFPathSegment_GetPoint(segment, x, y)
            if (kind := raw.FPDFPathSegment_GetType(segment)) != raw.FPDF_SEGMENT_LINETO:
                self._curves += kind == raw.FPDF_SEGMENT_BEZIERTO
                if len(points) > 1:
                    yield points
                points = []
            points.append(matrix.on_point(x.value, y.value))
        if len(points) > 1:
            yield points

    def _add_stroke(self, box: Box, shortest: float = _SHORTEST_RULE) -> None:
        thickness, length = sorted((box[2] - box[0], box[3] - box[1]))
        if thickness <= _THICKEST_RULE and length >= max(shortest, 3 * thickness):
            self.strokes.append(box)


def _matrix(handle: Any) -> pdfium.PdfMatrix:
    raw.FPDFPageObj_GetMatrix(handle, matrix := raw.FS_MATRIX())
    return pdfium.PdfMatrix.from_raw(matrix)


def _bounds(handle: Any, matrix: pdfium.PdfMatrix) -> Box:
    sides = [ctypes.c_float() for _ in range(4)]
    raw.FPDFPageObj_GetBounds(handle, *sides)
    return matrix.on_rect(*(side.value for side in sides))


def _is_inked(get_colour: Any, handle: Any) -> bool:
    *channels, alpha = colour = [ctypes.c_uint() for _ in range(4)]
    return not get_colour(handle, *colour) or (alpha.value > 0 and min(each.value for each in channels) < 250)


def _joined(rules: list[Rule]) -> list[Rule]:
    groups: list[list[Rule]] = []
    for rule in sorted(rules):
        if groups and rule.place - groups[-1][0].place <= 1:
            groups[-1].append(rule)
        else:
            groups.append([rule])
    return [Rule(group[0].place, *span) for group in groups for span in merged((rule[1:] for rule in group), 1.5)]
