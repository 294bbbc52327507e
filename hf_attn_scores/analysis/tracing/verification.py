"""Checks a statement's leading sources by hiding each, and measuring what the statement loses."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from torch import Tensor

from ...engines.interface import Engine
from .context import Context
from .words import is_slight, words_of

_PASSES = 6  # for each statement. Two more, which statements can share, hide no passage and every passage
_MATTERS = math.log(4)  # nats: the statement becomes a quarter as likely
_HELPS = math.log(2)
_NEGLIGIBLE = 1 / 50  # of the best candidate's share
_LEAST_NEED = 0.1  # nats: a word that is easy to guess with no context can still be hard among distractors
_RARE = 3  # the most passages that a word may be in, and still tie two of them together


class Ablations:
    """Measures what each token of a reply loses when passages are hidden. Each set of passages is run once."""

    def __init__(self, engine: Engine, context: Context, prompt: list[int], reply: list[int]) -> None:
        self.context, self._engine, self._prompt, self._reply = context, engine, prompt, reply
        self._results: dict[tuple[frozenset[int], frozenset[int]], Tensor] = {}

    def losses(self, passages: Iterable[int], copies: frozenset[int] = frozenset()) -> Tensor:
        """`copies` are tokens of the reply that are out of sight both with the passages and without them."""
        return self._without(frozenset(), copies) - self._without(frozenset(passages), copies)

    def _without(self, passages: frozenset[int], copies: frozenset[int]) -> Tensor:
        if (passages, copies) not in self._results:
            hidden = self.context.tokens_of(passages)
            hidden += [range(len(self._prompt) + each, len(self._prompt) + each + 1) for each in sorted(copies)]
            self._results[passages, copies] = self._engine.log_probabilities(self._prompt, self._reply, hidden)
        return self._results[passages, copies]


class Claim(NamedTuple):
    """Holds what is to be verified of one statement."""

    text: str
    is_field: bool
    question: str
    topic: str  # a field's path, or else the question
    scores: Tensor  # of each passage
    own: range  # its tokens in the reply
    copies: frozenset[int]  # the earlier tokens that it copied. They are hidden, since beside them no source is needed
    tokens: list[int]  # those whose loss counts: both kinds, and any from which it was worked out
    words: dict[int, str]  # of each token, up to the statement's end


class Verdict(NamedTuple):
    """Holds what hiding showed."""

    whole: float  # the effect of all the context
    mattered: bool
    effects: dict[int, float | None]  # of the sources, best first. None for a stand-in that no pass was left for
    stand_ins: list[int]


def verdict_on(claim: Claim, ablations: Ablations) -> Verdict:
    trial = _Trial(claim, ablations)
    whole = float(trial.without_context[claim.tokens].sum())
    if not claim.tokens:
        return Verdict(whole, False, {}, [])
    leading, (bridge, restated) = trial.leading(), trial.bridge()
    if not claim.copies:  # before stand-ins use up the passes
        trial.effect_of(leading[:1], claim.tokens)
    stand_ins = trial.stand_ins(*trial.copies())
    candidates = [each for each in dict.fromkeys([*leading[:3], *bridge, *leading]) if each not in stand_ins]
    effects: dict[int, float] = {}
    for passage in candidates[: _PASSES - 1]:
        if trial.can_hide([passage]):
            effects[passage] = trial.effect_of([passage], {*claim.tokens, *(restated if passage in bridge else ())})
    # Sources that say the same in other words share nothing that `copies` could find.
    pair = sorted(effects, key=lambda each: -claim.scores[each])[:2]
    # Regions would pass that test whatever they show, since a vision tower spreads each over the others.
    is_text = not any(map(ablations.context.region_of, pair))
    if is_text and not stand_ins and max(effects.values()) < whole / 2 and trial.can_hide(pair):
        apart = sum(max(0, effects[each]) for each in pair)
        if trial.effect_of(pair, claim.tokens) >= max(2 * apart, apart + _MATTERS, *effects.values()):
            stand_ins = trial.stand_ins(pair, claim.tokens)
    measured = effects | {passage: effect for passage, effect in stand_ins.items() if effect is not None}
    best = max(measured.values())
    # Hiding a whole context moves every token a little, either way.
    mattered = (best >= _MATTERS and whole > 0) or whole >= math.sqrt(len(claim.tokens)) or bool(stand_ins)
    least = min(_MATTERS, max(0, best / 10))  # of a source that is listed
    if claim.copies:
        # With the copies hidden, the model takes their words from any passage that has them. So hiding says which
        # passages would do, and the way through the reply says which of those was used.
        passing = (each for each in effects if effects[each] >= max(_HELPS, best / 4))
        ranks = effects | dict.fromkeys([*stand_ins, *passing], best)
    else:  # a stand-in's effect has the others hidden, so it cannot be set against another source's
        ranks = effects | dict.fromkeys(stand_ins, least) | trial.effects_alone(stand_ins)
    if ablations.context.grids:
        # Other tokens still carry some of a hidden region, so a small effect clears nothing.
        looked_at = (each for each in ranks if claim.scores[each] >= claim.scores.max() / 3)
        ranks |= dict.fromkeys([each for each in looked_at if ranks[each] < _MATTERS], _MATTERS)
    first, *others = sorted(ranks, key=lambda each: (-ranks[each], -claim.scores[each]))
    # One that has the words by chance replaces the source for the model, but says something else to a reader.
    named = trial.on_one_topic(stand_ins)
    kept = [first, *(x for x in others if (x in named if x in stand_ins else ranks[x] >= least))]
    if claim.is_field and not mattered:  # it was made up or known by heart, so only a passage that has it is a source
        kept = [each for each in kept if words_of(claim.text) <= ablations.context.words[each]]
    return Verdict(whole, mattered, {each: measured.get(each) for each in kept}, named if len(named) > 1 else [])


class _Trial:
    """Chooses what to hide for one statement, and counts the passes that it takes."""

    def __init__(self, claim: Claim, ablations: Ablations) -> None:
        self._claim, self._ablations, self._context = claim, ablations, ablations.context
        self._hidden: set[frozenset[int]] = set()
        self.without_context = ablations.losses(self._context.all_but_the_question(), claim.copies)

    def can_hide(self, passages: Iterable[int]) -> bool:
        return len(self._hidden | {frozenset(passages)}) <= _PASSES

    def effect_of(self, passages: Collection[int], tokens: Iterable[int]) -> float:
        self._hidden.add(frozenset(passages))
        return float(self._ablations.losses(passages, self._claim.copies)[sorted(tokens)].sum())

    def effects_alone(self, passages: Iterable[int]) -> dict[int, float]:
        """What each passage costs with no other hidden, for those that a pass has hidden so."""
        return {x: self.effect_of([x], self._claim.tokens) for x in passages if frozenset([x]) in self._hidden}

    def leading(self) -> list[int]:
        """The passages that were looked at most, and the one that shares most words, in case the heads missed it."""
        scores, words = self._claim.scores, words_of(self._claim.text)
        values, order = (each.tolist() for each in scores.topk(min(_PASSES, len(scores))))
        looked_at = [passage for score, passage in zip(values, order) if score >= values[0] * _NEGLIGIBLE]
        alike = max(range(len(scores)), key=lambda each: (len(words & self._context.words[each]), scores[each]))
        return list(dict.fromkeys([*looked_at[:1], alike, *looked_at]))

    def bridge(self) -> tuple[list[int], list[int]]:
        """The passage, if any, that ties the question to the best one, as "Ada has the key" does to "Ada is at home".

        If the statement came through the reply, the tokens there that have its words come with it.
        """
        context, best = self._context, int(self._claim.scores.argmax())
        asked = words_of(self._claim.question)
        if any(context.passages_with(word) == {best} for word in asked):  # it is tied to the question by itself
            return [], []
        own, unanswered = (
            {word for word in words if len(context.passages_with(word)) <= _RARE}
            for words in (context.words[best] - asked, asked - context.words[best])
        )
        ties, cover = context.cover(own), context.cover(unanswered)
        found = sorted(ties.keys() & cover.keys(), key=lambda each: -ties[each] * cover[each])[:1]
        restated = context.words[found[0]] if found and self._claim.copies else set()
        return found, [token for token, word in self._claim.words.items() if word in restated]

    def copies(self) -> tuple[list[int], list[int]]:
        """The passages that each have most of what the statement needs from the context, and the tokens of that."""
        claim, context, asked = self._claim, self._context, words_of(self._claim.question)
        needs: dict[str, float] = defaultdict(float)
        for token in claim.tokens:
            if (word := claim.words.get(token)) and word not in asked and context.passages_with(word):
                needs[word] += max(_LEAST_NEED, float(self.without_context[token]))
        needs = {word: loss for word, loss in needs.items() if not is_slight(word)} or needs
        met = {each: sum(needs[x] for x in needs.keys() & context.words[each]) for each in context.cover(needs)}
        holders = [passage for passage in met if met[passage] > sum(needs.values()) * 3 / 4]
        shared = set(needs).intersection(*(context.words[each] for each in holders))
        holders.sort(key=lambda each: -claim.scores[each])
        return holders, [token for token in claim.tokens if claim.words.get(token) in shared]

    def on_one_topic(self, group: Collection[int]) -> list[int]:
        """Those of a `group` that are about what the one that was looked at most is about, itself included."""
        if not group:
            return []
        context, lead = self._context, max(group, key=lambda each: self._claim.scores[each])
        own = {word for word in context.words[lead] if context.passages_with(word) <= set(group)}
        asked, other = own & words_of(self._claim.topic), own - words_of(self._claim.text)
        rarest = sorted(asked, key=lambda word: (len(context.passages_with(word)), word))[:1]  # as a short name is
        topic = [x for x in asked if not is_slight(x)] or rarest or [x for x in other if not is_slight(x)]
        return [x for x in group if context.words[x] & {*topic} or context.words[x] == context.words[lead]]

    def stand_ins(self, group: list[int], shared: list[int]) -> dict[int, float | None]:
        """Finds those of a `group` of which any one will do for the `shared` tokens, and the effect of each by itself.

        All are hidden, and then each is put back alone. Any for which no pass is left count if all the others do.
        """
        if len(group) < 2 or not shared:
            return {}
        together = self.effect_of(group, shared)
        whole = float(self.without_context[self._claim.tokens].sum())
        if together < max(_MATTERS, whole / 4, len(self._claim.own) / 4):  # a long statement has some word in common
            return {}
        on_topic = self.on_one_topic(group)
        found: dict[int, float | None] = {}
        for number, passage in enumerate(group):
            others = [each for each in group if each != passage]
            if not self.can_hide(others):
                found |= dict.fromkeys(group[number:] if len(found) == number else ())
                break
            needed = 0 if passage in on_topic and together >= whole / 2 else max(_HELPS, together / 5)
            if together - self.effect_of(others, shared) > needed:
                found[passage] = self.effect_of(group, self._claim.tokens) - self.effect_of(others, self._claim.tokens)
            elif number - len(found) >= 1:  # the second that will not do; the passes are better spent on others
                break
        return found if len(found) > 1 else {}
