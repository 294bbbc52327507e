"""A mask's rows as a few runs of equal values each. That takes linear memory, and for most lazy masks linear time."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..maps.expression.cells import COLUMNS, as_array, found_in, is_sorted, take_each
from ..maps.expression.nodes import Cast, Child, Concat, Dense, Elementwise, Node, View, is_half
from ..maps.expression.operators import COMPARISONS, operation_of
from ..maps.expression.patches import Patched
from ..spec import BLOCK_CELLS, compute_dtype

_MOST_RUNS = 32
_DEEPEST = 24  # the search recurses
_LARGEST_EXACT = 1 << 23  # sums of integers up to this are exact in fp32


class Runs(NamedTuple):
    """Rows of piecewise constant values. Both tensors are [..., rows, runs], and leading axes of size 1 broadcast."""

    starts: Tensor  # the first column of each run, in order and from 0. A run may be empty
    values: Tensor

    def at(self, columns: Tensor) -> Tensor:
        """The values at `columns` [..., rows, n]."""
        if self.values.shape[-1] == 1:
            return self.values
        return _looked_up(self.values, _searched(self.starts, columns, right=True) - 1)


def merged_starts(parts: Sequence[Tensor]) -> Tensor:
    """The starts of runs within which none of `parts` starts another."""
    parts = [part for part in parts if part.shape[-1] > 1] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    lead = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return torch.cat([part[..., min(n, 1) :].expand(*lead, -1) for n, part in enumerate(parts)], -1).sort().values


def _both_broadcast(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    lead = np.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    return first.expand(*lead, -1), second.expand(*lead, -1)


def _searched(ordered: Tensor, wanted: Tensor, right: bool) -> Tensor:
    return torch.searchsorted(*(each.contiguous() for each in _both_broadcast(ordered, wanted)), right=right)


def _looked_up(table: Tensor, places: Tensor) -> Tensor:
    table, places = _both_broadcast(table, places)
    return table.gather(-1, places)


_known: weakref.WeakKeyDictionary[Node, Runs | None] = weakref.WeakKeyDictionary()  # layers share a mask's nodes


def runs_of(node: Node) -> Runs | None:
    """A node's rows as runs [planes, rows, runs], or None if it is no mask that can be read so."""
    if node.requires_grad or node.has_product or node.depth > _DEEPEST:
        return None
    if node not in _known:
        found = _find_runs(node)
        _known[node] = found if found is not None and found.starts.shape[-1] <= _MOST_RUNS else None
    return _known[node]


def _find_runs(node: Node) -> Runs | None:
    if isinstance(node, Dense):
        return _runs_in(node.values)
    if isinstance(node, Elementwise) and node.function in COMPARISONS and (found := _compared_positions(node)):
        return found
    if not isinstance(node, Elementwise | Cast | View | Concat | Patched):
        return None
    if len(parts := [part for child in node.children if (part := runs_of(child))]) < len(node.children):
        return None
    if isinstance(node, Cast):
        return parts[0]._replace(values=node.rounded(parts[0].values))
    if isinstance(node, Elementwise):
        starts = merged_starts([part.starts for part in parts])
        return Runs(starts, node.apply(*(part.at(starts) for part in parts)))
    if isinstance(node, View):
        starts, values = (take_each(each, node.cells[:2]) for each in parts[0])
        columns = torch.from_numpy(as_array(node.cells.columns)).to(node.device)
        return Runs(torch.searchsorted(columns, starts.contiguous()), values) if is_sorted(node.cells.columns) else None
    if isinstance(node, Patched):
        return _patched(node, *parts)
    if node.axis != COLUMNS:
        return None
    lead = np.broadcast_shapes(*(each.shape[:2] for part in parts for each in part))
    shifted = [(part.starts + offset, part.values) for part, offset in zip(parts, node.offsets)]
    return Runs(*(torch.cat([each.expand(*lead, -1) for each in field], -1) for field in zip(*shifted)))


def _patched(node: Patched, base: Runs, patch: Runs) -> Runs | None:
    """The runs after a write to a block, as in ``mask[:, :4] = True``."""
    if not isinstance(columns := node.cells.columns, range):
        return None
    matches = [found_in(own, np.arange(size)) for own, size in zip(node.cells[:2], node.shape)]
    places = [np.where(is_found, place, 0) for is_found, place in matches]
    own_starts, own_values = (take_each(each, places) for each in patch)
    is_written = torch.from_numpy(matches[0][0][:, None] & matches[1][0]).to(node.device)[..., None]
    edges = torch.tensor([[[0, columns.start, columns.stop]]], device=node.device)
    starts = merged_starts([base.starts, edges, F.pad(own_starts + columns.start, (1, 0))])
    written = Runs(own_starts, own_values).at((starts - columns.start).clamp(min=0))
    return Runs(
        starts, torch.where(is_written & (starts >= columns.start) & (starts < columns.stop), written, base.at(starts))
    )


def _runs_in(values: Tensor) -> Runs | None:
    """Finds where each row of a plain tensor [planes, rows, columns] changes."""
    planes, rows, columns = values.shape
    starts = torch.zeros((1, 1, 1), dtype=torch.int64, device=values.device)
    if columns > 1:
        changes, step = [], max(1, BLOCK_CELLS // (4 * columns))
        for plane, first in np.ndindex(1 if planes * rows <= step else planes, -(-rows // step)):
            block = values.flatten(0, 1) if planes * rows <= step else values[plane, first * step : (first + 1) * step]
            changes.append(_changes_in(block) + (plane * rows + first * step) * (columns - 1))
            if len(changes[-1]) >= len(block) * _MOST_RUNS:
                return None
        row, column = np.divmod(np.concatenate(changes), columns - 1)
        rank = np.arange(len(row)) - np.searchsorted(row, row) + 1
        if (count := rank.max(initial=0) + 1) > _MOST_RUNS:
            return None
        table = np.full((planes * rows, count), columns)
        table[:, 0], table[row, rank] = 0, column + 1
        starts = torch.from_numpy(table).to(values.device).view(planes, rows, count)
    return Runs(starts, _looked_up(values, starts.clamp(max=columns - 1)).to(compute_dtype(values.dtype)))


def _changes_in(block: Tensor) -> np.ndarray:
    """The flat positions at which ``block[:, 1:] != block[:, :-1]``."""
    if block.is_cpu and block.dtype != torch.bfloat16:  # NumPy is several times as fast at both steps
        array = block.numpy(force=True)
        return np.flatnonzero(array[:, 1:] != array[:, :-1])
    return (block[:, 1:] != block[:, :-1]).flatten().nonzero()[:, 0].numpy(force=True)


class _Positions(NamedTuple):
    """Integers that are the sum of one for each column and one for each row, as ``j - i`` is."""

    of_column: Tensor  # [planes, 1, columns]
    of_row: Tensor  # [planes, rows, 1]

    def mapped(self, function: Callable[..., Tensor], *others: _Positions) -> _Positions:
        return _Positions(*(function(*each) for each in zip(self, *others)))

    def at(self, columns: Tensor) -> Tensor:
        return _looked_up(self.of_column, columns.clamp(max=self.of_column.shape[2] - 1)) + self.of_row


def _compared_positions(node: Elementwise) -> Runs | None:
    """The runs of ``j <= i``, ``(i - j).abs() < window`` and their like, found by bisection."""
    if len(node.args) != 2 or node.kwargs:
        return None
    sides = [_without_abs(node.children[each]) if isinstance(each, Child) else (each, False) for each in node.args]
    first, second = (_positions_of(side, node.device) for side, _ in sides)
    if first is None or second is None:
        return None
    starts = [torch.zeros((1, 1, 1), dtype=torch.int64, device=node.device)]
    # |a| and b change places where a meets b or -b.
    for combine in (torch.sub, torch.add)[: 1 + any(is_absolute for _, is_absolute in sides)]:
        gap = first.mapped(combine, second)
        gap = gap if (gap.of_column.diff() >= 0).all() else gap.mapped(torch.neg)
        if (gap.of_column.diff() < 0).any():
            return None
        for right in (False, True) if gap.of_column.shape[2] > 1 else ():
            of_column, wanted = _both_broadcast(gap.of_column[:, 0], -gap.of_row[..., 0])
            starts.append(F.pad(_searched(of_column, wanted, right)[..., None], (1, 0)))
    merged = merged_starts(starts)
    values: list[Any] = [each.at(merged) for each in (first, second)]
    return Runs(merged, node.function(*(each.abs() if side[1] else each for each, side in zip(values, sides))))


def _without_abs(node: Node) -> tuple[Node, bool]:
    is_absolute = isinstance(node, Elementwise) and operation_of(node.function, node.args, node.kwargs)[0] == "abs"
    return node.children[0] if is_absolute else node, is_absolute


def _positions_of(operand: Any, device: torch.device) -> _Positions | None:
    """A node or a number as `_Positions`, if it is such a sum."""
    if not isinstance(operand, Node):
        operand = Dense(torch.full((1, 1, 1), operand, device=device), (1, 1, 1))
    if is_half(operand.dtype) or operand.dtype in (torch.bool, torch.uint8, torch.int8, torch.int16):
        return None  # these would round or wrap around
    if isinstance(operand, Dense):
        values = operand.values
        if 1 not in values.shape[1:] or not ((values.abs() < _LARGEST_EXACT) & (values == values.long())).all():
            return None
        zero = values.new_zeros((1, 1, 1), dtype=torch.int64)
        return _Positions(zero, values.long()) if values.shape[2] == 1 else _Positions(values.long(), zero)
    if isinstance(operand, Cast | View):
        found = _positions_of(operand.children[0], device)
        return (
            found.mapped(lambda each: take_each(each, operand.cells)) if found and isinstance(operand, View) else found
        )
    if not isinstance(operand, Elementwise):
        return None
    name, arguments = operation_of(operand.function, operand.args, operand.kwargs)
    if name not in ("add", "sub", "rsub", "neg"):
        return None
    operands = (operand.children[each] if isinstance(each, Child) else each for each in arguments)
    parts = [part for each in operands if (part := _positions_of(each, device))]
    return parts[0].mapped(getattr(torch, name), *parts[1:]) if len(parts) == len(arguments) else None
