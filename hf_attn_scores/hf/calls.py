"""Reads what a layer passes to its attention function. A call that the layers repeat is read and planned once."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..attention import planned
from ..attention.planned import CheckedCall
from ..backends import plans
from ..spec import Edits, check_factors, form_of, shape_of
from ..torch_compat import is_tracing, is_transforming
from .keywords import KEYWORDS_WITH_TENSORS, is_causal, logits_of, sinks_of, weights_leave_out_sinks
from .masks.compact import CompactMask
from .model_files import has_replaced_eager


def for_each_sequence(q: Tensor, k: Tensor) -> Tensor:
    """Repeats learned queries that a layer gives once for the whole batch, as eager's product does."""
    return q.expand(k.shape[0], -1, -1, -1) if q.dim() == k.dim() == 4 and q.shape[0] == 1 != k.shape[0] else q


def read_call(
    module: nn.Module,
    factors: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    scaling: float | None,
    keywords: dict[str, Any],
    edits: Edits | None,
    may_plan: bool,
    is_wanted: bool,
    is_in_room: bool = False,
) -> CheckedCall | None:
    """Checks the layer's arguments and says what they mean. `factors` are its queries, keys and values.

    Returns None if the user has replaced the layer's eager function, which must then run in our place.
    """
    key = _key_if_repeatable(module, factors, mask, scaling, keywords) if may_plan else None
    if key is not None:  # the remembered call keeps its edits alive, so their id stays unique
        key = None if edits is not None and edits.bias.requires_grad else (key, id(edits), is_wanted, is_in_room)
    if key is not None and (known := planned.calls.get(key)):
        return known
    if has_replaced_eager(type(module)):
        return None
    q, k, v = factors
    if (repeated := for_each_sequence(q, k)) is not q:
        q, key = repeated, None
    check_factors(q, k, v)
    logits = logits_of(module, q, k, mask, scaling, keywords)._replace(edits=edits)
    if (sinks := sinks_of(logits, keywords)) is not None and weights_leave_out_sinks(module):
        return CheckedCall(form_of(logits), shape_of(logits), output_sinks=sinks)
    if key is None or (call := planned.plan_call(key, logits, v, is_wanted, is_in_room)) is None:
        return CheckedCall(form_of(logits), shape_of(logits), sinks)
    if mask is not None:  # another mask may take its id
        weakref.finalize(mask, planned.calls.pop, key, None)
    return call


def _key_if_repeatable(
    module: nn.Module, factors: tuple[Tensor, ...], mask: Any, scaling: float | None, keywords: dict[str, Any]
) -> tuple[Any, ...] | None:
    """The key in `planned.calls` for inference under a mask of intervals and padding. None for any other call."""
    q, k, v = factors
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    if is_tracing() or is_transforming() or (layout := plans.layout_of(q, k, v)) is None:
        return None
    for name in KEYWORDS_WITH_TENSORS.intersection(keywords):
        if keywords[name] is not None:
            return None
    if mask is None:
        if has_replaced_eager(type(module)):  # such a call is remembered beyond the pass that checked it
            return None
        return layout, type(module), scaling, keywords.get("softcap"), None, is_causal(module, keywords)
    if type(mask) is CompactMask and mask.values is mask.slice_of is mask.allowed is mask.rule is None:
        return layout, type(module), scaling, keywords.get("softcap"), id(mask), None
    return None
