"""Finds the rows that CSS lays out with a grid or a flex box, where the markup has no table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import tinycss2

from ..flow import Paragraph
from ..grids import Cell, is_short, table_paragraphs
from ..tally import Tally
from .styles import Style

_MOST_COLUMNS = 100


def column_count(box: Style, items: Sequence[Style]) -> int:
    """How many columns a box deals its items into, or 0 if its style does not tell."""
    display, tracks = box.get("display"), box.get("grid-template-columns", "none")
    if any(item.get("display") == "contents" for item in items):
        return 0
    if display == "grid" and tracks != "subgrid":
        is_placed = "column" in box.get("grid-auto-flow", "") or any(
            item.keys() & {"grid-row", "grid-area"} or not span_of(item, 1) for item in items
        )
        return 0 if is_placed else _track_count(tinycss2.parse_component_value_list(tracks))
    flow = " ".join(box.get(name, "") for name in ("flex-direction", "flex-wrap", "flex-flow")).split()
    is_stacked = any(word.startswith("column") for word in flow) or ("wrap" in flow and len(items) > 2)
    return 0 if is_stacked and display == "flex" else len(items)


def _track_count(tokens: Sequence[Any], may_repeat: bool = True) -> int:
    count = 0
    for token in (each for each in tokens if each.type not in ("whitespace", "comment", "[] block")):
        if token.type != "function" or token.lower_name not in ("repeat", "var"):
            count += 1
            continue
        arguments = [each for each in token.arguments if each.type != "whitespace"]
        if not (may_repeat and arguments and arguments[0].type == "number"):
            return 0
        count += (arguments[0].int_value or 0) * _track_count(arguments[2:], may_repeat=False)
    return count if count <= _MOST_COLUMNS else 0


def span_of(item: Style, columns: int) -> int:
    """How many columns an item covers, or 0 if it names a place of its own."""
    stated = item.get("grid-column", "auto").replace(" ", "")
    if span := re.fullmatch(r"(?:auto/)?span(\d{1,3})(?:/span\d+)?", stated):
        return min(int(span[1]), columns)
    return {"auto": 1, "1/-1": columns}.get(stated, 0)


def as_rows(cells: Sequence[Cell], columns: int, tally: Tally) -> list[Paragraph] | None:
    """Gives a box's rows, unless it arranges a page: fewer than half of its rows are short values side by side."""
    rows: list[list[Cell]] = []
    room = 0
    for cell in cells:
        if cell.columns > room:
            rows.append([])
            room = columns
        rows[-1].append(cell)
        room -= cell.columns
    rows = [row for row in rows if any(cell.paragraphs for cell in row)]
    plain = [[cell._replace(paragraphs=_without_bars(cell.paragraphs)) for cell in row] for row in rows]
    shared = [row for row in plain if sum(bool(cell.paragraphs) for cell in row) > 1]
    if not shared or 2 * sum(all(map(is_short, row)) for row in shared) < len(shared):
        return None
    if len(plain) == 1:  # an empty item is an icon or a spacer
        plain = [[Cell(cell.paragraphs) for cell in plain[0] if cell.paragraphs]]
    return table_paragraphs(plain, tally)


def _without_bars(paragraphs: list[Paragraph]) -> list[Paragraph]:
    """Makes one value of a lone row inside an item, such as a name with its badge."""
    if len(paragraphs) != 1 or paragraphs[0].kind != "row":
        return paragraphs
    return [Paragraph(paragraphs[0].text[2:-2].replace(" | ", " ").replace("\\|", "|"))]
