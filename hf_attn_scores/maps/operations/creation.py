"""Tensors that take a map's shape, and borders copied from its edges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from ..expression import nodes
from ..reading.lazy import NeedsDenseError, composes
from ..reading.limits import check_fits, is_small
from ..tensor import AttentionMap, unwrap, wrap
from .operands import lazy_of

Function = Callable[..., Any]


@composes("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like")
def _like(function: Function, a: AttentionMap, *args: Any, **kwargs: Any) -> Any:
    lazy, name = unwrap(a), function.__name__
    options = {**kwargs, "device": kwargs.get("device") or a.device}
    dtype = kwargs.get("dtype") or a.dtype
    if is_small(a.shape) or name.startswith("rand") or kwargs.get("requires_grad") or dtype.is_complex:
        check_fits(a.shape, dtype, torch.device(options["device"]), name)
        return function(a._layout, *args, **options)
    value = (torch.zeros_like if name == "empty_like" else function)(a._layout.new_empty(()), *args, **options)
    return wrap(lazy.with_node(nodes.Constant(value, lazy.node.shape)))


@composes(F.pad)
def _pad(function: Function, a: AttentionMap, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    if mode == "constant":
        raise NeedsDenseError
    lazy = lazy_of(a)
    function(a._layout, pad, mode, value)  # for its errors
    for dim, widths in zip(range(lazy.ndim)[::-1], zip(pad[::2], pad[1::2])):
        positions = torch.arange(lazy.shape[dim], device="cpu")[None]
        lazy = lazy.take(dim, function(positions, widths, mode)[0].numpy())
    return wrap(lazy)
