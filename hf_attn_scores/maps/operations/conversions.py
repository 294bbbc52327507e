"""Copies, and changes of dtype, device and history."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..expression import nodes, trees
from ..reading.lazy import Lazy, NeedsDenseError
from ..saving.moving import moved
from ..tensor import AttentionMap, unwrap, wrap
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
