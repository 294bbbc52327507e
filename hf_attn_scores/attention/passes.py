"""The forward and backward passes of one call. A mask rule or a bias's gradient goes by blocks of rows."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from .. import backends
from ..backends.interface import ALL_MOMENTS, Backend, BackendChoice, Forward, empty_output
from ..spec import ALL, Dropout, Logits, Normalizer, select, select_optional


class PassInputs(NamedTuple):
    """What the forward and the backward pass both take."""

    logits: Logits
    v: Tensor
    sinks: Tensor | None
    dropout: Dropout | None
    choice: BackendChoice


class InputGradients(NamedTuple):
    """The gradients of a call, each in the dtype of its input. One that is absent, or was not asked for, is empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    sinks: Tensor
    edit_bias: Tensor


def forward(inputs: PassInputs, with_moments: bool) -> Forward:
    """The output, in the dtype of the values, and the rows' totals."""
    logits, v, sinks, dropout, choice = inputs
    backend = backends.choose_forward(logits, *choice)
    if 0 in logits.shape:
        result = _forward_by_rows(backends.REFERENCE, inputs, with_moments)._replace(backend=backend.name)
    elif logits.mask.rule is not None:
        result = _forward_by_rows(backend, inputs, with_moments)
    else:
        result = backend.forward(logits, v, sinks, dropout, with_moments)
    assert result.out is not None
    return result if result.out.dtype == v.dtype else result._replace(out=result.out.to(v.dtype))


def _forward_by_rows(backend: Backend, inputs: PassInputs, with_moments: bool) -> Forward:
    logits, v, sinks, dropout, _ = inputs
    out = empty_output(logits.q, v.shape[3])
    lse, residual, moments = (out.new_empty(*out.shape[:3], width) for width in (1, 1, ALL_MOMENTS))
    for rows, block in logits.row_blocks(cells_per_row=logits.shape[0] * logits.shape[3]):
        part = backend.forward(block, v, select_optional(sinks, ALL, ALL, rows), dropout and dropout.select(rows), True)
        for whole, piece in zip((out, lse, residual, moments), (part.out, *part.normalizer, part.moments)):
            whole[:, :, rows] = piece  # type: ignore[assignment]
    return Forward(out, Normalizer(lse, residual), moments if with_moments else None, part.backend)


def backward(
    inputs: PassInputs,
    out: Tensor,
    normalizer: Normalizer,
    grad_out: Tensor,
    grad_lse: Tensor,
    with_bias: bool,
    with_edits: bool,
) -> InputGradients:
    """The gradients of the inputs, from those of the output and the logsumexp."""
    logits, v, sinks, dropout, choice = inputs
    q, k, bias, lse = logits.q, logits.k, logits.bias, normalizer.lse
    backend = backends.REFERENCE if 0 in logits.shape else backends.choose_after(logits, v.shape[3], choice.name)
    delta = (grad_out.to(lse.dtype) * out).sum(-1, keepdim=True) - grad_lse
    grad_bias, grad_sinks = q.new_empty(0), q.new_empty(0)
    grad_edits = lse.new_zeros(logits.edits.bias.shape) if with_edits and logits.edits else q.new_empty(0)
    if sinks is not None:
        grad_sinks = (normalizer.log_probability(sinks).exp() * -delta).sum_to_size(sinks.shape).contiguous()
    if not with_bias and logits.mask.rule is None:
        whole = backend.backward(logits, normalizer, v, dropout, grad_out, delta, False, with_edits)
        grad_q, grad_k, grad_v = whole.q, whole.k, whole.v
        _add_summed(grad_edits, whole.edits)
    else:
        # The gradient of a bias is dense before its broadcast axes are summed, so this too goes by blocks of rows.
        grad_q, grad_k, grad_v = empty_output(q, q.shape[3]), lse.new_zeros(k.shape), lse.new_zeros(v.shape)
        if with_bias and bias is not None:
            grad_bias = lse.new_zeros(bias.shape)
        for rows, block in logits.row_blocks():
            of_rows = dropout and dropout.select(rows), grad_out[:, :, rows], delta[:, :, rows]
            part = backend.backward(block, normalizer.select(rows=rows), v, *of_rows, with_bias, with_edits)
            grad_q[:, :, rows] = part.q
            grad_k += part.k
            grad_v += part.v
            _add_summed(grad_edits, part.edits)
            if with_bias:
                _add_summed(select(grad_bias, ALL, ALL, rows), part.logits)
        if with_bias and bias is not None:
            grad_bias = grad_bias.to(bias.dtype)
    grad_k, grad_v = grad_k.to(k.dtype).contiguous(), grad_v.to(v.dtype).contiguous()
    return InputGradients(grad_q.to(q.dtype), grad_k, grad_v, grad_bias, grad_sinks, grad_edits)


def _add_summed(total: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        total += gradient.sum_to_size(total.shape)
