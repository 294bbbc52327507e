"""Walks a page's elements, and writes down the text of those that are in sight."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tinycss2
from selectolax.lexbor import LexborHTMLParser, LexborNode

from ..decoding import decode
from ..document import Document
from ..flow import Flow, Marks, Paragraph
from ..grids import Cell, table_paragraphs
from ..limits import HTML_DEPTH
from ..numerals import integer, numeral
from ..outline import outlined
from ..tally import Tally
from .boxes import as_rows, column_count, span_of
from .cascade import Cascade
from .controls import CONTROLS, shown_in
from .parsing import is_shadow_root, parse
from .styles import Style, font_size, is_clear, is_hidden, marks_of, paints_clear_text, stands_apart

# A visit yields the visits of its children and a loop runs them, since old pages nest deeper than Python recurses.
Visit = Iterator[Any]
Attributes = dict[str, "str | None"]

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_NEVER_SHOWN = {
    *("head", "title", "script", "style", "template", "noscript", "noframes", "noembed", "datalist", "rp"),
    *("desc", "defs", "metadata", "symbol", "annotation"),
}
_BLOCKS = {
    *("address", "article", "aside", "blockquote", "body", "caption", "center", "dd", "details", "dialog", "dir"),
    *("div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hgroup", "hr", "legend"),
    *("main", "menu", "nav", "ol", "p", "pre", "search", "section", "summary", "table", "ul", "xmp", *_HEADINGS),
}
_DISPLAY = {
    **dict.fromkeys(_BLOCKS, "block"),
    **dict.fromkeys(("button", "label", "output", "marquee", "svg", "text"), "inline-block"),
    "li": "list-item",
}
_UNREAD = {
    **dict.fromkeys(("img", "canvas", "image"), "picture"),  # <input type="image"> is the third
    **dict.fromkeys(("math", "mjx-container"), "equation"),
    **dict.fromkeys(("iframe", "frame"), "frame"),
    **dict.fromkeys(("object", "embed", "video", "audio"), "embedded object"),
    **dict.fromkeys(("range", "color", "meter", "progress"), "gauge"),
}
_LIST_TYPES = {"1": "decimal", "a": "lower-alpha", "A": "upper-alpha", "i": "lower-roman", "I": "upper-roman"}
_BULLETS = "disc", "circle", "square"
_MOST_MARKS, _WIDEST_SPAN = 8, 1000
_SPACES = re.compile(r"[ \t\n\r\f]+")
_ICON = re.compile("[\ue000-\uf8ff]")


class _Numbering:
    """Counts the items of one list."""

    def __init__(self, first: int = 1, step: int = 1) -> None:
        self.following, self._step = first, step

    def take(self, value: str | None) -> int:
        number = integer(value, self.following)
        self.following = number + self._step
        return number


class _Slots(NamedTuple):
    """Holds the children of a shadow root's host, which show only where a <slot> names them."""

    children: dict[str, list[LexborNode]]
    outer: _Slots | None


class _Context(NamedTuple):
    """What an element hands down to its children."""

    flow: Flow
    numbering: _Numbering
    marks: Marks = ()
    is_visible: bool = True
    size: float = 16
    is_clear: bool = False
    paints_clear_text: bool = False
    keeps_spaces: bool = False
    parts_children: bool = False  # as a flex or grid box does
    heading_level: int = 0
    list_style: str = "disc"
    boxes_left: int = 32  # levels that may still give rows. Each copies its paragraphs, and a table cell has none
    slots: _Slots | None = None


def read_html(data: bytes, encoding: str | None = None) -> Document:
    markup, tally = decode(data, encoding, is_html=True), Tally()
    tree = parse(str(markup))
    flow = _Page(tree, tally).read()
    if flow.paragraphs:
        tally.skip("linked style sheet, which may hide some of the text", len(tree.css("link[rel~=stylesheet i]")))
    return outlined(flow.paragraphs, [*tally.notes(), *markup.unread])


class _Page:
    def __init__(self, tree: LexborHTMLParser, tally: Tally) -> None:
        self._tree, self._tally, self._cascade = tree, tally, Cascade(tree, tally)

    def read(self) -> Flow:
        flow, root = Flow(self._tally), self._tree.root
        visits = [self._element(root, _Context(flow, _Numbering()))] if root else []
        while visits:
            visits.pop() if (child := next(visits[-1], None)) is None else visits.append(child)
            HTML_DEPTH.check(len(visits))
        flow.end_paragraph()
        return flow

    def _style_if_shown(self, node: LexborNode, attributes: Attributes) -> Style | None:
        if node.tag in _NEVER_SHOWN:
            return None
        style = self._cascade.style_of(node, attributes.get("style"))
        if node.tag in ("html", "body"):  # a page that hides itself does so only until its script has run
            return {name: value for name, value in style.items() if name != "visibility"}
        is_closed = "popover" in attributes or (node.tag == "dialog" and "open" not in attributes)
        is_unlisted = ("hidden" in attributes and attributes["hidden"] != "until-found") or is_closed
        return None if is_hidden(style, node.tag not in _DISPLAY) or (is_unlisted and "display" not in style) else style

    def _element(self, node: LexborNode, outer: _Context) -> Visit:
        tag, attributes, flow = node.tag or "", node.attributes, outer.flow
        style = self._style_if_shown(node, attributes)
        if style is None:
            return
        display = style.get("display") or _DISPLAY.get(tag, "inline")
        is_block = tag == "table" or display in (
            "block",
            "flex",
            "grid",
            "list-item",
            "table",
            "table-row",
            "flow-root",
        )
        is_block = is_block and not (outer.parts_children and tag not in _DISPLAY)
        is_apart = display not in ("inline", "contents") or outer.parts_children or stands_apart(style)
        inner = _inherited(outer, tag, style, is_inline=display.startswith("inline"))
        is_apart = is_apart and inner.marks == outer.marks  # a mark already keeps its text apart
        if is_block:
            flow.end_paragraph(outer.heading_level)
        elif is_apart or not inner.is_visible:
            flow.gap()
        if tag in ("ol", "ul", "menu", "li"):
            inner = self._listed(node, style, inner)
        if tag == "li" and display == "list-item" and inner.is_visible:
            flow.list_mark = f"{flow.list_mark} {self._list_mark(attributes, inner)}".strip()
        if noun := _unread_kind(tag, attributes):
            self._tally.skip(noun, inner.is_visible and attributes.get("width") not in ("0", "1"))
            flow.gap()
        elif tag in CONTROLS:
            flow.write_apart(shown_in(node) * inner.is_visible, inner.marks)
        elif tag == "br":
            flow.write("\n")
        elif tag == "table":
            yield from self._table(node, inner)
        elif display in ("flex", "grid", "table-row") and is_block and inner.boxes_left and not inner.heading_level:
            yield from self._box(node, style, inner)
        else:
            self._tally.skip("picture", tag == "svg")  # of which only the labels are read
            yield from self._contents(node, inner)
        if is_block:
            flow.end_paragraph(inner.heading_level)
            flow.list_mark = "" if tag == "li" else flow.list_mark
        elif is_apart:
            flow.gap()

    def _contents(self, node: LexborNode, context: _Context) -> Visit:
        opening, closing = {"q": ("“", "”"), "rt": ("(", ")")}.get(node.tag or "", ("", ""))
        self._write(self._generated(node, "before") + opening, context)
        previous, (children, inner) = None, _composed(node, context)
        for child in children:
            if child.is_text_node:
                self._write(child.text_content or "", context)
                previous = None
            elif child.is_element_node:
                if previous is not None and not context.keeps_spaces:
                    _part_neighbours(previous, child, context.flow)
                yield self._element(previous := child, inner)
        self._write(closing + self._generated(node, "after"), context)

    def _box(self, node: LexborNode, style: Style, context: _Context) -> Visit:
        """Reads a box whose items stand side by side, as rows if they are values."""
        children, flow = list(node.iter(include_text=True)), context.flow
        styled = [
            (each, self._cascade.style_of(each, each.attrs.get("style")))
            for each in node.iter()
            if each.is_element_node
        ]
        items = {each.mem_id: own for each, own in styled if _takes_room(each, own)}
        columns = column_count(style, list(items.values()))
        has_own_text = any((each.text_content or "").strip() for each in children if each.is_text_node) or any(
            self._cascade.style_of(node, pseudo=pseudo).get("content", "").strip("'\" ")
            for pseudo in ("before", "after")
        )
        if min(columns, len(items)) < 2 or has_own_text or any(map(is_shadow_root, children)):
            yield from self._contents(node, context)
            return
        cells, floating = [], Flow(self._tally)
        for child, own in styled:
            own_flow = Flow(self._tally) if child.mem_id in items else floating
            yield self._element(child, context._replace(flow=own_flow, boxes_left=context.boxes_left - 1))
            own_flow.end_paragraph()
            if child.mem_id in items:
                cells.append(Cell(own_flow.paragraphs, span_of(own, columns) or 1))
        paragraphs = as_rows(cells, columns, self._tally)
        if paragraphs is None:
            paragraphs = [paragraph for cell in cells for paragraph in cell.paragraphs]
            is_one_line = style["display"] != "grid" and all(
                _DISPLAY.get(each.tag or "") != "block" for each, _ in styled
            )
            if (
                is_one_line
                and all(len(cell.paragraphs) < 2 for cell in cells)
                and {each.kind for each in paragraphs} == {"paragraph"}
            ):
                paragraphs = [Paragraph(" ".join(each.text for each in paragraphs))]
        flow.extend(paragraphs + floating.paragraphs)

    def _write(self, text: str, context: _Context) -> None:
        is_blank = context.is_clear and not context.paints_clear_text
        if text and context.is_visible and context.size and not is_blank:
            text = text.replace(" ", "\xa0") if context.keeps_spaces else _SPACES.sub(" ", text)
            context.flow.write(text, context.marks, context.size)
        elif text.isspace() or (text and is_blank):
            context.flow.gap()

    def _generated(self, node: LexborNode, pseudo: str) -> str:
        """The text that a style sheet puts before or after an element."""
        style = self._cascade.style_of(node, pseudo=pseudo)
        if "content" not in style or is_hidden(style) or style.get("visibility") == "hidden":
            return ""
        text = ""
        for token in itertools.takewhile(
            lambda each: each != "/", tinycss2.parse_component_value_list(style["content"])
        ):
            if token.type == "string":
                text += _ICON.sub("", token.value)
            elif token.type == "function" and token.lower_name == "attr":
                text += node.attrs.get(tinycss2.serialize(token.arguments).strip()) or ""
            elif token.type == "function" and token.lower_name.startswith("counter"):
                self._tally.skip("CSS counter")
        return f" {text} " if text and (style.get("display", "inline") != "inline" or stands_apart(style)) else text

    def _listed(self, node: LexborNode, style: Style, context: _Context) -> _Context:
        attributes = node.attributes
        default = {"li": context.list_style, "ol": "decimal"}.get(node.tag or "", "disc")
        stated = [each for each in style.get("list-style", "").split() if each not in ("inside", "outside", "inherit")]
        context = context._replace(
            list_style=stated[0] if stated else _LIST_TYPES.get(attributes.get("type") or "", default)
        )
        if node.tag == "li":
            return context
        is_reversed = "reversed" in attributes
        first = sum(child.tag == "li" for child in node.iter()) if is_reversed else 1
        return context._replace(numbering=_Numbering(integer(attributes.get("start"), first), -1 if is_reversed else 1))

    def _list_mark(self, attributes: Attributes, context: _Context) -> str:
        number, style = context.numbering.take(attributes.get("value")), context.list_style
        if style in _BULLETS or not re.fullmatch("[a-z-]+", style):  # or a picture, or a sign in quotes
            return "-"
        return "" if style == "none" else f"{numeral(number, style, self._tally)}."

    def _shown_children(self, node: LexborNode, outer: _Context) -> Iterator[tuple[LexborNode, _Context]]:
        for child in (each for each in node.iter() if each.is_element_node):
            if (style := self._style_if_shown(child, child.attributes)) is not None:
                yield child, _inherited(outer, child.tag or "", style, is_inline=False)

    def _table(self, table: LexborNode, context: _Context) -> Visit:
        rows: list[list[Cell]] = []
        context = context._replace(boxes_left=0)
        groups = sorted(
            self._shown_children(table, context),
            key=lambda pair: {"caption": 0, "thead": 1, "tfoot": 3}.get(pair[0].tag or "", 2),
        )
        for group, group_context in groups:
            if group.tag == "caption":
                yield self._element(group, context)
            group_rows = [pair for pair in self._shown_children(group, group_context) if pair[0].tag == "tr"]
            for number, (row, row_context) in enumerate(group_rows):
                rows.append([])
                for cell, cell_context in self._shown_children(row, row_context):
                    yield self._contents(cell, cell_context._replace(flow=(flow := Flow(self._tally))))
                    flow.end_paragraph()
                    columns = min(max(integer(cell.attrs.get("colspan"), 1), 1), _WIDEST_SPAN)
                    down = min(integer(cell.attrs.get("rowspan"), 1) or sys.maxsize, len(group_rows) - number)
                    is_heading = cell.tag == "th" or group.tag == "thead"
                    rows[-1].append(Cell(flow.paragraphs, columns, down, is_heading=is_heading))
        context.flow.paragraphs += table_paragraphs(rows, self._tally)


def _inherited(outer: _Context, tag: str, style: Style, is_inline: bool) -> _Context:
    marks = [mark for mark in marks_of(tag, style, is_inline) if mark != "struck" or mark not in outer.marks]
    spaces = style.get("white-space")
    return outer._replace(
        marks=(*outer.marks, *marks)[:_MOST_MARKS],
        is_visible={"visible": True, "hidden": False, "collapse": False}.get(
            style.get("visibility", ""), outer.is_visible
        ),
        size=font_size(tag, style, outer.size),
        is_clear=is_clear(tag, style, outer.is_clear),
        paints_clear_text=outer.paints_clear_text or paints_clear_text(style),
        keeps_spaces=spaces.startswith(("pre", "break")) if spaces else outer.keeps_spaces or tag in ("pre", "xmp"),
        parts_children=style.get("display", "").endswith(("flex", "grid")),
        heading_level=_HEADINGS.get(tag, outer.heading_level),
    )


def _composed(node: LexborNode, context: _Context) -> tuple[Iterable[LexborNode], _Context]:
    """The nodes that show inside an element: its shadow root, what was put in its slot, or its own children."""
    if node.tag == "slot" and context.slots and (given := context.slots.children.pop(node.attrs.get("name") or "", [])):
        return given, context._replace(slots=context.slots.outer)
    if (root := next(filter(is_shadow_root, node.iter()), None)) is None:
        return node.iter(include_text=True), context
    slots = _Slots({}, context.slots)
    for child in node.iter(include_text=True):
        if child.is_text_node or (child.is_element_node and not is_shadow_root(child)):
            slots.children.setdefault((child.is_element_node and child.attrs.get("slot")) or "", []).append(child)
    return [root], context._replace(slots=slots)


def _takes_room(node: LexborNode, style: Style) -> bool:
    is_absent = node.tag in _NEVER_SHOWN or style.get("display", "none" if "hidden" in node.attrs else "") == "none"
    return not is_absent and style.get("position") not in ("absolute", "fixed")


def _unread_kind(tag: str, attributes: Attributes) -> str | None:
    if tag == "input":
        return _UNREAD.get((attributes.get("type") or "").lower())
    # A typeset formula is a heap of placed boxes, in which 10³ would read 103.
    is_typeset = tag == "span" and attributes.get("class") in ("katex", "MathJax")
    return "equation" if is_typeset else _UNREAD.get(tag)


def _part_neighbours(left: LexborNode, right: LexborNode, flow: Flow) -> None:
    """Keeps apart what a linked style sheet would have: links in a menu, and a label beside its value."""
    is_next_link = left.tag == right.tag == "a" and left.attrs.get("href") != right.attrs.get("href")
    if is_next_link or (right.tag == "tspan" and "x" in right.attrs):
        flow.gap()
    elif {left.tag, right.tag} <= {"span", "a", "time", "small"}:
        flow.seam()
