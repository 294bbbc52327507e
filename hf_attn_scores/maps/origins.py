"""What a map is: the layer, batch item and head of each plane, and the token of each row and column."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

UNKNOWN, NO_TOKEN = -1, -2  # NO_TOKEN is a column for a compressed key, or for an unused slot of a static cache


class LayerName(NamedTuple):
    path: str
    number: int | None  # None outside the stack that numbers count
    is_cross: bool  # its keys are of another sequence than its queries


class Origin(NamedTuple):
    """The record of one node. Positions count the whole sequence, with its padding and any virtual tokens."""

    layers: tuple[LayerName | None, ...]  # for each plane
    items: np.ndarray  # for each plane, its place in the batch of the forward pass
    heads: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    is_shares: bool  # each value is the share of its row's attention that went to its column


# A static cache keeps its length on the device, so a record is worked out only if it is read.
LateOrigin = Callable[[], Origin]
