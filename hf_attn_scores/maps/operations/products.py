"""Matrix products of a map and a plain tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec import compute_dtype
from ..reading import formulas
from ..reading.lazy import Lazy, NeedsDenseError, handles
from .shapes import permute

Function = Callable[..., Any]


def multiply(a: Lazy, x: Tensor) -> Tensor:
    """Computes ``a @ x`` for a plain `x` [..., columns, n], and leaves the result unrounded."""
    leading = np.broadcast_shapes(a.shape[:-2], tuple(x.shape[:-2]))
    a = a.with_axes((a.ndim - 2, a.ndim - 1)).broadcast_to((*leading, *a.shape[-2:]))
    operand = x.to(compute_dtype(x.dtype)).expand(*leading, *x.shape[-2:]).reshape(math.prod(leading), *x.shape[-2:])
    return a.read(a.ndim - 1, formulas.PRODUCT, operand)[0]


def swap_last_two(a: Lazy) -> Lazy:
    return permute(a, [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2])


@handles("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv")
def _matmul(function: Function, left: Lazy | Tensor, right: Lazy | Tensor) -> Tensor:
    if function is Tensor.__rmatmul__:
        function, left, right = torch.matmul, right, left
    a, x = (left, right) if isinstance(left, Lazy) else (right, left)
    if not isinstance(a, Lazy) or not isinstance(x, Tensor) or not a.node.dtype.is_floating_point:
        raise NeedsDenseError
    one_cell = x.new_ones((1,) * x.dim())
    dtype = (function(a.sample(), one_cell) if a is left else function(one_cell, a.sample())).dtype
    is_vector, on_left = x.dim() == 1, a is not left
    matrix = x[:, None] if is_vector else x.mT if on_left else x
    lazy = swap_last_two(a) if on_left else a
    clash = any(n != m and 1 not in (n, m) for n, m in zip(a.shape[:-2][::-1], x.shape[:-2][::-1]))
    if lazy.shape[-1] != matrix.shape[-2] or clash:
        raise RuntimeError(f"Shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied.")
    product = multiply(lazy, matrix).to(dtype)
    return product.squeeze(-1) if is_vector else product.mT.contiguous() if on_left else product
