"""Cuts maps down to the batch items, heads, rows and keys that they show, so that no others are saved or moved.

Each node becomes the smallest block that holds its shown cells. The block's other cells may then have any value.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..expression import nodes
from ..expression.cells import COLUMNS, PLANES, Cells, Index, as_array, distinct, places_in, simplify, take_each
from ..expression.describing import origin_of
from ..expression.evaluation import evaluate
from ..expression.factors import by_keys
from ..expression.nodes import Child, Elementwise, Node
from ..expression.origins import LateOrigin
from ..expression.patches import Patched, Scattered
from ..expression.row_nodes import Rowwise, Tiles
from ..reading.products import Product
from .duplicates import made_once
from .shown import Roots, shown_cells, written_within, zeroed_operand
from .trimming_factors import trimmed_factors

Part = Callable[[Node, Cells], Node]  # gives a node that stands for some cells of an untrimmed one


@torch.no_grad()
def trimmed(roots: Roots) -> Roots:
    """Smaller expressions of the same values, without gradients. A shared node keeps the cells that any map shows."""
    shown = shown_cells(roots)
    kept = {node: Cells.enclosing(blocks) for node, blocks in shown.items()}
    smaller: dict[Node, Node] = {}
    for keys, sharers in by_keys(shown):
        smaller.update(zip(sharers, trimmed_factors(keys, sharers, kept)))

    def part(node: Node, cells: Cells) -> Node:
        if node not in kept:
            return nodes.zeros(cells.shape, node)
        return nodes.view(smaller[node], Cells._make(map(_nearest, kept[node], cells)))

    for node in reversed(shown):
        if node not in smaller:
            is_same = kept[node].shape == node.shape and all(smaller.get(child) is child for child in node.children)
            is_same &= not isinstance(node, Elementwise) or zeroed_operand(node) is None
            smaller[node] = node if is_same else _trimmed_node(node, kept[node], shown[node], part)
        if node.origin is not None and smaller[node] is not node:
            smaller[node] = copy.copy(smaller[node])  # it may be a node of the untrimmed map
            smaller[node].origin = _record_of(node, kept[node])
    return Roots(part(root, Cells.all(root.shape)) for root in roots.children)


def _record_of(node: Node, cells: Cells) -> LateOrigin | None:
    """Read at once, since the mask that tells the padding is about to be trimmed."""
    whole = origin_of(node, with_padding=True)
    return whole and functools.partial(whole.picked, cells)


def _nearest(kept: Index, wanted: Index) -> Index:
    """Finds where each wanted position is among the kept ones. One that was not kept gets a neighbour's place."""
    if isinstance(kept, range) and isinstance(wanted, range) and kept.start <= wanted.start <= wanted.stop <= kept.stop:
        return places_in(kept, wanted)
    return simplify(np.searchsorted(as_array(kept), as_array(wanted)).clip(max=len(kept) - 1))


def _trimmed_node(node: Node, cells: Cells, blocks: Sequence[Cells], part: Part) -> Node:
    """The block `cells` of any node but factors. Only `blocks` need keep their values."""
    children = node.children

    def over(sources: Sequence[Cells]) -> Node:
        return node.rebuilt(list(map(part, children, sources)), lambda tensor: tensor)

    match node:
        case nodes.Dense():
            return type(node)(made_once(node.values, take_each(node.values, cells)), cells.shape)
        case nodes.View():
            return part(children[0], cells.within(node.cells))
        case nodes.Transposed():
            return over([cells.transposed()])
        case nodes.Concat():
            parts = [part(child, own) for child, own, _ in node.split(cells)[0]]
            if all(each.dtype != node.dtype for each in parts):  # an empty part keeps the dtype
                parts.append(nodes.zeros(cells.along(node.axis, range(0)).shape, node))
            return nodes.Concat(parts, node.axis) if len(parts) > 1 else parts[0]
        case nodes.Reduced():
            return over([node.members(cells)])
        case Elementwise():
            return _trimmed_elementwise(node, [part(child, cells) for child in children])
        case Rowwise():
            rows = over(node.sources(cells))
            return nodes.view(rows, Cells.all(rows.shape).along(COLUMNS, cells.columns))
        case Product():
            return over(node.sources(cells))
        case Tiles():
            return _trimmed_tiles(node, cells, part)
        case Patched():
            inside, targets = node.overlap(cells)
            if inside.size in (0, cells.size):
                return part(children[1], inside) if inside.size else part(children[0], cells)
            return Patched([part(children[0], cells), part(children[1], inside)], targets)
        case Scattered():
            return _trimmed_scattered(node, cells, blocks, part(children[0], cells))
    return over([cells] * len(children))


def _trimmed_elementwise(node: Elementwise, operands: list[Node]) -> Node:
    if node.options["operator"] == "with_values_of":
        return nodes.cast(operands[1], node.dtype)
    if (place := zeroed_operand(node)) is not None:  # a cell that is not shown may overflow, and inf * 0 is not 0
        chosen, arguments = [nodes.cast(operands[1 - place], torch.bool), operands[place]], (Child(0), Child(1), 0)
        operands[place] = Elementwise(chosen, "torch.where", arguments, {}, operands[place].dtype)
    return node.rebuilt(operands, lambda tensor: tensor)


def _trimmed_tiles(node: Tiles, cells: Cells, part: Part) -> Node:
    planes, rows, columns = (index[as_array(cells.planes)] for index in node.corners)
    planes, owners = distinct(planes)
    source, corners = [planes], [owners]
    for firsts, count, step in zip((rows, columns), node.shape[1:], node.steps):
        source.append(range(int(firsts.min()), int(firsts.max() + (count - 1) * step + 1)))
        corners.append(firsts - firsts.min())
    tiles = Tiles([part(node.children[0], Cells._make(source))], Cells._make(corners), node.steps, node.shape[1:])
    return nodes.view(tiles, cells.along(PLANES, range(len(cells.planes))))


def _trimmed_scattered(node: Scattered, cells: Cells, blocks: Sequence[Cells], base: Node) -> Node:
    is_shown = np.logical_or.reduce([written_within(node, block)[0] for block in blocks])
    if not is_shown.any():
        return base
    positions = np.ravel_multi_index([each[is_shown] for each in written_within(node, cells)[1]], cells.shape)
    written = Cells(range(1), range(1), simplify(np.flatnonzero(is_shown)))
    values = evaluate(node.children[1], written).to(node.children[1].dtype)
    return Scattered([base, nodes.Dense(values, written.shape)], simplify(positions))
