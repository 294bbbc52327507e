"""torch's memory-efficient forward kernel. Unlike its flash kernel, it runs before Ampere, in fp32 and under a mask."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import torch_compat
from ..spec import ALL, Band, Dropout, Logits
from .fused import CAUSAL, with_sinks
from .interface import Forward, band_of, empty_output

_ALIGNMENT = 16  # elements, of each row of a mask
_NO_MASK, _LAST_QUERY_ON_LAST_KEY = 0, 2


def needs_dense_mask(logits: Logits) -> bool:
    mask, band, (_, _, queries, keys) = logits.mask, band_of(logits), logits.shape
    is_built_in = band == Band(None, None) or (band == CAUSAL and queries <= keys)
    return not is_built_in or mask.key_valid is not None or mask.allowed is not None


class EfficientBackend:
    name = "torch_efficient"
    is_faster_than_sdpa = False

    def declines(self, logits: Logits, value_size: int) -> str | None:
        q = logits.q
        if not q.is_cuda or torch.version.hip or q.dtype == torch.float64:
            return f"it takes float32 and half precision on NVIDIA GPUs, not {q.dtype} on {q.device.type}."
        if any(part is not None for part in (logits.bias, logits.edits, logits.softcap, logits.mask.rule)):
            return "it takes no bias, edits, softcap or mask function."
        if any(size == 0 or size % 8 for size in (q.shape[3], value_size)):
            return "it takes key and value sizes that are a multiple of 8."
        return None if logits.scale > 0 else "it takes only a positive scale."

    def forward(
        self, logits: Logits, v: Tensor, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        q, k, key_valid, dtype = logits.q.detach(), logits.k.detach(), logits.mask.key_valid, v.dtype
        lacks_bf16 = dtype == torch.bfloat16 and torch.cuda.get_device_capability(q.device) < (8, 0)
        q, k, v = (each.float() if lacks_bf16 else each for each in (q, k, v.detach()))
        if key_valid is not None:  # padding may hold NaN
            k, v = k.masked_fill(~key_valid.mT, 0), v.masked_fill(~key_valid.mT, 0)
        if (group := q.shape[1] // k.shape[1]) > 1:
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        logits, v = logits._replace(q=_aligned(q), k=_aligned(k)), _aligned(v)
        if needs_dense_mask(logits):
            out, lse = _under_dense_mask(logits, v)
        else:
            out, lse = _run(logits, v, None, _LAST_QUERY_ON_LAST_KEY if band_of(logits) == CAUSAL else _NO_MASK)
        return with_sinks(self.name, logits, out, lse, sinks)


def _aligned(rows: Tensor) -> Tensor:
    is_aligned = rows.stride(3) == 1 and rows.data_ptr() % 16 == 0 and not any(s % 8 for s in rows.stride()[:3])
    return rows if is_aligned else rows.clone(memory_format=torch.contiguous_format)


def _run(logits: Logits, v: Tensor, bias: Tensor | None, mask_type: int) -> tuple[Tensor, Tensor]:
    inputs = (each.transpose(1, 2) for each in (logits.q, logits.k, v))
    out, lse, *_ = torch_compat.efficient_attention_forward(
        *inputs, bias, None, None, None, None, 0.0, mask_type, True, scale=logits.scale
    )
    return out.transpose(1, 2), lse[:, :, : logits.shape[2], None]  # its logsumexp is padded to a multiple of 32


def _under_dense_mask(logits: Logits, v: Tensor) -> tuple[Tensor, Tensor]:
    """Runs the kernel on a block of rows at a time, so that the mask is never whole."""
    batch, heads, queries, keys = logits.shape
    out = empty_output(logits.q, v.shape[3], v.dtype)
    lse = out.new_empty(batch, heads, queries, 1, dtype=torch.float32)
    mask_heads = 1 if logits.mask.allowed is None else logits.mask.allowed.shape[1]
    for rows, block in logits.row_blocks(cells_per_row=batch * mask_heads * keys):
        columns = _within_reach(logits, range(queries)[rows])
        block = block.select(ALL, ALL, ALL, columns)
        count = block.shape[3]
        visible = block.mask.visible(count, v.device)
        assert visible is not None
        is_blind = ~visible.any(3, keepdim=True)  # what the kernel makes of such a row depends on the release
        bias = v.new_zeros(*visible.shape[:3], -(-count // _ALIGNMENT) * _ALIGNMENT)[..., :count]
        bias.masked_fill_(~(visible | is_blind), -torch.inf)
        part, part_lse = _run(block, v[:, :, columns], bias.expand(block.shape), _NO_MASK)
        out[:, :, rows], lse[:, :, rows] = part.masked_fill(is_blind, 0), part_lse.masked_fill(is_blind, -torch.inf)
    return out, lse


def _within_reach(logits: Logits, rows: range) -> slice:
    """The keys, at least one, that a band lets these rows see."""
    (behind, ahead), (_, _, queries, keys) = band_of(logits) or Band(None, None), logits.shape
    first = 0 if behind is None else max(0, rows.start + keys - queries - behind)
    return slice(first, keys if ahead is None else max(first + 1, rows.stop + keys - queries + ahead))
