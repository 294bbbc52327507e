"""Draws filled-in values and typed notes into their page, so that they are read as its other text is."""

from __future__ import annotations

import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from ..document import Box
from .geometry import bounds

_HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_DRAWN = (
    raw.FPDF_ANNOT_WIDGET,
    raw.FPDF_ANNOT_FREETEXT,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_WATERMARK,
    raw.FPDF_ANNOT_SQUARE,  # it may cover text
)
_TICKED = raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON
_PASSWORD, _COMB = 1 << 13, 1 << 24


class Field(NamedTuple):
    """Holds a form field or a typed note. Its box is in the file's coordinates."""

    box: Box
    text: str | None  # None if it is to be read from its look, which has the value as it is formatted
    is_comb: bool = False  # it has a box for each character


@dataclasses.dataclass
class Annotations:
    fields: list[Field] = dataclasses.field(default_factory=list)
    strikes: list[Box] = dataclasses.field(default_factory=list)
    unread: set[str] = dataclasses.field(default_factory=set)


def flatten(page: pdfium.PdfPage) -> Annotations:
    """Moves the annotations that show text into the page's content, in memory. The page must then be loaded again."""
    found = Annotations()
    for number in range(raw.FPDFPage_GetAnnotCount(page)):
        if annotation := raw.FPDFPage_GetAnnot(page, number):
            is_drawn = not raw.FPDFAnnot_GetFlags(annotation) & _HIDDEN and _note(page.formenv, annotation, found)
            raw.FPDFAnnot_SetFlags(annotation, 0 if is_drawn else raw.FPDF_ANNOT_FLAG_HIDDEN)
            raw.FPDFPage_CloseAnnot(annotation)
    box = page.get_bbox()
    page.set_mediabox(*box)  # flattening forgets the boxes that a page inherits
    page.set_cropbox(*box)
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_FAIL:
        found.unread.add("form fields and typed notes")
    return found


def _note(form: Any, annotation: Any, found: Annotations) -> bool:
    """Records what an annotation says, and tells whether its look is to be drawn into the page."""
    kind, rectangle = raw.FPDFAnnot_GetSubtype(annotation), raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rectangle)
    box = rectangle.left, rectangle.bottom, rectangle.right, rectangle.top
    has_look = bool(_string(raw.FPDFAnnot_GetAP, annotation, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL).strip())
    contents = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
    if kind in _DRAWN and raw.FPDFAnnot_HasKey(annotation, b"OC"):  # PDFium does not tell whether its layer is on
        found.unread.add("form fields and notes that are in a layer")
        return False
    if kind == raw.FPDF_ANNOT_WIDGET:
        field = _field(form, annotation, box, has_look)
        found.fields.append(field)
        return field.text is None
    if kind == raw.FPDF_ANNOT_FREETEXT:
        found.fields.append(Field(box, None if has_look else contents))
    elif kind == raw.FPDF_ANNOT_STRIKEOUT:
        found.strikes += _quadrilaterals(annotation) or [box]
    elif kind == raw.FPDF_ANNOT_INK:
        found.unread.add("handwriting")
    elif kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP) and contents:
        found.unread.add("comments that open on a click")
    return kind in _DRAWN and has_look


def _field(form: Any, annotation: Any, box: Box, has_look: bool) -> Field:
    kind = raw.FPDFAnnot_GetFormFieldType(form, annotation) if form else -1
    if kind < 0:  # the file has lost its list of fields, as it does when pages are merged
        if state := _string(raw.FPDFAnnot_GetStringValue, annotation, b"AS"):
            return Field(box, "[ ]" if state == "Off" else "[x]")
        return Field(box, None if has_look else _string(raw.FPDFAnnot_GetStringValue, annotation, b"V"))
    if kind in _TICKED:
        keys = (b"AS", b"V") if kind == raw.FPDF_FORMFIELD_CHECKBOX else (b"AS",)  # some programs set only the value
        is_ticked = any(_string(raw.FPDFAnnot_GetStringValue, annotation, key) not in ("", "Off") for key in keys)
        return Field(box, "[x]" if is_ticked else "[ ]")
    if kind == raw.FPDF_FORMFIELD_LISTBOX:  # its look has every option, and only a colour for the choice
        options = range(raw.FPDFAnnot_GetOptionCount(form, annotation))
        marks = ("[x]" if raw.FPDFAnnot_IsOptionSelected(form, annotation, n) else "[ ]" for n in options)
        labels = (_string(raw.FPDFAnnot_GetOptionLabel, form, annotation, n) for n in options)
        return Field(box, " ".join(f"{mark} {label}" for mark, label in zip(marks, labels)))
    flags = raw.FPDFAnnot_GetFormFieldFlags(form, annotation) if kind == raw.FPDF_FORMFIELD_TEXTFIELD else 0
    if has_look or flags & _PASSWORD:
        return Field(box, None, bool(flags & _COMB))
    return Field(box, _string(raw.FPDFAnnot_GetFormFieldValue, form, annotation))


def _quadrilaterals(annotation: Any) -> list[Box]:
    boxes, corners = [], raw.FS_QUADPOINTSF()
    for number in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        raw.FPDFAnnot_GetAttachmentPoints(annotation, number, corners)
        boxes.append(bounds((getattr(corners, f"x{n}"), getattr(corners, f"y{n}")) for n in "1234"))
    return boxes


def _string(get: Callable[..., int], *arguments: Any) -> str:
    length = get(*arguments, None, 0)
    buffer = (ctypes.c_ushort * (length // 2))()
    get(*arguments, buffer, length)
    return bytes(buffer)[:-2].decode("utf-16-le", "replace")
