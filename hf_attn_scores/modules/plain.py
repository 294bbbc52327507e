"""Computes the plain tensor behind a lazy stand-in, and puts it in the stand-in's place for all who hold that."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from ..backends.reference import without_autocast
from ..maps.expression import trees
from ..maps.expression.cells import Cells, take_each
from ..maps.expression.evaluation import evaluate
from ..maps.expression.nodes import Dense, Node, Transposed, View
from ..maps.memory.layouts import geometry_of
from ..maps.memory.sharing import keeping_history
from ..maps.reading.lazy import Lazy
from ..maps.reading.products import Product
from ..maps.tensor import AttentionMap, history_of, layout_of, up_to_date
from ..torch_compat import DisableTorchFunction


def plain_values(node: Node, cells: Cells | None = None) -> Tensor:
    """Computes a node in one piece, by the torch calls that the model made. Axes of size 1 may stand for repeats."""
    if isinstance(node, Dense):
        return node.values if cells is None else take_each(node.values, cells)
    if cells is None and isinstance(node, Transposed):
        return plain_values(node.children[0]).mT
    if cells is None and isinstance(node, View) and isinstance(node.children[0], Dense | Transposed):
        return take_each(plain_values(node.children[0]), node.cells).expand(node.shape)
    with without_autocast(node.device):
        products = [each for each in trees.walk(node) if isinstance(each, Product) and len(each.children) == 2]
        done: dict[Node, Node] = {
            each: Dense(torch.bmm(*(plain_values(c).expand(c.shape) for c in each.children)), each.shape)
            for each in products
        }
        node = trees.replaced(node, done)
        values = (
            plain_values(node, cells) if isinstance(node, Dense) else evaluate(node, cells or Cells.all(node.shape))
        )
    return values.to(node.dtype)


def as_plain(lazy: Lazy) -> Tensor:
    """The plain tensor that a product, or maths on it, would have been."""
    with keeping_history():
        values = plain_values(lazy.node).expand(lazy.node.shape)
        values = values if isinstance(lazy.node, Product) else values.clone()  # it may be a view of what a node holds
        values = values.view(*lazy.leading, *values.shape[1:]).movedim((-2, -1), lazy.axes)
        return values.contiguous().view(lazy.outer_shape)


def memory_behind(attention: AttentionMap) -> Tensor:
    """All the memory that a map shares with its views, as a plain tensor that is laid out as it would have been."""
    up_to_date(attention)
    history = history_of(attention)
    lazy, layout = history.memory.frame.whole(history.node)
    with keeping_history():
        values = as_plain(lazy)
        return values if layout.is_contiguous() else torch.empty_like(layout, device=values.device).copy_(values)


def view_in(memory: Tensor, attention: AttentionMap) -> Tensor:
    """The part of `memory_behind` a map that the map shows."""
    layout = layout_of(attention)
    with keeping_history():
        if geometry_of(layout) == geometry_of(memory):
            return memory.view_as(memory)
        return memory.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def become_plain(stand_in: Tensor, values: Tensor) -> Tensor:
    """Makes `stand_in` be `values`, and returns it. If torch itself holds the stand-in, this returns `values`."""
    with contextlib.suppress(RuntimeError), DisableTorchFunction():
        torch.utils.swap_tensors(stand_in, values)
        return stand_in
    return values
