"""Reads a PDF page by page, within limits, and notes what the text lacks."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from ..document import Document, Part, document_of
from ..kinds import PictureError
from ..limits import Limit
from .annotations import Annotations, flatten
from .drawing import Drawing
from .geometry import flat, holds_middle, merged
from .glyphs import UNKNOWN, Glyph, glyphs_of
from .layout import passages_of
from .phrases import phrases_of
from .runs import close_blanks, runs_of, value_of
from .visibility import sight_of
from .wording import WORD, Passage, part_of

PAGES = Limit(2_000, "pages")
CHARACTERS = Limit(4_000_000, "characters of text")
PAGE_CHARACTERS = Limit(100_000, "characters on one page")
_SMALLEST_PICTURE = 8  # in points. Smaller ones are bullets and rules
_MOST_RANGES_IN_A_NOTE = 8
_BARE_SCANS = "scans with no OCR layer"
_LEAST_OF_A_SCAN, _MOST_IN_A_STAMP = 0.7, 100  # of the page's area, and characters


class RefusalError(ValueError):
    """Says why a file is not read, in words that follow its name."""


def read_pages(data: bytes, on_page: Callable[[], object] = lambda: None) -> Document:
    """Reads a PDF in this process, and calls `on_page` as a sign of life."""
    pages: list[list[Passage]] = []
    notes: dict[str, list[int]] = collections.defaultdict(list)
    with opened(data) as pdf:
        _count_characters(pdf, on_page)
        for number in range(len(pdf)):
            try:
                passages, unread = _read_page(pdf, number)
            except pdfium.PdfiumError:
                passages, unread = [], {"damaged pages"}
            pages.append(passages)
            for note in sorted(unread):
                notes[note].append(number + 1)
            on_page()
    texts = [each.text for page in pages for passage in page for cell in passage.cells for each in flat(cell)]
    if not texts and "damaged pages" in notes:
        raise RefusalError("could not be read as a PDF: its pages are damaged. Save it again.")
    if not any(text.strip(f"{UNKNOWN} ") for text in texts):
        cause = "has fonts that name no letters" if texts else "has no text in it, so it is probably a scan"
        raise PictureError(cause)
    vocabulary = {word for text in texts for word in WORD.findall(text.lower())}
    parts = []
    while pages:  # frees each page as it is spelled
        parts += _parts(pages.pop(0), vocabulary)
        on_page()
    document = document_of(parts, (f"{note} ({_page_list(numbers)})" for note, numbers in notes.items()))
    document._is_mostly_scans = 2 * len(notes.get(_BARE_SCANS, ())) > document.count("\f")
    return document


def opened(data: bytes) -> pdfium.PdfDocument:
    try:
        pdf = pdfium.PdfDocument(data)
        pdf.init_forms()
    except pdfium.PdfiumError as error:
        raise RefusalError(f"could not be read as a PDF: {error} Save it again, with no password.") from None
    check(len(pdf), PAGES)
    return pdf


def _count_characters(pdf: pdfium.PdfDocument, on_page: Callable[[], object]) -> None:
    """Refuses too much text before the slow work starts."""
    total = 0
    for number in range(len(pdf)):
        with contextlib.suppress(pdfium.PdfiumError), contextlib.closing(pdf[number]) as page:
            check(count := page.get_textpage().count_chars(), PAGE_CHARACTERS)
            check(total := total + count, CHARACTERS)
        on_page()


def _parts(page: list[Passage], vocabulary: set[str]) -> list[Part]:
    """Spells a page. Rows of one table, and lone lines, follow each other with no blank line."""
    parts = []
    for passage, following in itertools.pairwise(page):
        is_run = passage.is_whole and following.is_whole and len(passage.cells) == len(following.cells)
        parts.append(part_of(passage, vocabulary)._replace(ending="\n" if is_run else "\n\n"))
    return [*parts, part_of(page[-1], vocabulary)._replace(ending="\n\f") if page else Part("", ending="\f")]


def check(count: int, limit: Limit) -> None:
    if count > limit.most:
        raise RefusalError(*limit.refusal().args)


def _read_page(pdf: pdfium.PdfDocument, number: int) -> tuple[list[Passage], set[str]]:
    """Gives a page's passages, and notes on what they lack."""
    page, annotations = pdf[number], Annotations()
    own_objects = raw.FPDFPage_CountObjects(page)
    if raw.FPDFPage_GetAnnotCount(page):
        annotations = flatten(page)
        page.close()
        page = pdf[number]
    with contextlib.closing(page):
        text_page = page.get_textpage()
        check(text_page.count_chars(), PAGE_CHARACTERS)  # now with its fields
        drawing = Drawing(page, own_objects)
        glyphs, hidden, is_scan = sight_of(drawing, glyphs_of(drawing, text_page))
        passages = _passages(drawing, glyphs, hidden, annotations)
        width, height = page.get_size()
    sides = [
        (min(right, width) - max(left, 0), min(bottom, height) - max(top, 0))
        for left, top, right, bottom in drawing.pictures
    ]
    areas = [across * down for across, down in sides if min(across, down) >= _SMALLEST_PICTURE]
    is_bare_scan = not is_scan and sum(areas) >= _LEAST_OF_A_SCAN * width * height and len(glyphs) <= _MOST_IN_A_STAMP
    words = {(glyph.owner, glyph.order) for glyph in glyphs}
    notes = {
        "the hidden ends of words or numbers that are cut off": any(
            glyph.text.isalnum() and (glyph.owner, glyph.order) in words for glyph in hidden
        ),
        "the fields of an XFA form": pdf.get_formtype() == raw.FORMTYPE_XFA_FULL,
        "scans, which are given as their own OCR layer has them": is_scan,
        _BARE_SCANS: is_bare_scan,
        "pictures": bool(areas) and not (is_scan or is_bare_scan),
        "drawings": drawing.has_curves,
        "pages with no text": not passages,
        f"glyphs that name no letter, guessed or shown as {UNKNOWN}": any(
            glyph.is_unknown or UNKNOWN in glyph.text for glyph in glyphs
        ),
        "the layout of equations": any(glyph.is_math for glyph in glyphs),
    }
    return passages, annotations.unread | {note for note, applies in notes.items() if applies}


def _passages(drawing: Drawing, glyphs: list[Glyph], hidden: list[Glyph], annotations: Annotations) -> list[Passage]:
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
        close_blanks(runs, [glyph for glyph in hidden if glyph.angle == angle])
        if angle == angles[0]:
            runs += [run for n, field in enumerate(fields) if (run := value_of(field, typed[n], runs, angle))]
        passages += passages_of(phrases_of(runs, rules.upright), rules)
    return passages


def _page_list(numbers: list[int]) -> str:
    ranges = [f"{a}" if a == b else f"{a}-{b}" for a, b in merged(((n, n) for n in numbers), 1)]
    more = f" and others, {len(numbers)} in all" if len(ranges) > _MOST_RANGES_IN_A_NOTE else ""
    return f"page{'s' * (len(numbers) > 1)} {', '.join(ranges[:_MOST_RANGES_IN_A_NOTE])}{more}"
