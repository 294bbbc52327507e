"""Summarises a layer's heads: a pooled picture of each, and the figures that they are sorted by."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..engines.head_scores import mass_at
from ..maps.pooling import plain, pooled, step_for
from ..maps.readouts import entropy
from . import packing
from .items import Item
from .planes import record_of

_POOLED_CELLS, _MOST_BINS, _FEWEST_BINS = 600_000, 256, 8  # of a whole page, and of a head's side
_SAMPLED_CELLS, _FEWEST_ROWS = 1 << 20, 32  # of a head, for its figures


class HeadSummary(NamedTuple):
    """Holds the figures that a head is sorted by, and its pooled picture."""

    figures: Mapping[str, float | Tensor]  # means over rows
    picture: Tensor | None  # [bins of rows, bins of keys]
    steps: Sequence[float]  # the rows and the keys in a bin
    is_sampled: bool = False  # the picture is only a guide
    are_shares: bool = True

    def figure(self, name: str) -> float | None:
        value = float(self.figures.get(name, math.nan))
        return round(value, 4) if math.isfinite(value) else None

    def packed(self) -> dict[str, Any]:
        payload = {"shares": self.are_shares, "figures": {name: self.figure(name) for name in self.figures}}
        if self.picture is not None:
            values = packing.halves(self.picture)
            payload["pooled"] = {"steps": self.steps, "values": values, "sampled": self.is_sampled}
        return payload


def bins_for(heads: int) -> int:
    """The bins along each side of a head's picture, on a page with this many heads."""
    return max(_FEWEST_BINS, min(_MOST_BINS, math.isqrt(_POOLED_CELLS // heads)))


def sampled_rows(item: Item) -> np.ndarray:
    """The rows that figures are averaged over: all of a short input, or evenly spaced rows that end with the last."""
    rows = len(item.rows.positions)
    count = min(rows, max(_FEWEST_ROWS, _SAMPLED_CELLS // len(item.keys.positions)))
    return np.arange(1, count + 1) * rows // count - 1


def summarise(item: Item, attention: Tensor, bins: int, is_sampled: bool) -> list[HeadSummary]:
    """Summarises each head of [H, Q, K]. With `is_sampled`, a picture reads only one row of each bin."""
    steps = step_for(attention.shape[1], bins), step_for(attention.shape[2], bins)
    pictures, rows = pooled(attention, *steps, is_sampled), sampled_rows(item)
    targets = {name: torch.from_numpy(keys[rows]) for name, keys in item.targets.items()}
    record, summaries = record_of(attention), []
    are_shares = record is not None and record.is_shares
    for head, picture in zip(attention, pictures):
        block = plain(head[torch.from_numpy(rows)]).cpu()
        figures = _figures(block, targets, are_shares and item.has_every_key)
        summaries.append(HeadSummary(figures, picture, steps, is_sampled and steps[0] > 1, are_shares))
    return summaries


def _figures(block: Tensor, targets: dict[str, Tensor], are_whole_shares: bool) -> dict[str, Tensor]:
    """Averages the scores of rows [R, K]. A whole row of zeros sees no key, and does not count."""
    mass = block.sum(1)
    is_counted = mass > 0 if are_whole_shares else torch.ones(len(block), dtype=torch.bool, device="cpu")
    figures = {name: mass_at(block, keys)[(keys >= 0) & is_counted].mean() for name, keys in targets.items()}
    if are_whole_shares:  # the sink is clamped last, so that the rounding errors of rows cancel
        figures["entropy"] = entropy(block)[is_counted].mean()
        figures["sink"] = (1 - mass)[is_counted].mean().clamp(min=0)
    return figures
