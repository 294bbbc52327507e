"""Running a readout over a node in bounded memory, forwards and backwards."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...backends.reference import without_autocast
from ...errors import warn_once
from ...spec import block_cells, compute_dtype
from ...torch_compat import is_transforming
from ...transforms import refuse_second_derivatives
from ..expression.cells import COLUMNS, PLANES, ROWS, Cells, as_array, even_parts, is_sorted, simplify, take
from ..expression.evaluation import evaluate
from ..expression.factors import Factors
from ..expression.nodes import Cast, Concat, Constant, Elementwise, Node, Reduced, Transposed, View, unrounded, view
from ..expression.trees import map_tensors, tensors_of
from .limits import check_fits
from .scaling import Scaling, as_scaling

Results = tuple[Tensor, ...]
Kernel = Callable[[Factors, Cells, Tensor | None], Results | None]

_IDEMPOTENT = (torch.maximum, torch.minimum, torch.logical_or, torch.logical_and)
_QUIET_BLOCKS = 8
_MOST_PATHS = 256  # looking for what the masks hide follows each path
_DEEPEST = 24  # looking for kernels recurses, and shares no work between branches


@dataclasses.dataclass(frozen=True)
class Readout:
    """A function that reduces each row of a map. What is read from columns is a readout of the transposed node.

    `formula` is its definition: from a block [planes, rows, columns], and the operand's matching planes, to results
    [planes, rows, n]. A kernel gives the same from the factors, or None.
    """

    formula: Callable[[Tensor, Any], Results]
    row_kernel: Kernel | None = None
    column_kernel: Kernel | None = None
    linear: bool = False  # a linear function of the block, so it commutes with a sum over heads
    picks_cells: bool = False  # its first result is values of the map, which are rounded as the map's are
    merge: Callable[[Tensor, Tensor], Tensor] | None = None  # joins the results of two sets of columns
    fewest_columns: int | None = None  # a kernel may leave out trailing zeros once a row has this many cells
    differentiable_row_kernel: Kernel | None = None
    differentiable_column_kernel: Kernel | None = None
    weighted: Readout | None = None  # the same, with an operand that has a factor for each column
    # The result for rows scaled by positive factors, given the factors and a function that reads the unscaled rows.
    rescaled: Callable[[Tensor, Callable[[Readout], Tensor]], Tensor] | None = None


def multiplied(block: Tensor, operand: Tensor) -> Results:
    return (block @ operand.to(block.dtype),)


def read(node: Node, readout: Readout, operand: Tensor | None = None) -> Results:
    """Runs a readout over every row of a node, in a kernel where there is one. `operand` has an entry a plane."""
    if not readout.picks_cells and (readout.row_kernel or readout.column_kernel):
        node = unrounded(node)  # as a kernel reads it
    if readout.linear and node.has_product and len(factors := node.as_product()) > 1:
        (result,) = read(factors[-1], readout, operand)
        for factor in reversed(factors[:-1]):
            (result,) = read(factor, Readout(multiplied, linear=True, merge=torch.add), result)
        return (result,)
    if ROWS in node.whole_axes and node.shape[ROWS] * node.shape[COLUMNS] > block_cells(node.device):
        if readout.merge is not None and COLUMNS not in node.whole_axes and node.shape[COLUMNS] > 1:
            return (functools.reduce(readout.merge, _by_stripes(node, readout, operand)),)
        if node.shape[ROWS] * node.shape[COLUMNS] > _QUIET_BLOCKS * block_cells(node.device):
            warn_once(
                "A map that was sorted, accumulated or normalised along one axis is being read along the other, which "
                "makes the whole of it again for each block. Slice or reduce it along the same axis first."
            )
    if is_transforming():  # torch.func sees into neither a kernel nor `_Recomputed`
        return _stream(node, Cells.all(node.shape), readout, operand)
    if not (torch.is_grad_enabled() and (node.requires_grad or (operand is not None and operand.requires_grad))):
        return _evaluate(node, readout, operand)
    if readout.differentiable_row_kernel is None or 0 in node.shape or node.depth > _DEEPEST:
        return _recomputed(node, readout, operand)
    with without_autocast(node.device):
        return _fuse(node, Cells.all(node.shape), False, readout, operand)


def _recomputed(node: Node, readout: Readout, operand: Tensor | None) -> Results:
    return _Recomputed.apply(node, readout, operand, *(tensor for tensor in tensors_of(node) if tensor.requires_grad))


def _by_stripes(node: Node, readout: Readout, operand: Tensor | None) -> Iterator[Tensor]:
    for some in even_parts(node.shape[COLUMNS], block_cells(node.device) // node.shape[ROWS]):
        stripe = view(node, Cells.all(node.shape).along(COLUMNS, some))
        yield read(stripe, readout, None if operand is None else take(operand, 1, some))[0]


def _evaluate(node: Node, readout: Readout, operand: Tensor | None) -> Results:
    cells = Cells.all(node.shape)
    with without_autocast(node.device), torch.no_grad():
        if 0 in cells.shape or (readout.row_kernel is None and readout.column_kernel is None) or node.depth > _DEEPEST:
            return _stream(node, cells, readout, operand)
        return _fuse(node, cells, False, readout, operand)


def _fuse(node: Node, cells: Cells, flipped: bool, readout: Readout, operand: Tensor | None) -> Results:
    """Finds a readout's kernel, by looking through the nodes that only rearrange values, and streams what is left.

    `cells` are the node's own, and `flipped` says that the readout runs down its columns.
    """
    child = node.children[0] if node.children else node
    if readout.linear and readout.merge is not None and _is_zero(node):
        width = 1 if operand is None else operand.shape[2]
        shape = len(cells.planes), len(cells.columns if flipped else cells.rows), width
        return (torch.zeros(shape, dtype=compute_dtype(node.dtype), device=node.device),)
    if isinstance(node, View):
        return _fuse(child, cells.within(node.cells), flipped, readout, operand)
    if isinstance(node, Transposed):
        return _fuse(child, cells.transposed(), not flipped, readout, operand)
    if isinstance(node, Cast):
        if compute_dtype(node.dtype) == compute_dtype(child.dtype):
            first, *others = _fuse(child, cells, flipped, readout, operand)
            return node.rounded(first) if readout.picks_cells else first, *others
    elif isinstance(node, Concat):
        join = _merge_parts if node.axis == (ROWS if flipped else COLUMNS) else _fuse_parts
        if results := join(node, cells, flipped, readout, operand):
            return results
    elif isinstance(node, Reduced) and readout.linear and node.operator in ("sum", "mean"):
        if child.dtype == node.dtype:
            return _fuse_sum(node, cells, flipped, readout, operand)
    elif isinstance(node, Elementwise) and (scaling := as_scaling(node, cells, flipped)):
        if results := _fuse_scaled(scaling, cells, flipped, readout, operand):
            return results
    elif isinstance(node, Factors) and (results := _in_a_kernel(node, cells, flipped, readout, operand)):
        return results
    if flipped:
        node, cells = Transposed([node]), cells.transposed()
    if node.requires_grad and torch.is_grad_enabled():
        return _recomputed(view(node, cells), readout, operand)
    return _stream(node, cells, readout, operand)


def _in_a_kernel(
    node: Factors, cells: Cells, flipped: bool, readout: Readout, operand: Tensor | None
) -> Results | None:
    if node.is_differentiated:
        kernel = readout.differentiable_column_kernel if flipped else readout.differentiable_row_kernel
    else:
        kernel = readout.column_kernel if flipped else readout.row_kernel
    is_served = kernel is not None and is_sorted(cells.columns) and not node.has_rule
    return kernel(node, cells, operand) if kernel and is_served else None


def _is_zero(node: Node) -> bool:
    return isinstance(node, Constant) and node.is_zero


def _merge_parts(node: Concat, cells: Cells, flipped: bool, readout: Readout, operand: Tensor | None) -> Results | None:
    """Reads a node that is joined along the axis being reduced, as a stitched map is, a part at a time."""
    parts, order = node.split(cells)
    if readout.merge is None and not flipped and isinstance(order, range):
        (first, own, _), *others = parts
        is_enough = readout.fewest_columns is not None and len(own.columns) >= readout.fewest_columns
        if is_enough and all(_is_zero(part) for part, _, _ in others):
            while isinstance(first, View):
                own = own.within(first.cells)
                first = first.children[0]
            return _in_a_kernel(first, own, False, readout, operand) if isinstance(first, Factors) else None
    if readout.merge is None or (readout.merge is not torch.add and torch.is_grad_enabled()):
        return None
    kept = [part for part in parts if not (readout.linear and _is_zero(part[0]))] or parts[:1]
    results = (
        _fuse(part, own, flipped, readout, None if operand is None else take(operand, 1, places))[0]
        for part, own, places in kept
    )
    return (functools.reduce(readout.merge, results),)


def _fuse_parts(node: Concat, cells: Cells, flipped: bool, readout: Readout, operand: Tensor | None) -> Results:
    parts, order = node.split(cells)
    axis = PLANES if node.axis == PLANES else ROWS
    results = [
        _fuse(child, own, flipped, readout, operand if operand is None or axis == ROWS else take(operand, 0, places))
        for child, own, places in parts
    ]
    return tuple(take(torch.cat(each, axis), axis, order) for each in zip(*results))


def _fuse_sum(node: Reduced, cells: Cells, flipped: bool, readout: Readout, operand: Tensor | None) -> Results:
    if operand is not None:
        operand = take(operand, 0, simplify(as_array(range(len(operand))).repeat(node.group)))
    results = _fuse(node.children[0], node.members(cells), flipped, readout, operand)
    reduce = torch.mean if node.operator == "mean" else torch.sum
    return tuple(reduce(result.unflatten(0, (-1, node.group)), 1) for result in results)


def _fuse_scaled(
    scaling: Scaling, cells: Cells, flipped: bool, readout: Readout, operand: Tensor | None
) -> Results | None:
    """Reads the map under a scaling. The factor goes onto the result, or along the reduced axis into the operand."""
    source, factor, is_per_result, applied_to = scaling
    if not is_per_result:
        lines = view(source, cells).transposed() if flipped else view(source, cells)
        if operand is not None:
            return read(lines, readout, operand * factor)
        return read(lines, readout.weighted, factor) if readout.weighted else None
    if not (readout.linear or ((readout.picks_cells or readout.rescaled) and (factor > 0).all())):
        return None
    if readout.rescaled:
        return (readout.rescaled(factor, lambda each: _fuse(source, cells, flipped, each, None)[0]),)
    first, *others = _fuse(source, cells, flipped, readout, operand)
    return applied_to(first), *others


def _stream(node: Node, cells: Cells, readout: Readout, operand: Tensor | None) -> Results:
    """Applies a readout's formula to one block of rows at a time."""
    results: list[Tensor] = []
    for place, block in cells.row_blocks(node.device):
        parts = _of_block(node, block, readout, None if operand is None else operand[place[0]])
        if block.shape == cells.shape:
            return parts
        if not results:
            for part in parts:
                shape = (*cells.shape[:2], part.shape[2])
                check_fits(shape, part.dtype, part.device)
                results.append(part.new_empty(shape))
        for result, part in zip(results, parts):
            result[place] = part
    return tuple(results)


def _of_block(node: Node, block: Cells, readout: Readout, operand: Tensor | None) -> Results:
    """Applies a formula to whole rows. Of the columns that the masks hide from all of them, it computes only one."""
    columns = block.columns
    is_large = block.size > block_cells(node.device) // 16 and not is_transforming()
    if not (is_large and isinstance(columns, range) and node.paths <= _MOST_PATHS and node.depth <= _DEEPEST):
        return readout.formula(evaluate(node, block), operand)
    varying = node.varying(block, COLUMNS)
    start = min(max(varying.start, columns.start), columns.stop) if varying else columns.start
    stop = max(min(varying.stop, columns.stop), start)
    before, after = start - columns.start, columns.stop - stop
    if before + after < max(2, len(columns) // 8):
        return readout.formula(evaluate(node, block), operand)
    values = evaluate(node, block.along(COLUMNS, range(start - 1, stop) if before else range(start, stop + 1)))
    hidden, seen = (values[..., :1], values[..., 1:]) if before else (values[..., -1:], values[..., :-1])
    # A maximum shares its gradient among equal cells, so only a sum can be differentiated in parts.
    if operand is None and readout.merge is torch.add:
        return (readout.formula(values, None)[0] + readout.formula(hidden, None)[0] * (before + after - 1),)
    if operand is None and readout.merge in _IDEMPOTENT and not values.requires_grad:
        return readout.formula(values, None)
    return readout.formula(torch.cat([hidden.expand(-1, -1, before), seen, hidden.expand(-1, -1, after)], -1), operand)


class _Recomputed(torch.autograd.Function):
    """Differentiates a readout in bounded memory.

    It saves no block: backward makes each one again, this time with its history, and differentiates the formula.
    """

    @staticmethod
    def forward(ctx: Any, node: Node, readout: Readout, operand: Tensor | None, *tensors: Tensor) -> Results:
        ctx.node, ctx.readout, ctx.tensors = node, readout, tensors
        ctx.save_for_backward(operand)
        ctx.set_materialize_grads(False)
        # A view made in here could not be changed in place by the caller.
        return tuple(result.detach() for result in _evaluate(node, readout, operand))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        # The logsumexp descends from q and k. Cutting each loose keeps that path from being counted twice.
        leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in ctx.tensors}
        node = map_tensors(ctx.node, lambda tensor: leaves.get(id(tensor), tensor))
        (operand,) = ctx.saved_tensors
        if operand is not None:
            operand = operand.detach().requires_grad_(ctx.needs_input_grad[2])
        with without_autocast(node.device), torch.enable_grad():
            for place, block in Cells.all(node.shape).row_blocks(node.device):
                parts = _of_block(node, block, ctx.readout, None if operand is None else operand[place[0]])
                _backpropagate(parts, [None if grad is None else grad[place] for grad in grads])
        return None, None, None if operand is None else operand.grad, *(leaf.grad for leaf in leaves.values())


def _backpropagate(results: Results, grads: Sequence[Tensor | None]) -> None:
    pairs = [(result, grad) for result, grad in zip(results, grads) if grad is not None and result.requires_grad]
    if pairs:
        torch.autograd.backward([result for result, _ in pairs], [grad.to(result.dtype) for result, grad in pairs])
