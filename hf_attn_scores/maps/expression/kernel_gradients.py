"""Gradients of what the kernels read from factors. Autograd cannot see into a kernel, so each has its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...backends.interface import Backend
from ...backends.reference import by_kv_head, grouped_matmul, without_autocast
from ...spec import Logits, Normalizer
from ...transforms import refuse_second_derivatives, refuse_transformed_gradients


def depends_only_on_factors(logits: Logits) -> bool:
    """Whether no bias or edit needs a gradient."""
    return not any(t is not None and t.requires_grad for t in (logits.bias, logits.edits and logits.edits.bias))


class _Block(torch.autograd.Function):
    """Probabilities from a kernel. With ``ds = p * grad``, two matrix products give the gradients of q and k."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, lse: Tensor, make: Callable[[], Tensor], scale: float) -> Tensor:
        ctx.scale = scale
        ctx.save_for_backward(q, k, p := make())
        return p

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, p = ctx.saved_tensors
        # A formula may have an infinite slope at a hidden cell's 0, as a logarithm has.
        ds = torch.where(p > 0, grad, 0).mul_(p)
        with without_autocast(q.device):
            grad_q = grouped_matmul(ds, k.to(p.dtype)) * ctx.scale
            grad_k = by_kv_head(ds, k.shape[1]).mT @ by_kv_head(q.to(p.dtype) * ctx.scale, k.shape[1])
        return grad_q.to(q.dtype), grad_k.to(k.dtype), -ds.sum(-1, keepdim=True), None, None


def differentiable_block(backend: Backend, logits: Logits, normalizer: Normalizer) -> Tensor | None:
    """The kernel's block with its gradient, or None if the logits are more than a product and a constant."""
    if logits.softcap is not None or not depends_only_on_factors(logits):
        return None
    return _Block.apply(logits.q, logits.k, normalizer.lse, lambda: backend.block(logits, normalizer), logits.scale)


# From a call's logits and normalizer and the gradient of what was read, the gradients of q, k and the logsumexp.
_Backward = Callable[[Logits, Normalizer, Tensor], tuple[Tensor, Tensor, Tensor]]


class WholeRows(NamedTuple):
    """Says that a read covers every key, so its backward pass can carry the logsumexp's gradient to q and k.

    That spares a pass. And the two terms nearly cancel, so they must be added before they are rounded to half.
    """

    learned_sinks: Tensor | None = None  # the sinks, if they need their share of that gradient


class _Read(torch.autograd.Function):
    """Gives a history to values that a kernel has read."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, lse: Tensor, sinks: Tensor | None, values: Tensor, *rest: Any
    ) -> Tensor:
        ctx.form, ctx.residual, ctx.carries_lse, ctx.differentiate = rest
        ctx.save_for_backward(q, k, lse, sinks)
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        refuse_transformed_gradients(grad)
        q, k, lse, sinks = ctx.saved_tensors
        normalizer, grad_sinks = Normalizer(lse, ctx.residual), None
        grad_q, grad_k, grad_lse = ctx.differentiate(ctx.form.of(q, k), normalizer, grad)
        if sinks is not None:
            grad_sinks = (normalizer.log_probability(sinks).exp() * grad_lse).sum_to_size(sinks.shape)
        grad_lse = torch.zeros_like(grad_lse) if ctx.carries_lse else grad_lse
        return grad_q.to(q.dtype), grad_k.to(k.dtype), grad_lse, grad_sinks, *[None] * 5


def _with_history(
    logits: Logits, normalizer: Normalizer, whole: WholeRows | None, values: Tensor, backward: _Backward
) -> Tensor:
    inputs = logits.q, logits.k, normalizer.lse, None if whole is None else whole.learned_sinks
    return _Read.apply(*inputs, values, logits.form, normalizer.residual, whole is not None, backward)


def differentiable_statistic(
    kernel: Any,
    logits: Logits,
    normalizer: Normalizer,
    whole: WholeRows | None,
    values: Tensor,
    terms: Tensor,
    lse_slope: Tensor,
) -> Tensor:
    """Gives a statistic of each row [B,H,Q,1] a history, whose gradient takes one pass of the backward kernel.

    `kernel` and `terms` are `CpuBackend.statistic_gradients` and its own.
    """

    def backward(logits: Logits, normalizer: Normalizer, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        constant, shift, linear, square = terms.split(1, dim=-1)
        constant = constant if whole is None else constant + lse_slope  # the logsumexp's slope in each logit is p
        scaled = torch.cat([constant * grad, shift, linear * grad, square * grad], dim=-1)
        grad_q, grad_k = kernel(logits, normalizer, scaled)
        return grad_q, grad_k, lse_slope * grad

    return _with_history(logits, normalizer, whole, values, backward)


# From the gradient of a result, `left` [B,H,Q,r] and `right` [B,H or 1,K,r], such that p's is ``left @ right.mT``.
Slopes = Callable[[Tensor], tuple[Tensor, Tensor]]


def side_by_side(per_head: Tensor, kv_heads: int) -> Tensor:
    """Values for each head [B,H,K,r] as values for each KV head, [B,Hkv,K,r H / Hkv]."""
    return per_head.unflatten(1, (kv_heads, -1)).transpose(2, 3).flatten(3).contiguous()


def attended(backend: Backend, logits: Logits, normalizer: Normalizer, v: Tensor) -> tuple[Tensor, Tensor]:
    """A softmax over just these keys times `v`, and each row's sum under `normalizer`. Their product is ``p @ v``."""
    out, own, _, _ = backend.forward(logits, v, None, None, False)
    assert out is not None
    return out, (normalizer.log_probability(own.lse) + own.residual).exp()


def _as_values(left: Tensor, right: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """Values belong to KV heads. Where each head has its own, they lie side by side, and a head picks its share."""
    if right.shape[1] == 1:
        return left.contiguous(), right.expand(len(left), kv_heads, -1, -1).contiguous()
    group = left.shape[1] // kv_heads
    is_own = torch.eye(group, dtype=left.dtype, device=left.device).repeat(kv_heads, 1)
    grad_out = (left[:, :, :, None] * is_own[:, None, :, None]).flatten(3)
    return grad_out, side_by_side(right, kv_heads)


def differentiable_sums(
    backend: Backend, logits: Logits, normalizer: Normalizer, whole: WholeRows | None, values: Tensor, slopes: Slopes
) -> Tensor:
    """Gives sums of probabilities a history. Their gradient is attention's own, with `right` as the values."""

    def backward(logits: Logits, normalizer: Normalizer, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        grad_out, v = _as_values(*slopes(grad), logits.k.shape[1])
        out, mass = attended(backend, logits, normalizer, v)
        through_lse = (out * grad_out).sum(-1, keepdim=True) * mass
        delta = torch.zeros_like(normalizer.lse) if whole is None else through_lse
        gradients = backend.backward(logits, normalizer, v, None, grad_out, delta, False, False)
        return gradients.q, gradients.k, -through_lse

    return _with_history(logits, normalizer, whole, values, backward)
