"""The node for a product of maps. It lives here because it makes its blocks by reading its factors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ..expression import nodes
from ..expression.cells import COLUMNS, PLANES, ROWS, Cells
from ..expression.evaluation import Recipe, in_parts
from ..expression.nodes import Branch, Node
from . import formulas, streaming


class Product(Branch):
    """The matrix product of its children. Rows or columns are carried through them, so no product is ever whole."""

    def __init__(self, children: Sequence[Node]) -> None:
        super().__init__(children, (*children[0].shape[:2], children[-1].shape[COLUMNS]), children[0].dtype, {})
        self.has_product = True

    def sources(self, cells: Cells) -> list[Cells]:
        """The cells of each child that `cells` are made from."""
        first, *middle, last = (Cells.all(child.shape).along(PLANES, cells.planes) for child in self.children)
        return [first.along(ROWS, cells.rows), *middle, last.along(COLUMNS, cells.columns)]

    def viewed(self, cells: Cells) -> Node:
        return Product(list(map(nodes.view, self.children, self.sources(cells))))

    def transposed(self) -> Node:
        return Product([child.transposed() for child in reversed(self.children)])

    def as_product(self) -> Sequence[Node]:
        return self.children

    def recipe(self, cells: Cells) -> Recipe:
        # What is carried through is a block's shorter side, unless the product is thinner still.
        inner = max(child.shape[ROWS] for child in self.children[1:])
        is_wide = len(cells.rows) <= min(len(cells.columns), inner)
        product = self.viewed(cells)
        *others, last = (product.transposed() if is_wide else product).children

        def make() -> Tensor:
            (block,) = streaming.read(last, formulas.of_rows(torch.clone))
            for factor in reversed(others):
                (block,) = streaming.read(factor, formulas.PRODUCT, block)
            return block.mT if is_wide else block

        carried = last.shape[PLANES] * last.shape[COLUMNS] * max(factor.shape[COLUMNS] for factor in others)
        return in_parts(self, cells, carried, (PLANES, ROWS if is_wide else COLUMNS)) or Recipe((), make)
