"""Operations that are other names for a line of those that we have."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reading.lazy import NeedsDenseError, composes
from .operands import stand_in


def _unless(is_other_form: Any, a: Any) -> Any:
    if is_other_form:
        raise NeedsDenseError
    return a


def _expanded(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    return tuple(each.expand(shape) for each in tensors)


def _summed_to(a: Tensor, *size: Any) -> Tensor:
    shape = stand_in(a).sum_to_size(*size).shape
    sizes = (1,) * (a.dim() - len(shape)) + tuple(shape)
    dims = [dim for dim, wanted in enumerate(sizes) if wanted != a.shape[dim]]
    return (a.sum(dims, keepdim=True) if dims else a).reshape(shape)


_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    "fliplr": lambda a: a.flip(1),
    "flipud": lambda a: a.flip(0),
    "hstack": lambda tensors: torch.cat(_unless(any(each.dim() < 2 for each in tensors), tensors), 1),
    "sum_to_size": _summed_to,
    torch.broadcast_tensors: _expanded,
    torch.linalg.diagonal: lambda a, offset=0, dim1=-2, dim2=-1: a.diagonal(offset, dim1, dim2),
    torch.linalg.matmul: lambda a, other: a @ other,
    torch.linalg.matrix_norm: lambda a, ord="fro", dim=(-2, -1), keepdim=False: torch.linalg.vector_norm(
        _unless(ord != "fro", a), 2, dim, keepdim
    ),
    torch.special.logsumexp: lambda a, dim, keepdim=False: a.logsumexp(dim, keepdim),
    F.softmin: lambda a, dim=None, _stacklevel=0, dtype=None: F.softmax(-a, dim, dtype=dtype),
    F.dropout: lambda a, p=0.5, training=True, inplace=False: _unless(training and p, a),
}


@composes(*_DEFINITIONS)
def _as_defined(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    definition = _DEFINITIONS.get(function) or _DEFINITIONS[function.__name__]
    try:
        inspect.signature(definition).bind(*args, **kwargs)
    except TypeError:
        raise NeedsDenseError from None
    return definition(*args, **kwargs)
