"""The nodes whose cells each depend on others: a function along rows, and tiles of a matrix."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec import compute_dtype
from .cells import COLUMNS, PLANES, ROWS, Cells, as_array, simplify, take
from .evaluation import Recipe, in_parts
from .nodes import Branch, Node
from .operators import ALONG_ROWS


class Rowwise(Branch):
    """A function of whole rows, such as a softmax. Its children may each have any number of columns."""

    def __init__(
        self, children: Sequence[Node], operator: str, kwargs: dict[str, Any], columns: int, dtype: torch.dtype
    ) -> None:
        options = {"operator": operator, "kwargs": kwargs, "columns": columns, "dtype": dtype}
        super().__init__(children, (*children[0].shape[:2], columns), dtype, options)
        self.function, self.kwargs = ALONG_ROWS[operator], kwargs
        self.whole_axes |= {COLUMNS}

    def sources(self, cells: Cells) -> list[Cells]:
        """The cells of each child that `cells` are made from."""
        return [cells.along(COLUMNS, range(child.shape[COLUMNS])) for child in self.children]

    def recipe(self, cells: Cells) -> Recipe:
        def make(*blocks: Tensor) -> Tensor:
            rows = self.function(*blocks, dim=-1, **self.kwargs).to(compute_dtype(self.dtype))
            # A view would keep the whole rows alive.
            return rows if len(cells.columns) == rows.shape[COLUMNS] else take(rows, COLUMNS, cells.columns).clone()

        needs = list(zip(self.children, self.sources(cells)))
        return in_parts(self, cells, max(each.size for _, each in needs), (PLANES, ROWS)) or Recipe(needs, make)


class Tiles(Branch):
    """Its child's matrices cut into smaller ones, as by a reshape.

    Each plane is a grid of cells in one of the child's, with a corner of its own and the same `steps`.
    """

    def __init__(self, children: Sequence[Node], corners: Cells, steps: Sequence[int], size: Sequence[int]) -> None:
        options = {"corners": corners, "steps": tuple(steps), "size": tuple(size)}
        super().__init__(children, (len(corners.planes), size[0], size[1]), children[0].dtype, options)
        self.corners, self.steps = [as_array(index) for index in corners], steps
        reaches = (0, *((count - 1) * step for count, step in zip(size, steps)))
        for index, reach, length in zip(self.corners, reaches, children[0].shape):
            if min(reach, index.min()) < 0 or index.max() + reach >= length:
                raise ValueError("a tile reaches outside its map")

    def recipe(self, cells: Cells) -> Recipe:
        wanted, places = [], []
        offsets = np.zeros(1, dtype=np.int64), *(as_array(index) * step for index, step in zip(cells[1:], self.steps))
        for corners, offset in zip(self.corners, offsets):
            firsts, owners = np.unique(corners[as_array(cells.planes)], return_inverse=True)
            positions, inverse = np.unique((firsts[:, None] + offset).ravel(), return_inverse=True)
            wanted.append(simplify(positions))
            places.append(inverse.reshape(len(firsts), -1)[owners])

        def make(block: Tensor) -> Tensor:
            planes, rows, columns = (torch.from_numpy(each).to(block.device) for each in places)
            return block[planes[:, None], rows[:, :, None], columns[:, None]]

        source = Cells._make(wanted)
        return in_parts(self, cells, source.size // 2, (PLANES,)) or Recipe([(self.children[0], source)], make)
