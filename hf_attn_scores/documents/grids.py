"""Lays out a table: as whole rows if it holds data, and as the paragraphs of its cells if it only arranges a page."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .flow import Paragraph
from .limits import CELLS, CHARACTERS
from .spelling import row_of
from .tally import Tally

_LONGEST_LABEL, _LONGEST_VALUE = 60, 500
_SENTENCE_END = re.compile(r"\w\w[.!?](?:\s|$)|[\u3002\uff01\uff1f]")


class Cell(NamedTuple):
    paragraphs: list[Paragraph]
    columns: int = 1
    rows: int = 1
    continues_above: bool = False  # how Word merges cells downwards
    is_heading: bool = False


class _Slot(NamedTuple):
    """One place in the grid, and the cell that covers it."""

    cell: Cell
    text: str
    first_column: int
    last_row: int


def table_paragraphs(rows: Sequence[Sequence[Cell]], tally: Tally) -> list[Paragraph]:
    grid = list(_grid(rows, tally))
    columns = sorted({slot.first_column for slots in grid for slot in slots.values()})
    tally.spend(CELLS, sum(max(0, len(columns) - len(slots)) for slots in grid))
    # Otherwise the columns are only where a form's boxes happen to begin, and a wide box is one value.
    has_true_columns = any(len({slot.first_column for slot in slots.values()}) == len(columns) for slots in grid)
    has_headings = any(cell.is_heading for row in rows for cell in row)
    has_records = sum(sum(bool(cell.paragraphs) for cell in row) > 1 for row in rows) > 1
    paragraphs = []
    for number, (row, slots) in enumerate(zip(rows, grid), 1):
        contents = [paragraph for cell in row for paragraph in cell.paragraphs]
        is_one_cell = len({slot.first_column for slot in slots.values()}) == 1 and (
            len(columns) == 1 or len(slots) > 1 or not has_records
        )
        if is_one_cell or not contents or (not has_headings and any(_is_page(cell, has_records) for cell in row)):
            paragraphs += contents
            continue
        texts = [_text_at(slots.get(column), column, has_true_columns) for column in columns]
        tally.spend(CHARACTERS, sum(map(len, texts)))
        paragraphs += [Paragraph(row_of(texts), "row", number), *(each for each in contents if each.kind == "row")]
    return paragraphs


def _grid(rows: Sequence[Sequence[Cell]], tally: Tally) -> Iterator[dict[int, _Slot]]:
    above: dict[int, _Slot] = {}
    for number, row in enumerate(rows):
        slots, column = {column: slot for column, slot in above.items() if slot.last_row >= number}, 0
        tally.spend(CELLS, len(slots) + sum(cell.columns for cell in row))
        for cell in row:
            while column in slots:
                column += 1
            is_merged = cell.continues_above and column in above and not cell.paragraphs
            slot = _Slot(cell, above[column].text if is_merged else _text_of(cell), column, number + cell.rows - 1)
            slots |= dict.fromkeys(range(column, column + cell.columns), slot)
        yield (above := slots)


def _text_of(cell: Cell) -> str:
    """Puts a cell on one line, without the rows of a table inside it. Numbers on two lines must not read as one."""
    lines = "\n".join(paragraph.text for paragraph in cell.paragraphs if paragraph.kind != "row")
    return " ".join(re.sub(r"(?<=\d) ?[\n\t]\s*(?=\d)", "; ", lines).split()).replace("|", "\\|")


def _text_at(slot: _Slot | None, column: int, has_true_columns: bool) -> str:
    if slot is None:
        return ""
    is_shown = column == slot.first_column or (has_true_columns and len(slot.text) <= _LONGEST_LABEL)
    return slot.text if is_shown else ""


def is_short(cell: Cell) -> bool:
    """Whether a cell holds at most a label or a value: one line, and no sentence, heading or list."""
    return len(cell.paragraphs) < 2 and all(
        each.kind == "paragraph"
        and "\n" not in each.text
        and len(each.text) <= _LONGEST_LABEL
        and not _SENTENCE_END.search(each.text)
        for each in cell.paragraphs
    )


def _is_page(cell: Cell, has_records: bool) -> bool:
    """Whether a cell holds a part of a page, not a value. Among rows that look like records, that takes more."""
    kinds = [paragraph.kind for paragraph in cell.paragraphs]
    if "row" in kinds or ("heading" in kinds and len(kinds) > 1):
        return True
    text = "\n".join(paragraph.text for paragraph in cell.paragraphs)
    if has_records:
        return len(kinds) > 2 and len(text) > _LONGEST_VALUE
    return len(kinds) > 1 or len(text) > _LONGEST_VALUE or len(_SENTENCE_END.findall(text)) > 1
