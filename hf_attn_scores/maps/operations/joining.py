"""Joining maps with each other and with plain tensors: cat, stack and pad."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..expression import nodes
from ..expression.cells import COLUMNS, PLANES, ROWS
from ..reading.lazy import Lazy, NeedsDenseError
from ..reading.limits import is_small
from .operands import stand_in
from .rules import Function, handles
from .shapes import unsqueeze


@handles(torch.cat, torch.concat, torch.concatenate)
def cat(function: Function | None, tensors: Sequence[Lazy | Tensor], dim: int = 0) -> Lazy:
    """Joins maps and plain tensors along `dim`, lazily."""
    first = next(part for part in tensors if isinstance(part, Lazy))
    dim = first.dim(dim)
    parts = []
    for number, part in enumerate(tensors):
        if part.shape == (0,):  # torch lets an empty vector start a loop of cats
            continue
        if len(part.shape) != first.ndim or any(n != first.shape[d] for d, n in enumerate(part.shape) if d != dim):
            raise RuntimeError(
                f"Sizes of tensors must match except in dimension {dim}: "
                f"got {list(first.shape)} and, for tensor number {number}, {list(part.shape)}."
            )
        parts.append(part.with_axes(first.axes) if isinstance(part, Lazy) else Lazy.of_tensor(part, first.axes, True))
        if parts[-1].node.device != first.node.device:
            raise RuntimeError(f"Cannot join tensors on {first.node.device} and {parts[-1].node.device}.")
    if dim in first.axes:
        node = nodes.concat([part.node for part in parts], ROWS if dim == first.axes[0] else COLUMNS)
        return Lazy(node, (*first.shape[:dim], sum(p.shape[dim] for p in parts), *first.shape[dim + 1 :]), first.axes)
    offsets = itertools.accumulate((part.node.shape[PLANES] for part in parts), initial=0)
    ids = np.concatenate([part.plane_ids() + offset for part, offset in zip(parts, offsets)], dim)
    return first.with_node(nodes.concat([part.node for part in parts], PLANES)).rearranged(ids, first.axes)


@handles(torch.stack)
def _stack(function: Function, tensors: Sequence[Lazy | Tensor], dim: int = 0) -> Lazy:
    first = next(part for part in tensors if isinstance(part, Lazy))
    dim = unsqueeze(first, 0).dim(dim)
    for number, part in enumerate(tensors):
        if tuple(part.shape) != first.shape:
            raise RuntimeError(
                f"stack expects each tensor to be equal size, but got {list(first.shape)} and, "
                f"at entry {number}, {list(part.shape)}."
            )
    return cat(None, [unsqueeze(p, dim) if isinstance(p, Lazy) else p.unsqueeze(dim) for p in tensors], dim)


@handles(torch.vstack)
def _vstack(function: Function, tensors: Sequence[Lazy | Tensor]) -> Lazy:
    return cat(None, [part if isinstance(part, Lazy) else torch.atleast_2d(part) for part in tensors], 0)


@handles(F.pad)
def _pad(function: Function, a: Lazy, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Lazy | Tensor:
    if mode == "constant":
        return _pad_with(function, a, pad, value)
    function(stand_in(a), pad, mode, value)  # for its errors
    for dim, widths in zip(range(a.ndim)[::-1], zip(pad[::2], pad[1::2])):
        a = a.take(dim, function(torch.arange(a.shape[dim], device="cpu")[None], widths, mode)[0].numpy())
    return a.dense() if is_small(a.shape) else a


@handles(torch.constant_pad_nd)
def _pad_with(function: Function, a: Lazy, pad: Sequence[int], value: float | None = None) -> Lazy:
    if len(pad) % 2 or len(pad) > 2 * a.ndim or min(pad, default=0) < 0:
        raise NeedsDenseError
    fill = torch.full((), value or 0, dtype=a.node.dtype, device=a.node.device)
    for dim, widths in zip(range(a.ndim)[::-1], zip(pad[::2], pad[1::2])):
        before, after = ([fill.expand(*a.shape[:dim], n, *a.shape[dim + 1 :])] if n else [] for n in widths)
        a = cat(None, [*before, a, *after], dim)
    return a
