"""Walks the stories of a Word file, which are its body, headers, footers, notes and text boxes."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator

from ..document import Document
from ..flow import Flow, Paragraph, in_region
from ..grids import Cell, table_paragraphs
from ..numerals import integer
from ..outline import outlined
from ..symbols import as_printed
from ..tally import Tally
from .fields import Fields
from .numbering import Numbering
from .package import Element, Package, W, child, is_on, name_of, value
from .sections import Sections
from .styles import Properties, Styles, has_shading, heading_level, is_white, marks_of

_WRAPPERS = {"sdt", "sdtContent", "customXml", "smartTag", "hyperlink", "fldSimple", "ins", "moveTo", "dir", "bdo"}
_SIGNS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_UNREAD = {
    **dict.fromkeys(("oMath", "oMathPara"), "equation"),
    **dict.fromkeys(("pic", "imagedata", "contentPart"), "picture"),
    **dict.fromkeys(("object", "altChunk", "subDoc"), "embedded object"),
    **{"chart": "chart", "relIds": "diagram", "lockedCanvas": "diagram", "commentReference": "comment"},
}


def read_word(data: bytes) -> Document:
    tally = Tally()
    return outlined(_Stories(Package(data, tally), tally).read(), tally.notes())


class _Stories:
    def __init__(self, package: Package, tally: Tally) -> None:
        self._package, self._tally = package, tally
        self._styles, self._sections = Styles(package.part_of_kind("styles")), Sections(package, tally)
        self._numbering = Numbering(package.part_of_kind("numbering"), self._styles, tally)
        self._fields = Fields(tally)
        self._cited: dict[tuple[str, str], str] = {}  # each note's mark, by its kind and id
        self._own_mark = ""  # of the note that is being read
        self._boxes: list[Paragraph] = []  # they follow the paragraph that anchors them
        self._margin_parts = {kind: list(self._sections.margins(kind)) for kind in ("header", "footer")}
        self._may_be_shaded = _has_backdrop(
            package.document, self._margin_parts["header"] + self._margin_parts["footer"]
        )

    def read(self) -> list[Paragraph]:
        body = self._story(child(self._package.document, "body"))
        return [
            *self._margins("header"),
            *body,
            *self._notes("footnote"),
            *self._notes("endnote"),
            *self._margins("footer"),
        ]

    @contextlib.contextmanager
    def _shaded(self, is_shaded: bool) -> Iterator[None]:
        """Keeps the white text that is read meanwhile."""
        outer, self._may_be_shaded = self._may_be_shaded, self._may_be_shaded or is_shaded
        yield
        self._may_be_shaded = outer

    def _margins(self, kind: str) -> list[Paragraph]:
        distinct = dict.fromkeys(tuple(self._story(part)) for part in self._margin_parts[kind])
        return in_region([paragraph for story in distinct for paragraph in story], kind)

    def _notes(self, kind: str) -> Iterator[Paragraph]:
        notes = {note.get(f"{W}id"): note for note in self._package.part_of_kind(f"{kind}s")}
        for (cited_kind, identifier), mark in list(self._cited.items()):
            if cited_kind == kind:
                self._own_mark = mark
                yield from in_region(self._story(notes.get(identifier)), f"{kind} {mark}".strip())

    def _story(self, parent: Element | None) -> list[Paragraph]:
        outer, self._fields = self._fields, Fields(self._tally)
        paragraphs = [] if parent is None else self._blocks(parent)
        self._fields = outer
        return paragraphs

    def _blocks(self, parent: Element) -> list[Paragraph]:
        flow = Flow(self._tally)
        for name, element in _contents(parent):
            if name == "p":
                self._paragraph(element, flow)
            elif name == "tbl":
                kept = (row for tag, row in _contents(element) if tag == "tr" and _is_kept(row, "trPr"))
                with self._shaded(self._styles.is_shaded(element)):
                    rows = [self._cells(row) for row in kept]
                flow.paragraphs += table_paragraphs(rows, self._tally)
            elif name in _UNREAD:
                self._tally.skip(_UNREAD[name])
        return flow.paragraphs

    def _cells(self, row: Element) -> list[Cell]:
        skipped, is_heading = integer(value(row, "trPr", "gridBefore"), 0), is_on(value(row, "trPr", "tblHeader"))
        cells = [Cell([], skipped)] if skipped > 0 else []
        is_shaded = has_shading(child(row, "tblPrEx"))
        for cell in (element for name, element in _contents(row) if name == "tc"):
            with self._shaded(has_shading(child(cell, "tcPr")) or is_shaded):
                paragraphs, columns = self._blocks(cell), max(integer(value(cell, "tcPr", "gridSpan"), 1), 1)
            if cells and value(cell, "tcPr", "hMerge") in ("on", "continue"):
                cells[-1] = cells[-1]._replace(columns=cells[-1].columns + columns)
            elif value(cell, "tcPr", "vMerge") in ("on", "continue"):  # Word does not show what such a cell holds
                cells.append(Cell([], columns, continues_above=True))
            else:
                cells.append(Cell(paragraphs, columns, is_heading=is_heading))
        return cells

    def _paragraph(self, paragraph: Element, flow: Flow) -> None:
        properties, outer_boxes = self._styles.of_paragraph(paragraph), self._boxes
        self._boxes = []
        self._runs(paragraph, properties, flow)
        ending = child(paragraph, "pPr")
        is_hidden = ending is not None and is_on(self._styles.of_run(ending, properties).get("vanish"))
        if flow.has_text() or (_is_kept(ending, "rPr") and not is_hidden):  # an empty item also takes a number
            flow.list_mark = self._numbering.next_mark(properties)
        flow.end_paragraph(heading_level(properties))
        flow.list_mark = ""
        flow.paragraphs += self._boxes
        self._boxes = outer_boxes
        if child(ending, "sectPr") is not None:
            self._sections.start_next()

    def _runs(self, parent: Element, paragraph: Properties, flow: Flow) -> None:
        for name, element in _contents(parent):
            if name == "r":
                self._run(element, paragraph, flow)
            elif name in _UNREAD:
                self._tally.skip(_UNREAD[name])
                flow.gap()

    def _run(self, run: Element, paragraph: Properties, flow: Flow) -> None:
        properties = self._styles.of_run(run, paragraph)
        is_hidden, marks = is_on(properties.get("vanish")), marks_of(properties)
        is_blank, size = is_white(properties) and not self._may_be_shaded, integer(properties.get("sz"), 20)
        for name, element in _contents(run):
            if name == "fldChar":
                if (shown := self._fields.pass_boundary(element)) and not is_hidden:
                    flow.write_apart(shown, marks)
            elif name == "instrText":
                self._fields.read_instruction(element.text or "")
            elif is_hidden or self._fields.hides_text:
                continue
            elif is_blank and name in ("t", "sym", "noBreakHyphen"):
                flow.gap()
            elif name == "t":
                flow.write(as_printed(element.text or "", properties.get("rFonts", ""), self._tally), marks, size)
            elif name in _SIGNS:
                flow.write(_SIGNS[name], marks if name == "noBreakHyphen" else ())
            elif name == "sym":
                flow.write(as_printed(_character(element), element.get(f"{W}font", ""), self._tally), marks)
            elif name in ("footnoteReference", "endnoteReference"):
                flow.write(self._cite(name.removesuffix("Reference"), element))
            elif name in ("footnoteRef", "endnoteRef") and self._own_mark:
                flow.write_apart(f"[{self._own_mark}]")
            elif name == "ruby":
                self._ruby(element, paragraph, flow)
            elif name in ("drawing", "pict") or name in _UNREAD:
                self._drawing(element)
                if name == "object" or element.find("{*}inline") is not None:  # a floating shape takes no room here
                    flow.gap()

    def _cite(self, kind: str, reference: Element) -> str:
        """Gives a note's mark in brackets, since 10³ with note 1 must not read 10³¹."""
        mark = "" if is_on(reference.get(f"{W}customMarkFollows")) else self._sections.next_mark(kind)
        self._cited.setdefault((kind, reference.get(f"{W}id")), mark)
        return f"[{mark}]" if mark else ""

    def _ruby(self, ruby: Element, paragraph: Properties, flow: Flow) -> None:
        for name, following in (("rubyBase", "("), ("rt", ")")):
            for part in ruby.iterchildren(W + name):
                self._runs(part, paragraph, flow)
            flow.write(following)

    def _drawing(self, element: Element) -> None:
        name = name_of(element)
        if name == "txbxContent":
            with self._shaded(True):
                paragraphs = self._story(element)
            self._boxes += in_region(paragraphs, "text box")
        elif name == "textpath" and (words := element.get("string", "").strip()):  # WordArt, or a watermark
            self._boxes.append(Paragraph(words, region="text box"))
        elif name in _UNREAD:
            is_equation = any(each.get("ProgID", "").startswith("Equation") for each in element)
            self._tally.skip("equation" if is_equation else _UNREAD[name])
        elif not _is_hidden_shape(element):
            for _, inner in _contents(element):
                self._drawing(inner)


def _contents(parent: Element) -> Iterator[tuple[str, Element]]:
    """Yields the children with their names, looking through whatever only wraps them."""
    for element in parent:
        name = name_of(element)
        if name == "AlternateContent":
            # Each branch holds the same thing. An emoji is plain text only in the last.
            branches = [branch for branch in element if branch.get("Requires") != "w16se"]
            yield from _contents(branches[0]) if branches else ()
        elif name in _WRAPPERS:
            yield from _contents(element)
        else:
            yield name, element


def _is_kept(element: Element | None, properties: str) -> bool:
    """Whether a row, or the end of a paragraph, is still there once tracked changes are accepted."""
    return all(child(element, properties, change) is None for change in ("del", "moveFrom"))


def _has_backdrop(document: Element, margins: list[Element]) -> bool:
    """Whether a page colour or a shape may lie behind any text. Only a layout would tell which text."""
    background = child(document, "background")
    return (
        (background is not None and (len(background) > 0 or background.get(f"{W}color", "").lower() != "ffffff"))
        or any(is_on(shape.get("behindDoc")) for shape in document.iter("{*}anchor"))
        or any("z-index:-" in shape.get("style", "") for old in document.iter(f"{W}pict") for shape in old)
        or any(True for part in margins for _ in part.iter("{*}anchor", f"{W}pict"))
    )


def _is_hidden_shape(shape: Element) -> bool:
    is_marked = any(name_of(each) == "docPr" and is_on(each.get("hidden")) for each in shape)
    return is_marked or "visibility:hidden" in shape.get("style", "")


def _character(symbol: Element) -> str:
    code = symbol.get(f"{W}char", "")
    return chr(int(code, 16)) if re.fullmatch("(?![dD][89a-fA-F]..)[0-9a-fA-F]{1,4}", code) else "\ufffd"
