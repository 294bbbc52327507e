"""Having vLLM or llama.cpp read a prompt, and keeping the rows that `trace` needs."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from ..engines.interface import Engine
from ..engines.selection import Selection, layer_number
from ..maps import readouts
from . import copying
from .overview import summarise
from .reading import Reading, Task


class EngineReader:
    def __init__(self, engine: Engine) -> None:
        self._engine, self.name, self.context_length = engine, engine.name, engine.context_length

    def own_tokenizer(self) -> Any:
        return self._engine.own_tokenizer()

    def read(self, task: Task, tokenizer: Any) -> Reading:
        available, tokens = self._engine.heads, len(task.ids)
        heads = list(dict.fromkeys((layer_number(available, layer, "heads"), head) for layer, head in task.heads or ()))
        heads = heads or self._copying_heads(len(tokenizer))
        first_row = tokens - max(1, len(task.given))
        selection = Selection.of(available, heads=heads, rows=slice(first_row, None))
        selection, skipped = (Selection.of(available), first_row) if task.overview else (selection, 0)
        reply, maps = self._engine.generate(task.ids, 1 if task.given else task.most_new_tokens, selection)
        rows: dict[copying.Head, Any] = {
            (layer, head): maps[layer][0, selection.heads[layer].index(head), skipped:] for layer, head in heads
        }
        if not task.heads:  # a window would not reach across the document
            is_windowed = {head: bool(readouts.max_logit(rows[head][-1:, :1]).isinf()) for head in heads}
            heads = sorted(heads, key=is_windowed.__getitem__)[: copying.COUNT]
        mean = torch.stack([rows[head][:, :tokens].float().dense() for head in heads]).mean(0)
        layers = maps if task.overview else {}
        summaries = {layer: summarise(each[0, :, :tokens, :tokens], len(maps)) for layer, each in layers.items()}
        return Reading(task.given or reply, heads, mean, summaries)

    def _copying_heads(self, vocabulary: int) -> list[copying.Head]:
        """The best under each kind of mask, best first. So short a pass does not show which of them is a window."""
        ids = copying.repeated_tokens(vocabulary, self.context_length - 1).tolist()
        _, maps = self._engine.generate(ids, 1, Selection.of(self._engine.heads, rows=slice(len(ids) // 2, None)))
        scores = {
            (layer, head): mass
            for layer, attention in maps.items()
            for head, mass in enumerate(attention[0].float().diagonal(1, -2, -1).mean(-1).tolist())
        }
        taken: Counter[Any] = Counter()
        best = []
        for layer, head in sorted(scores, key=scores.__getitem__, reverse=True):
            taken[self._engine.mask_kinds[layer]] += 1
            if taken[self._engine.mask_kinds[layer]] <= copying.COUNT:
                best.append((layer, head))
        return best
