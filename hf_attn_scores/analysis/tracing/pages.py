"""Gathers what a trace's page shows."""

from __future__ import annotations

import bisect
from typing import Any

import torch
from torch import Tensor

from ...engines.selection import Head
from ...maps.expression.cells import even_parts
from ...maps.pooling import over_rows, step_for
from ...spec import BLOCK_CELLS
from ...viewer import packing
from ...viewer.page import Page, Weights
from .context import Context
from .ranking import substance_first
from .reader import HeadRows, Reading
from .results import Source, Statement, remark_on

_ROW_BINS, _LARGEST_OF_THE_MEAN = 16, 256


def page_of(
    titles: tuple[str, str],
    context: Context,
    answer: dict[int, str],
    reading: Reading,
    chosen: list[Head],
    statements: list[tuple[Statement, range]],
    induction: dict[Head, float],
) -> Page:
    """`answer` has each token's text by its position in the reply, and each statement comes with its tokens."""
    shown, starts = list(answer), [start for start, _ in context.pieces]
    sources = [context.source(passage, 0) for passage in range(len(context.passages))]
    numbers = {(source.document, source.start): number for number, source in enumerate(sources)}

    def told(statement: Statement, tokens: range) -> dict[str, Any]:
        own = [
            {"passage": numbers[each.document, each.start], "score": each.score, "effect": each.effect}
            for each in statement.sources
        ]
        label = statement.text if statement.path is None else f"{statement.path}: {statement.text}"
        return {
            "first": tokens.start,
            "last": tokens.stop,
            "label": label,
            "remark": remark_on(statement),
            "sources": own,
        }

    def sheet(head: Head, rows: HeadRows) -> tuple[dict[str, Any], Weights]:
        figures = dict(zip(("entropy", "sink", "previous"), rows.figures[shown].mean(0).tolist()))
        figures |= {"induction": induction[head]} if head in induction else {}
        steps = step_for(len(shown), _ROW_BINS), reading.pieces_a_bin
        kept = {"layer": head[0], "head": head[1], "figures": {name: packing.figure(x) for name, x in figures.items()}}
        return kept | {"pooled": {"steps": steps, "values": over_rows(rows.pooled[shown], steps[0])}}, _of(rows, shown)

    sheets = {
        head: sheet(head, rows) for head, rows in reading.heads.items() if shown and (induction or head in chosen)
    }
    prompt, every = context.prompt, [statement for statement, _ in statements]
    return Page(
        *titles,
        [prompt.text[start:end] for start, end in context.pieces],
        list(answer.values()),
        _mean([sheets[head][1] for head in chosen], len(starts)) if shown else torch.empty(0, device="cpu"),
        chosen,
        (),
        {},
        [told(*each) for each in statements],
        [
            [bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end), _where(source)]
            for (start, end), source in zip(context.passages, sources)
        ],
        [
            [bisect.bisect_left(starts, start), name_of(document.name)]
            for document, (start, _) in zip(prompt.documents, prompt.places)
            if document.name is not None
        ],
        list(sheets.values()),
        next((every.index(each) for each in substance_first(every, titles[0])), 0),
    )


def name_of(document: int | str | None) -> str:
    return "" if document is None else f"[{document}]" if isinstance(document, int) else str(document)


def _where(source: Source) -> str:
    return ", ".join(filter(None, [name_of(source.document), f"page {source.page}" if source.page else ""]))


def _of(rows: HeadRows, shown: list[int]) -> Weights:
    return (rows.values[shown], rows.places[shown]) if rows.places.shape[1] else rows.values[shown]


def _mean(heads: list[Weights], pieces: int) -> Weights:
    """Averages heads. Where only their largest weights were kept, so are the mean's."""
    if whole := [each for each in heads if isinstance(each, Tensor)]:
        return sum(whole[1:], whole[0]) / len(whole)
    parts = []
    for some in even_parts(len(heads[0][0]), BLOCK_CELLS // pieces):
        total = heads[0][0].new_zeros(len(some), pieces)
        for values, places in heads:
            total.scatter_add_(1, places[some.start : some.stop].long(), values[some.start : some.stop])
        parts.append((total / len(heads)).topk(min(pieces, _LARGEST_OF_THE_MEAN)))
    return torch.cat([each.values for each in parts]), torch.cat([each.indices for each in parts]).int()
