"""Says where an induction head looks in a real text."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence


def induction_targets(tokens: Sequence[Hashable]) -> list[int]:
    """Finds the position that followed each token and the one before it last time, or 0 if they are new together."""
    followers: dict[Hashable, int] = {}
    targets = [0] * len(tokens)
    for position, pair in enumerate(itertools.pairwise(tokens), start=1):
        targets[position], followers[pair] = followers.get(pair, 0), position + 1
    return targets
