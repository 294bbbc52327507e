"""The primitives that a backend provides. Masks arrive without a rule, and results are fp32 (fp64 for fp64 inputs)."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..spec import Dropout, Logits, Normalizer, compute_dtype

PRIMITIVES = ("forward", "backward", "block", "top_k", "spans", "columns")
MAX_HEAD_SIZE = 512


class Forward(NamedTuple):
    out: Tensor | None  # [B,H,Q,Dv], laid out by `empty_output`; it may already have the dtype of v
    normalizer: Normalizer
    # [B,H,Q,4], over the keys alone: the largest logit m, the sum of exp(logit - m), and the mean and variance of
    # logit - m under those weights. Every row statistic follows from these and the normalizer.
    moments: Tensor | None


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    logits: Tensor | None  # dense [B,H,Q,K], so only asked of a block of rows


class Backend(Protocol):
    name: str

    def declines(self, logits: Logits, value_size: int) -> str | None:
        """Why this backend cannot serve these inputs, or None if it can."""

    def forward(
        self, logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        """Without `v` this is the row pass. `sinks` broadcasts to [B,H,Q,1]."""

    def backward(
        self,
        logits: Logits,
        normalizer: Normalizer,
        v: Tensor,
        dropout: Dropout | None,
        grad_out: Tensor,
        delta: Tensor,
        with_logits: bool,
    ) -> Gradients:
        """`delta` is ``sum(grad_out * out) - grad_lse`` for each row."""

    def block(self, logits: Logits, normalizer: Normalizer | None) -> Tensor:
        """All probabilities [B,H,Q,K], or the logits if there is no normalizer."""

    def top_k(self, logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
        """Probabilities and keys [B,H,Q,count], largest first."""

    def spans(self, logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
        """Each row's sum or maximum over each of `spans` [S,2]: [B,H,Q,S]."""

    def columns(self, logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
        """Each column's maximum, or its sum with `weights` [B,H,Q,1]: [B,H,1,K]."""


def kernel_declines(logits: Logits, value_size: int) -> str | None:
    """The limits that our own kernels share."""
    if logits.q.dtype == torch.float64:
        return "it takes float32, bfloat16 and float16, not float64."
    if (size := max(logits.q.shape[3], value_size)) > MAX_HEAD_SIZE:
        return f"it takes head sizes up to {MAX_HEAD_SIZE}, not {size}."
    return None


def empty_output(q: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """[B,H,Q,size] with heads and tokens in the order that `q` has, which spares a model its copy after attention."""
    batch, heads, queries, _ = q.shape
    order = (0, 2, 1, 3) if q.stride(1) < q.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted(
        (batch, heads, queries, size), order, dtype=dtype or compute_dtype(q.dtype), device=q.device
    )
