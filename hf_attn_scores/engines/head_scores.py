"""Scores each row of a head, for profiles, the training callback, traces and the explorer."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from ..maps import readouts
from ..maps.expression.factors import Factors
from ..maps.tensor import AttentionMap, in_fp32, map_of, unwrap


def row_scores(attention: Tensor, **targets: Tensor) -> dict[str, Tensor]:
    """Each row's entropy, its sink mass, and its `mass_at` each of `targets`. [..., Q, K] -> [..., Q] for each name."""
    scores = {"entropy": readouts.entropy(attention), "sink_mass": readouts.sink_mass(attention).clamp(min=0)}
    return scores | {name: mass_at(attention, keys) for name, keys in targets.items()}


def mass_at(attention: Tensor, keys: Tensor) -> Tensor:
    """Each row's weight on one key, or 0 if that is out of range. `keys` is [Q], or [B, Q] for a layer's own map."""
    if keys.dim() == 1:
        inside = keys.clamp(0, attention.shape[-1] - 1)
        masses = in_fp32(attention)[..., torch.arange(len(keys), device="cpu"), inside]
        return masses if torch.equal(keys, inside) else masses.where((keys == inside).to(masses.device), 0)
    if (factors := factors_behind(attention)) is None:
        return torch.stack([mass_at(item, own) for item, own in zip(attention, keys)])
    start = keys.int()[:, None, :, None]
    narrowed = factors.logits._replace(mask=factors.logits.mask.narrowed(start, start + 1))  # the kernel skips the rest
    return map_of(Factors(narrowed, factors.normalizer, torch.float32, factors.backend)).sum(-1)


def factors_behind(attention: Tensor) -> Factors | None:
    """The node of a layer's own map, which has its mask. None for weights that are streamed or patched."""
    node = isinstance(attention, AttentionMap) and unwrap(attention).node
    return node if isinstance(node, Factors) else None


def induction_targets(tokens: Sequence[Hashable]) -> list[int]:
    """Where an induction head looks from each token: just after the last two tokens' previous occurrence, or 0."""
    followers: dict[Hashable, int] = {}
    targets = [0] * len(tokens)
    for position, pair in enumerate(itertools.pairwise(tokens), start=1):
        targets[position], followers[pair] = followers.get(pair, 0), position + 1
    return targets
