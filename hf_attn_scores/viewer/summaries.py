"""Summarises a layer's heads: a pooled picture of each, and the figures that they are sorted by."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..induction import induction_targets
from ..maps import readouts
from ..maps.pooling import plain, pooled, step_for
from . import packing
from .scene import Item

_POOLED_CELLS, _MOST_BINS, _FEWEST_BINS = 600_000, 256, 8  # of a whole page, and of a head's side
_SAMPLED_CELLS, _FEWEST_ROWS = 1 << 20, 32  # of a head, for its figures


def bins_for(heads: int) -> int:
    """How finely so many heads can be pooled on one page."""
    return max(_FEWEST_BINS, min(_MOST_BINS, math.isqrt(_POOLED_CELLS // heads)))


def sampled_rows(item: Item) -> np.ndarray:
    """All the rows of a short input. Of a long one, some that are evenly spaced and end with the last."""
    rows = len(item.rows.positions)
    count = min(rows, max(_FEWEST_ROWS, _SAMPLED_CELLS // len(item.keys.positions)))
    return np.arange(1, count + 1) * rows // count - 1


def summarise(item: Item, attention: Tensor, bins: int, is_sampled: bool) -> list[dict[str, Any]]:
    """Describes each head of [H, Q, K] for the page. `is_sampled` is quick, and its pictures are only a guide."""
    steps = step_for(attention.shape[1], bins), step_for(attention.shape[2], bins)
    pictures, rows = pooled(attention, *steps, is_sampled), sampled_rows(item)
    targets = {name: torch.from_numpy(keys[rows]) for name, keys in _targets(item).items()}
    summaries = []
    for head, picture in zip(attention, pictures):
        block = plain(head[torch.from_numpy(rows)]).cpu()
        are_shares = bool(min(block.min(), picture.min()) >= 0 and block.sum(1).max() < 1.02)  # bf16 rounds upwards too
        figures = _figures(block, targets, item.has_every_key) if are_shares else {}
        summaries.append(
            {
                "shares": are_shares,
                "figures": {name: packing.figure(float(value)) for name, value in figures.items()},
                "pooled": {"steps": steps, "values": packing.halves(picture), "sampled": is_sampled and steps[0] > 1},
            }
        )
    return summaries


def _figures(block: Tensor, targets: dict[str, Tensor], has_every_key: bool) -> dict[str, Tensor]:
    """Means over rows [R, K]. One that is all zero is padding, or is hidden, and does not count."""
    mass = block.sum(1)
    figures = {"entropy": readouts.entropy(block)[mass > 0].mean()}
    if has_every_key:
        figures["sink"] = (1 - mass)[mass > 0].mean().clamp(min=0)
    for name, keys in targets.items():
        figures[name] = block.gather(1, keys.clamp(min=0)[:, None])[(keys >= 0) & (mass > 0)].mean()
    return figures


def _targets(item: Item) -> dict[str, np.ndarray]:
    """For each row, the key that a previous-token head looks at, and the one that an induction head does, or -1."""
    if not item.is_one_sequence:
        return {}
    positions = item.keys.positions.tolist()
    place_of = {position: place for place, position in enumerate(positions)}
    copied = dict(zip(positions, induction_targets(item.keys.tokens or ())))
    rows = item.rows.positions.tolist()
    return {
        "previous": np.array([place_of.get(row - 1, -1) for row in rows]),
        "induction": np.array([copied.get(row) or -1 for row in rows]),
    }
