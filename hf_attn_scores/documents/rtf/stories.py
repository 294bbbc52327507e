"""Rebuilds tables from RTF, which has no table but only marks where each cell and each row ends."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..flow import Flow, Paragraph
from ..grids import Cell, table_paragraphs
from ..limits import DEPTH
from ..tally import Tally


@dataclass
class CellFormat:
    right_edge: int = 0
    continues_left: bool = False
    continues_above: bool = False


@dataclass
class _Level:
    """The story itself, or a table that is open in it."""

    paragraphs: list[Paragraph] = field(default_factory=list)  # of the open cell
    cells: list[list[Paragraph]] = field(default_factory=list)  # of the open row
    rows: list[list[tuple[int, Cell]]] = field(default_factory=list)  # each cell with its right edge


class Story:
    """Collects the body, a header, a footer, a note or a text box."""

    def __init__(self, tally: Tally) -> None:
        self.flow = Flow(tally)
        self.formats = [CellFormat()]  # of the row's cells. The last is still being stated
        self.is_heading_row = False
        self.boxes: list[Paragraph] = []  # they follow the paragraph that anchors them
        self._tally, self._levels = tally, [_Level()]

    def end_paragraph(self, depth: int, heading_level: int = 0) -> None:
        """Files the paragraph under `depth` tables."""
        self.flow.end_paragraph(heading_level)
        self._level(depth).paragraphs += [*self.flow.paragraphs, *self.boxes]
        self.flow.paragraphs, self.flow.list_mark, self.boxes = [], "", []

    def end_cell(self, depth: int) -> None:
        self.end_paragraph(depth)
        level = self._level(depth)
        level.cells.append(level.paragraphs)
        level.paragraphs = []

    def end_row(self, depth: int) -> None:
        level = self._level(depth)
        row: list[tuple[int, Cell]] = []
        for number, paragraphs in enumerate(level.cells):
            stated = self.formats[number] if number + 1 < len(self.formats) else CellFormat(number)
            if stated.continues_left and row and not paragraphs:
                row[-1] = stated.right_edge, row[-1][1]
            else:
                cell = Cell(paragraphs, continues_above=stated.continues_above, is_heading=self.is_heading_row)
                row.append((stated.right_edge, cell))
        level.rows.append(row)
        level.cells = []

    def finish(self) -> list[Paragraph]:
        self.end_paragraph(0)
        return self._levels[0].paragraphs

    def _level(self, depth: int) -> _Level:
        DEPTH.check(depth)
        while len(self._levels) > depth + 1:
            table = self._levels.pop()
            unfinished = [paragraph for cell in (*table.cells, table.paragraphs) for paragraph in cell]
            self._levels[-1].paragraphs += table_paragraphs(_with_spans(table.rows), self._tally) + unfinished
        self._levels += [_Level() for _ in range(depth + 1 - len(self._levels))]
        return self._levels[depth]


def _with_spans(rows: list[list[tuple[int, Cell]]]) -> list[list[Cell]]:
    """A cell spans a column for each edge of another row that it passes, unless all rows have as many cells."""
    if len(set(map(len, rows))) <= 1:
        return [[cell for _, cell in row] for row in rows]
    columns = {edge: column for column, edge in enumerate(sorted({edge for row in rows for edge, _ in row}), 1)}
    return [
        [
            cell._replace(columns=max(columns[edge] - start, 1))
            for start, (edge, cell) in zip([0, *(columns[edge] for edge, _ in row)], row)
        ]
        for row in rows
    ]
