"""The nodes of a lazy expression. Each is [planes, rows, columns], and can make any block of itself.

A node's `dtype` is what its values are rounded to when they leave. Blocks of half precision are carried in fp32.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..spec import block_cells, compute_dtype
from .cells import COLUMNS, PLANES, Cells, Index, as_array, compose, distinct, even_parts, simplify, take
from .operators import COMPARISONS, ELEMENTWISE, PLANE_REDUCTIONS

Shape = tuple[int, int, int]
Read = Callable[["Node", Cells], Tensor]


class Node:
    children: tuple[Node, ...] = ()
    depth = 0

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> None:
        self.shape, self.dtype, self.device, self.requires_grad = shape, dtype, device, requires_grad

    def block(self, cells: Cells, read: Read) -> Tensor:
        """`cells` is not empty. Children are reached through `read`."""
        raise NotImplementedError

    def tensors(self) -> Sequence[Tensor]:
        """Those that this node holds itself."""
        return ()

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        raise NotImplementedError


class Branch(Node):
    """A node that is built as ``Kind(children, **options)``."""

    def __init__(self, children: Sequence[Node], shape: Shape, dtype: torch.dtype, options: dict[str, Any]) -> None:
        needs_grad = dtype.is_floating_point and any(child.requires_grad for child in children)
        super().__init__(shape, dtype, children[0].device, needs_grad)
        self.children, self.options = tuple(children), options
        self.depth = 1 + max(child.depth for child in children)

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        return type(self)(children, **self.options)


class Dense(Node):
    """Plain values. An axis of size 1 stands for the whole of that axis."""

    def __init__(self, values: Tensor, shape: Shape) -> None:
        super().__init__(shape, values.dtype, values.device, values.requires_grad)
        self.values = values

    def block(self, cells: Cells, read: Read) -> Tensor:
        values = self.values
        for axis in sorted(range(3), key=lambda axis: not isinstance(cells[axis], range)):  # views before copies
            if values.shape[axis] != 1:
                values = take(values, axis, cells[axis])
        return values.to(compute_dtype(self.dtype)).expand(cells.shape)

    def tensors(self) -> Sequence[Tensor]:
        return (self.values,)

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        return Dense(convert(self.values), self.shape)


class Constant(Dense):
    """One value everywhere. As 0, it is the cells of a stitched map that no step covered."""

    def __init__(self, value: Tensor, shape: Shape) -> None:
        super().__init__(value.reshape(1, 1, 1), shape)

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        return Constant(convert(self.values), self.shape)


class View(Branch):
    def __init__(self, children: Sequence[Node], cells: Cells) -> None:
        super().__init__(children, cells.shape, children[0].dtype, {"cells": cells})
        self.cells = cells

    def block(self, cells: Cells, read: Read) -> Tensor:
        # Each cell is made once and in order, however often a broadcast or an index repeats it.
        wanted, places = zip(*map(distinct, cells.within(self.cells)))
        values = read(self.children[0], Cells._make(wanted))
        for axis, place in enumerate(places):
            values = take(values, axis, place)
        return values


class Transposed(Branch):
    def __init__(self, children: Sequence[Node]) -> None:
        planes, rows, columns = children[0].shape
        super().__init__(children, (planes, columns, rows), children[0].dtype, {})

    def block(self, cells: Cells, read: Read) -> Tensor:
        return read(self.children[0], cells.transposed()).mT


class Cast(Branch):
    def __init__(self, children: Sequence[Node], dtype: torch.dtype) -> None:
        super().__init__(children, children[0].shape, dtype, {"dtype": dtype})

    def block(self, cells: Cells, read: Read) -> Tensor:
        return read(self.children[0], cells).to(compute_dtype(self.dtype))


class Concat(Branch):
    def __init__(self, children: Sequence[Node], axis: int) -> None:
        self.axis = axis
        self.offsets = np.array([0, *itertools.accumulate(child.shape[axis] for child in children)])
        shape = Cells.all(children[0].shape).along(axis, range(self.offsets[-1])).shape
        dtype = functools.reduce(torch.promote_types, {child.dtype for child in children})
        super().__init__(children, shape, dtype, {"axis": axis})

    def split(self, cells: Cells) -> tuple[list[tuple[Node, Cells, Index]], Index]:
        """For each child that `cells` touches, its cells and their places in the result. Then the order that puts
        the children's results, joined end to end, in those places."""
        index = as_array(cells[self.axis])
        owners = np.searchsorted(self.offsets, index, side="right") - 1
        order = np.argsort(owners, kind="stable")
        parts = []
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            owner = owners[places[0]]
            own = cells.along(self.axis, simplify(index[places] - self.offsets[owner]))
            parts.append((self.children[owner], own, simplify(places)))
        return parts, simplify(np.argsort(order))

    def block(self, cells: Cells, read: Read) -> Tensor:
        parts, order = self.split(cells)
        blocks = [read(child, own).to(compute_dtype(self.dtype)) for child, own, _ in parts]
        return take(torch.cat(blocks, self.axis) if len(blocks) > 1 else blocks[0], self.axis, order)


class Child(int):
    """Stands for a child among the arguments of an elementwise operator."""


class Elementwise(Branch):
    def __init__(
        self, children: Sequence[Node], operator: str, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> None:
        options = {"operator": operator, "args": args, "kwargs": kwargs, "dtype": dtype}
        super().__init__(children, children[0].shape, dtype, options)
        self.function, self.args, self.kwargs = ELEMENTWISE[operator], args, kwargs

    def block(self, cells: Cells, read: Read) -> Tensor:
        blocks = [read(child, cells) for child in self.children]
        if self.function in COMPARISONS:  # so that `a == a.max()` sees the values that `max` returned
            blocks = [block.to(child.dtype) for block, child in zip(blocks, self.children)]

        def resolve(argument: Any) -> Any:
            return blocks[argument] if isinstance(argument, Child) else argument

        result = self.function(*map(resolve, self.args), **{name: resolve(a) for name, a in self.kwargs.items()})
        return result.to(compute_dtype(self.dtype))


class Reduced(Branch):
    """Each run of `group` planes reduced to one."""

    def __init__(
        self, children: Sequence[Node], operator: str, group: int, kwargs: dict[str, Any], dtype: torch.dtype
    ) -> None:
        planes, rows, columns = children[0].shape
        options = {"operator": operator, "group": group, "kwargs": kwargs, "dtype": dtype}
        super().__init__(children, (planes // group, rows, columns), dtype, options)
        self.operator, self.group, self.kwargs = operator, group, kwargs
        self.reduce, self.merge = PLANE_REDUCTIONS[operator]

    def members(self, cells: Cells, some: range) -> Cells:
        planes = as_array(cells.planes)[:, None] * self.group + as_array(some)
        return cells.along(PLANES, simplify(planes.ravel()))

    def block(self, cells: Cells, read: Read) -> Tensor:
        def reduce(cells: Cells, some: range) -> Tensor:
            values = read(self.children[0], self.members(cells, some))
            return self.reduce(values.unflatten(0, (-1, len(some))), 1, **self.kwargs)

        planes, rows, columns = cells.shape
        if self.merge is None:  # needs the whole group at once, so it takes fewer columns
            stripes = even_parts(columns, block_cells(self.device) // (planes * self.group * rows))
            parts = [reduce(cells.along(COLUMNS, compose(cells.columns, s)), range(self.group)) for s in stripes]
            return torch.cat(parts, COLUMNS)
        runs = even_parts(self.group, block_cells(self.device) // (planes * rows * columns))
        result = functools.reduce(self.merge, (reduce(cells, some) for some in runs))
        return result / self.group if self.operator == "mean" else result


def view(node: Node, cells: Cells) -> Node:
    if isinstance(node, View):
        cells, node = cells.within(node.cells), node.children[0]
    whole = cells.shape == node.shape and all(isinstance(index, range) for index in cells)
    return node if whole else View([node], cells)


def transposed(node: Node) -> Node:
    return node.children[0] if isinstance(node, Transposed) else Transposed([node])


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else Cast([node], dtype)


def concat(nodes: Sequence[Node], axis: int) -> Node:
    # Joining in a loop must not nest a level deeper each time.
    parts = [p for n in nodes for p in (n.children if isinstance(n, Concat) and n.axis == axis else (n,))]
    return parts[0] if len(parts) == 1 else Concat(parts, axis)


def zeros(shape: Shape, like: Node) -> Node:
    return Constant(torch.zeros((), dtype=like.dtype, device=like.device), shape)


def walk(root: Node) -> Iterator[Node]:
    """Every node once, children before their parents."""
    seen: set[int] = set()
    pending = [(root, False)]
    while pending:
        node, expanded = pending.pop()
        if expanded:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            pending.append((node, True))
            pending.extend((child, False) for child in reversed(node.children))


def tensors_of(root: Node) -> list[Tensor]:
    return list({id(tensor): tensor for node in walk(root) for tensor in node.tensors()}.values())


def map_tensors(root: Node, function: Callable[[Tensor], Tensor]) -> Node:
    """What is shared stays shared, and a node whose tensors come back as they were is kept."""
    converted = {id(tensor): (tensor, function(tensor)) for tensor in tensors_of(root)}

    def convert(tensor: Tensor) -> Tensor:
        return converted[id(tensor)][1] if id(tensor) in converted else function(tensor)

    rebuilt: dict[int, Node] = {}
    for node in walk(root):
        children = tuple(rebuilt[id(child)] for child in node.children)
        unchanged = children == node.children and all(convert(tensor) is tensor for tensor in node.tensors())
        rebuilt[id(node)] = node if unchanged else node.rebuilt(children, convert)
    return rebuilt[id(root)]


def detached(node: Node) -> Node:
    return map_tensors(node, lambda tensor: tensor.detach() if tensor.requires_grad else tensor)


class Reader:
    """Makes blocks of an expression. A node that is used twice, as in ``a * a.log()``, is computed once a block."""

    def __init__(self, root: Node) -> None:
        self._root = root
        uses = Counter(id(child) for node in walk(root) for child in node.children)
        self._shared = {node for node, count in uses.items() if count > 1}
        self._latest: dict[int, tuple[Hashable, Tensor]] = {}

    def __call__(self, cells: Cells) -> Tensor:
        try:
            return self._read(self._root, cells)
        finally:
            self._latest.clear()

    def _read(self, node: Node, cells: Cells) -> Tensor:
        if 0 in cells.shape:
            return torch.empty(cells.shape, dtype=compute_dtype(node.dtype), device=node.device)
        if id(node) not in self._shared:
            return node.block(cells, self._read)
        key = cells.key
        if id(node) not in self._latest or self._latest[id(node)][0] != key:
            self._latest[id(node)] = key, node.block(cells, self._read)
        return self._latest[id(node)][1]
