"""Keeps the values of maps that were saved by a release in which a cast from half precision did not round."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch

from ..expression import nodes
from ..expression.nodes import Cast, Child, Elementwise, Node
from ..expression.operators import COMPARISONS, ELEMENTWISE


def with_earlier_rounding(kind: str, children: list[Node], fields: dict[str, Any]) -> tuple[list[Node], dict[str, Any]]:
    """The children and fields with which a stored node has the values that it had when it was saved."""
    if kind == "cast":
        return children, fields | {"keeps_fp32": True}
    if kind == "concat":
        dtype = functools.reduce(torch.promote_types, (child.dtype for child in children))
        return [child if child.dtype == dtype else Cast([child], dtype, True) for child in children], fields
    if kind == "elementwise" and ELEMENTWISE[fields["operator"]] in COMPARISONS:
        for own, other in itertools.permutations((*fields["args"], *fields["kwargs"].values())[:2]):
            if isinstance(own, Child) and (half := _source_dtype(node := children[own])) != node.dtype:
                number = torch.full((), 0 if isinstance(other, Child) else other, dtype=node.dtype, device=node.device)
                bar = children[other] if isinstance(other, Child) else nodes.Constant(number, node.shape)
                children[own] = _rounded_where_the_bar_is(node, bar, half)
    return children, fields


def _source_dtype(node: Node) -> torch.dtype:
    """The half precision from which a node was widened, or else its own dtype."""
    if isinstance(node, nodes.View | nodes.Transposed | nodes.Concat):
        return functools.reduce(torch.promote_types, map(_source_dtype, node.children))
    is_widening = isinstance(node, Cast) and node.dtype in (torch.float32, torch.float64)
    return source if is_widening and nodes.is_half(source := _source_dtype(node.children[0])) else node.dtype


def _rounded_where_the_bar_is(node: Node, bar: Node, half: torch.dtype) -> Node:
    """A widened map was rounded against those values that could have been read from it."""
    rounded, rounded_bar = (nodes.cast(nodes.cast(each, half), each.dtype) for each in (node, bar))
    fits = Elementwise([rounded_bar, bar], "torch.eq", (Child(0), Child(1)), {}, torch.bool)
    return Elementwise([fits, rounded, node], "torch.where", (Child(0), Child(1), Child(2)), {}, node.dtype)
