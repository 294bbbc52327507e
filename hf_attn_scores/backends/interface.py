"""The primitives that a backend provides. Masks arrive without a rule, and results are fp32 (fp64 for fp64 inputs)."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..spec import Band, Dropout, Logits, Normalizer, compute_dtype

PRIMITIVES = ("forward", "backward", "block", "top_k", "spans", "columns")
DEVICE_PRIMITIVES = (*PRIMITIVES, "keep")  # see `ReferenceBackend.keep`
MAX_HEAD_SIZE = 512
VECTOR_BYTES = 16  # a GPU's widest load
FEW_ROWS = 16  # for each KV head: one tile on a GPU, as in decoding
FREE_MOMENTS, ALL_MOMENTS = 2, 4  # how many a row has: see `Forward`


class BackendChoice(NamedTuple):
    """What, beside the logits, decides which backend runs a forward pass."""

    value_size: int
    name: str | None  # if the caller insists on one
    has_extras: bool  # dropout or moments, which vendors' kernels lack


class Forward(NamedTuple):
    """The results of a forward pass."""

    out: Tensor | None  # [B,H,Q,Dv], laid out by `empty_output`; it may already have the dtype of v
    normalizer: Normalizer
    # [B,H,Q,4], over the keys alone: the largest logit m, the sum of exp(logit - m), and the mean and variance of
    # logit - m under those weights. Every row statistic follows from these and the normalizer. The first two
    # cost the CPU kernel nothing, so it gives that pair, [B,H,Q,2], even when no moments were asked for.
    moments: Tensor | None
    backend: str  # the one that ran


class RowTotals(NamedTuple):
    """All that a forward pass leaves for its map."""

    normalizer: Normalizer
    moments: Tensor | None
    backend: str  # the one that ran

    @property
    def requires_grad(self) -> bool:
        return self.normalizer.lse.requires_grad


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    logits: Tensor | None  # dense [B,H,Q,K], so it is asked for one block of rows at a time
    edits: Tensor | None  # of the edits' bias, [B,1,E,K]


class KeptKeys(NamedTuple):
    """Keys that several maps share. Both tensors are contiguous, and a key never changes once it is written."""

    keys: Tensor  # [B,Hkv,slots,D]
    is_written: Tensor  # bool [B,Hkv,slots]


class Backend(Protocol):
    name: str

    def declines(self, logits: Logits, value_size: int) -> str | None:
        """Why this backend cannot serve these inputs, or None if it can."""

    def forward(
        self, logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        """The output and each row's totals, or without `v` the totals alone. `sinks` broadcasts to [B,H,Q,1]."""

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
        """The gradients of the inputs. `delta` is ``sum(grad_out * out) - grad_lse`` for each row."""

    def block(self, logits: Logits, normalizer: Normalizer | None) -> Tensor:
        """All probabilities [B,H,Q,K], or the logits if there is no normalizer."""

    def top_k(self, logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
        """Probabilities and keys [B,H,Q,count], largest first."""

    def spans(self, logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
        """Each row's sum or maximum over each of `spans` [S,2]: [B,H,Q,S]."""

    def columns(self, logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
        """Each column's maximum, or its sum with `weights` [B,H,Q,1]: [B,H,1,K]."""


def has_few_rows(logits: Logits) -> bool:
    return logits.q.shape[1] * logits.q.shape[2] <= FEW_ROWS * logits.k.shape[1]


def band_of(logits: Logits) -> Band | None:
    """The mask's band, less any limit that is too far off to hide a key. None if the intervals are no band."""
    mask, (_, _, queries, keys) = logits.mask, logits.shape
    if mask.band is None:
        return Band(None, None) if mask.start is None else None
    behind, ahead = mask.band
    return Band(
        None if behind is None or behind >= keys - 1 else behind,
        None if ahead is None or ahead >= queries - 1 else ahead,
    )


def kernel_declines(logits: Logits, value_size: int) -> str | None:
    """Why our own kernels, on any device, cannot take these inputs, or None if they can."""
    if logits.q.dtype == torch.float64:
        return "it takes float32, bfloat16 and float16, not float64."
    if (size := max(logits.q.shape[3], value_size)) > MAX_HEAD_SIZE:
        return f"it takes head sizes up to {MAX_HEAD_SIZE}, not {size}."
    return None


def empty_output(q: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocates [B,H,Q,size] with heads and tokens in the order of `q`, which spares a model a copy afterwards."""
    order = (0, 2, 1, 3) if q.stride(1) < q.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted((*q.shape[:3], size), order, dtype=dtype or compute_dtype(q.dtype), device=q.device)
