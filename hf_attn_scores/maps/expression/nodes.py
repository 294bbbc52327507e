"""The nodes of a lazy expression. Each is [planes, rows, columns], and can make any block of itself.

A node's `dtype` is what its values are rounded to when they leave. Blocks of half precision are carried in fp32.
They also leave that dtype when they are compared or cast.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec import block_cells, compute_dtype
from .cells import COLUMNS, PLANES, ROWS, Cells, Index, as_array, even_parts, hull, simplify, take_each
from .evaluation import Recipe, checkpointed, evaluate, in_parts
from .operators import COMPARISONS, ELEMENTWISE, PLANE_REDUCTIONS
from .origins import LateOrigin, picked_later

Shape = tuple[int, int, int]


class Node:
    """A stack of matrices [planes, rows, columns] that knows how to compute any block of itself."""

    children: tuple[Node, ...] = ()
    depth = 0
    paths = 1  # how many lead from this node down to a leaf, up to a limit
    reductions = 0  # the most `Reduced` nodes on one path down from here
    has_product = False
    has_rounding = False  # a cast from half precision, at this node or below
    whole_axes: frozenset[int] = frozenset()  # axes along which one cell needs a whole line, as in a sort
    origin: LateOrigin | None = None  # if the node has a record of its own, and not just its children's

    def __init__(self, shape: Shape, dtype: torch.dtype, device: torch.device, requires_grad: bool) -> None:
        self.shape, self.dtype, self.device, self.requires_grad = shape, dtype, device, requires_grad

    def recipe(self, cells: Cells) -> Recipe:
        """Says how to make `cells` from blocks of the children.

        `cells` is not empty, and each of its indices is sorted and distinct.
        """
        raise NotImplementedError

    def varying(self, cells: Cells, axis: int) -> range:
        """A stretch of the node's rows or columns outside which `cells` do not change along that axis.

        A mask makes such stretches: whatever is computed from hidden cells need be computed for only one of them.
        """
        return range(self.shape[axis])

    def over_planes(self, cells: Cells, group: int, take_max: bool) -> Recipe | None:
        """A quick way to the sum or maximum of each `group` planes of `cells`, if there is one."""
        return None

    def viewed(self, cells: Cells) -> Node:
        return View([self], cells)

    def transposed(self) -> Node:
        return Transposed([self])

    def as_product(self) -> Sequence[Node]:
        """The nodes whose matrix product this is."""
        return (self,)

    def gradient_source(self) -> Tensor:
        """A tensor of the expression that requires a gradient, to which autograd can attach the map."""
        return next(tensor for tensor in self.tensors() if tensor.requires_grad)

    def tensors(self) -> Sequence[Tensor]:
        """The tensors that this node holds itself, without its children's."""
        return ()

    def tensors_at_hand(self) -> Sequence[Tensor]:
        """As `tensors`, less any that the node has yet to compute from the others."""
        return self.tensors()

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        """A node like this one over other children, with `convert` applied to its own tensors."""
        raise NotImplementedError


class Branch(Node):
    """A node that is computed from other nodes. ``Kind(children, **options)`` builds it again, as loading does."""

    def __init__(self, children: Sequence[Node], shape: Shape, dtype: torch.dtype, options: dict[str, Any]) -> None:
        needs_grad = dtype.is_floating_point and any(child.requires_grad for child in children)
        super().__init__(shape, dtype, children[0].device, needs_grad)
        self.children, self.options = tuple(children), options
        self.depth = 1 + max(child.depth for child in children)
        self.paths = min(sum(child.paths for child in children), 1 << 30)
        self.reductions = max(child.reductions for child in children)
        self.has_product = any(child.has_product for child in children)
        self.has_rounding = any(child.has_rounding for child in children)
        self.whole_axes = frozenset().union(*(child.whole_axes for child in children))
        if needs_grad:
            self._gradient_source = next(child for child in children if child.requires_grad).gradient_source()

    def gradient_source(self) -> Tensor:
        return self._gradient_source

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        return type(self)(children, **self.options)


class Dense(Node):
    """A plain tensor as a node. An axis of size 1 stands for the whole of that axis."""

    def __init__(self, values: Tensor, shape: Shape) -> None:
        super().__init__(shape, values.dtype, values.device, values.requires_grad)
        self.values = values

    def recipe(self, cells: Cells) -> Recipe:
        return Recipe((), lambda: take_each(self.values, cells).to(compute_dtype(self.dtype)).expand(cells.shape))

    def varying(self, cells: Cells, axis: int) -> range:
        return range(0 if self.values.shape[axis] == 1 else self.shape[axis])

    def tensors(self) -> Sequence[Tensor]:
        return (self.values,)

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        return type(self)(convert(self.values), self.shape)


class Constant(Dense):
    """A node with one value everywhere, such as the zeros of a stitched map that no step covered."""

    def __init__(self, value: Tensor, shape: Shape) -> None:
        super().__init__(value.reshape(1, 1, 1), shape)

    @functools.cached_property
    def is_zero(self) -> bool:
        return self.dtype.is_floating_point and not (self.values.is_meta or self.requires_grad or self.values.item())


class View(Branch):
    """Some of its child's planes, rows and columns, in any order and with any repeats."""

    def __init__(self, children: Sequence[Node], cells: Cells) -> None:
        super().__init__(children, cells.shape, children[0].dtype, {"cells": cells})
        self.cells = cells

    def recipe(self, cells: Cells) -> Recipe:
        return Recipe([(self.children[0], cells.within(self.cells))], lambda block: block)

    def varying(self, cells: Cells, axis: int) -> range:
        own, inner = self.cells[axis], self.children[0].varying(cells.within(self.cells), axis)
        if isinstance(own, range):
            return range(max(inner.start - own.start, 0), max(min(inner.stop, own.stop) - own.start, 0))
        if own[0] == own[-1] and (own == own[0]).all():
            return range(0)
        inside = np.flatnonzero((own >= inner.start) & (own < inner.stop))
        return range(inside[0], inside[-1] + 1) if len(inside) else range(0)

    def over_planes(self, cells: Cells, group: int, take_max: bool) -> Recipe | None:
        return self.children[0].over_planes(cells.within(self.cells), group, take_max)


class Transposed(Branch):
    """Its child with rows and columns swapped."""

    def __init__(self, children: Sequence[Node]) -> None:
        planes, rows, columns = children[0].shape
        super().__init__(children, (planes, columns, rows), children[0].dtype, {})
        self.whole_axes = frozenset(ROWS + COLUMNS - axis for axis in self.whole_axes)

    def recipe(self, cells: Cells) -> Recipe:
        return Recipe([(self.children[0], cells.transposed())], lambda block: block.mT)

    def varying(self, cells: Cells, axis: int) -> range:
        return self.children[0].varying(cells.transposed(), ROWS + COLUMNS - axis)

    def transposed(self) -> Node:
        return self.children[0] if self.origin is None else super().transposed()


class Cast(Branch):
    """Its child in another dtype. Values of half precision are rounded first, as eager's were, unless `keeps_fp32`.

    A cell of ``a.float()`` then equals that cell of `a`, so a threshold that is read from one holds for the other.
    """

    def __init__(self, children: Sequence[Node], dtype: torch.dtype, keeps_fp32: bool = False) -> None:
        options = {"dtype": dtype, "keeps_fp32": True} if keeps_fp32 else {"dtype": dtype}
        super().__init__(children, children[0].shape, dtype, options)
        self.rounds = is_half(children[0].dtype) and not keeps_fp32
        self.has_rounding |= self.rounds

    def rounded(self, values: Tensor) -> Tensor:
        return (values.to(self.children[0].dtype) if self.rounds else values).to(compute_dtype(self.dtype))

    def recipe(self, cells: Cells) -> Recipe:
        return Recipe([(self.children[0], cells)], self.rounded)

    def varying(self, cells: Cells, axis: int) -> range:
        return self.children[0].varying(cells, axis)

    def over_planes(self, cells: Cells, group: int, take_max: bool) -> Recipe | None:
        is_same = compute_dtype(self.dtype) == compute_dtype(self.children[0].dtype)
        if not is_same or (self.rounds and not take_max):
            return None
        recipe = self.children[0].over_planes(cells, group, take_max)
        return recipe and Recipe((), lambda: self.rounded(recipe.make()))


class Concat(Branch):
    """Its children joined end to end along one axis."""

    def __init__(self, children: Sequence[Node], axis: int) -> None:
        self.axis = axis
        self.offsets = [0, *itertools.accumulate(child.shape[axis] for child in children)]
        shape = Cells.all(children[0].shape).along(axis, range(self.offsets[-1])).shape
        dtypes = {child.dtype for child in children}
        dtype = functools.reduce(torch.promote_types, dtypes)
        super().__init__([cast(child, dtype) for child in children], shape, dtype, {"axis": axis})

    def split(self, cells: Cells) -> tuple[list[tuple[Node, Cells, Index]], Index]:
        """Shares `cells` out among the children.

        Returns, for each child that is touched, its cells and their places in the result. Then the order that puts the
        children's results, joined end to end, in those places.
        """
        if isinstance(wanted := cells[self.axis], range):
            return list(self._stretches(cells, wanted)), range(len(wanted))
        index = as_array(wanted)
        owners = np.searchsorted(self.offsets, index, side="right") - 1
        order = np.argsort(owners, kind="stable")
        parts = []
        for places in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            owner = owners[places[0]]
            own = cells.along(self.axis, simplify(index[places] - self.offsets[owner]))
            parts.append((self.children[owner], own, simplify(places)))
        return parts, simplify(np.argsort(order))

    def _stretches(self, cells: Cells, wanted: range) -> Iterator[tuple[Node, Cells, Index]]:
        for owner in range(bisect.bisect_right(self.offsets, wanted.start) - 1, len(self.children)):
            offset = self.offsets[owner]
            first, last = max(wanted.start, offset), min(wanted.stop, self.offsets[owner + 1])
            if offset >= wanted.stop:
                return
            if first < last:
                own = cells.along(self.axis, range(first - offset, last - offset))
                yield self.children[owner], own, range(first - wanted.start, last - wanted.start)

    def varying(self, cells: Cells, axis: int) -> range:
        if axis == self.axis:
            return super().varying(cells, axis)
        return hull(child.varying(own, axis) for child, own, _ in self.split(cells)[0])

    def recipe(self, cells: Cells) -> Recipe:
        def make(*blocks: Tensor) -> Tensor:
            return torch.cat(blocks, self.axis) if len(blocks) > 1 else blocks[0]

        return Recipe([(child, own) for child, own, _ in self.split(cells)[0]], make)


class Child(int):
    """Stands for a child among the arguments of an elementwise operator."""


class Elementwise(Branch):
    """A torch function applied cell by cell to children of one shape."""

    def __init__(
        self, children: Sequence[Node], operator: str, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype
    ) -> None:
        options = {"operator": operator, "args": args, "kwargs": kwargs, "dtype": dtype}
        super().__init__(children, children[0].shape, dtype, options)
        self.function, self.args, self.kwargs = ELEMENTWISE[operator], args, kwargs

    def recipe(self, cells: Cells) -> Recipe:
        return Recipe([(child, cells) for child in self.children], self.apply)

    def varying(self, cells: Cells, axis: int) -> range:
        return hull(child.varying(cells, axis) for child in self.children)

    def apply(self, *given: Tensor) -> Tensor:
        """Runs the function on a block for each child."""
        blocks: Sequence[Tensor] = given
        if self.function in COMPARISONS:  # a threshold may have been read from the map, and so be rounded
            blocks = [block.to(child.dtype) for block, child in zip(given, self.children)]

        def resolve(argument: Any) -> Any:
            return blocks[argument] if isinstance(argument, Child) else argument

        result = self.function(*map(resolve, self.args), **{name: resolve(a) for name, a in self.kwargs.items()})
        return result.to(compute_dtype(self.dtype))


class Reduced(Branch):
    """A reduction over heads, batch items or layers: each run of `group` planes becomes one."""

    def __init__(
        self, children: Sequence[Node], operator: str, group: int, kwargs: dict[str, Any], dtype: torch.dtype
    ) -> None:
        planes, rows, columns = children[0].shape
        options = {"operator": operator, "group": group, "kwargs": kwargs, "dtype": dtype}
        super().__init__(children, (planes // group, rows, columns), dtype, options)
        self.operator, self.group, self.kwargs = operator, group, kwargs
        self.reduce, self.merge = PLANE_REDUCTIONS[operator]
        self.reductions += 1

    def members(self, cells: Cells, some: range | None = None) -> Cells:
        """The child's cells that `cells` reduce: `some` planes of each group, by default all."""
        planes = as_array(cells.planes)[:, None] * self.group + as_array(range(self.group) if some is None else some)
        return cells.along(PLANES, simplify(planes.ravel()))

    def varying(self, cells: Cells, axis: int) -> range:
        return self.children[0].varying(self.members(cells), axis)

    def _fused(self, cells: Cells) -> Recipe | None:
        if self.operator not in ("sum", "mean", "amax") or compute_dtype(self.dtype) != torch.float32:
            return None
        recipe = self.children[0].over_planes(self.members(cells), self.group, self.operator == "amax")
        return Recipe((), lambda: recipe.make().div_(self.group)) if recipe and self.operator == "mean" else recipe

    def recipe(self, cells: Cells) -> Recipe:
        child, needed = self.children[0], cells.size * self.group
        # With a gradient, the backward pass would make the block in another way, and round it differently.
        if needed > block_cells(self.device) and not self.requires_grad and (fused := self._fused(cells)):
            return fused

        def reduce(block: Tensor) -> Tensor:
            result = self.reduce(block.unflatten(0, (len(cells.planes), -1)), 1, **self.kwargs)
            return result / self.group if self.operator == "mean" else result

        def reduce_run(some: range) -> Tensor:
            return reduce(evaluate(child, self.members(cells, some)))

        # A few members at a time suits the kernels, but each run repeats the reductions below it.
        if (merge := self.merge) is not None and self.reductions <= 2 and needed > block_cells(self.device):
            runs = even_parts(self.group, block_cells(self.device) // cells.size)
            return Recipe((), lambda: functools.reduce(merge, (checkpointed(reduce_run, self, some) for some in runs)))
        return in_parts(self, cells, needed, range(3)) or Recipe([(child, self.members(cells))], reduce)


def view(node: Node, cells: Cells) -> Node:
    if cells.is_all_of(node.shape):
        return node
    source, within = (node.children[0], cells.within(node.cells)) if isinstance(node, View) else (node, cells)
    if node.origin is None:
        return source if within.is_all_of(source.shape) else source.viewed(within)
    result = source.viewed(within)
    if result.children[0] is not node:  # `node` was bypassed, so its record must be carried over
        result.origin = picked_later(node.origin, cells)
    return result


def cast(node: Node, dtype: torch.dtype) -> Node:
    return node if node.dtype == dtype else Cast([node], dtype)


def is_half(dtype: torch.dtype) -> bool:
    return dtype in (torch.float16, torch.bfloat16)


def widened(node: Node) -> Node:
    """The fp32 values behind a node of half precision, or behind a cast of one: what a sum or a readout takes."""
    node = unrounded(node)
    return Cast([node], torch.float32, keeps_fp32=True) if is_half(node.dtype) else node


def unrounded(node: Node, depth: int = 24) -> Node:
    """The same node, but that casts do not round, as far down as values are only rearranged."""
    if not (depth and node.has_rounding and isinstance(node, Cast | View | Transposed | Concat)):
        return node
    children = [unrounded(child, depth - 1) for child in node.children]
    if isinstance(node, Cast) and node.dtype.is_floating_point:
        return in_place_of(node, Cast(children, node.dtype, keeps_fp32=True))
    return node if isinstance(node, Cast) else in_place_of(node, node.rebuilt(children, lambda tensor: tensor))


def concat(nodes: Sequence[Node], axis: int) -> Node:
    # Joining in a loop must not nest a level deeper each time.
    is_opened = [isinstance(node, Concat) and node.axis == axis and node.origin is None for node in nodes]
    parts = [part for node, opens in zip(nodes, is_opened) for part in (node.children if opens else (node,))]
    return parts[0] if len(parts) == 1 else Concat(parts, axis)


def zeros(shape: Shape, like: Node) -> Node:
    node = Constant(torch.zeros((), dtype=like.dtype, device=like.device), shape)
    node.is_zero = like.dtype.is_floating_point  # which spares a wait for the device
    return node


def with_zero_columns(node: Node, before: int, after: int) -> Node:
    first, last = ([zeros((*node.shape[:2], width), node)] if width else [] for width in (before, after))
    return concat([*first, node, *last], COLUMNS)


def in_place_of(old: Node, new: Node) -> Node:
    """Gives a rebuilt node the record of where the old one came from."""
    new.origin = old.origin
    return new
