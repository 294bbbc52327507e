"""The two ways in which a decoding step's map avoids a copy of all keys: a buffer that steps share, or dense rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ..maps.factors import KeyBuffer
from ..spec import Logits

_SPARE_KEYS = 32  # a growing cache copies its keys at every step; this copies them at every 32nd, or less often


def can_hold(buffer: KeyBuffer, k: Tensor) -> bool:
    kept = buffer.tensor
    is_alike = k.shape[:2] == kept.shape[:2] and k.shape[3] == kept.shape[3] and k.dtype == kept.dtype
    return is_alike and k.device == kept.device and kept.is_inference() == torch.is_inference_mode_enabled()


def room_for(slots: int) -> int:
    return slots + max(_SPARE_KEYS, slots // 32)


def with_room(per_key: Tensor, slots: int) -> Tensor:
    """A copy with zeros added along axis 2."""
    roomy = per_key.new_empty(*per_key.shape[:2], slots, *per_key.shape[3:])
    roomy[:, :, : per_key.shape[2]] = per_key
    roomy[:, :, per_key.shape[2] :] = 0
    return roomy


def rows_are_smaller(shape: tuple[int, ...], k: Tensor) -> bool:
    _, heads, queries, _ = shape
    return heads * queries * 4 < k.shape[1] * k.shape[3] * k.itemsize


def held_as_rows(logits: Logits, rows: Tensor) -> Logits:
    """The same logits, whose values are `rows`, as a bias on queries and keys that have no width."""
    q, k = (factor.new_empty(*factor.shape[:3], 0) for factor in (logits.q, logits.k))
    return Logits(q, k, 1.0, bias=rows)
