"""Turns what a caller passes into the tensors that define the logits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..maps.tensor import AttentionMap
from ..spec import FLOAT_DTYPES, Edits, Logits, check_broadcasts, shape_of, unexpand


def follow_autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts queries, keys and values to autocast's dtype where it is on, as SDPA does."""
    device = "cpu" if q.is_cpu else "cuda" if q.is_cuda else q.device.type  # `q.device` is slow to make
    if device == "meta" or not torch.is_autocast_enabled(device):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    q, k, v = (t.to(dtype) if t.is_floating_point() and t.dtype != torch.float64 else t for t in (q, k, v))
    return q, k, v


def in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Casts as autocast says, and widens what still differs, such as RoPE in fp32 beside values in half precision."""
    q, k, v = follow_autocast(q, k, v)
    if q.dtype == k.dtype == v.dtype:
        return q, k, v
    common = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    return q.to(common), k.to(common), v.to(common)


def joined_edits(parts: Sequence[Edits]) -> Edits:
    if len(parts) == 1:
        return parts[0]
    leading = torch.broadcast_shapes(*(each.rows.shape[:3] for each in parts))
    batch = max(len(each.bias) for each in parts)
    rows, bias = zip(*((each.rows.expand(*leading, -1), each.bias.expand(batch, -1, -1, -1)) for each in parts))
    return Edits(torch.cat(rows, 3), torch.cat(bias, 2))


def with_dense_mask(logits: Logits, name: str, mask: Tensor) -> Logits:
    """Applies a caller's mask to logits that have no boolean mask yet. An additive mask is added to their bias."""
    if mask.dtype != torch.bool and mask.dtype not in FLOAT_DTYPES:
        raise TypeError(f"`{name}` must be boolean (True attends) or additive floats, not {mask.dtype}. Try .bool().")
    if type(mask) is AttentionMap:
        mask = mask.dense()
    check_broadcasts(name, mask, shape_of(logits), logits.q.device)
    mask = mask[(None,) * (4 - mask.dim())] if mask.dim() < 4 else mask
    if not mask.requires_grad:
        mask = unexpand(mask)
    if mask.dtype == torch.bool:
        is_padding = mask.shape[1] == mask.shape[2] == 1
        masked = logits.mask._replace(key_valid=mask) if is_padding else logits.mask._replace(allowed=mask)
        return logits._replace(mask=masked)
    if mask.dtype == torch.float64 != logits.q.dtype:
        mask = mask.float()
    if logits.bias is not None:
        # Hidden keys become -inf first: in fp16, the lowest number plus a large bias is an ordinary number.
        mask = mask.masked_fill(mask <= torch.finfo(mask.dtype).min / 2, -math.inf) + logits.bias
    return logits._replace(bias=mask)
