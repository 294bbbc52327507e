"""Computes what a live page asks for: some bins of one head, a few of their rows at a time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..maps.expression.cells import selector, simplify
from ..maps.pooling import over_keys

SIDE = 128
MOST_READ, MOST_HELD = 1 << 26, 1 << 22  # cells that one request computes, and sums that it holds


class TooLargeError(ValueError):
    """A request asks for more than one answer may hold."""


class Tile(NamedTuple):
    """Names `rows` x `keys` bins from a corner. Of each bin's rows, those from `first` up to `last` are summed."""

    row: int
    rows: int
    row_step: int
    first: int
    last: int
    key: int
    keys: int
    key_step: int

    @staticmethod
    def of(request: Mapping[str, Any], queries: int, keys: int) -> Tile:
        tile = Tile(*(whole_number(request, name) for name in Tile._fields))
        if min(tile.rows, tile.keys, tile.key_step) < 1 or not tile.first < tile.last <= tile.row_step:
            raise ValueError("A tile needs at least one bin, and some of a bin's rows.")
        # Any one row or column can be asked for, and so can one row of each of a tile's bins.
        rows, span = tile.rows * (tile.last - tile.first), min(tile.keys * tile.key_step, keys)
        if rows * span > max(MOST_READ, SIDE * keys, queries) or rows * tile.keys > max(MOST_HELD, queries, keys):
            raise TooLargeError(f"This tile has {rows:,} rows of {span:,} keys. Ask for it in smaller parts.")
        if tile.row >= queries or tile.key >= keys or tile.key_step > 2 * keys:
            raise ValueError(f"This tile lies outside the map, which is {queries:,} x {keys:,}.")
        return tile

    def sums(self, head: Tensor) -> Tensor:
        """Reads a map [Q, K], to fp32 [rows, keys] on the host. What lies outside the map is 0."""
        bins = np.arange(self.rows).repeat(self.last - self.first)
        rows = self.row + bins * self.row_step + np.tile(np.arange(self.first, self.last), self.rows)
        inside = rows < len(head)
        result = torch.zeros(self.rows, self.keys, dtype=torch.float32, device="cpu")
        if inside.any():
            part = head[:, self.key : self.key + self.keys * self.key_step][selector(simplify(rows[inside]))]
            sums = over_keys(part, self.key_step)
            result[:, : sums.shape[1]].index_add_(0, torch.from_numpy(bins[inside]), sums)
        return result


def whole_number(request: Mapping[str, Any], name: str) -> int:
    value = request.get(name)
    if type(value) is not int or not 0 <= value < 2**31:
        raise ValueError(f"A request's `{name}` must be a whole number from 0, not {value!r:.40}.")
    return value
