"""Per-head averages over the real rows of many batches and of every process."""

from __future__ import annotations

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..engines.head_scores import factors_behind
from ..maps.expression.cells import PLANES
from ..maps.expression.factors import Factors
from ..maps.expression.nodes import Concat
from ..maps.expression.padding import wholly_masked_rows
from ..maps.tensor import AttentionMap, map_of, unwrap


def by_replica(attention: AttentionMap) -> list[AttentionMap]:
    """A layer's own map, or the parts of the batch that it was joined from under DataParallel."""
    node = unwrap(attention).node
    is_joined = isinstance(node, Concat) and node.axis == PLANES
    is_joined = is_joined and all(
        isinstance(part, Factors) and part.logits.shape[1] == attention.shape[1] for part in node.children
    )
    return [map_of(cast(Factors, part)) for part in node.children] if is_joined else [attention]


def real_rows(attention: AttentionMap) -> Tensor:
    """Marks the rows that are not padding, [B,Q]. In self-attention a row is padding if it may not see its own key."""
    if (factors := factors_behind(attention)) is None:
        return (attention.diagonal(0, 2, 3) != 0).any(1)
    logits = factors.logits
    batch, _, queries, keys = logits.shape
    real = torch.ones(batch, queries, dtype=torch.bool, device=attention.device)
    bias = logits.bias
    for part in (logits.mask.key_valid, logits.mask.allowed, bias):
        if part is not None:
            own = part.expand(batch, -1, queries, keys).diagonal(0, 2, 3)
            real &= (own > torch.finfo(own.dtype).min / 2 if part is bias else own).any(1)
    if (start := logits.mask.start) is not None and (end := logits.mask.end) is not None:
        own = torch.arange(queries, device=real.device)[:, None]
        real &= ((start <= own) & (own < end))[:, 0, :, 0] | (queries != keys)
    return real & ~wholly_masked_rows(logits)


def is_windowed(attention: AttentionMap) -> bool:
    band = factors.logits.mask.band if (factors := factors_behind(attention)) else None
    return band is not None and band.behind is not None


def first_tokens(attention: AttentionMap, real: Tensor) -> Tensor:
    """Finds where each row's own sequence starts, past any padding and within a packed row. [B,Q]."""
    position = torch.arange(real.shape[1], device=real.device)
    starts = real & (real.cumsum(1) == 1)
    if (factors := factors_behind(attention)) and (start := factors.logits.mask.start) is not None:
        starts = starts | (real & (start[:, 0, :, 0] == position))
    return (starts * position).cummax(1).values


class HeadTotals:
    """Gathers each head's figures over batches: a mean over rows, or a maximum if the name begins with max."""

    def __init__(self) -> None:
        self._totals: dict[tuple[int, str], tuple[Tensor, Tensor]] = {}

    def add(self, layer: int, name: str, values: Tensor, rows: Tensor) -> None:
        """Counts one batch of a figure. `values` is [B,H,Q], and `rows` [B,Q] marks those that count."""
        if name.startswith("max"):
            total = values.masked_fill(~rows[:, None], -torch.inf).amax((0, 2))
        else:
            total = values.masked_fill(~rows[:, None], 0).sum((0, 2))
        self._merge((layer, name), total, rows.sum())

    def _merge(self, key: tuple[int, str], total: Tensor, count: Tensor) -> None:
        if key in self._totals:
            earlier, earlier_count = self._totals[key]
            total = torch.maximum(earlier, total) if key[1].startswith("max") else earlier + total
            count = earlier_count + count
        self._totals[key] = total, count

    def figures(self, shards: int, over_all_processes: bool) -> dict[tuple[int, str], Tensor]:
        """The results, [H] for each layer and name. Each of `shards` consecutive processes has its own heads."""
        own = {key: (total.cpu(), count.cpu()) for key, (total, count) in self._totals.items()}
        everyone: list[Any] = [own]
        if dist.is_available() and dist.is_initialized() and (over_all_processes or shards > 1):
            everyone = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, own)
        merged = [HeadTotals() for _ in range(shards)]
        for rank, totals in enumerate(everyone):
            for key, (total, count) in totals.items():
                merged[rank % shards]._merge(key, total, count)
        return {key: torch.cat([shard._finished(key) for shard in merged]) for key in merged[0]._totals}

    def _finished(self, key: tuple[int, str]) -> Tensor:
        total, count = self._totals[key]
        return total if key[1].startswith("max") else total / count
