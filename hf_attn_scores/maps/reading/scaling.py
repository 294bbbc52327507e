"""Recognises a map times a number for each row or column, such as ``a / a.sum(-1, keepdim=True)``.

A readout can take such a factor out, and read the map under it in a kernel.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec import compute_dtype, is_capturing
from ..expression.cells import COLUMNS, ROWS, Cells
from ..expression.evaluation import evaluate
from ..expression.factors import FEW_ROWS, Factors
from ..expression.nodes import Cast, Child, Concat, Dense, Elementwise, Node, Reduced, Transposed, View
from ..expression.operators import PRODUCTS, QUOTIENTS
from ..expression.trees import walk

_LARGEST_FACTOR = 2.0**60  # the gradient of a quotient takes its square


class Scaling(NamedTuple):
    """Some cells of a node, as those of `source` times `factor`."""

    source: Node
    factor: Tensor  # finite, [planes, n, 1]
    is_per_result: bool  # `factor` is constant along the reduced axis; otherwise along the kept one
    applied_to: Callable[[Tensor], Tensor]  # scales values [planes, n, m], rounding just as the node's own cells do


def as_scaling(node: Elementwise, cells: Cells, flipped: bool) -> Scaling | None:
    """`cells` as a `Scaling`, if they are one, for a readout along their rows or, if `flipped`, down their columns."""
    if min(cells.shape[1:]) <= FEW_ROWS or not (_scales(node) and all(map(_may_reach_a_kernel, walk(node)))):
        return None
    place = 1 if node.function in PRODUCTS and len(node.children) == 2 and _is_plain(node.children[0]) else 0
    source, others = node.children[place], node.children[:place] + node.children[place + 1 :]
    is_same_type = node.dtype.is_floating_point and compute_dtype(source.dtype) == compute_dtype(node.dtype)
    if not (is_same_type and isinstance(node.args[place], Child) and all(map(_is_plain, others))):
        return None
    reduced, kept = (ROWS, COLUMNS) if flipped else (COLUMNS, ROWS)
    axis = next((axis for axis in (reduced, kept) if not any(each.varying(cells, axis) for each in others)), None)
    if axis is None:  # the factor is constant along neither
        return None
    line = cells.along(axis, range(first := int(cells[axis][0]), first + 1))
    operands = [evaluate(other, line) if axis == COLUMNS else evaluate(other, line).mT for other in others]

    def applied_to(values: Tensor) -> Tensor:
        return node.apply(*operands[:place], values, *operands[place:])

    ones = torch.ones(len(line.planes), max(line.shape[1:]), 1, dtype=compute_dtype(node.dtype), device=node.device)
    factor = applied_to(ones)
    # A kernel skips hidden cells, where 0 times an infinite factor is NaN.
    if factor.is_meta or is_capturing(factor) or not (factor.abs() < _LARGEST_FACTOR).all():
        return None
    return Scaling(source, factor, axis == reduced, applied_to)


def _scales(node: Node) -> bool:
    return isinstance(node, Elementwise) and node.function in PRODUCTS | QUOTIENTS and not node.kwargs


def _may_reach_a_kernel(node: Node) -> bool:
    return isinstance(node, Factors | Dense | View | Transposed | Cast | Concat | Reduced) or _scales(node)


def _is_plain(node: Node) -> bool:
    while isinstance(node, View | Transposed | Cast):
        node = node.children[0]
    return isinstance(node, Dense)
