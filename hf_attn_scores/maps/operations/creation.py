"""New tensors that take a map's shape or dtype."""

from __future__ import annotations

from typing import Any

import torch

from ..expression import nodes
from ..reading.lazy import Lazy, NeedsDenseError
from ..reading.limits import check_fits, is_small
from ..tensor import AttentionMap, unwrap, wrap
from .operands import sample, stand_in
from .rules import Function, composes, handles


@composes("zeros_like", "ones_like", "empty_like", "full_like", "rand_like", "randn_like", "randint_like")
def _like(function: Function, a: AttentionMap, *args: Any, **kwargs: Any) -> Any:
    lazy, name = unwrap(a), function.__name__
    options = {**kwargs, "device": kwargs.get("device") or a.device}
    dtype = kwargs.get("dtype") or a.dtype
    if is_small(a.shape) or name.startswith("rand") or kwargs.get("requires_grad") or dtype.is_complex:
        check_fits(a.shape, dtype, torch.device(options["device"]), name)
        return function(stand_in(a), *args, **options)
    value = (torch.zeros_like if name == "empty_like" else function)(stand_in(a).new_empty(()), *args, **options)
    return wrap(lazy.with_node(nodes.Constant(value, lazy.node.shape)))


@handles("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", merged="same")
def _new(function: Function, a: Lazy, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(argument, Lazy) for argument in (*args, *kwargs.values())):
        raise NeedsDenseError
    return function(sample(a), *args, **kwargs)


@handles(torch.result_type, merged="same")
def _result_type(function: Function, first: Any, second: Any) -> torch.dtype:
    return function(sample(first), sample(second))
