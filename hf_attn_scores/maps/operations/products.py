"""Matrix products. One with a plain tensor is streamed, and one of two maps stays lazy."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...spec import compute_dtype
from ..expression.nodes import Node
from ..reading import formulas
from ..reading.lazy import Lazy, NeedsDenseError
from ..reading.products import Product
from ..tensor import AttentionMap, wrap
from .operands import lazy_of, sample, stand_in, widened
from .rules import Function, composes
from .shapes import permute


def multiply(a: Lazy, x: Tensor) -> Tensor:
    """Computes ``a @ x`` for a plain `x` [..., columns, n], and leaves the result unrounded."""
    leading = np.broadcast_shapes(a.shape[:-2], tuple(x.shape[:-2]))
    a = a.with_axes((a.ndim - 2, a.ndim - 1)).broadcast_to((*leading, *a.shape[-2:]))
    operand = x.to(compute_dtype(x.dtype)).expand(*leading, *x.shape[-2:]).reshape(math.prod(leading), *x.shape[-2:])
    return a.read(a.ndim - 1, formulas.PRODUCT, operand)[0]


def swap_last_two(a: Lazy) -> Lazy:
    return permute(a, [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])


@composes("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", torch.linalg.matmul)
def _matmul(function: Function, left: Any, right: Any) -> Tensor:
    if function is Tensor.__rmatmul__:
        function, left, right = torch.matmul, right, left
    if isinstance(left, AttentionMap) and isinstance(right, AttentionMap):
        return _of_two_maps(function, left, right)
    a, inner = (lazy_of(left), -1) if isinstance(left, AttentionMap) else (lazy_of(right), -2)
    if a.dim(inner) not in a.axes:
        return _over_planes(function, left, right)
    return _with_plain(function, *(lazy_of(each) if isinstance(each, AttentionMap) else each for each in (left, right)))


def _over_planes(function: Function, left: Tensor, right: Tensor) -> Tensor:
    """Mixes heads or layers, as a Linear over them does. Each plane of the result is a weighted sum of planes."""
    if not all(isinstance(each, Tensor) and each.is_floating_point() and each.numel() for each in (left, right)):
        raise NeedsDenseError
    function(*(stand_in(each).float() for each in (left, right)))  # for its errors
    dtype = function(sample(left), sample(right)).dtype
    left, right = widened(left, dtype), widened(right, dtype)
    if right.dim() == 1:
        return (left * right).sum(-1).to(dtype)
    return (left.unsqueeze(-1) * (right if left.dim() == 1 else right.unsqueeze(-3))).sum(-2).to(dtype)


def _of_two_maps(function: Function, left: Tensor, right: Tensor) -> Tensor:
    lazies = lazy_of(left), lazy_of(right)
    result = function(*map(stand_in, (left, right)))
    if not left.is_floating_point() or left.dtype != right.dtype or 0 in (*left.shape, *right.shape):
        raise NeedsDenseError
    leading = result.shape[:-2]
    factors: list[Node] = []
    for lazy in lazies:
        lazy = lazy.with_axes((lazy.ndim - 2, lazy.ndim - 1)).broadcast_to((*leading, *lazy.shape[-2:]))
        factors += lazy.node.as_product()
    if any(factor.has_product for factor in factors):  # each row of this one would need the whole of that one
        raise NeedsDenseError
    return wrap(Lazy.of_planes(Product(factors), leading)).to((sample(left) @ sample(right)).dtype)


def _with_plain(function: Function, left: Lazy | Tensor, right: Lazy | Tensor) -> Tensor:
    a, x = (left, right) if isinstance(left, Lazy) else (right, left)
    if not isinstance(a, Lazy) or not isinstance(x, Tensor) or not a.node.dtype.is_floating_point:
        raise NeedsDenseError
    dtype = function(sample(left), sample(right)).dtype
    is_vector, on_left = x.dim() == 1, a is not left
    matrix = x[:, None] if is_vector else x.mT if on_left else x
    lazy = swap_last_two(a) if on_left else a
    clash = any(n != m and 1 not in (n, m) for n, m in zip(a.shape[:-2][::-1], x.shape[:-2][::-1]))
    if lazy.shape[-1] != matrix.shape[-2] or clash:
        raise RuntimeError(f"Shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied.")
    product = multiply(lazy, matrix).to(dtype)
    return product.squeeze(-1) if is_vector else product.mT.contiguous() if on_left else product


@composes(F.linear)
def _linear(function: Function, a: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dim() != 2:
        raise NeedsDenseError
    product = a @ weight.mT
    return product if bias is None else product + bias.to(product.dtype)
