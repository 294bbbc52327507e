"""Overwrites what trimmed maps still hold and do not show, such as the keys that a mask hides from every row."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...spec import ALL, Logits, Normalizer, block_cells, select, unexpand
from ..expression import nodes
from ..expression.cells import Cells, as_array, even_parts, selector
from ..expression.factors import Factors, KeyBuffer, Sharers, with_tensors
from ..reading.limits import check_fits
from .duplicates import made_once
from .shown import lines_of

_MOST_GROUPS = 32  # of blocks, since each takes a pass over the masks


def erased_values(node: nodes.Dense, blocks: Sequence[Cells]) -> nodes.Dense:
    """`node`, with only the values that lie in `blocks`."""
    values = node.values
    if blocks[0].shape == node.shape or values.numel() == 1:
        return node
    is_shown = np.zeros(values.shape, dtype=bool)
    for block in blocks:
        is_shown[np.ix_(*(as_array(index) if size > 1 else [0] for index, size in zip(block, values.shape)))] = True
    # The others repeat a shown value. Zero would not do for all that a tensor is used as, such as an integer divisor.
    filler = values[tuple(map(int, np.unravel_index(is_shown.argmax(), values.shape)))]
    erased = torch.where(torch.from_numpy(is_shown).to(node.device), values, filler)
    return nodes.Dense(made_once(values, erased), node.shape)


def erased_factors(keys: KeyBuffer, sharers: Sharers, shown: Mapping[nodes.Node, list[Cells]]) -> list[Factors]:
    """Factors that share `keys`, with zeros for each query and key that no shown cell depends on."""
    k, erased = keys.tensor, []
    is_seen = torch.zeros(k.shape[:3], dtype=torch.bool, device=k.device)
    for node, logits in sharers.items():
        batch, _, queries, count = logits.shape
        if logits.mask.rule is not None:
            check_fits((batch, 1, queries, count), torch.bool, k.device, "saving a mask that is only a function")
            logits = logits.without_rule()
        logits = _with_only(logits, *_marks(node, shown[node], batch))
        in_use = (lines_in_use(logits, *_marks(node, blocks, batch)) for blocks in _one_to_a_plane(shown[node]))
        rows, columns = functools.reduce(_either, in_use)
        of_heads = columns[:, :, 0]
        is_seen[:, :, :count] |= of_heads if columns.shape[1] == 1 else of_heads.unflatten(1, (k.shape[1], -1)).any(2)
        lse, residual = node.normalizer
        normalizer = Normalizer(_only(lse, rows, filler=-torch.inf), _only(residual, rows))
        erased.append((node, logits._replace(q=_only(logits.q, rows)), normalizer))
    keys = KeyBuffer(_only(k, is_seen[..., None]))
    return [node.holding(logits, keys, normalizer) for node, logits, normalizer in erased]


def lines_in_use(logits: Logits, rows: Tensor | None = None, columns: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Marks the rows [B,H,Q,1] that see a column, and the columns [B,H,1,K] that a row sees. Both broadcast.

    Only the given `rows` and `columns` count, by default all. It takes linear time unless a mask is dense.
    """
    (batch, heads, queries, keys), mask, device = logits.shape, logits.mask, logits.q.device
    rows = torch.ones(1, 1, queries, 1, dtype=torch.bool, device=device) if rows is None else rows
    columns = torch.ones(1, 1, 1, keys, dtype=torch.bool, device=device) if columns is None else columns
    if (edits := logits.edits) is not None:  # rows that have the same edits lose the same keys
        kinds, hides = edits.rows.flatten(0, 2).unique(dim=0), edits.bias.isneginf()
        alike = (((edits.rows == kind).all(3, keepdim=True), hides[:, :, kind].any(2, keepdim=True)) for kind in kinds)
        in_use = (lines_in_use(logits._replace(edits=None), rows & own, columns & ~lost) for own, lost in alike)
        return functools.reduce(_either, in_use)
    is_dense = False
    for part in (mask.key_valid, mask.allowed, logits.bias):
        if part is not None and part.shape[2] == 1:
            columns = columns & _lets_through(part)
        elif part is not None and part.shape[3] == 1:
            rows = rows & _lets_through(part)
        elif part is not None:
            is_dense = True
    if not is_dense:
        return _within_intervals(mask.start, mask.end, rows, columns)
    seeing, seen = [], torch.zeros_like(columns)
    for some in map(selector, even_parts(queries, block_cells(device) // (batch * heads * keys))):
        visible = mask.select(ALL, ALL, some, ALL).visible(keys, device)
        cells = select(rows, ALL, ALL, some) & columns
        cells = cells if visible is None else cells & visible
        cells = cells if logits.bias is None else cells & _lets_through(select(logits.bias, ALL, ALL, some))
        seeing.append(cells.any(3, keepdim=True))
        seen = seen | cells.any(2, keepdim=True)
    return torch.cat(seeing, 2), seen


def _either(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return first[0] | second[0], first[1] | second[1]


def _marks(node: Factors, blocks: Sequence[Cells], batch: int) -> tuple[Tensor | None, Tensor | None]:
    """The rows [B,H,Q,1] and columns [B,H,1,K] of `blocks`, or None for all."""
    if blocks[0].shape == node.shape:
        return None, None
    rows, columns = (torch.from_numpy(each).to(node.device) for each in lines_of(blocks, node.shape))
    return rows.unflatten(0, (batch, -1))[..., None], columns.unflatten(0, (batch, -1))[:, :, None]


def _one_to_a_plane(blocks: Sequence[Cells]) -> Collection[Sequence[Cells]]:
    """Deals blocks into groups, in which no two share a plane: the rows of one would meet the columns of the other."""
    groups, taken = collections.defaultdict(list), np.zeros(max(block.planes[-1] for block in blocks) + 1, dtype=int)
    for block in blocks:
        planes = as_array(block.planes)
        groups[(number := int(taken[planes].max())) % _MOST_GROUPS].append(block)
        taken[planes] = number + 1
    return groups.values()


def _lets_through(part: Tensor) -> Tensor:
    return part if part.dtype == torch.bool else ~(part <= torch.finfo(part.dtype).min / 2)


def _within_intervals(start: Tensor | None, end: Tensor | None, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    if start is None or end is None:
        return rows & columns.any(3, keepdim=True), columns & rows.any(2, keepdim=True)
    keys = columns.shape[3]
    shape = *np.broadcast_shapes(*(each.shape[:2] for each in (start, end, rows, columns))), rows.shape[2]
    start, end = (each[..., 0].long().clamp(0, keys).expand(shape) for each in (start, end))
    before = torch.nn.functional.pad(columns[:, :, 0].cumsum(2), (1, 0)).expand(*shape[:2], -1)
    seeing = rows[..., 0] & (before.gather(2, end) > before.gather(2, start))
    # A running total of the intervals that have opened, less those that have closed.
    changes = before.new_zeros(before.shape).scatter_add_(2, start, seeing.long()).scatter_add_(2, end, -seeing.long())
    return seeing[..., None], columns & (changes.cumsum(2)[:, :, None, :keys] > 0)


def _with_only(logits: Logits, rows: Tensor | None, columns: Tensor | None) -> Logits:
    """`logits`, with the masks, bias and edits of these rows and columns alone."""
    tensors = {}
    if rows is not None and columns is not None:
        lines = {"start": [rows], "end": [rows], "edit_rows": [rows], "edit_bias": [columns], "key_valid": [columns]}
        lines |= {"allowed": [rows, columns], "bias": [rows, columns]}
        held = logits.tensors().items()
        tensors = {name: _only(tensor, *lines[name]) for name, tensor in held if name in lines and tensor is not None}
    if logits.edits is not None:
        is_applied = tensors.get("edit_rows", logits.edits.rows).any(2, keepdim=True).mT
        tensors["edit_bias"] = _only(tensors.get("edit_bias", logits.edits.bias), is_applied)
    return with_tensors(logits, tensors) if tensors else logits


def _only(tensor: Tensor, *marks: Tensor, filler: float = 0) -> Tensor:
    """`tensor`, with `filler` wherever any of `marks` is False for all the cells that a value stands for."""
    erased = tensor
    for each in marks:
        if each.all():
            continue
        compact = unexpand(erased)
        shared = tuple(axis for axis in range(4) if compact.shape[axis] == 1 < each.shape[axis])
        each = each.any(shared, keepdim=True) if shared else each
        erased = erased if each.all() else compact.masked_fill(~each, filler).expand(tensor.shape)
    return made_once(tensor, erased)
