"""A map's record as JSON. Positions mostly count up by one, so each list is stored as runs of equal differences."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from ..expression.nodes import Shape
from ..expression.origins import LateOrigin, LayerName, Origin

_NUMBERS = ("items", "heads", "rows", "columns")


def as_json(origin: Origin) -> dict[str, Any]:
    return {
        "layers": [[layer, len(list(run))] for layer, run in itertools.groupby(origin.layers)],
        **{name: _runs_of(getattr(origin, name)) for name in _NUMBERS},
        "is_shares": origin.is_shares,
        "uncut": origin.uncut and [[each.start, each.stop] for each in origin.uncut],
    }


def _runs_of(numbers: np.ndarray) -> list[list[int]]:
    steps = np.diff(numbers, prepend=0)
    starts = np.flatnonzero(np.diff(steps, prepend=steps[:1] - 1))
    return np.stack([steps[starts], np.diff(starts, append=len(steps))], 1).tolist()


def from_json(fields: dict[str, Any], shape: Shape) -> LateOrigin:
    """Raises unless the record fits a node of this shape."""
    names = [(name and LayerName(*name), int(count)) for name, count in fields["layers"]]
    runs = [np.array(fields[name], dtype=np.int64).reshape(-1, 2) for name in _NUMBERS]
    counts = [[count for _, count in names], *(each[:, 1].tolist() for each in runs)]
    if tuple(map(sum, counts)) != (shape[0], shape[0], *shape) or any(min(each, default=0) < 0 for each in counts):
        raise ValueError("a map's record does not fit its shape")
    uncut = fields["uncut"] and (range(*fields["uncut"][0]), range(*fields["uncut"][1]))
    is_shares = bool(fields["is_shares"])

    def origin() -> Origin:
        items, heads, rows, columns = (np.repeat(*each.T).cumsum() for each in runs)
        layers = tuple(name for name, count in names for _ in range(count))
        return Origin(layers, items, heads, rows, columns, is_shares, uncut)

    return origin
