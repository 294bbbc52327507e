"""Changes of dtype, device and history."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..expression import nodes, trees
from ..reading.lazy import Lazy, NeedsDenseError, handles
from ..saving.moving import moved

Function = Callable[..., Any]


def _stand_in(argument: Any) -> Any:
    return argument.sample() if isinstance(argument, Lazy) else argument


def changes_nothing(function: Function, a: Lazy | Tensor, *args: Any, **kwargs: Any) -> bool:
    """Whether a conversion would return its argument."""
    sample = _stand_in(a)
    return function(sample, *map(_stand_in, args), **kwargs) is sample


@handles(Tensor.to, Tensor.type, Tensor.type_as, Tensor.cpu, Tensor.cuda, Tensor.xpu)
@handles(Tensor.float, Tensor.double, Tensor.half, Tensor.bfloat16, Tensor.bool, Tensor.long, Tensor.int)
@handles(Tensor.short, Tensor.char, Tensor.byte)
def convert(function: Function, a: Lazy | Tensor, *args: Any, **kwargs: Any) -> Any:
    """Changes a map's dtype or device. It returns `a` itself where torch would."""
    sample = _stand_in(a)
    target = function(sample, *map(_stand_in, args), **kwargs)
    if target is sample:
        return a
    if not isinstance(a, Lazy) or not isinstance(target, Tensor):
        return target
    if target.is_complex() or target.is_meta:
        raise NeedsDenseError
    node = a.node
    if target.device != node.device:
        node = moved(node, target.device)
    return a.with_node(nodes.cast(node, target.dtype))


@handles("detach", Tensor.data.__get__)  # type: ignore[attr-defined]
def _detach(function: Function, a: Lazy) -> Lazy:
    return a.with_node(trees.detached(a.node))


@handles("contiguous", "conj", "resolve_conj", "resolve_neg", Tensor.real.__get__)  # type: ignore[attr-defined]
def _same(function: Function, a: Lazy, *args: Any, **kwargs: Any) -> Lazy:
    return a


@handles("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", torch.result_type)
def _only_needs_dtype(function: Function, *args: Any, **kwargs: Any) -> Any:
    if function is not torch.result_type and any(isinstance(argument, Lazy) for argument in args[1:]):
        raise NeedsDenseError
    return function(*map(_stand_in, args), **kwargs)


FOR_ANY_SHAPE = (convert, _detach, _same, _only_needs_dtype)
