"""The mask function that Transformers calls once a forward pass."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import Band, Mask, is_capturing
from ...torch_compat import is_transforming, is_wrapped
from ...transforms import is_building_a_graph, without_derivatives
from . import intervals
from .compact import Offsets, carrying


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: intervals.MaskFunction,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: Any = None,
    **_: Any,
) -> Tensor | None:
    """Describes `mask_function` and the padding as a `CompactMask`, or returns None if they hide nothing."""
    key_valid = None if attention_mask is None else _valid_keys(attention_mask, kv_offset, kv_length)
    sees_everything = allow_is_bidirectional_skip and key_valid is None and local_size is None
    # With no mask, a layer of a causal model that is being run both ways would fall back on its own `is_causal`.
    if sees_everything and getattr(config, "is_causal", True):
        return None
    ends_on_last_key = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    pattern = intervals.known_band(mask_function)
    band = pattern if ends_on_last_key else None
    if band is not None and q_length == 1 and not is_building_a_graph():
        first = 0 if band.behind is None else max(0, kv_length - 1 - band.behind)
        start, end = (torch.full((1, 1, 1, 1), key, dtype=torch.int32, device=device) for key in (first, kv_length))
        mask = Mask(start, end)  # a decoding step: two launches in place of ten
    else:
        queries = torch.arange(q_length, device=device)[None] + q_offset
        if (interval := intervals.known_intervals(mask_function, queries)) is not None:
            mask = intervals.as_mask(interval, kv_offset, kv_length)
        else:
            keys = torch.arange(kv_length, device=device) + kv_offset
            mask = intervals.scan(mask_function, batch_size, queries, keys)
    mask, shape = mask._replace(key_valid=key_valid, band=band), (batch_size, 1, q_length, kv_length)
    if is_transforming() and not torch.compiler.is_compiling():
        # torch.func steps aside while a tensor subclass runs, so the subclass must hold nothing of torch.func's.
        mask = mask.map_tensors(without_derivatives)
        if mask.rule is not None or any(part is not None and is_wrapped(part) for part in mask.tensors().values()):
            return carrying(mask, shape, dtype)._dense(keep=False)
    carrier = carrying(mask, shape, dtype)
    if not is_building_a_graph() and pattern != Band(None, None):  # which may be for cross-attention
        first_row = queries[0, 0] if isinstance(q_offset, Tensor) else q_offset  # the cache changes `q_offset` in place
        carrier.offsets = Offsets(first_row, kv_offset, q_length, kv_length)
    return carrier


def _valid_keys(padding: Tensor, first: int, count: int) -> Tensor | None:
    valid = padding[:, first : first + count]
    is_traced = is_building_a_graph() or is_transforming() or valid.is_meta or is_capturing(valid)
    # This waits for a GPU once a forward pass, as Transformers does for SDPA.
    if not is_traced and valid.shape[1] == count and valid.all():
        return None
    # A static cache has more slots than tokens. Padding also copies.
    return F.pad(valid.bool(), (0, count - valid.shape[1]))[:, None, None, :]
