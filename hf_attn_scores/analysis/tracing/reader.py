"""Has an engine read a prompt and reply, and keeps a little of the rows of attention that produced the reply."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...engines.head_scores import row_scores
from ...engines.interface import Engine, EngineTask, Observation
from ...engines.selection import Head, heads_by_layer
from ...maps.expression.cells import even_parts
from ...maps.pooling import over_keys, plain, step_for
from ...maps.tensor import in_fp32
from ...spec import BLOCK_CELLS
from .context import Context, summed

_KEPT_CELLS = 1 << 23  # for the page: of the traced heads, and again of all the others
_FEWEST_KEPT, _KEY_BINS = 16, 64
_SINK_ROWS = 12
_REPLY_KEYS = 4  # that a row keeps: a head that copies looks at few


class HeadRows(NamedTuple):
    """Holds what is kept of one head. Each tensor has a row for each token of the reply, and one more if given."""

    by_column: Tensor  # the weight on each column of the `Context`; no columns unless the head may be traced
    reply_weights: Tensor  # the largest weights on the reply itself; likewise
    reply_places: Tensor  # the positions in the reply that have them
    values: Tensor  # the weights on every piece of the context, or the largest of them
    places: Tensor  # the pieces that have the largest weights; no columns if all weights are kept
    pooled: Tensor  # summed over bins of pieces
    figures: Tensor  # entropy, sink mass and the previous token's share; no columns without an overview


class Job(NamedTuple):
    """Holds one question, tokenised."""

    question: str
    context: Context
    prompt: list[int]
    reply: list[int] | int  # the tokens that were given, or the most to generate


class _SinkFinder:
    """Sums what all heads give each token of the pictures in the prompt's last rows. A sink gets much in every one."""

    def __init__(self, context: Context, length: int) -> None:
        self._context = context
        self.first_row = min(length - 1, max(length - _SINK_ROWS, context.patches[-1] + 2))
        self._totals = torch.zeros(length - self.first_row, len(context.patches), device="cpu")

    def add(self, seen: Observation) -> None:
        if self.first_row in seen.positions:
            totals = plain(in_fp32(seen.rows_from(self.first_row))).sum(0).cpu()
            self._totals += F.pad(totals, (seen.first_key, 0))[:, self._context.patches]

    def leave_them_out(self) -> None:
        for grid, least in zip(self._context.grids, self._context.by_picture(self._totals.amin(0))):
            grid.leave_out_sinks(least)


class Reading:
    """Runs a job, and reduces each row as it comes, to host tensors whose size does not grow with the reply's length.

    `others` is the number of heads in the model if the page is to show them all, and otherwise 0.
    """

    def __init__(self, engine: Engine, job: Job, traced: list[Head], others: int, progress: bool) -> None:
        _, context, prompt, reply = job
        ids, new_tokens = (prompt, reply) if isinstance(reply, int) else (prompt + reply, None)
        first_row, most_rows = len(prompt) - 1, reply if isinstance(reply, int) else len(reply)
        self.job, self.model_name, self.keys_a_bin = job, engine.name, step_for(len(context.pieces), _KEY_BINS)
        self.is_windowed: dict[int, bool] = {}
        self._traced, self._has_overview = heads_by_layer(traced), others > 0
        self._next_row: dict[int, int] = defaultdict(lambda: first_row)
        self._traced_width = max(_FEWEST_KEPT, _KEPT_CELLS // (max(1, len(traced)) * most_rows))
        self._other_width = max(_FEWEST_KEPT, _KEPT_CELLS // (max(1, others) * most_rows))
        self._parts: dict[tuple[int, tuple[int, ...]], list[HeadRows]] = defaultdict(list)  # by layer and heads
        self._sinks = _SinkFinder(context, len(prompt)) if context.patches else None
        asked, first_asked = (None, self._sinks.first_row) if self._sinks else (None if others else traced, first_row)
        generated = engine.run(EngineTask(ids, new_tokens, asked, first_asked, progress, len(prompt)), self._add)
        if self._sinks:
            self._sinks.leave_them_out()
        self.reply, self.heads = generated if isinstance(reply, int) else reply, self._joined()

    def by_column(self, heads: list[Head]) -> Tensor:
        """The mean of some heads' weights [reply, columns]."""
        first, *others = (self.heads[head].by_column for head in heads)
        return (sum(others) + first) / len(heads)

    def looks_at_the_reply(self, heads: list[Head]) -> list[dict[int, float]]:
        """For each row, the mean of some heads' largest weights on the reply, by position."""
        weights = torch.cat([self.heads[head].reply_weights for head in heads], 1) / len(heads)
        places = torch.cat([self.heads[head].reply_places for head in heads], 1)
        looks: list[dict[int, float]] = [defaultdict(float) for _ in weights]
        for row, own_places, own_weights in zip(looks, places.tolist(), weights.tolist()):
            for place, weight in zip(own_places, own_weights):
                if weight:
                    row[place] += weight
        return looks

    def _add(self, seen: Observation) -> None:
        if self._sinks:
            self._sinks.add(seen)
        traced = self._traced.get(seen.layer, [])
        others = [head for head in seen.heads if head not in traced] if self._has_overview else []
        first = self._next_row[seen.layer]
        for heads in filter(None, (traced, others)):
            rows = in_fp32(seen.rows_from(first, heads))
            for some in even_parts(rows.shape[1], BLOCK_CELLS // (len(heads) * len(self.job.prompt))):
                part = self._reduced(rows[:, some.start : some.stop], first + some.start, seen, heads is traced)
                self._parts[seen.layer, tuple(heads)].append(part)
        self._next_row[seen.layer] = seen.positions.stop
        self.is_windowed.setdefault(seen.layer, seen.is_windowed)

    def _reduced(self, rows: Tensor, first_row: int, seen: Observation, is_traced: bool) -> HeadRows:
        context, length = self.job.context, len(self.job.context.prompt.ids)
        in_prompt = max(0, length - seen.first_key)
        block = plain(rows[..., :in_prompt]).cpu()
        block = F.pad(block, (length - block.shape[2], 0))
        nothing = block.new_empty(*block.shape[:2], 0)
        reply_weights, reply_places = _largest(rows[..., in_prompt:]) if is_traced else (nothing, nothing)
        reply_places = (reply_places + in_prompt + seen.first_key - len(self.job.prompt)).int()
        by_column = summed(block, context.column_of, context.columns) if is_traced else nothing
        by_piece = summed(block, context.piece_of, len(context.pieces))
        width = self._traced_width if is_traced else self._other_width
        values, places = (by_piece, nothing) if width >= by_piece.shape[2] else by_piece.topk(width)
        figures = nothing
        if self._has_overview:
            previous = torch.arange(rows.shape[1], device="cpu") + first_row - 1 - seen.first_key
            figures = torch.stack([*row_scores(rows, previous=previous).values()], 2).cpu()
        pooled = over_keys(by_piece, self.keys_a_bin)
        return HeadRows(by_column, reply_weights, reply_places, values, places.int(), pooled, figures)

    def _joined(self) -> dict[Head, HeadRows]:
        result: dict[Head, HeadRows] = {}
        while self._parts:
            (layer, heads), parts = self._parts.popitem()
            whole = [torch.cat(each, 1) for each in zip(*parts)]
            result |= {(layer, head): HeadRows(*(each[n] for each in whole)) for n, head in enumerate(heads)}
        return dict(sorted(result.items()))


def _largest(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The values and places of each row's largest weights, on the host, with zeros where there are too few."""
    count = min(_REPLY_KEYS, rows.shape[2])
    found = rows.topk(count) if count else [torch.empty(rows.shape, device="cpu")] * 2
    values, places = (F.pad(each.cpu(), (0, _REPLY_KEYS - count)) for each in found)
    return values, places
