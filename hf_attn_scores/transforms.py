"""Attention under torch's transforms and tracers, which can see into neither a kernel nor a lazy map.

They get the same values from ordinary operations, which they can differentiate, batch and export.
"""

from __future__ import annotations

import contextlib
import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from . import torch_compat
from .backends.reference import REFERENCE, normalizer_of
from .errors import warn_once
from .spec import ALL, Logits, Normalizer, select_optional
from .torch_compat import is_transforming

_QUIET_CELLS = 1 << 24
_UNCHANGED = contextlib.nullcontext()


def outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    """For making tensors that autograd accepts and that have a version. Outside inference mode it is free."""
    return torch.inference_mode(False) if torch.is_inference_mode_enabled() else _UNCHANGED


def is_recomputing() -> bool:
    """Whether a checkpoint is running its forward pass again, within the backward pass."""
    return torch_compat.current_graph_task_id() != -1


def is_building_a_graph() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def rules_out_kernels(logits: Logits) -> bool:
    """Whether the output must come from `attention_by_torch`. vmap and torch's own graphs can call our operator."""
    if logits.mask.rule is not None and _follows_every_call():  # the operator takes no function
        return True
    if not is_transforming():
        return is_building_a_graph() and torch.onnx.is_in_onnx_export()
    if torch_compat.is_in_dual_level() or torch.compiler.is_compiling():
        return True
    return any(level.key() == torch_compat.GRAD_TRANSFORM for level in torch_compat.interpreter_stack())


def rules_out_lazy_maps() -> bool:
    """Whether a map must come from `map_by_torch`. Without `fullgraph`, torch.compile can break for a lazy one."""
    return _follows_every_call() or (torch.compiler.is_dynamo_compiling() and torch_compat.must_stay_in_one_graph())


def _follows_every_call() -> bool:
    return is_transforming() or torch.jit.is_tracing() or _is_exporting()


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """Asks outside the graph, because torch 2.10's compiler answers yes wherever it traces the question."""
    return torch.compiler.is_exporting()


def refuse_transformed_gradients(*gradients: Tensor) -> None:
    """Raises for a transform that started after the forward pass, and so finds the kernel's backward in the graph."""
    if any(torch_compat.is_legacy_batched(each) or (is_transforming() and _is_transformed(each)) for each in gradients):
        raise NotImplementedError(
            "The backward pass of flash_scores takes no batched or dual gradients (is_grads_batched, vectorize=True). "
            "Run the forward pass under the transform too, as torch.func.jacrev and torch.func.hessian do, or use "
            'attn_implementation="eager".'
        )


def refuse_second_derivatives() -> None:
    """Raises within one of our backward passes, if that pass is itself being recorded."""
    if torch.is_grad_enabled():
        raise NotImplementedError(
            'flash_scores has no second derivative (create_graph=True). Use attn_implementation="eager", or run the '
            "model without enabling it."
        )


def _is_transformed(tensor: Tensor) -> bool:
    return torch_compat.is_batched(tensor) or forward_ad.unpack_dual(tensor).tangent is not None


def without_derivatives(tensor: Tensor) -> Tensor:
    """The tensor inside the wrappers with which torch.func tracks derivatives, even those of integers."""
    while torch_compat.is_grad_tracking(tensor):
        tensor = torch_compat.get_unwrapped(tensor)
    return tensor


def attention_by_torch(logits: Logits, v: Tensor, sinks: Tensor | None, dropout: float) -> tuple[Tensor, Normalizer]:
    """The output and the normalizer, by blocks of rows. It writes nothing in place, which vmap would refuse."""
    if torch.is_grad_enabled() and any(t.requires_grad for t in (logits.q, logits.k, v)):
        _warn_if_large(logits)  # autograd keeps every block
    if (valid := logits.mask.key_valid) is not None:  # padding may hold NaN
        is_padding = ~valid.transpose(2, 3)
        logits, v = logits._replace(k=logits.k.masked_fill(is_padding, 0)), v.masked_fill(is_padding, 0)
    values, parts = v.repeat_interleave(logits.q.shape[1] // v.shape[1], dim=1), []
    # A loop would tie a graph to the length that it was traced with.
    for rows, block in [(ALL, logits.without_rule())] if is_building_a_graph() else logits.row_blocks():
        scores = REFERENCE.block(block, None)
        normalizer = normalizer_of(scores, select_optional(sinks, ALL, ALL, rows))
        weights = F.dropout(normalizer.log_probability(scores).exp(), dropout, training=dropout > 0)
        parts.append((weights @ values.to(weights.dtype), *normalizer))
    out, lse, residual = (torch.cat(pieces, dim=2) for pieces in zip(*parts))
    return out.to(v.dtype), Normalizer(lse, residual)


def map_by_torch(logits: Logits, normalizer: Normalizer, dtype: torch.dtype) -> Tensor:
    """The probabilities as an ordinary tensor. A compiler drops it from a graph in which nothing reads it."""
    _warn_if_large(logits)
    return REFERENCE.block(logits.without_rule(), normalizer).to(dtype)


def _warn_if_large(logits: Logits) -> None:
    if not is_building_a_graph() and math.prod(logits.shape) > _QUIET_CELLS:
        warn_once(
            "Under torch.func and forward-mode differentiation, attention maps and reverse-mode gradients take N x N "
            "memory, as under eager. For linear memory, call the model outside the transform and use backward()."
        )
