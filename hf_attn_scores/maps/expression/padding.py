"""Reads from a layer's mask which of its tokens are padding."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ...spec import Logits
from .origins import Origin, Padding

LOW_BIAS = -1e3  # an added number that is lower than this is meant as a mask


def padding_in(logits: Logits, origin: Origin) -> tuple[Padding, ...]:
    """For each plane, the tokens that its mask hides from every row, or in self-attention from their own."""
    batch, heads, queries, keys = logits.shape
    is_hidden, on_itself = np.zeros((batch, keys), dtype=bool), []
    is_self = origin.is_cross is False or (origin.is_cross is None and queries == keys)
    own, *places = np.intersect1d(origin.rows, origin.columns, return_indices=True)
    rows, columns = (torch.from_numpy(each[(own >= 0) & is_self]).to(logits.q.device) for each in places)
    for part in (logits.mask.key_valid, logits.mask.allowed, logits.bias):
        # One row of a mask cannot tell padding from keys that a window has passed.
        is_of_keys = part is logits.mask.key_valid or origin.is_cross or queries > 1
        if part is not None and is_of_keys and (part.shape[2] == 1 or part.stride(2) == 0):
            is_hidden |= ~_shows(part[:, :, 0]).numpy(force=True)
        elif part is not None:
            on_itself.append(_shows(part.expand(-1, -1, queries, keys)[:, :, rows, columns]))
    if logits.mask.start is not None and logits.mask.end is not None:
        start, end = (each[:, 0, :, 0].expand(-1, queries)[:, rows] for each in (logits.mask.start, logits.mask.end))
        on_itself.append((start <= columns) & (columns < end))
    on_itself.append(~wholly_masked_rows(logits).expand(-1, queries)[:, rows])
    for sees_itself in (each.numpy(force=True) for each in on_itself):
        # Some models keep every token from seeing itself.
        is_hidden[:, columns.numpy(force=True)] |= ~sees_itself & sees_itself.any(1, keepdims=True)
    by_item = [frozenset(origin.columns[each & (origin.columns >= 0)].tolist()) for each in is_hidden]
    return tuple(padding for padding in by_item for _ in range(heads))


def common_padding(paddings: Iterable[Padding | None]) -> Padding | None:
    """The tokens that are padding in every plane that knows its own."""
    known = {each for each in paddings if each is not None}
    return frozenset.intersection(*known) if len(known) > 1 else next(iter(known), None)


def wholly_masked_rows(logits: Logits) -> Tensor:
    """Marks the rows [B or 1, Q or 1] in which a model's own code hid every key, and so, as in eager, hid none."""
    if (edits := logits.edits) is None:
        return logits.q.new_zeros((1, 1), dtype=torch.bool)
    is_shift = ((edits.bias <= LOW_BIAS) & (edits.bias > -math.inf)).all(3, keepdim=True).mT
    return (edits.rows & is_shift).any(3).all(1)


def _shows(cells: Tensor) -> Tensor:
    """Where a mask's or a bias's cells [B,H,K] let their key be seen in any head."""
    return (cells if cells.dtype == torch.bool else cells > torch.finfo(cells.dtype).min / 2).any(1)
