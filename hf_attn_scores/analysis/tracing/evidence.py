"""Gathers the `Evidence` that a trace's page is built from."""

from __future__ import annotations

import bisect
import itertools

import numpy as np
import torch
from torch import Tensor

from ...engines.selection import Head
from ...maps.expression.cells import even_parts
from ...maps.pooling import over_rows, step_for
from ...spec import BLOCK_CELLS
from ...viewer.heads import HeadData
from ...viewer.pictures import labelled
from ...viewer.summaries import HeadSummary
from ...viewer.tokens import Axis
from .exhibits import Exhibits
from .ranking import key_of, substance_first
from .reader import Reading
from .replies import Section
from .reports import where_in_words
from .results import Evidence, Statement

_ROW_BINS, _LARGEST_OF_THE_MEAN = 16, 256


def evidence_of(
    reading: Reading,
    answer: Section,
    traced: list[Head],
    statements: list[Statement],
    induction: dict[Head, float],
    exhibits: Exhibits,
) -> Evidence:
    """With `induction` scores, every head is kept."""
    context = reading.job.context
    shown, starts = list(answer.pieces), [start for start, _ in context.pieces]
    sources = [context.source(passage, 0) for passage in range(len(context))]
    numbers = {key_of(source): number for number, source in enumerate(sources)}
    cited = [[numbers[key_of(source)] for source in each.sources] for each in statements]
    best_first = (passage for rank in itertools.zip_longest(*cited) for passage in rank if passage is not None)
    pictures, marks = exhibits.of(context, sources, best_first)
    documents = [
        (bisect.bisect_left(starts, start), where_in_words(document.name, None, None))
        for document, (start, _) in zip(context.prompt.documents, context.prompt.places)
        if document.name is not None
    ]
    rows = Axis(np.arange(len(shown)), list(answer.pieces.values()))
    texts = [context.prompt.text[slice(*each)] for each in context.pieces]
    for piece in context.piece_of[context.patches].tolist():
        texts[piece] = " [SINK]"  # `labelled` names the others
    keys = labelled(Axis(np.arange(len(starts)), texts), pictures)
    steps, heads = (step_for(len(shown), _ROW_BINS), reading.keys_a_bin), {}
    for head, kept in reading.heads.items():
        if shown and (induction or head in traced):
            figures = dict(zip(("entropy", "sink", "previous"), kept.figures[shown].mean(0).tolist()))
            figures |= {"induction": induction[head]} if head in induction else {}
            summary = HeadSummary(figures, over_rows(kept.pooled[shown], steps[0]), steps)
            places = kept.places[shown] if kept.places.numel() else None
            heads[head] = HeadData(*head, rows, keys, kept.values[shown], summary, places)
    weights, places = _mean([heads[head] for head in traced]) if shown else (torch.empty(0, device="cpu"), None)
    mean = HeadData(None, None, rows, keys, weights, None, places)
    stretches = [(bisect.bisect_right(starts, x) - 1, bisect.bisect_left(starts, y)) for x, y in context.sentences]
    passages = [
        (first, last, where_in_words(source.document, source.page, source.place))
        for (first, last), source in zip(stretches + [(0, 0)] * len(context.regions), sources)
    ]
    leading = next(map(statements.index, substance_first(statements, reading.job.question)), 0)
    spans = [said.pieces for said in answer.statements]
    of_the_text = documents, passages, spans, cited, leading
    return Evidence(reading.model_name, mean, [*heads.values()], traced, *of_the_text, pictures, marks)


def _mean(heads: list[HeadData]) -> tuple[Tensor, Tensor | None]:
    """Averages heads, as `weights` and `places`. Where only their largest weights were kept, so are the mean's."""
    first, largest = heads[0], [(each.weights, each.places) for each in heads if each.places is not None]
    if not largest:
        return sum((each.weights for each in heads[1:]), first.weights) / len(heads), None
    parts, keys = [], len(first.keys.positions)
    for some in even_parts(len(first.weights), BLOCK_CELLS // keys):
        total = first.weights.new_zeros(len(some), keys)
        for values, places in largest:
            total.scatter_add_(1, places[some.start : some.stop].long(), values[some.start : some.stop])
        parts.append((total / len(heads)).topk(min(keys, _LARGEST_OF_THE_MEAN)))
    return torch.cat([each.values for each in parts]), torch.cat([each.indices for each in parts]).int()
