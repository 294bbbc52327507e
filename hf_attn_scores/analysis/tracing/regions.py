"""Finds the regions of a picture that drew the most attention, whatever tiles and thumbnails its tokens are in."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ...documents.document import Box

_SIDE = 3  # cells. The best cell alone is often the one beside the right one
_LARGEST = 0.15  # of a picture
_GROWS_AT = 0.5  # of a region's mean heat, in the cells along one side of it
_SINK_AT, _SINK_AMONG_FEW = 12, 4  # times the mean of a picture's tokens


class Cells(NamedTuple):
    """Names a rectangle of a `Grid`."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def index(self) -> tuple[slice, slice]:  # type: ignore[override]
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def size(self) -> int:
        return (self.right - self.left) * (self.bottom - self.top)

    def meets(self, other: Cells) -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


class Grid:
    """Cuts what a model saw of a picture into cells the size of its finer tokens, and shares each token among them."""

    def __init__(self, boxes: np.ndarray) -> None:
        self._edges, self._lengths = [], []  # across and down; lengths are [tokens, cells], in cells
        for starts, ends in (boxes[:, ::2].T, boxes[:, 1::2].T):
            first, last = starts.min(), ends.max()
            edges = np.linspace(first, last, 1 + max(1, round(float((last - first) / _finer(ends - starts)))))
            shared = np.minimum(ends[:, None], edges[1:]) - np.maximum(starts[:, None], edges[:-1])
            self._edges.append(edges)
            self._lengths.append(shared.clip(min=0) / (edges[1] - edges[0]))
        self.whole = Cells(0, 0, *(len(edges) - 1 for edges in self._edges))
        self._areas = self._areas_in(self.whole)
        self.kept = np.ones(len(boxes), bool)  # the tokens that are no sinks

    def leave_out_sinks(self, least: np.ndarray) -> None:
        """`least` is what each token gets from the row that gives it least. A sink gets much from every row."""
        self.kept = ~(least > np.clip(least.sum() / 10, _SINK_AMONG_FEW * least.mean(), _SINK_AT * least.mean()))

    def box_of(self, cells: Cells) -> Box:
        left, top, right, bottom = (float(self._edges[n % 2][edge]) for n, edge in enumerate(cells))
        return left, top, right, bottom

    def parts_in(self, cells: Cells) -> np.ndarray:
        """The part of each token's weight that counts for these cells."""
        return self.kept * self._areas_in(cells) / self._areas

    def showing(self, cells: Cells) -> np.ndarray:
        """Marks the tokens that show any of these cells, in a tile or in a thumbnail."""
        return self.kept & (self._areas_in(cells) > np.minimum(1, self._areas) / 4)

    def _areas_in(self, cells: Cells) -> np.ndarray:
        (rows, columns), (across, down) = cells.index, self._lengths
        return across[:, columns].sum(1) * down[:, rows].sum(1)

    def regions(self, weights: np.ndarray, most: int) -> list[Cells]:
        """Up to `most` regions that do not overlap, for a weight on each token."""
        across, down = self._lengths
        heat = down.T @ (across * (self.kept * weights / self._areas)[:, None])
        side = _SIDE if _LARGEST * heat.size > _SIDE**2 else 1
        # Of the squares that hold a peak, the one with the peak in its middle is best.
        merit, found = _sums_around(heat, side) + heat, list[Cells]()
        is_taken = np.zeros(heat.shape, bool)
        while len(found) < most and (free := merit * (_sums_around(is_taken, side) == 0)).max() > 0:
            row, column = divmod(int(free.argmax()), heat.shape[1])
            square = Cells(column - side // 2, row - side // 2, column + side // 2 + 1, row + side // 2 + 1)
            # A faint haze over blank paper would outscore a sharp peak, were it to grow too.
            found.append(self._within(square) if found else self._grown(self._within(square), heat))
            is_taken[found[-1].index] = True
        return found

    def _within(self, cells: Cells) -> Cells:
        return Cells(*(min(max(0, edge), self.whole[2 + n % 2]) for n, edge in enumerate(cells)))

    def _grown(self, cells: Cells, heat: np.ndarray) -> Cells:
        """Widens a region while the heat goes on, as along a line of text or over a large thing."""
        least = _GROWS_AT * heat[cells.index].mean()
        while True:
            wider = (
                self._within(Cells(*(np.eye(4, dtype=int)[n] * (n // 2 * 2 - 1) + cells).tolist())) for n in range(4)
            )
            gains = {
                each: (heat[each.index].sum() - heat[cells.index].sum()) / (each.size - cells.size)
                for each in wider
                if cells.size < each.size < _LARGEST * heat.size
            }
            if max(gains.values(), default=0) <= least:
                return cells
            cells = max(gains, key=gains.__getitem__)


def _finer(sides: np.ndarray) -> float:
    """The side of the tiles' tokens, which are the smaller ones. A few at the padding's edge are smaller still."""
    return float(sides[np.abs(sides / np.quantile(sides, 0.25, method="lower") - 1) < 0.25].mean())


def _sums_around(values: np.ndarray, side: int) -> np.ndarray:
    return sliding_window_view(np.pad(values, side // 2), (side, side)).sum((2, 3))
