"""A small summary of every head, for the viewer."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..hf.layers import AttentionLayers
from ..hf.recording import listening
from ..maps import readouts

_CELLS, _LARGEST = 1_500_000, 96  # a page holds one byte a cell


class LayerSummary(NamedTuple):
    entropy: Tensor  # [H], the mean over rows
    sink_mass: Tensor
    shares: Tensor  # [H,rows,columns]: the part of a typical row's attention that falls in each bin of keys
    queries: int
    keys: int


def summarise(attention: Tensor, layers: int) -> LayerSummary:
    """`attention` is [H,Q,K], of one of so many layers."""
    heads, queries, keys = attention.shape
    side = max(4, min(_LARGEST, math.isqrt(_CELLS // (layers * heads))))
    shares = readouts.pool(attention, (min(side, queries), min(side, keys))) * (keys / min(side, keys))
    means = (readout(attention).mean(1).clamp(min=0).cpu() for readout in (readouts.entropy, readouts.sink_mass))
    return LayerSummary(next(means), next(means), shares.cpu(), queries, keys)


@contextlib.contextmanager
def summarising(layers: AttentionLayers) -> Iterator[dict[int, LayerSummary]]:
    """Of the first forward pass."""
    summaries: dict[int, LayerSummary] = {}

    def note(layer: int, attention: Tensor) -> None:
        if layer not in summaries:
            summaries[layer] = summarise(attention[0, :, :, : attention.shape[2]], len(layers.numbered))

    with listening({layers.modules[path]: functools.partial(note, layer) for layer, path in layers.numbered.items()}):
        yield summaries
