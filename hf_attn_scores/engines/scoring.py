"""Makes a map from the queries and keys of an engine that gives no logsumexp."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..maps.expression.cells import even_parts
from ..maps.expression.factors import Factors
from ..maps.expression.origins import LayerName, origin_of_pass
from ..maps.tensor import AttentionMap, map_of, unwrap
from ..spec import ALL, Logits, Mask, select_optional
from ..torch_compat import tree_map
from .selection import Selection

_PIECE_BYTES = 64 << 20


class Scoring(NamedTuple):
    """Says how a layer turns dot products into logits. Its tensors are fp32, with a value for each head."""

    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None
    slopes: Tensor | None = None  # ALiBi


class HeadChoice(NamedTuple):
    """Pairs the chosen query heads with the KV heads that they read."""

    heads: list[int]
    kv_heads: list[int]  # the distinct KV heads that `heads` read
    places: list[int]  # for each of `heads`, the index of its KV head in `kv_heads`

    @staticmethod
    def of(heads: Sequence[int], group: int) -> HeadChoice:
        kv_heads = list(dict.fromkeys(head // group for head in heads))
        return HeadChoice(list(heads), kv_heads, [kv_heads.index(head // group) for head in heads])


def attention_map(
    q: Tensor, k: Tensor, start: Tensor, end: Tensor, scoring: Scoring, choice: HeadChoice
) -> AttentionMap:
    """Makes a map [1,H,Q,K] from copies of the chosen heads' `q` [Q,H,D] and `k` [K,Hkv,D]. A row sees start:end."""
    return map_of(_factors(*_logits_and_sinks(q, k, start, end, scoring, choice)))


def score_on(
    device: torch.device,
    selection: Selection,
    q: Tensor,
    k: Tensor,
    start: Tensor,
    end: Tensor,
    scoring: Scoring,
    choice: HeadChoice,
) -> Any:
    """Computes ``selection.reduce(attention_map(...))`` from and to the host, on a `device` with little room left.

    The device gets a few heads at a time. For a map it returns only the normalizer, since the host has the rest.
    """
    logits, sinks = _logits_and_sinks(q, k, start, end, scoring, choice)

    def score(heads: slice) -> tuple[str, Any]:
        piece, own_sinks = logits.select(heads=heads), select_optional(sinks, ALL, heads)
        piece = piece.map_tensors(lambda tensor: tensor.to(device))
        factors = _factors(piece, None if own_sinks is None else own_sinks.to(device))
        result = factors.normalizer if selection.readout is None else selection.reduce(map_of(factors))
        return factors.backend, tree_map(Tensor.cpu, result)

    names, results = zip(*map(score, _pieces(logits)))
    joined = tree_map(lambda *parts: torch.cat(parts, 1), *results)
    return map_of(Factors(logits, joined, q.dtype, names[-1])) if selection.readout is None else joined


def note_origin(attention: AttentionMap, layer: int, heads: Sequence[int], first_row: int) -> None:
    """Records which layer, heads and rows of its sequence a new map [1,H,Q,K] is."""
    rows, keys = attention.shape[2:]
    origin = origin_of_pass((1, len(heads), rows, keys), LayerName("", layer, False), first_row)
    # Rows that were left out are still part of the sequence.
    named = origin._replace(heads=np.array(heads), uncut=(range(keys), range(keys)))
    unwrap(attention).node.origin = lambda: named


def _pieces(logits: Logits) -> Iterator[slice]:
    """Yields runs of heads that fit in `_PIECE_BYTES`, if one head does. Each is whole groups, or lies within one."""
    heads, group = logits.q.shape[1], logits.q.shape[1] // logits.k.shape[1]
    query_bytes, key_bytes = logits.q[:, 0].nbytes, logits.k[:, 0].nbytes
    if groups := _PIECE_BYTES // max(group * query_bytes + key_bytes, 1):
        for some in even_parts(heads // group, groups):
            yield slice(some.start * group, some.stop * group)
    else:
        for first in range(0, heads, group):
            for some in even_parts(group, (_PIECE_BYTES - key_bytes) // query_bytes if query_bytes else group):
                yield slice(first + some.start, first + some.stop)


def _logits_and_sinks(
    q: Tensor, k: Tensor, start: Tensor, end: Tensor, scoring: Scoring, choice: HeadChoice
) -> tuple[Logits, Tensor | None]:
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
    return Logits(q, k, scoring.scale, scoring.softcap, Mask(start, end), bias), per_head(scoring.sinks)


def _factors(logits: Logits, sinks: Tensor | None) -> Factors:
    backend = backends.choose_unless_empty(logits)
    _, normalizer, moments, _ = backend.forward(logits, None, sinks, None, True)
    return Factors(logits, normalizer, logits.q.dtype, backend.name, moments)
