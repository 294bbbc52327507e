"""Has an engine read a prompt and reply, and keeps a little of the rows of attention that produced the reply."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engines.interface import Engine, Observation, Request
from ...engines.selection import Head, heads_by_layer
from ...maps import readouts
from ...maps.expression.cells import even_parts
from ...maps.pooling import over_keys, plain, step_for
from ...maps.tensor import in_fp32
from ...spec import BLOCK_CELLS
from .context import Context, summed

_KEPT_CELLS = 1 << 23  # for the page: of the traced heads, and again of all the others
_FEWEST_KEPT, _KEY_BINS = 16, 64


class HeadRows(NamedTuple):
    """Holds what is kept of one head. Each tensor has a row for each token of the reply."""

    by_passage: Tensor  # no columns, unless the head may be traced
    values: Tensor  # the weights on every piece of the context, or the largest of them
    places: Tensor  # of the largest; no columns if all are kept
    pooled: Tensor  # summed over bins of pieces
    figures: Tensor  # entropy, sink mass and the previous token's share; no columns without an overview


class Reading(NamedTuple):
    reply: list[int]
    heads: dict[Head, HeadRows]
    is_windowed: dict[int, bool]
    pieces_a_bin: int


def read(
    engine: Engine,
    context: Context,
    prompt: list[int],
    reply: list[int] | int,
    *,
    heads: list[Head],
    others: int,
    progress: bool,
) -> Reading:
    """Reads `reply` after `prompt`, or if it is a number, generates a reply of at most so many tokens.

    `others` is the number of heads in the model if all are wanted, and otherwise 0.
    """
    ids, new_tokens = (prompt, reply) if isinstance(reply, int) else (prompt + reply[:-1], None)
    rows = _ReplyRows(context, heads, others, len(prompt) - 1, reply if isinstance(reply, int) else len(reply))
    request = Request(ids, new_tokens, None if others else heads, len(prompt) - 1, progress, len(prompt))
    generated = engine.run(request, rows.add)
    return Reading(generated if isinstance(reply, int) else reply, rows.joined(), rows.is_windowed, rows.step)


class _ReplyRows:
    """Reduces each row as it comes, to plain tensors on the host whose size does not grow with the reply's length."""

    def __init__(self, context: Context, traced: list[Head], others: int, first_row: int, most_rows: int) -> None:
        self._context, self._traced, self._has_overview = context, heads_by_layer(traced), others > 0
        self._next_row: dict[int, int] = defaultdict(lambda: first_row)
        self._traced_width, self._other_width = (
            max(_FEWEST_KEPT, _KEPT_CELLS // (max(1, heads) * most_rows)) for heads in (len(traced), others)
        )
        self._parts: dict[tuple[int, tuple[int, ...]], list[HeadRows]] = defaultdict(list)  # by layer and heads
        self.step = step_for(len(context.pieces), _KEY_BINS)
        self.is_windowed: dict[int, bool] = {}

    def add(self, seen: Observation) -> None:
        traced = self._traced.get(seen.layer, [])
        others = [head for head in seen.heads if head not in traced] if self._has_overview else []
        first = self._next_row[seen.layer]
        for heads in filter(None, (traced, others)):
            rows = in_fp32(seen.rows_from(first, heads))
            for some in even_parts(rows.shape[1], BLOCK_CELLS // (len(heads) * rows.shape[2])):
                part = self._reduced(rows[:, some.start : some.stop], first + some.start, seen, heads is traced)
                self._parts[seen.layer, tuple(heads)].append(part)
        self._next_row[seen.layer] = seen.positions.stop
        self.is_windowed.setdefault(seen.layer, seen.is_windowed)

    def _reduced(self, rows: Tensor, first_row: int, seen: Observation, is_traced: bool) -> HeadRows:
        context, length = self._context, len(self._context.prompt.ids)
        block = plain(rows[..., : max(0, length - seen.first_key)]).cpu()
        block = F.pad(block, (length - block.shape[2], 0))
        nothing = block.new_empty(*block.shape[:2], 0)
        by_passage = summed(block, context.passage_of, len(context.passages)) if is_traced else nothing
        by_piece = summed(block, context.piece_of, len(context.pieces))
        width = self._traced_width if is_traced else self._other_width
        values, places = (by_piece, nothing) if width >= by_piece.shape[2] else by_piece.topk(width)
        figures = _figures(rows, first_row - seen.first_key) if self._has_overview else nothing
        return HeadRows(by_passage, values, places.int(), over_keys(by_piece, self.step), figures)

    def joined(self) -> dict[Head, HeadRows]:
        result: dict[Head, HeadRows] = {}
        while self._parts:
            (layer, heads), parts = self._parts.popitem()
            whole: Sequence[Tensor] = [torch.cat(each, 1) for each in zip(*parts)]
            result |= {(layer, head): HeadRows(*(each[n] for each in whole)) for n, head in enumerate(heads)}
        return dict(sorted(result.items()))


def _figures(rows: Tensor, own_key: int) -> Tensor:
    """Measures rows [H, Q, K], of which the first is that of the token at `own_key`."""
    previous = rows.diagonal(own_key - 1, 1, 2)
    previous = F.pad(previous, (0, rows.shape[1] - previous.shape[1]))
    return torch.stack([readouts.entropy(rows), readouts.sink_mass(rows).clamp(min=0), previous], 2).cpu()
