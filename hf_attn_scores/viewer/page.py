"""Packs what the page shows into its template."""

from __future__ import annotations

import base64
import bisect
import dataclasses
import html
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

FAINTEST = 1e-4  # where the logarithmic colour scale of the heat maps begins
_MOST_WEIGHTS, _MOST_FOR_ONE_TOKEN = 100_000, 512


def text_pieces(text: str, offsets: Sequence[tuple[int, int]]) -> tuple[list[str], Tensor]:
    """Cuts `text` where tokens begin, and gives each token's piece. That is one past the last for those outside it."""
    inside = [start < end and end > 0 and start < len(text) for start, end in offsets]
    starts = sorted({0, *(max(start, 0) for (start, _), is_inside in zip(offsets, inside) if is_inside)})
    owners = [
        bisect.bisect_right(starts, max(start, 0)) - 1 if ok else len(starts) for (start, _), ok in zip(offsets, inside)
    ]
    return [text[start:end] for start, end in itertools.pairwise([*starts, len(text)])], torch.tensor(owners)


@dataclasses.dataclass(frozen=True, eq=False)
class Page:
    title: str
    subtitle: str
    context: list[str]
    answer: list[str] | None  # without one, the context's own tokens are the ones to select
    weights: (
        Tensor | tuple[Tensor, Tensor] | None
    )  # [selectable tokens, context], or each one's largest and their places
    heads: Sequence[tuple[int, int]]
    sources: Sequence[Any]
    summaries: Mapping[int, Any]

    def html(self) -> str:
        folder = files(__package__)
        parts = {name: (folder / f"page.{name}").read_text("utf-8") for name in ("css", "js")}
        # With no "<" in it, nothing in the data can end its element.
        parts["data"] = json.dumps(self._data(), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
        return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], (folder / "page.html").read_text("utf-8"))

    def in_a_frame(self) -> str:
        """For a notebook, whose own styles and scripts must not mix with the page's."""
        attributes = 'title="Attention" sandbox="allow-scripts" style="width:100%;height:720px;border:0"'
        return f'<iframe {attributes} srcdoc="{html.escape(self.html())}"></iframe>'

    def _data(self) -> dict[str, Any]:
        starts = [0, *itertools.accumulate(map(len, self.context))]
        sources = [
            {
                "first": bisect.bisect_right(starts, start) - 1,
                "last": bisect.bisect_left(starts, end),
                "text": text,
                "score": score,
            }
            for text, start, end, score in self.sources
        ]
        return {
            **{name: getattr(self, name) for name in ("title", "subtitle", "context", "answer", "heads")},
            **self._largest_weights(),
            "sources": sources,
            "faintest": FAINTEST,
            "layers": [_layer(number, summary) for number, summary in self.summaries.items()],
        }

    def _largest_weights(self) -> dict[str, Any]:
        if self.weights is None:
            return {"weights": [], "kept": 0}
        if isinstance(self.weights, Tensor):
            count = min(len(self.context), _MOST_FOR_ONE_TOKEN, max(8, _MOST_WEIGHTS // max(1, len(self.weights))))
            values, places = self.weights.topk(count)
        else:
            values, places = self.weights
        rows = [
            [[place, round(value, 5)] for value, place in zip(*row) if value >= 1e-5 and place < len(self.context)]
            for row in zip(values.tolist(), places.tolist())
        ]
        return {"weights": rows, "kept": values.shape[1]}


def _layer(number: int, summary: Any) -> dict[str, Any]:
    levels = (summary.shares.nan_to_num().clamp(FAINTEST, 1).log() / -math.log(FAINTEST) + 1).mul(255).round().byte()
    return {
        "number": number,
        "entropy": [round(value, 3) for value in summary.entropy.nan_to_num().tolist()],
        "sink": [round(value, 3) for value in summary.sink_mass.nan_to_num().tolist()],
        "tokens": [summary.queries, summary.keys],
        "bins": list(levels.shape[1:]),
        "levels": base64.b64encode(levels.numpy().tobytes()).decode(),
    }
