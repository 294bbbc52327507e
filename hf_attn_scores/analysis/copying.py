"""Finding the heads that copy, and reading only their rows."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..hf.layers import AttentionLayers, layer_path
from ..hf.recording import listening
from ..hf.statistics import is_windowed, mass_at
from ..maps.tensor import AttentionMap

Head = tuple[int, int]

_PERIOD = 100
COUNT = 8


def context_length(model: Any) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31


def repeated_tokens(vocabulary: int, most: int) -> Tensor:
    generator, period = torch.Generator().manual_seed(0), min(_PERIOD, most // 2)
    # The two ends of a vocabulary are bytes, control tokens and rare words.
    return torch.randint(vocabulary // 50, vocabulary // 2, (period,), generator=generator, device="cpu").repeat(2)


def copying_heads(model: Any, layers: AttentionLayers, vocabulary: int) -> list[Head]:
    """On random tokens repeated, they look at the token that followed the current one the first time."""
    ids = repeated_tokens(vocabulary, context_length(model))[None]
    period = ids.shape[1] // 2
    scores: dict[Head, tuple[bool, float]] = {}

    def score(layer: int, attention: AttentionMap) -> None:
        targets = torch.arange(2 * period, device=attention.device)[None] + 1 - period
        for head, mass in enumerate(mass_at(attention, targets)[0, :, period:].mean(1).tolist()):
            scores[layer, head] = not is_windowed(attention), mass  # a window would not reach across a document

    with listening({layers.modules[path]: functools.partial(score, layer) for layer, path in layers.numbered.items()}):
        model.base_model(input_ids=ids.to(model.device), use_cache=False, output_attentions=False)
    return sorted(scores, key=scores.__getitem__, reverse=True)[:COUNT]


def checked_heads(heads: Any) -> list[Head]:
    try:
        pairs = [(int(layer), int(head)) for layer, head in heads]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise TypeError(f"`heads` must be pairs of numbers, [(layer, head), ...], not {heads!r}.")
    return pairs


@contextlib.contextmanager
def keeping(layers: AttentionLayers, heads: Sequence[Head], rows: slice) -> Iterator[list[list[AttentionMap]]]:
    """Yields a list for each layer that has some of `heads`. Each forward pass adds those heads' `rows` to it."""
    by_module: dict[nn.Module, list[int]] = {}
    for layer, head in heads:
        by_module.setdefault(layers.modules[layer_path(layers.numbered, layer)], []).append(head)
    kept: dict[nn.Module, list[Any]] = {module: [] for module in by_module}

    def keep(module: nn.Module, attention: AttentionMap) -> None:
        if not all(0 <= head < attention.shape[1] for head in by_module[module]):
            raise ValueError(f"`heads` names heads {by_module[module]} of a layer that has {attention.shape[1]}.")
        part = attention[0, by_module[module], rows].float()
        kept[module].append(part if rows == slice(None) else part.dense().cpu())  # type: ignore[attr-defined]

    with listening({module: functools.partial(keep, module) for module in by_module}):
        yield list(kept.values())


def mean_rows(kept: list[list[Any]], first_pass_tokens: int) -> Tensor:
    """[rows, tokens of the first pass], over all kept heads. Later passes read one more token each."""

    def placed(step: int, rows: Tensor) -> Tensor:
        # A sliding cache holds only the latest keys, and a static one has unused slots at its end.
        return F.pad(rows, (max(0, first_pass_tokens + step - rows.shape[2]), 0))[:, :, :first_pass_tokens]

    return torch.cat([torch.cat([placed(*each) for each in enumerate(passes)], dim=1) for passes in kept]).mean(0)
