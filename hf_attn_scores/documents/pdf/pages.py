"""Reads a PDF page by page, within limits, and notes what the text lacks."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from ..document import Document, Part, document_of
from .annotations import Annotations, flatten
from .drawing import Drawing
from .geometry import flat, holds_middle, merged
from .glyphs import UNKNOWN, Glyph, glyphs_of
from .layout import passages_of
from .phrases import phrases_of
from .runs import runs_of, value_of
from .visibility import visible
from .wording import WORD, Passage, part_of

MOST_PAGES, MOST_CHARACTERS, MOST_CHARACTERS_A_PAGE = 2_000, 5_000_000, 100_000
_SMALLEST_PICTURE = 8  # in points. Smaller ones are bullets and rules
_MOST_RANGES_IN_A_NOTE = 8


class RefusalError(ValueError):
    """Says why a file is not read, in words that follow its name."""


def read_pages(data: bytes, on_page: Callable[[], object] = lambda: None) -> Document:
    """Reads a PDF in this process, and calls `on_page` as a sign of life."""
    pages: list[list[Passage]] = []
    notes: dict[str, list[int]] = collections.defaultdict(list)
    try:
        with pdfium.PdfDocument(data) as pdf:
            _check(len(pdf), MOST_PAGES, "pages")
            if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise RefusalError("is an XFA form, which only Adobe's programs show. Print it to a new PDF there.")
            pdf.init_forms()
            characters = 0
            for number in range(len(pdf)):
                passages, unread, count = _read_page(pdf, number)
                _check(characters := characters + count, MOST_CHARACTERS, "characters")
                pages.append(passages)
                for note in sorted(unread):
                    notes[note].append(number + 1)
                on_page()
    except pdfium.PdfiumError as error:
        raise RefusalError(f"could not be read as a PDF: {error} Save it again, with no password.") from None
    texts = [each.text for page in pages for passage in page for cell in passage.cells for each in flat(cell)]
    if not any(text.strip(f"{UNKNOWN} ") for text in texts):
        cause = (
            "has fonts that do not say which letters they draw"
            if texts
            else "has no text in it, so it is probably a scan"
        )
        raise RefusalError(f"{cause}. Run OCR on it first, such as ocrmypdf.")
    vocabulary = {word for text in texts for word in WORD.findall(text.lower())}
    parts = []
    for page in pages:
        own = [part_of(passage, vocabulary) for passage in page] or [Part("")]
        for number, (passage, following) in enumerate(itertools.pairwise(page)):
            if passage.is_whole and following.is_whole and len(passage.cells) == len(following.cells):
                own[number] = own[number]._replace(ending="\n")
        parts += [*own[:-1], own[-1]._replace(ending="\n\f" if page else "\f")]
        on_page()
    return document_of(parts, (f"{note} ({_page_list(numbers)})" for note, numbers in notes.items()))


def _check(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise RefusalError(f"has more than {limit:,} {what}, which is the limit. Split it, and give the part you need.")


def _read_page(pdf: pdfium.PdfDocument, number: int) -> tuple[list[Passage], set[str], int]:
    """Gives a page's passages, notes on what they lack, and its count of characters."""
    page, annotations = pdf[number], Annotations()
    own_objects = raw.FPDFPage_CountObjects(page)
    if raw.FPDFPage_GetAnnotCount(page):
        annotations = flatten(page)
        page.close()
        page = pdf[number]
    with contextlib.closing(page):
        text_page = page.get_textpage()
        _check(count := text_page.count_chars(), MOST_CHARACTERS_A_PAGE, "characters on one page")
        drawing = Drawing(page, own_objects)
        glyphs, is_scan = visible(drawing, glyphs_of(drawing, text_page))
        passages = _passages(drawing, glyphs, annotations)
        width, height = page.get_size()
    has_pictures = any(
        min(min(right, width) - max(left, 0), min(bottom, height) - max(top, 0)) >= _SMALLEST_PICTURE
        for left, top, right, bottom in drawing.pictures
    )
    notes = {
        "The text of a scan is as its OCR read it, and may differ from the picture": is_scan,
        "Pictures were not read": has_pictures and not is_scan,
        "Drawings were not read": drawing.has_curves,
        "No text was found": not passages,
        f"Some glyphs name no letter, and are guessed or shown as {UNKNOWN}": any(
            glyph.is_unknown or UNKNOWN in glyph.text for glyph in glyphs
        ),
        "Equations have lost their layout": any(glyph.is_math for glyph in glyphs),
    }
    return passages, annotations.unread | {note for note, applies in notes.items() if applies}, count


def _passages(drawing: Drawing, glyphs: list[Glyph], annotations: Annotations) -> list[Passage]:
    """Reads the text of each direction by itself, the commonest first."""
    fields = [field._replace(box=drawing.displayed(field.box)) for field in annotations.fields]
    typed: dict[int, list[Glyph]] = collections.defaultdict(list)
    printed: dict[int, list[Glyph]] = collections.defaultdict(list)
    for glyph in glyphs:
        candidates = enumerate(fields) if glyph.owner in drawing.annotation_texts else ()
        number = next((n for n, field in candidates if field.text is None and holds_middle(field.box, glyph.ink)), None)
        (printed[glyph.angle] if number is None else typed[number]).append(glyph)
    strikes, passages = [drawing.displayed(box) for box in annotations.strikes], []
    angles = sorted(printed, key=lambda angle: -len(printed[angle])) or [0]
    for angle in angles:
        rules = drawing.rules(angle)
        runs = runs_of(printed[angle], rules.level, strikes)
        if angle == angles[0]:
            runs += [run for n, field in enumerate(fields) if (run := value_of(field, typed[n], runs, angle))]
        passages += passages_of(phrases_of(runs, rules.upright), rules)
    return passages


def _page_list(numbers: list[int]) -> str:
    ranges = [f"{a}" if a == b else f"{a}-{b}" for a, b in merged(((n, n) for n in numbers), 1)]
    more = f" and others, {len(numbers)} in all" if len(ranges) > _MOST_RANGES_IN_A_NOTE else ""
    return f"page{'s' * (len(numbers) > 1)} {', '.join(ranges[:_MOST_RANGES_IN_A_NOTE])}{more}"
