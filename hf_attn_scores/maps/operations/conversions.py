"""Conversions of a map: to a copy, to another dtype, device or history, and for NumPy, DLPack and safetensors."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ...torch_compat import is_transforming
from ..expression import nodes, trees
from ..memory.synced import EXPORTS, shares_memory_with_a_tensor
from ..reading.lazy import Lazy, NeedsDenseError
from ..saving.moving import moved
from ..tensor import AttentionMap, history_of, layout_of, unwrap, values_to_point_at, wrap
from .operands import sample, stand_in
from .rules import Function, composes, handles, intercepts


def changed_sample(function: Function, a: Tensor, *args: Any, **kwargs: Any) -> Any:
    """What a conversion makes of one cell of a map, or of all of a plain tensor. None if it returns its argument."""
    given = sample(a) if isinstance(a, AttentionMap) else a
    result = function(given, *map(sample, args), **{name: sample(value) for name, value in kwargs.items()})
    return None if result is given else result


@composes(Tensor.to, Tensor.type, Tensor.type_as, Tensor.cpu, Tensor.cuda, Tensor.xpu)
@composes(Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16, Tensor.bool, Tensor.long, Tensor.int)
@composes(Tensor.short, Tensor.char, Tensor.byte)
def _convert(function: Function, a: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Changes a map's dtype or device. It returns `a` itself where torch would."""
    if (target := changed_sample(function, a, *args, **kwargs)) is None:
        return a
    if not isinstance(a, AttentionMap) or not isinstance(target, Tensor):
        return target
    if target.is_complex() or target.is_meta:
        raise NeedsDenseError
    lazy = unwrap(a)
    node = lazy.node if target.device == lazy.node.device else moved(lazy.node, target.device)
    return lazy.with_node(nodes.cast(node, target.dtype))


@intercepts("clone")
def _clone(function: Function, a: AttentionMap, **options: Any) -> AttentionMap:
    return wrap(unwrap(a), torch.empty_like(stand_in(a), **options))


@handles("detach", Tensor.data.__get__, merged="same")  # type: ignore[attr-defined]
def _detach(function: Function, a: Lazy) -> Lazy:
    return a.with_node(trees.detached(a.node))


@handles("contiguous", "conj", "resolve_conj", "resolve_neg", Tensor.real.__get__, merged="same")  # type: ignore[attr-defined]
def _same(function: Function, a: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    return a


@intercepts(*EXPORTS)
def _export(function: Function, attention: AttentionMap, *args: Any, **kwargs: Any) -> Any:
    """Gives a map's values to NumPy or DLPack, in memory that the map watches for writes."""
    is_tracked = attention.requires_grad and torch.is_grad_enabled() and not kwargs.get("force")
    if is_tracked or is_transforming() or not (attention.is_cpu or function is Tensor.__dlpack__):
        raise NeedsDenseError  # torch copies or raises
    lazy, history, layout = unwrap(attention, is_read=False), history_of(attention), layout_of(attention)
    history = history.detached() if history.node.requires_grad else history
    with torch.inference_mode(False), torch.no_grad():
        view = history.watch(layout, lambda: lazy.dense(function.__name__), is_exported=True)
    result = function(view, *args, **kwargs)
    return history.array_of(view, result, layout) if view.numel() and shares_memory_with_a_tensor(result) else result


@intercepts(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage)
def _pointer(function: Function, attention: AttentionMap) -> Any:
    """Serves safetensors, which takes a pointer only to read. What anyone else wrote through one would be lost."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("hf_attn_scores.maps.", "torch.")):
        frame = frame.f_back
    if not (frame and frame.f_globals.get("__name__", "").startswith("safetensors.")):
        raise RuntimeError(
            f"`{function.__name__}` is not available. An attention map has no memory of its own to point to. "
            "Call a.dense(), on a slice if it is large."
        )
    return function(values_to_point_at(attention))
