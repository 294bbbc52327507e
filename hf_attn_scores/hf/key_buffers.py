"""The two ways in which a decoding step's map avoids a copy of all keys: a buffer that steps share, or dense rows."""

from __future__ import annotations

from torch import Tensor

from ..spec import Logits

_SPARE_KEYS = 32  # a growing cache copies its keys at every step; this copies them at every 32nd, or less often


def room_for(slots: int) -> int:
    return slots + max(_SPARE_KEYS, slots // 32)


def with_room(per_key: Tensor, slots: int) -> Tensor:
    """A copy with zeros added along axis 2."""
    roomy = per_key.new_empty(*per_key.shape[:2], slots, *per_key.shape[3:])
    roomy[:, :, : per_key.shape[2]] = per_key
    roomy[:, :, per_key.shape[2] :] = 0
    return roomy


def rows_are_smaller(rows: int, bytes_of_a_key: int) -> bool:
    """Both count all heads of one sequence."""
    return 4 * rows < bytes_of_a_key


def held_as_rows(rows: Tensor, q: Tensor, kv_heads: int) -> Logits:
    """Logits whose values are `rows`, as a bias on queries and keys that have no width."""
    batch, heads, queries, keys = rows.shape
    return Logits(q.new_empty(batch, heads, queries, 0), q.new_empty(batch, kv_heads, keys, 0), 1.0, bias=rows)
