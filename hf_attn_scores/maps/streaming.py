"""Running a readout over a node in bounded memory, forwards and backwards."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends.reference import without_autocast
from ..errors import warn_once
from ..spec import block_cells, compute_dtype
from ..transforms import is_transforming
from .cells import COLUMNS, PLANES, ROWS, Cells, as_array, even_parts, is_sorted, simplify, take
from .evaluation import evaluate
from .factors import Factors
from .limits import check_fits
from .nodes import Cast, Concat, Node, Reduced, Transposed, View, map_tensors, tensors_of, view

Results = tuple[Tensor, ...]
Kernel = Callable[[Factors, Cells, Tensor | None], Results | None]

_QUIET_BLOCKS = 8
_DEEPEST = 24  # looking for kernels recurses, and shares no work between branches


@dataclasses.dataclass(frozen=True)
class Readout:
    """A function of each row. What is read from columns is a readout of the transposed node.

    `formula` is its definition: from a block [planes, rows, columns], and the operand's matching planes, to results
    [planes, rows, n]. A kernel gives the same from the factors, or None.
    """

    formula: Callable[[Tensor, Any], Results]
    row_kernel: Kernel | None = None
    column_kernel: Kernel | None = None
    linear: bool = False  # in the block, so it can be taken before a sum over heads
    merge: Callable[[Tensor, Tensor], Tensor] | None = None  # joins the results of two sets of columns


def multiplied(block: Tensor, operand: Tensor) -> Results:
    return (block @ operand.to(block.dtype),)


def read(node: Node, readout: Readout, operand: Tensor | None = None) -> Results:
    """`operand` has one entry for each plane."""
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
    if is_transforming():  # it sees into neither a kernel nor `_Recomputed`
        return _stream(node, Cells.all(node.shape), readout, operand)
    if torch.is_grad_enabled() and (node.requires_grad or (operand is not None and operand.requires_grad)):
        tensors = [tensor for tensor in tensors_of(node) if tensor.requires_grad]
        return _Recomputed.apply(node, readout, operand, *tensors)
    return _evaluate(node, readout, operand)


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
    """The one place where readouts find their kernels: it looks through what only rearranges values, and streams
    whatever is left. `cells` are the node's own; `flipped` says that the readout runs down its columns."""
    child = node.children[0] if node.children else node
    if isinstance(node, View):
        return _fuse(child, cells.within(node.cells), flipped, readout, operand)
    if isinstance(node, Transposed):
        return _fuse(child, cells.transposed(), not flipped, readout, operand)
    if isinstance(node, Cast):
        if compute_dtype(node.dtype) == compute_dtype(child.dtype):
            return _fuse(child, cells, flipped, readout, operand)
    elif isinstance(node, Concat) and node.axis != (ROWS if flipped else COLUMNS):
        if all(part.dtype == node.dtype for part in node.children):
            return _fuse_parts(node, cells, flipped, readout, operand)
    elif isinstance(node, Reduced) and readout.linear and node.operator in ("sum", "mean"):
        if child.dtype == node.dtype:
            return _fuse_sum(node, cells, flipped, readout, operand)
    elif isinstance(node, Factors) and is_sorted(cells.columns):
        kernel = readout.column_kernel if flipped else readout.row_kernel
        if kernel and node.logits.mask.rule is None and (results := kernel(node, cells, operand)):
            return results
    if flipped:
        node, cells = Transposed([node]), cells.transposed()
    return _stream(node, cells, readout, operand)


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
    results = _fuse(node.children[0], node.members(cells, range(node.group)), flipped, readout, operand)
    reduce = torch.mean if node.operator == "mean" else torch.sum
    return tuple(reduce(result.unflatten(0, (-1, node.group)), 1) for result in results)


def _stream(node: Node, cells: Cells, readout: Readout, operand: Tensor | None) -> Results:
    results: list[Tensor] = []
    for place, block in cells.row_blocks(node.device):
        parts = readout.formula(evaluate(node, block), None if operand is None else operand[place[0]])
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


class _Recomputed(torch.autograd.Function):
    """Saves no block. Backward makes each one again, this time with its history, and differentiates the formula."""

    @staticmethod
    def forward(ctx: Any, node: Node, readout: Readout, operand: Tensor | None, *tensors: Tensor) -> Results:
        ctx.node, ctx.readout, ctx.tensors = node, readout, tensors
        ctx.save_for_backward(operand)
        ctx.set_materialize_grads(False)
        # A view made in here could not be changed in place by the caller.
        return tuple(result.detach() for result in _evaluate(node, readout, operand))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                'Attention maps have no second derivative (create_graph=True). Use attn_implementation="eager".'
            )
        # The logsumexp descends from q and k. Cutting each loose keeps that path from being counted twice.
        leaves = {id(tensor): tensor.detach().requires_grad_() for tensor in ctx.tensors}
        node = map_tensors(ctx.node, lambda tensor: leaves.get(id(tensor), tensor))
        (operand,) = ctx.saved_tensors
        if operand is not None:
            operand = operand.detach().requires_grad_(ctx.needs_input_grad[2])
        with without_autocast(node.device), torch.enable_grad():
            for place, block in Cells.all(node.shape).row_blocks(node.device):
                parts = ctx.readout.formula(evaluate(node, block), None if operand is None else operand[place[0]])
                _backpropagate(parts, [None if grad is None else grad[place] for grad in grads])
        return None, None, None if operand is None else operand.grad, *(leaf.grad for leaf in leaves.values())


def _backpropagate(results: Results, grads: Sequence[Tensor | None]) -> None:
    pairs = [(result, grad) for result, grad in zip(results, grads) if grad is not None and result.requires_grad]
    if pairs:
        torch.autograd.backward([result for result, _ in pairs], [grad.to(result.dtype) for result, grad in pairs])
