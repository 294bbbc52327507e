"""The calls that hand a map's memory to other libraries: NumPy, DLPack and safetensors."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from ...torch_compat import is_transforming
from ..memory.synced import EXPORTS, shares_memory_with_a_tensor
from ..reading.lazy import NeedsDenseError
from ..tensor import AttentionMap, history_of, layout_of, unwrap, values_to_point_at
from .rules import Function, intercepts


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
