"""Keeps the queries and keys of the sequence that is in a Llama's context."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from ..engines.scoring import HeadChoice, attention_map, note_origin
from ..maps.tensor import AttentionMap
from .graph import LayerStep


class _ByPosition:
    def __init__(self) -> None:
        self.values = np.empty(0)

    def put(self, first: int, values: np.ndarray) -> None:
        end = first + len(values)
        if end > len(self.values):
            old, self.values = self.values, np.empty((end + end // 2, *values.shape[1:]), values.dtype)
            if len(old):
                self.values[: len(old)] = old
        self.values[first:end] = values


class _Layer:
    def __init__(self, heads: list[int], step: LayerStep) -> None:
        self.choice, self.scoring = HeadChoice.of(heads, step.q.shape[1] // step.k.shape[1]), step.scoring
        self.has_all_heads = heads == list(range(step.q.shape[1]))
        self.q, self.k, self.seen = _ByPosition(), _ByPosition(), _ByPosition()


class Recording:
    """Keeps the chosen heads' queries and keys by position, and makes maps of them."""

    def __init__(self, heads: Mapping[int, list[int]]) -> None:
        self.heads = heads
        self.tokens: list[int] = []  # those whose queries and keys are held
        self.prompt_length: int | None = None
        self._layers: dict[int, _Layer] = {}

    def add(self, step: LayerStep) -> None:
        if (layer := self._layers.get(step.layer)) is None:
            if step.layer not in self.heads:
                return
            layer = self._layers[step.layer] = _Layer(self.heads[step.layer], step)
        layer.q.put(step.first, step.q if layer.has_all_heads else step.q[:, layer.choice.heads])
        layer.k.put(step.first, step.k if layer.has_all_heads else step.k[:, layer.choice.kv_heads])
        layer.seen.put(step.first, step.seen)

    def attention(self, number: int, rows: range, length: int) -> AttentionMap:
        layer = self._layers[number]
        q, seen = (torch.from_numpy(each.values[rows.start : rows.stop]) for each in (layer.q, layer.seen))
        k = torch.from_numpy(layer.k.values[:length]).float()
        attention = attention_map(q, k, seen[:, 0], seen[:, 1], layer.scoring, layer.choice)
        note_origin(attention, number, layer.choice.heads, rows.start)
        return attention

    def release(self, number: int) -> None:
        del self._layers[number]
