"""Attention as an operation with two differentiable results, the output and the logsumexp.

An ordinary call goes through an autograd.Function. A traced one goes through a torch operator, whose dispatch would
cost an ordinary call as much as a small attention does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import backends, transforms
from ..backends.interface import ALL_MOMENTS, BackendChoice, empty_output
from ..spec import Band, Dropout, Edits, Logits, Mask, Normalizer, Rule, compute_dtype
from ..torch_compat import is_transforming
from . import passes


class Arguments(NamedTuple):
    """A call laid out flat, as autograd and the operator take it.

    Exported programs hold the operator's arguments by position, so a new one goes last and has a default.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    sinks: Tensor | None
    seeds: Tensor | None
    start: Tensor | None
    end: Tensor | None
    key_valid: Tensor | None
    allowed: Tensor | None
    band: Sequence[int] | None  # a reach of -1 has no limit
    scale: float
    softcap: float | None
    dropout: float
    backend: str | None
    with_moments: bool
    edit_rows: Tensor | None = None
    edit_bias: Tensor | None = None

    def choice(self) -> BackendChoice:
        return BackendChoice(self.v.shape[3], self.backend, bool(self.dropout or self.with_moments))

    def pass_inputs(self, rule: Rule | None) -> passes.PassInputs:
        band = None if self.band is None else Band._make(None if reach < 0 else reach for reach in self.band)
        mask = Mask(self.start, self.end, self.key_valid, self.allowed, rule, band)
        edits = None if self.edit_rows is None or self.edit_bias is None else Edits(self.edit_rows, self.edit_bias)
        logits = Logits(self.q, self.k, self.scale, self.softcap, mask, self.bias, edits)
        dropout = None if self.seeds is None else Dropout(self.dropout, self.seeds)
        return passes.PassInputs(logits, self.v, self.sinks, dropout, self.choice())


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? seeds, Tensor? start, Tensor? end, "
    "Tensor? key_valid, Tensor? allowed, SymInt[]? band, float scale, float? softcap, float dropout, str? backend, "
    "bool with_moments, Tensor? edit_rows=None, Tensor? edit_bias=None"
)


class Attended(NamedTuple):
    """A finished call: its output, and all that its map and the map's gradient are made from."""

    out: Tensor  # [B,H,Q,Dv]
    logits: Logits
    v: Tensor
    sinks: Tensor | None
    dropout: Dropout | None
    normalizer: Normalizer
    moments: Tensor | None
    backend: str | BackendChoice  # the one that ran, or what a traced operator was asked for


def attend(
    logits: Logits,
    v: Tensor,
    sinks: Tensor | None,
    dropout: float,
    backend: str | None,
    with_moments: bool = False,
    seeds: Tensor | None = None,
) -> Attended:
    """Runs attention on inputs that have been checked. `sinks` broadcasts to [B,H,Q,1]. `seeds` are dropout's."""
    q, mask = logits.q, logits.mask
    wide_sinks = None if sinks is None else sinks.to(compute_dtype(q.dtype))
    if transforms.rules_out_kernels(logits):
        out, normalizer = transforms.attention_by_torch(logits, v, wide_sinks, dropout)
        return Attended(out, logits, v, sinks, None, normalizer, None, backends.REFERENCE.name)
    if dropout and seeds is None:
        seeds = new_seeds(q.shape[:3], q.device)
    arguments = Arguments(
        **logits.tensors(),
        v=v,
        sinks=wide_sinks,
        seeds=seeds,
        band=None if mask.band is None else [-1 if reach is None else reach for reach in mask.band],
        scale=logits.scale,
        softcap=logits.softcap,
        dropout=dropout,
        backend=backend,
        with_moments=with_moments,
    )
    results: tuple[Any, ...]
    if mask.rule is None and _is_traced(q):
        out, lse, residual, moments = _attend_op(*arguments)
        results = out, lse, residual, moments if with_moments else None, arguments.choice()
    elif torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in arguments):
        results = _Attend.apply(*arguments, mask.rule)
    else:
        results = _forward(arguments, mask.rule)
    out, lse, residual, moments, ran = results
    dropped = None if seeds is None else Dropout(dropout, seeds)
    return Attended(out, logits, v, sinks, dropped, Normalizer(lse, residual), moments, ran)


def new_seeds(rows: Sequence[int], device: torch.device) -> Tensor:
    """Draws the seeds of a `Dropout`, for rows [B,H,Q]."""
    return torch.randint(-(2**31), 2**31 - 1, (*rows, 2), dtype=torch.int32, device=device)


def _forward(arguments: Arguments, rule: Rule | None) -> tuple[Any, ...]:
    out, (lse, residual), moments, backend = passes.forward(arguments.pass_inputs(rule), arguments.with_moments)
    return out, lse, residual, moments, backend


def _is_traced(q: Tensor) -> bool:
    return transforms.is_building_a_graph() or type(q) is not Tensor or q.is_meta or is_transforming()


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    (out, lse, residual, moments), named = output, Arguments(*inputs)._asdict()
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    ctx.save_for_backward(out, lse, residual, *tensors.values())
    ctx.tensor_names, ctx.options = list(tensors), {name: named[name] for name in named if name not in tensors}
    ctx.mark_non_differentiable(*(tensor for tensor in (residual, moments) if tensor is not None))


def _differentiate(
    backward: Callable[..., Any], ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> tuple[Any, ...]:
    """A gradient, or None, for each input. `backward` takes what `_attend_backward_op` does."""
    transforms.refuse_transformed_gradients(*(each for each in (grad_out, grad_lse) if each is not None))
    out, lse, residual, *tensors = ctx.saved_tensors
    arguments = Arguments(**dict(zip(ctx.tensor_names, tensors)), **ctx.options)
    is_needed = dict(zip(Arguments._fields, ctx.needs_input_grad))
    grad_lse = torch.zeros_like(lse) if grad_lse is None else grad_lse
    # No gradient arrives here if a readout's own backward pass has sent all of it to the queries and keys.
    if grad_out is None and grad_lse.is_cpu and not grad_lse.any():
        return tuple(torch.zeros_like(getattr(arguments, name)) if is_needed[name] else None for name in is_needed)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    given = grad_out, grad_lse, out, lse, residual, is_needed["bias"], *arguments
    gradients = passes.InputGradients(*backward(*given, with_edits=is_needed.get("edit_bias", False)))
    return tuple(getattr(gradients, name) if needed else None for name, needed in is_needed.items())


def _backward(
    grad_out: Tensor,
    grad_lse: Tensor,
    out: Tensor,
    lse: Tensor,
    residual: Tensor,
    with_bias: bool,
    *arguments: Any,
    with_edits: bool = False,
    rule: Rule | None = None,
) -> list[Tensor]:
    inputs = Arguments(*arguments).pass_inputs(rule)
    return list(passes.backward(inputs, out, Normalizer(lse, residual), grad_out, grad_lse, with_bias, with_edits))


class _Attend(torch.autograd.Function):
    """Takes the `Arguments`, and then the mask's rule, which the operator cannot take."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Any, ...]:
        *flat, ctx.rule = inputs
        out, lse, residual, moments, backend = _forward(Arguments(*flat), ctx.rule)
        _save(ctx, flat, (out, lse, residual, moments))
        ctx.set_materialize_grads(False)
        return out, lse, residual, moments, backend

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        transforms.refuse_second_derivatives()
        return *_differentiate(functools.partial(_backward, rule=ctx.rule), ctx, grad_out, grad_lse), None


@torch.library.custom_op(
    "hf_attn_scores::attend", mutates_args=(), schema=f"({_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)"
)
def _attend_op(*inputs: Any) -> tuple[Any, ...]:
    out, lse, residual, moments, _ = _forward(arguments := Arguments(*inputs), None)
    # A graph fixes its shapes before a backend is chosen, so it cannot keep moments that only some backends give.
    return out, lse, residual, moments if arguments.with_moments else lse.new_empty(0)


_attend_backward_op = torch.library.custom_op(
    "hf_attn_scores::attend_backward",
    _backward,
    mutates_args=(),
    schema="(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor residual, bool with_bias, "
    f"{_SCHEMA}, *, bool with_edits=False) -> Tensor[]",
)


@_attend_op.register_fake
def _result_shapes(*inputs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    arguments = Arguments(*inputs)
    out, rows = empty_output(arguments.q, arguments.v.shape[3]), arguments.q.shape[:3]
    moments = out.new_empty((*rows, ALL_MOMENTS) if arguments.with_moments else (0,))
    return out.to(arguments.v.dtype), out.new_empty(*rows, 1), out.new_empty(*rows, 1), moments


@_attend_backward_op.register_fake
def _gradient_shapes(*given: Any, with_edits: bool = False) -> list[Tensor]:
    _grad_out, _grad_lse, _out, _lse, _residual, with_bias, *inputs = given
    arguments = Arguments(*inputs)
    q, bias, edit_bias = arguments.q, arguments.bias if with_bias else None, arguments.edit_bias if with_edits else None
    others = arguments.k, arguments.v, bias, arguments.sinks, edit_bias
    grad_q = empty_output(q, q.shape[3]).to(q.dtype)
    return [grad_q, *(q.new_empty(0) if each is None else each.new_empty(each.shape) for each in others)]


_attend_op.register_autograd(
    lambda ctx, grad_out, grad_lse, *_: _differentiate(_attend_backward_op, ctx, grad_out, grad_lse),
    setup_context=_save,
)
