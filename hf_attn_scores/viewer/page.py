"""Holds what a trace keeps for its page, and renders it. It is pickled with the trace, so fields are only added."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ..maps.pooling import pooled, step_for
from . import packing
from .details import Sheet, add_details

_ROOM, _MEAN_BINS = 2_800_000, 128

Weights = Tensor | tuple[Tensor, Tensor]  # [answer, context], or each row's largest and their places


@dataclasses.dataclass(frozen=True, eq=False)
class Page:
    title: str
    subtitle: str
    context: list[str]  # cut into tokens
    answer: list[str]
    weights: Weights  # the mean of `heads`
    heads: Sequence[tuple[int, int]]
    sources: Sequence[Any]  # only version 0.1.0 has these, in place of `statements`
    summaries: Mapping[int, Any]  # and these, of each layer's whole square, in place of `sheets`
    statements: Sequence[dict[str, Any]] = ()  # as the page takes them, like the next two
    passages: Sequence[Sequence[Any]] = ()
    documents: Sequence[Sequence[Any]] = ()
    sheets: Sequence[tuple[dict[str, Any], Weights]] = ()  # each head, with a tensor for its pooled values
    leading: int = 0  # the statement to show first

    def html(self) -> str:
        axes = [{"length": len(each), "positions": 0, "tokens": each} for each in (self.context, self.answer)]
        axes[0]["documents"] = self.documents
        sheets = [self._sheet(*each) for each in [self._mean(), *self.sheets] if self.answer]
        ranks = {head: rank for rank, head in enumerate([(None, None), *self.heads])}
        add_details(sorted(sheets, key=lambda each: ranks.get(_head_of(each), len(ranks))), room=_ROOM)
        told = [sheet.told for sheet in sheets] + self._released_summaries(axes)
        statements, passages = (self.statements, self.passages) if self.passages else self._released_sources()
        trace = {"statements": statements, "passages": passages, "heads": self.heads, "leading": self.leading}
        item = {"axes": axes, "sheets": told, "padding": 0, "picture": None, "measured": len(self.answer)}
        data = {"title": self.title, "subtitle": self.subtitle, "items": [item], "first": 0, "trace": trace}
        return packing.document(data)

    def in_a_frame(self) -> str:
        return packing.in_a_frame(self.html())

    def _mean(self) -> tuple[dict[str, Any], Weights]:
        told: dict[str, Any] = {"layer": None, "head": None, "figures": {}}
        if isinstance(self.weights, Tensor) and self.answer:
            steps = step_for(len(self.answer), _MEAN_BINS), step_for(len(self.context), _MEAN_BINS)
            told["pooled"] = {"steps": steps, "values": pooled(self.weights, *steps)}
        return told, self.weights

    def _sheet(self, kept: dict[str, Any], weights: Weights) -> Sheet:
        told = {**kept, "axes": [1, 0], "shares": True}
        if "pooled" in told:
            told["pooled"] = {**told["pooled"], "values": packing.halves(told["pooled"]["values"])}
        values, places = (weights, None) if isinstance(weights, Tensor) else weights
        return Sheet(told, values, len(self.context), places)

    def _released_sources(self) -> tuple[list[dict[str, Any]], list[list[Any]]]:
        starts = [0, *itertools.accumulate(map(len, self.context))]
        passages = [
            [bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, end), ""]
            for _, start, end, _ in self.sources
        ]
        sources = [{"passage": number, "score": source[3]} for number, source in enumerate(self.sources)]
        return [{"first": 0, "last": len(self.answer), "label": "", "remark": "", "sources": sources}], passages

    def _released_summaries(self, axes: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Their bins overlapped, so the page calls them approximate. Each layer adds its axes to `axes`."""
        told = []
        for layer, summary in self.summaries.items():
            axes += [{"length": size, "positions": 0, "tokens": None} for size in (summary.queries, summary.keys)]
            for head, shares in enumerate(summary.shares):
                steps = summary.queries / shares.shape[0], summary.keys / shares.shape[1]
                figures = {"entropy": summary.entropy[head], "sink": summary.sink_mass[head]}
                told.append(
                    {
                        **{"layer": layer, "head": head, "axes": [len(axes) - 2, len(axes) - 1], "shares": True},
                        "figures": {name: packing.figure(float(value)) for name, value in figures.items()},
                        "pooled": {"steps": steps, "values": packing.halves(shares), "sampled": True},
                    }
                )
        return told


def _head_of(sheet: Sheet) -> Any:
    return sheet.told["layer"], sheet.told["head"]
