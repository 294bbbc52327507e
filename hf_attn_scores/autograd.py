"""Attention as a differentiable operation with two results, the output and the logsumexp."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import backends, transforms
from .backends.interface import Backend, Forward, empty_output
from .spec import ALL, Band, Dropout, Logits, Mask, Normalizer, Rule, compute_dtype, select, select_optional


class Attended(NamedTuple):
    out: Tensor
    normalizer: Normalizer
    moments: Tensor | None
    is_plain: bool  # with no dropout and no moments


def attend(
    logits: Logits, v: Tensor, sinks: Tensor | None, dropout: float, backend: str | None, with_moments: bool = False
) -> Attended:
    """`sinks` broadcasts to [B,H,Q,1]. The inputs have been checked."""
    q, k, scale, softcap, mask, bias = logits
    if sinks is not None:
        sinks = sinks.to(compute_dtype(q.dtype))
    if transforms.rules_out_kernels(logits):
        return Attended(*transforms.plain_attention(logits, v, sinks, dropout), None, False)
    seeds = None
    if dropout:
        seeds = torch.randint(-(2**31), 2**31 - 1, (*q.shape[:3], 2), dtype=torch.int32, device=q.device)
    band = None if mask.band is None else [-1 if reach is None else reach for reach in mask.band]
    arguments = (q, k, v, bias, sinks, seeds, *mask[:4], band, scale, softcap, dropout, backend, with_moments)
    # The dispatcher costs as much as a small attention call, so the operator is kept for tracing.
    if mask.rule is None and _is_traced(q):
        results = _attend_op(*arguments)
    elif torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in arguments[:5]):
        results = _Attend.apply(*arguments, mask.rule)
    else:
        results = _forward(*arguments, mask.rule)
    out, lse, residual, moments = results
    return Attended(out, Normalizer(lse, residual), moments if with_moments else None, not (dropout or with_moments))


def _is_traced(q: Tensor) -> bool:
    return transforms.is_building_a_graph() or type(q) is not Tensor or q.is_meta or transforms.is_transforming()


def _unpack(arguments: tuple[Any, ...]) -> tuple[Logits, Tensor, Tensor | None, Dropout | None, str | None, bool]:
    q, k, v, bias, sinks, seeds, *mask, band, scale, softcap, probability, name, with_moments, rule = arguments
    band = band and Band._make(None if reach < 0 else reach for reach in band)
    logits = Logits(q, k, scale, softcap, Mask._make((*mask, rule, band)), bias)
    return logits, v, sinks, None if seeds is None else Dropout(probability, seeds), name, with_moments


def _unless_empty(backend: Backend, logits: Logits) -> Backend:
    return backends.REFERENCE if 0 in logits.shape else backend


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    logits, v, sinks, dropout, name, with_moments = _unpack(arguments)
    backend = _unless_empty(backends.choose_forward(logits, v.shape[3], name, not (dropout or with_moments)), logits)
    if logits.mask.rule is None:
        result = backend.forward(logits, v, sinks, dropout, with_moments)
    else:
        result = _forward_by_rows(backend, logits, v, sinks, dropout)
    assert result.out is not None
    return result.out.to(v.dtype), *result.normalizer, result.moments


def _forward_by_rows(
    backend: Backend, logits: Logits, v: Tensor, sinks: Tensor | None, dropout: Dropout | None
) -> Forward:
    out = empty_output(logits.q, v.shape[3])
    lse, residual, moments = (out.new_empty(*out.shape[:3], width) for width in (1, 1, 4))
    for rows, block in logits.row_blocks(cells_per_row=logits.shape[0] * logits.shape[3]):
        part = backend.forward(block, v, select_optional(sinks, ALL, ALL, rows), dropout and dropout.select(rows), True)
        for whole, piece in zip((out, lse, residual, moments), (part.out, *part.normalizer, part.moments)):
            whole[:, :, rows] = piece  # type: ignore[assignment]
    return Forward(out, Normalizer(lse, residual), moments)


def _backward(
    grad_out: Tensor, grad_lse: Tensor, out: Tensor, lse: Tensor, residual: Tensor, with_bias: bool, *arguments: Any
) -> list[Tensor]:
    """Gradients of q, k, v, the bias and the sinks. One that is not needed is empty."""
    logits, v, sinks, dropout, name, _ = _unpack(arguments)
    backend = _unless_empty(backends.choose_after(logits, v.shape[3], name), logits)
    q, k, bias, normalizer = logits.q, logits.k, logits.bias, Normalizer(lse, residual)
    delta = (grad_out.to(lse.dtype) * out).sum(-1, keepdim=True) - grad_lse
    grad_bias, grad_sinks = q.new_empty(0), q.new_empty(0)
    if sinks is not None:
        grad_sinks = (normalizer.log_probability(sinks).exp() * -delta).sum_to_size(sinks.shape).contiguous()
    if not with_bias and logits.mask.rule is None:
        grad_q, grad_k, grad_v, _ = backend.backward(logits, normalizer, v, dropout, grad_out, delta, False)
    else:
        # The gradient of a bias is dense before its broadcast axes are summed, so this too goes by blocks of rows.
        grad_q, grad_k, grad_v = empty_output(q, q.shape[3]), lse.new_zeros(k.shape), lse.new_zeros(v.shape)
        if with_bias and bias is not None:
            grad_bias = lse.new_zeros(bias.shape)
        for rows, block in logits.row_blocks():
            part = backend.backward(
                block,
                normalizer.select(rows=rows),
                v,
                dropout and dropout.select(rows),
                grad_out[:, :, rows],
                delta[:, :, rows],
                with_bias,
            )
            grad_q[:, :, rows] = part.q
            grad_k += part.k
            grad_v += part.v
            if part.logits is not None:
                target = select(grad_bias, ALL, ALL, rows)
                target += part.logits.sum_to_size(target.shape)
        if with_bias and bias is not None:
            grad_bias = grad_bias.to(bias.dtype)
    return [grad_q.to(q.dtype), grad_k.to(k.dtype).contiguous(), grad_v.to(v.dtype).contiguous(), grad_bias, grad_sinks]


_TENSOR_ARGUMENTS = 10


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    ctx.save_for_backward(*output[:3], *inputs[:_TENSOR_ARGUMENTS])
    ctx.options = inputs[_TENSOR_ARGUMENTS:]
    ctx.mark_non_differentiable(*(tensor for tensor in output[2:] if tensor is not None))


def _differentiate(backward: Any, ctx: Any, grad_out: Tensor, grad_lse: Tensor) -> tuple[Tensor | None, ...]:
    transforms.check_gradients_are_plain(grad_out, grad_lse)
    out, lse, residual, *tensors = ctx.saved_tensors
    needed = ctx.needs_input_grad
    gradients = backward(grad_out, grad_lse, out, lse, residual, needed[3], *tensors, *ctx.options)
    return tuple(gradients[i] if wanted else None for i, wanted in enumerate(needed))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        output = _forward(*arguments)
        _save(ctx, arguments, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                'flash_scores has no second derivative (create_graph=True). Use attn_implementation="eager" for that.'
            )
        return _differentiate(_backward, ctx, grad_out, grad_lse)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? seeds, Tensor? start, Tensor? end, "
    "Tensor? key_valid, Tensor? allowed, SymInt[]? band, float scale, "
    "float? softcap, float dropout, str? backend, bool with_moments"
)
_NO_RULE: Rule | None = None


@torch.library.custom_op(
    "hf_attn_scores::attend", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _attend_op(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, lse, residual, moments = _forward(*arguments, _NO_RULE)
    return out, lse, residual, lse.new_empty(0) if moments is None else moments


@torch.library.custom_op(
    "hf_attn_scores::attend_backward",
    mutates_args=(),
    schema="(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor residual, bool with_bias, "
    f"{_ARGUMENTS}) -> Tensor[]",
)
def _attend_backward_op(*arguments: Any) -> list[Tensor]:
    return _backward(*arguments, _NO_RULE)


@_attend_op.register_fake
def _attend_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    out, rows, with_moments = empty_output(q, v.shape[3]), q.shape[:3], rest[-1]
    moments = out.new_empty((*rows, 4) if with_moments else (0,))
    return out.to(v.dtype), out.new_empty(*rows, 1), out.new_empty(*rows, 1), moments


@_attend_backward_op.register_fake
def _gradient_shapes(*arguments: Any) -> list[Tensor]:
    with_bias, q, k, v, bias, sinks = arguments[5:11]
    others = (k, v, bias if with_bias else None, sinks)
    return [
        empty_output(q, q.shape[3]).to(q.dtype),
        *(q.new_empty(0) if t is None else t.new_empty(t.shape) for t in others),
    ]


_attend_op.register_autograd(
    lambda ctx, grad_out, grad_lse, *_: _differentiate(_attend_backward_op, ctx, grad_out, grad_lse),
    setup_context=_save,
)
