"""From an engine's queries and keys to a map."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..attention import map_of
from ..maps.factors import Factors
from ..maps.tensor import AttentionMap
from ..spec import Logits, Mask


class Scoring(NamedTuple):
    """How a layer turns dot products into logits. The tensors are fp32, with a value for each of the layer's heads."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None  # ALiBi


class HeadChoice(NamedTuple):
    heads: list[int]
    kv_heads: list[int]  # those that `heads` read, each once
    places: list[int]  # for each of `heads`, where its own is among `kv_heads`

    @staticmethod
    def of(heads: Sequence[int], group: int) -> HeadChoice:
        kv_heads = list(dict.fromkeys(head // group for head in heads))
        return HeadChoice(list(heads), kv_heads, [kv_heads.index(head // group) for head in heads])


def attention_map(
    q: Tensor, k: Tensor, start: Tensor, end: Tensor, scoring: Scoring, choice: HeadChoice
) -> AttentionMap:
    """[1,H,Q,K] from the chosen heads' `q` [Q,H,D] and `k` [K,Hkv,D], which it copies. A row sees keys start:end."""
    heads, group = len(choice.heads), len(choice.heads) // len(choice.kv_heads)
    if choice.places != [head // group for head in range(heads)] or heads % len(choice.kv_heads):
        k = k[:, choice.places]
    q, k = (each.transpose(0, 1)[None].clone(memory_format=torch.contiguous_format) for each in (q, k))

    def per_head(values: Tensor | None) -> Tensor | None:
        return None if values is None else values[choice.heads].to(q.device).view(1, heads, 1, 1)

    slopes = per_head(scoring.slopes)
    # The query's own position adds the same to every logit of its row, so one row of ALiBi serves them all.
    bias = None if slopes is None else slopes * torch.arange(k.shape[2], device=q.device)
    start, end = (each.to(q.device, torch.int32, copy=True).view(1, 1, -1, 1) for each in (start, end))
    logits = Logits(q, k, scoring.scale, scoring.softcap, Mask(start, end), bias)
    backend = backends.REFERENCE if 0 in logits.shape else backends.choose(logits)
    _, normalizer, moments = backend.forward(logits, None, per_head(scoring.sinks), None, True)
    return map_of(Factors(logits, normalizer, q.dtype, backend.name, moments))
