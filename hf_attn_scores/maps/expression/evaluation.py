"""Making one block of an expression, at a cost in proportion to the number of its nodes.

Requests go down from the root, and each node joins the ones that overlap. Blocks then come back up. Neither step
recurses, so a chain may be of any length.
"""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...spec import block_cells, compute_dtype
from .cells import Cells, compose, distinct, even_parts, places_in, take, union

if TYPE_CHECKING:
    from .nodes import Node

_FREE_CELLS = 1 << 12  # computing this many spare cells costs less than a call into torch
_MOST_TASKS_TRIED = 16


class Recipe(NamedTuple):
    """How a node makes a block: from these blocks of its children, in this order."""

    needs: Sequence[tuple[Node, Cells]]
    make: Callable[..., Tensor]


class _Task:
    """A block that one node has to make, which may serve several requests."""

    __slots__ = ("block", "cells", "depth", "make", "requests")
    make: Callable[..., Tensor]

    def __init__(self, cells: Cells, depth: int) -> None:
        self.cells, self.depth = cells, depth
        self.requests: list[_Need] = []
        self.block: Tensor | None = None


class _Need:
    """The cells that a parent wants of a child, and the task whose block will hold them."""

    __slots__ = ("cells", "task")
    task: _Task

    def __init__(self, cells: Cells) -> None:
        self.cells = cells

    def result(self) -> Tensor:
        block = self.task.block
        assert block is not None
        for axis, (made, wanted) in enumerate(zip(self.task.cells, self.cells)):
            if made is not wanted:
                block = take(block, axis, places_in(made, wanted))
        return block


def evaluate(root: Node, cells: Cells) -> Tensor:
    """Computes the values of `cells`, in the node's compute dtype. The result may be a view of what a node holds."""
    request = _requested(root, cells)
    stack = [request.task]
    while stack:
        task = stack[-1]
        if missing := [each.task for each in task.requests if each.task.block is None]:
            stack += sorted(missing, key=lambda each: each.depth)  # the deepest first, so few blocks wait
        elif stack.pop().block is None:
            task.block = task.make(*(each.result() for each in task.requests))
            task.requests = []
    return request.result()


def _requested(root: Node, cells: Cells) -> _Need:
    """Passes a request down from the root, and returns it linked to every task that it needs."""
    first, turns = _Need(cells), itertools.count(1)
    waiting, deepest_first = {root: [first]}, [(0, 0, root)]
    while deepest_first:
        node = heapq.heappop(deepest_first)[2]
        for task in _tasks(node, waiting.pop(node)):
            needs, task.make = _unfilled(node, task.cells) if 0 in task.cells.shape else node.recipe(task.cells)
            for child, wanted in needs:
                if child not in waiting:
                    heapq.heappush(deepest_first, (-child.depth, next(turns), child))
                task.requests.append(request := _Need(wanted))
                waiting.setdefault(child, []).append(request)
    return first


def _unfilled(node: Node, cells: Cells) -> Recipe:
    return Recipe((), lambda: torch.empty(cells.shape, dtype=compute_dtype(node.dtype), device=node.device))


def _tasks(node: Node, requests: list[_Need]) -> list[_Task]:
    """Groups a node's requests into tasks.

    Each cell is made once and in order, however often a broadcast, an index or another parent repeats it.
    """
    tasks: list[_Task] = []
    for request in requests:
        cells = Cells._make(distinct(index)[0] for index in request.cells)
        for task in tasks[-_MOST_TASKS_TRIED:]:
            both = Cells._make(map(union, task.cells, cells))
            if both.size <= task.cells.size + cells.size + _FREE_CELLS:
                task.cells = both
                break
        else:
            tasks.append(task := _Task(cells, node.depth))
        request.task = task
    return tasks


def checkpointed(function: Callable[..., Tensor], node: Node, *arguments: object) -> Tensor:
    """Calls ``function(*arguments)`` so that autograd keeps none of its working memory."""
    if node.requires_grad and torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)
    return function(*arguments)


def in_parts(node: Node, cells: Cells, needed: int, axes: Iterable[int]) -> Recipe | None:
    """A recipe that cuts `cells` along one of `axes`, if the `needed` cells of the children are more than a block."""
    axis, budget = max(axes, key=cells.shape.__getitem__), block_cells(node.device)
    if needed <= budget or cells.shape[axis] == 1:
        return None

    def make() -> Tensor:
        # Small parts that waited to be joined would strand the large blocks that were freed between them.
        block = _unfilled(node, cells).make()
        for part in even_parts(cells.shape[axis], cells.shape[axis] * budget // needed):
            values = checkpointed(evaluate, node, node, cells.along(axis, compose(cells[axis], part)))
            block.narrow(axis, part.start, len(part)).copy_(values)
        return block

    return Recipe((), make)
