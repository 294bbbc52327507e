"""Elementwise maths, between maps, plain tensors and numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..expression.nodes import Child, Elementwise, Node, cast, is_half
from ..expression.operators import AGAINST_TENSORS, ELEMENTWISE, MATHS, THRESHOLDS
from ..reading.lazy import Lazy, NeedsDenseError
from .indexing import nonzero
from .merged import cell_by_cell
from .operands import sample
from .rules import Function, composes, handles

_NAMES = {function: name for name, function in ELEMENTWISE.items()}


def _as_node(operand: Lazy | Tensor, shape: tuple[int, ...], like: Lazy, result: torch.dtype) -> Node:
    if isinstance(operand, Tensor):
        is_number = operand.dim() == 0 and operand.dtype == torch.float64
        if is_number and like.node.dtype.is_floating_point and torch.float64 not in (like.node.dtype, result):
            operand = operand.float()  # as torch narrows it, and MPS could not hold it otherwise
        return Lazy.of_tensor(operand.to(like.node.device).expand(shape), like.axes, copy=True).node
    return operand.broadcast_to(shape).with_axes(like.axes).node


@handles(*MATHS.values(), merged=cell_by_cell)
def apply(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Builds the lazy result of an elementwise torch function, with torch's broadcasting and dtypes."""
    if function is torch.where and len(args) + len(kwargs) == 1:
        return nonzero(None, (*args, *kwargs.values())[0], as_tuple=True)
    if function.__name__ == "masked_fill" and not kwargs and isinstance(args[2], Tensor):
        if args[2].dim() or args[2].requires_grad:
            raise NeedsDenseError
        args = (*args[:2], args[2].item())  # the only place where a tensor must stay 0-dimensional
    operands: list[Lazy | Tensor] = []

    def capture(argument: Any) -> Any:
        if isinstance(argument, np.ndarray):
            argument = torch.as_tensor(argument)
        if isinstance(argument, Lazy | Tensor):
            operands.append(argument)
            return Child(len(operands) - 1)
        return argument.item() if isinstance(argument, np.generic) else argument

    args, kwargs = tuple(map(capture, args)), {name: capture(value) for name, value in kwargs.items()}

    def sampled(argument: Any) -> Any:
        return sample(operands[argument]) if isinstance(argument, Child) else argument

    example = function(*map(sampled, args), **{name: sampled(value) for name, value in kwargs.items()})
    if not isinstance(example, Tensor):  # NotImplemented, as for `a == None`
        return example
    if example.is_complex():
        raise NeedsDenseError
    try:
        shape = np.broadcast_shapes(*(tuple(operand.shape) for operand in operands))
    except ValueError:
        raise RuntimeError(f"Shapes {[list(operand.shape) for operand in operands]} do not broadcast.") from None
    like = next(operand for operand in operands if isinstance(operand, Lazy)).broadcast_to(shape)
    children = [_as_node(operand, shape, like, example.dtype) for operand in operands]
    if example.dtype in (torch.float32, torch.float64):  # torch widens eager's rounded values
        children = [cast(child, example.dtype) if is_half(child.dtype) else child for child in children]
    elif is_half(example.dtype) and (function in THRESHOLDS or (function in AGAINST_TENSORS and len(children) > 1)):
        children = [cast(child, torch.float32) if is_half(child.dtype) else child for child in children]
    return like.with_node(Elementwise(children, _NAMES[function], args, kwargs, example.dtype))


@handles("tril", "triu")
def _triangle(function: Function, a: Lazy, diagonal: int = 0) -> Lazy:
    a = a.with_axes((a.ndim - 2, a.ndim - 1))
    rows, columns = (torch.arange(size, device=a.node.device) for size in a.shape[-2:])
    column = Lazy.of_tensor(columns.expand(a.shape), a.axes, copy=False)
    hidden = apply(torch.gt if function.__name__ == "tril" else torch.lt, column, rows[:, None] + diagonal)
    return apply(torch.masked_fill, a, hidden, 0)


@composes(F.dropout)
def _dropout(function: Function, a: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p:
        raise NeedsDenseError
    return a
