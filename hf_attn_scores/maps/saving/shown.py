"""Finds the cells of each node that some maps show, or that their values are computed from.

Such cells are a list of blocks, each with sorted and distinct indices. Where that list would grow long, it gives way
to one block for each plane, which may have more cells than are shown and never has fewer.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..expression import nodes, trees
from ..expression.cells import COLUMNS, PLANES, ROWS, Cells, as_array, compose, distinct, found_in, simplify, take_each
from ..expression.factors import Factors
from ..expression.nodes import Child, Elementwise, Node
from ..expression.patches import Patched, Scattered
from ..expression.row_nodes import Rowwise, Tiles
from ..reading.products import Product

_FEW_BLOCKS = 16  # more are joined only once they are too many, since a chain of writes would join them at each
_CHOOSING = {  # the names of each operator's parameters
    "torch.where": ("condition", "input", "other"),
    "Tensor.where": ("input", "condition", "other"),
    "torch.masked_fill": ("input", "mask"),
    "Tensor.masked_fill": ("input", "mask"),
}
_MULTIPLYING = ("mul", "multiply", "__mul__", "__rmul__")


class Roots(Node):
    """The nodes of several maps as one expression, so that what they share is visited once and stays shared."""

    def __init__(self, children: Iterable[Node]) -> None:
        super().__init__((0, 0, 0), torch.bool, torch.device("cpu"), False)
        self.children = tuple(children)

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        return Roots(children)


def shown_cells(roots: Roots) -> dict[Node, list[Cells]]:
    """The blocks of each node that `roots` depend on, parents first. A node that has none is left out."""
    asked = collections.defaultdict(list, {root: [Cells.all(root.shape)] for root in roots.children})
    shown = {}
    for node in reversed(list(trees.walk(roots))):
        if blocks := [block for block in asked.pop(node, ()) if block.size]:
            shown[node] = blocks = _joined(blocks, node.shape)
            for block in blocks:
                for child, cells in _sources(node, block):
                    asked[child].append(cells)
    return shown


def lines_of(blocks: Sequence[Cells], shape: nodes.Shape) -> tuple[np.ndarray, np.ndarray]:
    """Marks each plane's rows and columns that have a cell in a block: [planes, rows] and [planes, columns]."""
    rows, columns = (np.zeros((shape[PLANES], size), dtype=bool) for size in shape[1:])
    for block in blocks:
        planes = as_array(block.planes)[:, None]
        rows[planes, as_array(block.rows)] = columns[planes, as_array(block.columns)] = True
    return rows, columns


def has_logits(root: Node) -> bool:
    """Whether this is a model's own map, sliced, stacked or cast at most."""
    pending, seen = [root], {root}
    while pending:
        node = pending.pop()
        is_cast = isinstance(node, nodes.Cast) and node.dtype.is_floating_point
        if not (is_cast or isinstance(node, Factors | nodes.Constant | nodes.View | nodes.Concat | nodes.Transposed)):
            return False
        pending += [child for child in node.children if child not in seen]
        seen.update(node.children)
    return True


def zeroed_operand(node: Elementwise) -> int | None:
    """Which child is the map, if `node` multiplies probabilities by a plain tensor that has zeros."""
    if node.options["operator"].partition(".")[2] in _MULTIPLYING and len(node.children) == 2:
        for place, child in enumerate(node.children):
            plain = _plain_behind(node.children[1 - place])
            if plain is not None and has_logits(child) and not plain[0].all():  # inf * 0 would not be 0
                return place
    return None


def written_within(node: Scattered, block: Cells) -> tuple[np.ndarray, list[np.ndarray]]:
    """Which written cells lie in `block`, and each written cell's plane, row and column within `block`."""
    found, places = zip(*map(found_in, block, np.unravel_index(node.positions, node.shape)))
    return np.logical_and.reduce(found), list(places)


def _sources(node: Node, block: Cells) -> Iterable[tuple[Node, Cells]]:
    """The blocks of its children that a block of `node` is made from."""
    children = node.children
    match node:
        case nodes.View():
            return [(children[0], Cells._make(distinct(index)[0] for index in block.within(node.cells)))]
        case nodes.Transposed():
            return [(children[0], block.transposed())]
        case nodes.Concat():
            return [(child, own) for child, own, _ in node.split(block)[0]]
        case nodes.Reduced():
            return [(children[0], node.members(block))]
        case Elementwise():
            return _of_elementwise(node, block)
        case Rowwise() | Product():
            return zip(children, node.sources(block))
        case Tiles():
            return [(children[0], cells) for cells in _under_tiles(node, block)]
        case Patched():
            return _of_patched(node, block)
        case Scattered():
            return _of_scattered(node, block)
    return [(child, block) for child in children]


def _of_elementwise(node: Elementwise, block: Cells) -> Iterator[tuple[Node, Cells]]:
    """An operand is not needed where a plain mask chooses another, or multiplies it by zero."""
    operator, children = node.options["operator"], node.children
    if operator == "with_values_of":  # the first child only takes the gradient
        yield children[1], block
        return
    named = dict(zip(_CHOOSING[operator], node.args)) | node.kwargs if operator in _CHOOSING else {}
    chosen: dict[int, tuple[Node, bool]] = {}  # an operand's mask, and the value of it that lets the operand through
    if isinstance(mask := named.get("condition", named.get("mask")), Child):
        for name, side in (("input", "condition" in named), ("other", False)):
            if isinstance(named.get(name), Child):
                chosen[named[name]] = children[mask], side
    elif (place := zeroed_operand(node)) is not None:
        chosen[place] = children[1 - place], True
    for place, child in enumerate(children):
        yield from ((child, cells) for cells in (_where(*chosen[place], block) if place in chosen else [block]))


def _plain_behind(mask: Node) -> tuple[Tensor, Cells] | None:
    """The plain tensor that `mask` is a view of, and the view's cells. None if `mask` is computed."""
    mask = mask.children[0] if isinstance(mask, nodes.Cast) and mask.dtype == torch.bool else mask
    source, cells = (mask.children[0], mask.cells) if isinstance(mask, nodes.View) else (mask, Cells.all(mask.shape))
    return (source.values, cells) if isinstance(source, nodes.Dense) else None


def _where(mask: Node, side: bool, block: Cells) -> list[Cells]:
    """The rows and columns of `block` where `mask` has a value equal to `side`. A computed mask gives all."""
    if (plain := _plain_behind(mask)) is None:
        return [block]
    values, cells = plain[0], block.within(plain[1])
    planes, owners = distinct(cells.planes)
    is_chosen = (take_each(values, cells.along(PLANES, planes)).bool() == side).expand(len(planes), -1, -1)
    rows, columns = (is_chosen.any(axis).numpy(force=True)[as_array(owners)] for axis in (COLUMNS, ROWS))
    return _marked(block, rows, columns)


def _under_tiles(node: Tiles, block: Cells) -> Iterator[Cells]:
    for plane, *corner in zip(*(index[as_array(block.planes)] for index in node.corners)):
        lines = (first + as_array(index) * step for first, index, step in zip(corner, block[1:], node.steps))
        yield Cells(range(plane, plane + 1), *(distinct(index)[0] for index in lines))


def _of_patched(node: Patched, block: Cells) -> list[tuple[Node, Cells]]:
    base, patch = node.children
    is_apart = any(own[-1] < wanted[0] or wanted[-1] < own[0] for own, wanted in zip(node.cells, block))
    if is_apart or not (overlap := node.overlap(block))[0].size:
        return [(base, block)]
    inside, targets = overlap
    sources = [(patch, inside)]
    for axis, places in enumerate(targets):  # what is left of the block is peeled off, an axis at a time
        if len(places) < block.shape[axis]:
            sources.append((base, block.along(axis, simplify(np.delete(as_array(block[axis]), places)))))
            block = block.along(axis, compose(block[axis], places))
    return sources


def _of_scattered(node: Scattered, block: Cells) -> list[tuple[Node, Cells]]:
    """The earlier values are not needed where they were written over, as far as a few blocks can say so."""
    found, places = written_within(node, block)
    written = np.stack(places)[:, found]
    planes, is_left = len(block.planes), {}
    for axis, across in ((ROWS, COLUMNS), (COLUMNS, ROWS)):
        size = block.shape[axis]
        counts = np.bincount(written[PLANES] * size + written[axis], minlength=planes * size)
        is_left[axis] = counts.reshape(planes, size) < block.shape[across]
    # A write to a plain row or column is seen only where it changed a value, and so not where a mask had left zeros.
    is_row_left, is_column_left = (is_left[axis][written[PLANES], written[axis]] for axis in (ROWS, COLUMNS))
    written = written[:, is_row_left & is_column_left]
    lines = {axis: written[PLANES] * block.shape[axis] + written[axis] for axis in is_left}
    axis, across = sorted(lines, key=lambda axis: len(np.unique(lines[axis])))
    blocks = []
    if len(partly_written := np.unique(lines[axis])) <= _most_blocks(node.shape):
        for number in partly_written.tolist():
            plane, line = divmod(number, block.shape[axis])
            others = np.setdiff1d(np.flatnonzero(is_left[across][plane]), written[across, lines[axis] == number])
            rest = Cells(range(plane, plane + 1), others, others).along(axis, range(line, line + 1))
            blocks.append(rest.within(block))
            is_left[axis][plane, line] = False
    blocks += _marked(block, is_left[ROWS], is_left[COLUMNS])
    base, values = node.children
    return [(values, Cells(range(1), range(1), simplify(np.flatnonzero(found)))), *((base, each) for each in blocks)]


def _most_blocks(shape: nodes.Shape) -> int:
    return 32 + 4 * shape[PLANES]


def _marked(block: Cells, rows: np.ndarray, columns: np.ndarray) -> list[Cells]:
    """Each plane of `block`, with only its marked rows and columns. A mark may stand for a whole axis."""
    alike = collections.defaultdict(list)
    for plane in range(len(rows)):
        alike[rows[plane].tobytes(), columns[plane].tobytes()].append(plane)
    blocks = []
    for planes in alike.values():
        marks = (np.broadcast_to(each[planes[0]], size) for each, size in zip((rows, columns), block.shape[1:]))
        blocks.append(Cells(np.array(planes), *map(np.flatnonzero, marks)).within(block))
    return blocks


def _joined(blocks: list[Cells], shape: nodes.Shape) -> list[Cells]:
    """The same cells in fewer blocks."""
    if any(block.shape == shape for block in blocks):
        return [Cells.all(shape)]
    if len(blocks) == 1 or _FEW_BLOCKS < len(blocks) <= _most_blocks(shape):
        return blocks
    for axis in (PLANES, ROWS, COLUMNS):
        alike = collections.defaultdict(list)
        for block in blocks:
            others = block.along(axis, range(0))
            alike[tuple(index if isinstance(index, range) else index.tobytes() for index in others)].append(block)
        blocks = [Cells.enclosing(each) for each in alike.values()]
    if len(blocks) <= _most_blocks(shape) * 3 // 4:  # with room for more, or the next write would bring us back
        return blocks
    return [block for block in _marked(Cells.all(shape), *lines_of(blocks, shape)) if block.size]
