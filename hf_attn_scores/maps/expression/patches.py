"""The nodes that a write leaves: an earlier node with some of its cells replaced."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from . import nodes, trees
from .cells import Cells, Index, as_array, found_in, selector, simplify
from .evaluation import Recipe
from .nodes import Branch, Child, Node


def _last_of_each(index: Index) -> tuple[Index, Index]:
    """Drops repeats so that the last write wins: the sorted distinct positions, and where each is given last."""
    if isinstance(index, range):
        return index, range(len(index))
    positions, from_the_end = np.unique(index[::-1], return_index=True)
    return simplify(positions), simplify(len(index) - 1 - from_the_end)


class Patched(Branch):
    """The result of writing to a block: the first child, with the second in place of `cells`, which are sorted."""

    def __init__(self, children: Sequence[Node], cells: Cells) -> None:
        super().__init__(children, children[0].shape, children[0].dtype, {"cells": cells})
        self.cells = cells

    def overlap(self, cells: Cells) -> tuple[Cells, Cells]:
        """The written part of `cells`, as positions in the second child and as positions within `cells`."""
        matches = [found_in(own, as_array(wanted)) for own, wanted in zip(self.cells, cells)]
        inside = Cells._make(simplify(places[found]) for found, places in matches)
        return inside, Cells._make(simplify(np.flatnonzero(found)) for found, _ in matches)

    def recipe(self, cells: Cells) -> Recipe:
        (base, patch), (inside, targets) = self.children, self.overlap(cells)
        if inside.size in (0, cells.size):
            return Recipe([(patch, inside) if inside.size else (base, cells)], lambda block: block)
        if sum(isinstance(each, np.ndarray) for each in targets) > 1:
            targets = Cells._make(np.ix_(*map(as_array, targets)))

        def make(old: Tensor, new: Tensor) -> Tensor:
            block = old.clone(memory_format=torch.contiguous_format)
            block[tuple(map(selector, targets))] = new
            return block

        return Recipe([(base, cells), (patch, inside)], make)


class Scattered(Branch):
    """The result of writing to single cells.

    It is the first child, with the second's one row in place of the cells at `positions`, which are flat and sorted.
    """

    def __init__(self, children: Sequence[Node], positions: Index) -> None:
        super().__init__(children, children[0].shape, children[0].dtype, {"positions": positions})
        self.positions = as_array(positions)

    def recipe(self, cells: Cells) -> Recipe:
        (base, values), (_, rows, columns) = self.children, self.shape
        first_rows = as_array(cells.planes) * rows
        bounds = cells.rows[0], cells.rows[-1] + 1
        starts, ends = (np.searchsorted(self.positions, (first_rows + row) * columns) for row in bounds)
        counts = ends - starts
        near = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
        matches = list(map(found_in, cells, np.unravel_index(self.positions[near], self.shape)))
        found = matches[1][0] & matches[2][0]
        if not found.any():
            return Recipe([(base, cells)], lambda block: block)
        targets = tuple(torch.from_numpy(places[found]).to(self.device) for _, places in matches)
        needs = [(base, cells), (values, Cells(range(1), range(1), simplify(near[found])))]
        return Recipe(needs, lambda old, new: old.index_put(targets, new[0, 0]))


class Positions(Node):
    """A node whose values are its cells' flat positions. Indexing it tells which cells an index means."""

    def __init__(self, like: Node) -> None:
        super().__init__(like.shape, torch.int64, like.device, False)

    def recipe(self, cells: Cells) -> Recipe:
        planes, rows, columns = (torch.from_numpy(as_array(index)).to(self.device) for index in cells)
        return Recipe((), lambda: (planes[:, None] * self.shape[1] + rows)[..., None] * self.shape[2] + columns)


def patched(base: Node, cells: Cells, patch: Node) -> Node:
    where, picks = zip(*map(_last_of_each, cells))
    patch = nodes.view(patch, Cells._make(picks))
    if patch.shape == base.shape and patch.requires_grad >= base.requires_grad:
        return patch
    return Patched([base, patch], Cells._make(where)) if math.prod(patch.shape) else base


def scattered(base: Node, positions: np.ndarray, values: Tensor) -> Node:
    """Writes the vector `values` to the flat `positions` of `base`, and returns the new node."""
    if not len(positions):
        return base
    # Joining only what is about as large keeps a loop of n writes to log n nodes, and to n log n work.
    while isinstance(base, Scattered) and len(base.positions) <= 2 * len(positions):
        earlier = base.children[1]
        assert isinstance(earlier, nodes.Dense)
        positions, values = np.concatenate([base.positions, positions]), torch.cat([earlier.values[0, 0], values])
        base = base.children[0]
    where, picks = _last_of_each(positions)
    values = values[torch.from_numpy(as_array(picks))].reshape(1, 1, -1)
    return Scattered([base, nodes.Dense(values, (1, 1, len(where)))], where)


def with_values_of(history: Node, values: Node) -> Node:
    """The node for a write that autograd does not see: new values, whose gradient goes where the old ones' went."""
    values = trees.detached(values) if values.requires_grad else values
    if not history.requires_grad:
        return values
    return nodes.Elementwise([history, values], "with_values_of", (Child(0), Child(1)), {}, history.dtype)
