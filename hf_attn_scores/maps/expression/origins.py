"""What a map is: the layer, batch item and head of each plane, and the token of each row and column."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .cells import Cells, as_array

UNKNOWN, NO_TOKEN = -1, -2  # NO_TOKEN is a column for a compressed key, or for an unused slot of a static cache


Padding = frozenset[int]  # positions in the keys' sequence


class LayerName(NamedTuple):
    path: str  # empty for a layer of another engine
    number: int | None  # None outside the stack that numbers count
    is_cross: bool | None  # its keys are of another sequence than its queries. Outside Transformers it is unknown


class Origin(NamedTuple):
    """The record of one node.

    Positions count the whole sequence, with its padding and any virtual tokens. Where no layer is named, as for
    `hf_attn_scores.attention`, they count the queries and keys of that call.
    """

    layers: tuple[LayerName | None, ...]  # for each plane
    items: np.ndarray  # for each plane, its place in the batch of the forward pass
    heads: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    is_shares: bool  # each value is the share of its row's attention that went to its column
    uncut: tuple[range, range] | None  # the rows and columns of the one map that this was cut from
    is_cross: bool | None = None  # whether rows and columns are of two sequences, which outlasts the layers' names
    padding: tuple[Padding | None, ...] | None = None  # for each plane. None where no mask has told
    is_transposed: bool = False  # its rows are keys
    batch: int | None = None  # the size of the batch that `items` count in

    def picked(self, cells: Cells) -> Origin:
        planes, rows, columns = map(as_array, cells)
        layers = tuple(self.layers[plane] for plane in planes)
        numbers = self.items[planes], self.heads[planes], self.rows[rows], self.columns[columns]
        padding = self.padding and tuple(self.padding[plane] for plane in planes)
        return Origin(
            layers, *numbers, self.is_shares, self.uncut, self.is_cross, padding, self.is_transposed, self.batch
        )


# A static cache keeps its length on the device, so a record is worked out only if it is read.
LateOrigin = Callable[[], Origin]


@dataclasses.dataclass(frozen=True, eq=False)
class _Picked:
    whole: LateOrigin
    cells: Cells

    def __call__(self) -> Origin:
        return self.whole().picked(self.cells)


def picked_later(whole: LateOrigin, cells: Cells) -> LateOrigin:
    return _Picked(whole.whole, cells.within(whole.cells)) if isinstance(whole, _Picked) else _Picked(whole, cells)


def origin_of_pass(
    shape: tuple[int, int, int, int], layer: LayerName | None = None, first_row: int = 0, first_key: int = 0
) -> Origin:
    """The record of a whole map [B,H,Q,K] whose rows and columns are consecutive tokens."""
    batch, heads, queries, keys = shape
    items, own_heads = np.divmod(np.arange(batch * heads), max(heads, 1))
    uncut = range(first_row, first_row + queries), range(first_key, first_key + keys)
    layers, lines = (layer,) * (batch * heads), (as_array(uncut[0]), as_array(uncut[1]))
    return Origin(layers, items, own_heads, *lines, True, uncut, layer and layer.is_cross, batch=batch)
