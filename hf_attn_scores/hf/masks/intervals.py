"""Transformers' mask closures as one interval of keys for each query, which takes O(N) memory."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...spec import ALL, BLOCK_CELLS, Band, Mask, Rule, block_cells, select
from ...torch_compat import assert_async
from .. import compat

MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Interval = tuple[Tensor, Tensor]  # each [B or 1, Q], in positions of the whole sequence; the end is exclusive

_FAR = 1 << 40


def known_intervals(function: MaskFunction, queries: Tensor, packing: Tensor | None = None) -> Interval | None:
    """The keys that each query sees, or None unless the closure has known parts and gives one interval a query.

    `queries` holds positions, [B or 1, Q]. `packing` holds sequence ids, if only keys of a query's own sequence matter.
    """
    kind, captured = compat.recognise_mask(function)
    match kind:
        case "causal_mask_function":
            return queries - _FAR, queries + 1
        case "bidirectional_mask_function":
            return queries - _FAR, queries + _FAR
        case "sliding_window_overlay":
            return queries - captured[0] + 1, queries + _FAR
        case "sliding_window_bidirectional_overlay":
            return queries - captured[0], queries + captured[0] + 1
        case "chunked_overlay":
            size, padding = captured[0], captured[1].to(queries.device)[:, None]
            first = (queries - padding) // size * size + padding
            return first, first + size
        case "packed_sequence_mask_function":
            return _own_run(captured[0], queries, negative_is_none=False)
        case "blockwise_overlay":
            return _own_run(captured[0], queries, negative_is_none=True)
        case "remap_positions_for_packed_sequence" if packing is not None:
            return _remapped(captured[0], captured[1], queries, packing)
        case "and_masks" | "or_masks":
            return _combined(captured[0], kind == "and_masks", queries, packing)
    return None


def known_band(function: MaskFunction) -> Band | None:
    """The band of a bidirectional mask, or of a causal one with or without a sliding window. None for any other."""
    kind, captured = compat.recognise_mask(function)
    if kind == "and_masks" and len(captured[0]) == 2:
        (first, window), (second, _) = [compat.recognise_mask(part) for part in captured[0]]
        if first == "sliding_window_overlay" and second == "causal_mask_function" and window[0] > 0:
            return Band(window[0] - 1, 0)
    if kind == "bidirectional_mask_function":
        return Band(None, None)
    return Band(None, 0) if kind == "causal_mask_function" else None


def _holds(condition: Tensor) -> bool:
    if torch.compiler.is_compiling():  # a graph cannot branch on data, so it checks as it runs
        assert_async(condition.all(), "flash_scores can run this mask only without torch.compile.")
        return True
    return condition.is_meta or bool(condition.all())


def _look_up(table: Tensor, positions: Tensor) -> Tensor:
    return table.to(positions.device).gather(1, positions.expand(table.shape[0], -1))


def _own_run(ids: Tensor, queries: Tensor, negative_is_none: bool) -> Interval | None:
    """The keys that have the query's id, provided that equal ids lie together."""
    ids = ids.long()
    in_a_run = ids >= 0 if negative_is_none else torch.ones_like(ids, dtype=torch.bool)
    begins = ids.diff(dim=1, prepend=ids[:, :1] - 1) != 0
    ordered = ids.masked_fill(~(begins & in_a_run), _FAR).sort(dim=1).values
    if not _holds((ordered.diff(dim=1) != 0) | (ordered[:, 1:] == _FAR)):
        return None
    runs = begins.cumsum(1)
    own = _look_up(runs, queries).to(runs.device)
    start, end = (torch.searchsorted(runs, own, right=right).to(queries.device) for right in (False, True))
    return start, torch.where(_look_up(in_a_run, queries), end, start)


def _remapped(function: MaskFunction, positions: Tensor, queries: Tensor, packing: Tensor) -> Interval | None:
    # Within a packed sequence positions count up by one, so there the remapping is a shift.
    if positions.dim() != 2 or not _holds((positions.diff(dim=1) == 1) | (packing.diff(dim=1) != 0)):
        return None
    own = _look_up(positions, queries).long()
    inner = known_intervals(function, own)
    return None if inner is None else (inner[0] + queries - own, inner[1] + queries - own)


def _combined(parts: tuple[MaskFunction, ...], every: bool, queries: Tensor, packing: Tensor | None) -> Interval | None:
    for part in parts if every else ():
        kind, captured = compat.recognise_mask(part)
        packing = captured[0] if kind == "packed_sequence_mask_function" else packing
    start, end = (queries - _FAR, queries + _FAR) if every else (queries, queries)
    for part in parts:
        interval = known_intervals(part, queries, packing)
        if interval is None:
            return None
        other_start, other_end = interval
        if every:
            start, end = torch.maximum(start, other_start), torch.minimum(end, other_end)
            continue
        empty, other_empty = end <= start, other_end <= other_start
        if not _holds(empty | other_empty | ((start <= other_end) & (other_start <= end))):
            return None
        start = torch.where(empty, other_start, torch.where(other_empty, start, torch.minimum(start, other_start)))
        end = torch.where(empty, other_end, torch.where(other_empty, end, torch.maximum(end, other_end)))
    return start, end


def as_mask(interval: Interval, first_key: int | Tensor, keys: int) -> Mask:
    start, end = torch.broadcast_tensors(*((bound - first_key).clamp(0, keys) for bound in interval))
    return Mask(start.int()[:, None, :, None], end.int()[:, None, :, None])


@torch.compiler.disable
def scan(function: MaskFunction, batch: int, queries: Tensor, keys: Tensor) -> Mask:
    """Evaluates every cell of an unknown closure, a block at a time, to find the interval around each query's keys.

    If some interval has holes, the closure stays in the mask.
    """
    frozen, head = _frozen(function), queries.new_zeros(1, 1, 1, 1)
    rule = Rule(
        lambda batches, rows, columns: frozen(batches, head, rows, columns).bool(),
        torch.arange(batch, device=keys.device).view(-1, 1, 1, 1),
        queries.view(1, 1, -1, 1),
        keys.view(1, 1, 1, -1),
    )
    starts, ends, has_holes = [], [], False
    step = max(1, block_cells(keys.device) // (batch * len(keys)))
    for first in range(0, queries.numel(), step):
        rows = select(rule.rows, ALL, ALL, slice(first, first + step))
        seen = rule._replace(rows=rows).evaluate().expand(batch, 1, rows.shape[2], len(keys)).to(torch.uint8)
        count = seen.sum(-1, keepdim=True)
        starts.append(seen.argmax(-1, keepdim=True))
        ends.append((len(keys) - seen.flip(-1).argmax(-1, keepdim=True)) * (count > 0))
        has_holes = has_holes or not _holds(ends[-1] - starts[-1] == count)
    mask = Mask(torch.cat(starts, 2).int().to(keys.device), torch.cat(ends, 2).int().to(keys.device))
    return with_rule(mask, rule) if has_holes else mask


def with_rule(mask: Mask, rule: Rule) -> Mask:
    """Adds a rule to a mask. A small one is evaluated at once, which spares each layer from doing so."""
    mask = mask.without_rule(rule.columns.device)._replace(rule=rule)
    # Maps keep the result and may take it to the host, so the CPU's size holds on every device.
    is_small = rule.batches.numel() * rule.rows.numel() * rule.columns.numel() <= BLOCK_CELLS
    return mask.without_rule(rule.columns.device) if is_small else mask


def _frozen(value: Any, enclosing: tuple[Any, ...] = ()) -> Any:
    """A copy of a closure with its own copies of the tensors that it captured, safe from later writes."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if any(value is outer for outer in enclosing):
        return value
    freeze = functools.partial(_frozen, enclosing=(*enclosing, value))
    if type(value) in (list, tuple):
        return type(value)(map(freeze, value))
    if type(value) is dict:
        return {key: freeze(item) for key, item in value.items()}
    if isinstance(value, functools.partial):
        return functools.partial(freeze(value.func), *freeze(value.args), **freeze(value.keywords))
    if not isinstance(value, types.FunctionType):
        return value
    cells = tuple(types.CellType(freeze(cell.cell_contents)) for cell in value.__closure__ or ())
    copy = types.FunctionType(value.__code__, value.__globals__, value.__name__, freeze(value.__defaults__), cells)
    copy.__kwdefaults__ = freeze(value.__kwdefaults__)
    return copy


def check_known_closures() -> None:
    """Raises if this release of Transformers gives a closure another meaning, which would make masks wrong."""
    ids = torch.tensor([[0, 0, 0, 1, 1, -1, 2, 2]], device="cpu")
    examples = {"sliding_window": 2, "chunk_size": 3, "left_padding": ids[0, 3:4]}
    positions = torch.arange(ids.shape[1], device="cpu")
    for kind, captured in compat.MASK_KINDS.items():
        maker = compat.mask_maker(kind)
        if maker is None or (captured and captured[0].startswith("mask_function")):
            continue
        function = maker if captured is None else maker(*(examples.get(name, ids) for name in captured))
        if (interval := known_intervals(function, positions[None])) is not None:
            ours = (positions >= interval[0].T) & (positions < interval[1].T)
            if (ours != function(positions[:1], positions[:1], positions[:, None], positions)).any():
                raise compat.unsupported_release(f"has changed the meaning of masking_utils.{kind}")
