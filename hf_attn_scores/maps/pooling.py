"""Pools a map into bins that do not overlap. A cell is the mean, over a bin's rows, of their weight on a bin's keys."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec import BLOCK_CELLS
from . import readouts
from .tensor import AttentionMap, in_fp32


def step_for(length: int, most_bins: int) -> int:
    """The smallest power of two that cuts `length` into no more bins than that. The last bin may be short."""
    return 1 << (max(1, -(-length // most_bins)) - 1).bit_length()


def plain(values: Tensor) -> Tensor:
    """The fp32 values of a map or of a tensor."""
    values = in_fp32(values)
    return values.dense() if isinstance(values, AttentionMap) else values


def over_keys(rows: Tensor, step: int) -> Tensor:
    """Sums each `step` keys of [..., Q, K], to a plain tensor on the host."""
    keys = rows.shape[-1]
    if isinstance(rows, AttentionMap) and step > 1:
        bins = [(first, min(keys, first + step)) for first in range(0, keys, step)]
        return readouts.span_mass(rows.float(), bins).float().cpu()
    return F.pad(plain(rows), (0, -keys % step)).unflatten(-1, (-1, step)).sum(-1).cpu()


def over_rows(values: Tensor, step: int) -> Tensor:
    """Averages each `step` rows of a plain [..., Q, K]."""
    rows = values.shape[-2]
    counts = (rows - torch.arange(0, rows, step, device="cpu")).clamp(max=step)
    return F.pad(values, (0, 0, 0, -rows % step)).unflatten(-2, (-1, step)).sum(-2) / counts[:, None]


def pooled(values: Tensor, row_step: int, key_step: int, is_sampled: bool = False) -> Tensor:
    """Pools [..., Q, K], a part of its rows at a time. `is_sampled` reads only the last row of each bin."""
    *leading, rows, keys = values.shape
    if is_sampled:
        lasts = [min(rows, first + row_step) - 1 for first in range(0, rows, row_step)]
        return over_keys(values[..., lasts, :], key_step)
    width = math.prod(leading) * (-(-keys // key_step) if isinstance(values, AttentionMap) else keys)
    at_once = row_step * max(1, BLOCK_CELLS // (width * row_step))
    parts = (values[..., first : first + at_once, :] for first in range(0, rows, at_once))
    return torch.cat([over_rows(over_keys(part, key_step), row_step) for part in parts], -2)
