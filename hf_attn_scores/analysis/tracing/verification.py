"""Checks a statement's leading sources by hiding each, and measuring what the statement loses."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable

from torch import Tensor

from ...engines.interface import Engine
from .context import Context
from .ranking import words_of
from .results import Statement

CANDIDATES = 5  # with the one pair, a statement then reads the context at most six times
_MATTERS = math.log(4)  # nats: the statement becomes a quarter as likely
_NEGLIGIBLE = 1 / 50  # of the best candidate's share


class Ablations:
    """Measures what each token of a reply loses when passages are hidden. Each set of passages is run once."""

    def __init__(self, engine: Engine, context: Context, prompt: list[int], reply: list[int]) -> None:
        self.context, self._engine, self._prompt, self._reply = context, engine, prompt, reply
        self._unhidden = engine.log_probabilities(prompt, reply)
        self._losses: dict[frozenset[int], Tensor] = {}

    def losses(self, passages: Iterable[int]) -> Tensor:
        chosen = frozenset(passages)
        if chosen not in self._losses:
            hidden = self.context.tokens_of(chosen)
            self._losses[chosen] = self._unhidden - self._engine.log_probabilities(self._prompt, self._reply, hidden)
        return self._losses[chosen]


def candidates_for(statement: str, shares: Tensor, context: Context) -> list[int]:
    """The passages that were looked at most, and the one that shares most words, which the heads may have missed."""
    values, order = (each.tolist() for each in shares.topk(min(CANDIDATES, len(shares))))
    leading = [passage for share, passage in zip(values, order) if share >= values[0] * _NEGLIGIBLE]
    words = words_of(statement)
    most_alike = max(range(len(shares)), key=lambda each: (len(words & words_of(context.text_of(each))), shares[each]))
    return list(dict.fromkeys([*leading[:1], most_alike, *leading]))[:CANDIDATES]


def verified(statement: Statement, tokens: list[int], shares: Tensor, ablations: Ablations) -> Statement:
    """Ranks the statement's sources by their effect on its `tokens`, which are positions in the reply."""
    context = ablations.context

    def effect_of(passages: Iterable[int]) -> float:
        return float(ablations.losses(passages)[tokens].sum())

    whole = effect_of(context.all_but_the_question())
    candidates = candidates_for(statement.text, shares, context) if tokens else []
    effects = {passage: effect_of([passage]) for passage in candidates}
    best, pair = max(effects.values(), default=0), []
    if len(candidates) > 1 and best < whole / 2:
        pair = sorted(candidates, key=lambda each: -shares[each])[:2]
        separately = sum(max(0, effects[each]) for each in pair)
        if effect_of(pair) < max(2 * separately, separately + _MATTERS, best):
            pair = []
    # Hiding a whole context moves every token a little, either way.
    mattered = best >= _MATTERS or whole >= math.sqrt(max(1, len(tokens))) or bool(pair)
    order = sorted(candidates, key=lambda each: -effects[each])
    kept = [each for each in order if each == order[0] or each in pair or effects[each] >= max(0, best / 10)]
    sources = {each: context.source(each, float(shares[each]), effects[each]) for each in kept}
    stand_ins = tuple(source for each, source in sources.items() if each in pair)
    ranked = list(sources.values())
    return dataclasses.replace(statement, sources=ranked, effect=whole, mattered=mattered, stand_ins=stand_ins)
