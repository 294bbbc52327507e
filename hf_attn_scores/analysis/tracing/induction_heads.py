"""Finds a model's induction heads, which copy from the context, and so look at where an answer comes from."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from ...engines.head_scores import mass_at
from ...engines.interface import Engine, EngineTask, Observation
from ...engines.selection import Head
from ...hf.edits.layer_edits import unedited

COUNT = 8
_PERIOD, _PROBED_TOKENS = 100, 12


class InductionHeads(NamedTuple):
    best: list[Head]  # `COUNT` under each kind of mask, best first, with those behind a window last
    scores: dict[Head, float]  # of every head


_found: weakref.WeakKeyDictionary[Any, tuple[Hashable, InductionHeads]] = weakref.WeakKeyDictionary()


def induction_heads(model: Any, engine: Engine) -> InductionHeads:
    """Runs the search on `model`, which `engine` wraps, unless the model still behaves as it did at the last one.

    Changes to weights and adapters cannot be observed, so the result of one short pass is compared instead.
    """
    ids = _repeated_tokens(len(engine.tokenizer), engine.longest_input)
    with unedited():
        probability = engine.log_probabilities(ids[:_PROBED_TOKENS], ids[:1]).item()
        behaviour = probability, repr(getattr(model, "config", None))  # a window need not show in so short a pass
        if model not in _found or _found[model][0] != behaviour:
            _found[model] = behaviour, _search(engine, ids)
    return _found[model][1]


def _search(engine: Engine, ids: list[int]) -> InductionHeads:
    """On random tokens repeated, an induction head looks at the token that followed the current one the first time.

    A sliding window cannot reach across a document, and this short text may not reveal one. So the best heads are
    kept for each kind of mask.
    """
    period = len(ids) // 2
    scores: dict[Head, float] = {}
    mask_kinds: dict[int, Hashable] = {}
    is_windowed: dict[int, bool] = {}

    def score(seen: Observation) -> None:
        mask_kinds[seen.layer], is_windowed[seen.layer] = seen.mask_kind, seen.is_windowed
        rows = seen.rows_from(period)
        followers = torch.arange(rows.shape[1], device="cpu") + 1 - seen.first_key
        masses = mass_at(rows, followers).mean(-1).tolist()
        scores.update({(seen.layer, head): mass for head, mass in zip(seen.heads, masses)})

    engine.run(EngineTask(ids, first_row=period, prompt_length=period), score)
    taken: Counter[Hashable] = Counter()
    best = []
    for layer, head in sorted(scores, key=lambda each: (is_windowed[each[0]], -scores[each])):
        taken[mask_kinds[layer]] += 1
        if taken[mask_kinds[layer]] <= COUNT:
            best.append((layer, head))
    return InductionHeads(best, scores)


def _repeated_tokens(vocabulary: int, most: int) -> list[int]:
    generator, period = torch.Generator().manual_seed(0), min(_PERIOD, most // 2)
    # The two ends of a vocabulary are bytes, control tokens and rare words.
    return torch.randint(vocabulary // 50, vocabulary // 2, (period,), generator=generator, device="cpu").tolist() * 2
