"""Attention in plain torch, a block of rows at a time. It runs anywhere, and `block` is differentiable."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec import ALL, Dropout, Logits, Normalizer, compute_dtype, select, select_optional
from .interface import ALL_MOMENTS, Forward, Gradients, KeptKeys, empty_output


def without_autocast(device: torch.device) -> AbstractContextManager:
    enabled = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else nullcontext()


def _widen(logits: Logits, keys_or_values: Tensor) -> Tensor:
    wide = keys_or_values.to(compute_dtype(keys_or_values.dtype))
    valid = logits.mask.key_valid
    return wide if valid is None else wide.masked_fill(~valid.mT, 0)  # padding may hold NaN


def by_kv_head(rows: Tensor, kv_heads: int) -> Tensor:
    batch, heads, queries, size = rows.shape
    return rows.reshape(batch, kv_heads, heads // kv_heads * queries, size)


def grouped_matmul(rows: Tensor, shared: Tensor) -> Tensor:
    """[B,H,Q,n] times [B,Hkv,n,m], without repeating the KV heads."""
    return (by_kv_head(rows, shared.shape[1]) @ shared).reshape(*rows.shape[:3], shared.shape[3])


def _capped_products(logits: Logits) -> Tensor:
    q, k = (factor.to(compute_dtype(factor.dtype)) for factor in (logits.q, logits.k))
    products = grouped_matmul(q * logits.scale, k.transpose(2, 3))  # ONNX has no mT
    return products if logits.softcap is None else torch.tanh(products / logits.softcap) * logits.softcap


def _apply_masks(logits: Logits, scores: Tensor) -> Tensor:
    if (bias := logits.bias) is not None:
        scores = (scores + bias.to(scores.dtype)).masked_fill(bias <= torch.finfo(bias.dtype).min / 2, -torch.inf)
    if logits.edits is not None:
        scores = logits.edits.added_to(scores)
    visible = logits.mask.visible(scores.shape[3], scores.device)
    return scores if visible is None else scores.masked_fill(~visible, -torch.inf)


def _dropout_factor(dropout: Dropout, keys: int, dtype: torch.dtype) -> Tensor:
    offset, step = dropout.seeds.split(1, dim=-1)
    return dropout_factor(offset, step, torch.arange(keys, device=step.device), dropout.probability, dtype)


def dropout_factor(offset: Tensor, step: Tensor, key: Tensor, probability: float, dtype: torch.dtype) -> Tensor:
    """What dropout multiplies a cell by, from its row's two seeds and its key.

    It is the generator of csrc/logits.h, its 32-bit steps done in int64.
    """
    low = 0xFFFFFFFF
    x = ((offset.long() & low) + ((step.long() & low) | 1) * key) & low
    x = ((x ^ (x >> 16)) * 0x7FEB352D) & low
    x = ((x ^ (x >> 15)) * (0x846CA68B - 2**32)) & low
    kept = (x >> 8) >= int(probability * 2**24)
    return kept.to(dtype) * (1 / (1 - probability) if probability < 1 else 0)


def normalizer_of(scores: Tensor, sinks: Tensor | None) -> Normalizer:
    """Each row's logsumexp. Unlike torch's, it has finite derivatives in a row that sees nothing."""
    last = scores.new_full((), -torch.inf) if sinks is None else sinks
    scores = torch.cat([scores, last.expand(*scores.shape[:3], 1)], dim=-1)
    peak = scores.detach().amax(-1, keepdim=True)
    is_empty = peak == -torch.inf
    peak = peak.masked_fill(is_empty, 0)
    log_total = (scores - peak).exp().sum(-1, keepdim=True).masked_fill(is_empty, 1).log()
    lse = peak + log_total
    return Normalizer(lse.masked_fill(is_empty, -torch.inf), (peak - lse + log_total).detach())


def _moments(scores: Tensor) -> Tensor:
    peak = F.pad(scores, (0, 1), value=-torch.inf).amax(-1, keepdim=True)  # there may be no keys
    shifted = (scores - peak.masked_fill(peak == -torch.inf, 0)).clamp(min=-1e4)  # keeps 0 * -inf out of the sums
    total = shifted.exp().sum(-1, keepdim=True)
    weights = shifted.exp() / total.clamp(min=1)
    mean = (weights * shifted).sum(-1, keepdim=True)
    return torch.cat([peak, total, mean, (weights * (shifted - mean) ** 2).sum(-1, keepdim=True)], dim=-1)


def over_spans(p: Tensor, spans: Sequence[Sequence[int]], take_max: bool) -> Tensor:
    reduce = torch.amax if take_max else torch.sum
    return torch.stack([reduce(p[..., start:end], -1) for start, end in spans], dim=-1) if spans else p[..., :0]


class ReferenceBackend:
    name = "reference"

    def declines(self, logits: Logits, value_size: int) -> str | None:
        return None

    def block(self, logits: Logits, normalizer: Normalizer | None) -> Tensor:
        with without_autocast(logits.q.device):
            scores = _apply_masks(logits, _capped_products(logits))
            return scores if normalizer is None else normalizer.log_probability(scores).exp()

    def forward(
        self, logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        out = None if v is None else empty_output(logits.q, v.shape[3])
        v = None if v is None else _widen(logits, v)
        logits = logits._replace(k=_widen(logits, logits.k))
        lse, residual, moments = (logits.k.new_empty(*logits.shape[:3], width) for width in (1, 1, ALL_MOMENTS))
        with without_autocast(logits.q.device):
            for rows, block in logits.row_blocks():
                scores = self.block(block, None)
                normalizer = normalizer_of(scores, select_optional(sinks, ALL, ALL, rows))
                lse[:, :, rows], residual[:, :, rows] = normalizer
                if with_moments:
                    moments[:, :, rows] = _moments(scores)
                if v is not None and out is not None:
                    weights = normalizer.log_probability(scores).exp()
                    if dropout:
                        weights *= _dropout_factor(dropout.select(rows), weights.shape[3], weights.dtype)
                    out[:, :, rows] = grouped_matmul(weights, v)
        return Forward(out, Normalizer(lse, residual), moments if with_moments else None, self.name)

    def backward(
        self,
        logits: Logits,
        normalizer: Normalizer,
        v: Tensor,
        dropout: Dropout | None,
        grad_out: Tensor,
        delta: Tensor,
        with_logits: bool,
        with_edits: bool,
    ) -> Gradients:
        k, v, kv_heads = _widen(logits, logits.k), _widen(logits, v), v.shape[1]
        grad_q, grad_k, grad_v = empty_output(logits.q, k.shape[3]), torch.zeros_like(k), torch.zeros_like(v)
        grad_logits = k.new_empty(logits.shape) if with_logits else None
        grad_edits = k.new_zeros(len(k), 1, logits.edits.number, k.shape[2]) if with_edits and logits.edits else None
        with without_autocast(k.device):
            for rows, block in logits._replace(k=k).row_blocks():
                products = _capped_products(block)
                p = normalizer.select(rows=rows).log_probability(_apply_masks(block, products)).exp()
                kept = _dropout_factor(dropout.select(rows), p.shape[3], p.dtype) if dropout else 1
                grad_rows = grad_out[:, :, rows].to(k.dtype)
                grad_v += by_kv_head(p * kept, kv_heads).mT @ by_kv_head(grad_rows, kv_heads)
                grad = p * (grouped_matmul(grad_rows, v.mT) * kept - delta[:, :, rows])
                if grad_logits is not None:
                    grad_logits[:, :, rows] = grad
                if grad_edits is not None and block.edits is not None:
                    marked = block.edits.rows.expand(*grad.shape[:3], -1).to(grad.dtype)
                    grad_edits += by_kv_head(marked, 1).mT @ by_kv_head(grad, 1)
                if logits.softcap is not None:
                    grad *= 1 - (products / logits.softcap) ** 2
                grad_q[:, :, rows] = grouped_matmul(grad, k) * logits.scale
                grad_k += by_kv_head(grad, kv_heads).mT @ by_kv_head(block.q.to(k.dtype), kv_heads) * logits.scale
        return Gradients(grad_q, grad_k, grad_v, grad_logits, grad_edits)

    def _blocks(self, logits: Logits, normalizer: Normalizer) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, self.block(block, normalizer.select(rows=rows))) for rows, block in logits.row_blocks())

    def top_k(self, logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
        values, keys = zip(*(p.topk(count) for _, p in self._blocks(logits, normalizer)))
        return torch.cat(values, 2), torch.cat(keys, 2)

    def spans(self, logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
        bounds = spans.tolist()
        return torch.cat([over_spans(p, bounds, take_max) for _, p in self._blocks(logits, normalizer)], 2)

    def columns(self, logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
        reduce, merge = (torch.amax, torch.maximum) if take_max else (torch.sum, torch.add)
        parts = (
            reduce(p if weights is None else p * select(weights, ALL, ALL, rows), 2, keepdim=True)
            for rows, p in self._blocks(logits, normalizer)
        )
        return functools.reduce(merge, parts)

    def keep(self, logits: Logits, kept: KeptKeys, verdicts: Tensor, entry: int, with_logits: bool) -> Tensor | None:
        """Copies to `kept` the keys in view that it lacks, and sets `verdicts[entry]` if a key that it has differs.

        In view are the keys that are not padding, from the first that a query's interval holds to the last. The host
        never waits for the comparison. With `with_logits`, it returns the logits [B,H,Q,K].
        """
        k, start, end, key_valid = logits.k, logits.mask.start, logits.mask.end, logits.mask.key_valid
        copies, is_written = kept.keys[:, :, : k.shape[2]], kept.is_written[:, :, : k.shape[2], None]
        is_seen = torch.ones_like(is_written) if key_valid is None else key_valid.mT
        if start is not None and end is not None:
            start, end = start.clamp(min=0), end.clamp(max=k.shape[2])
            low = start.masked_fill(start >= end, k.shape[2]).amin(2, keepdim=True)
            high = end.masked_fill(start >= end, 0).amax(2, keepdim=True)
            key = torch.arange(k.shape[2], device=k.device)[:, None]
            is_seen = is_seen & (key >= low) & (key < high)
        verdicts[entry].logical_or_(((copies != k) & (is_seen & is_written)).any())
        torch.where(is_seen & ~is_written, k, copies, out=copies)
        is_written |= is_seen
        return self.block(logits, None) if with_logits else None


REFERENCE = ReferenceBackend()
