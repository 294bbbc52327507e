"""Gives each statement and each token of an answer its sources."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...engines.selection import Head
from . import ranking
from .following import Follower, Route, with_routes
from .reader import Job, Reading
from .replies import Said, Section
from .results import AnswerToken, Source, Statement
from .verification import Ablations, Claim, verdict_on
from .words import is_slight, words_of


class Citations(NamedTuple):
    statements: list[Statement]
    tokens: list[AnswerToken]
    followed: list[dict[int, float]]  # for each token, the weights of the passages that it reached through the reply


def citations_for(
    reading: Reading, heads: list[Head], thinking: Section, answer: Section, ablations: Ablations | None
) -> Citations:
    """Takes the statements in order, since each may have copied from those before it."""
    context, words, by_column = reading.job.context, thinking.words | answer.words, reading.by_column(heads)
    sections = [(section, said) for section in (thinking, answer) for said in section.statements]
    direct = [shares for section in (thinking, answer) for shares in _direct_shares(by_column, section, reading.job)]
    regions = [context.add_regions(shares, ranking.MOST_SOURCES) for shares in direct]
    by_statement = context.by_passage(torch.stack(direct) if direct else by_column[:0])
    follower = Follower(context, reading.job.question, words, reading.looks_at_the_reply(heads))
    earlier: list[Statement] = []  # as they appear in `through`
    statements, rows = [], context.by_passage(by_column[list(answer.pieces)])
    is_open = torch.arange(len(context), device="cpu").lt(len(context.sentences)).repeat(len(rows), 1)  # to a token
    routes_of_token: dict[int, dict[int, Route]] = {}

    def citer(routes: Mapping[int, Route]) -> ranking.Citer:
        def cite(passage: int, score: float) -> Source:
            through = tuple(earlier[number] for number in routes[passage].way) if passage in routes else ()
            return context.source(passage, score, through)

        return cite

    for (section, said), shares, own_regions in zip(sections, by_statement, regions):
        shares[[each for each in range(len(context.sentences), len(context)) if each not in own_regions]] = 0
        scores, routes = follower.add(said, shares)
        statement = dataclasses.replace(said.statement, sources=ranking.ranked(scores, citer(routes)))
        if section is answer:
            if ablations is not None:
                claim = _claim_of(said, reading.job.question, scores, routes, words)
                statement = verified(statement, claim, ablations, citer(routes))
            statements.append(statement)
            routes_of_token |= dict.fromkeys(said.tokens, routes)
            is_open[said.pieces.start : said.pieces.stop, own_regions] = True
        earlier.append(_as_a_step(statement))

    tokens, followed = [], []
    for (position, piece), row in zip(answer.pieces.items(), rows * is_open):
        routes = routes_of_token.get(position, {})
        weights = {passage: route.by_word.get(words.get(position, ""), 0) for passage, route in routes.items()}
        followed.append({passage: weight for passage, weight in weights.items() if weight > ranking.CLEAR_SHARE})
        cite = citer({passage: routes[passage] for passage in followed[-1]})
        tokens.append(
            AnswerToken(piece, ranking.ranked(context.without_overlaps(with_routes(row, followed[-1])), cite))
        )
    return Citations(statements, tokens, followed)


def _direct_shares(by_column: Tensor, section: Section, job: Job) -> list[Tensor]:
    """The weights [columns] of each statement's own rows."""
    rows, words = by_column[list(section.pieces)], [*map(section.words.get, section.pieces)]
    if job.context.grids:
        return [ranking.shares_of_what_is_new(rows, said, words, job.question) for said in section.statements]
    return [ranking.shares_of(rows, said.pieces, said.statement.path is not None) for said in section.statements]


def _claim_of(said: Said, question: str, scores: Tensor, routes: dict[int, Route], words: dict[int, str]) -> Claim:
    asked = words_of(question)

    def is_strong(route: Route) -> bool:
        """Stand-ins divide a word's weight, so little is enough for a word that the question does not supply."""
        unasked = sum(route.by_word[word] for word in route.by_word.keys() - asked if not is_slight(word))
        return route.weight >= float(scores.max()) / 4 and max(route.weight, 5 * unasked) >= ranking.CLEAR_SHARE

    strong = list(filter(is_strong, routes.values()))
    copies = frozenset(token for route in strong for token in route.copies)
    tokens = sorted(copies.union(said.tokens, *(route.workings for route in strong)))
    so_far = {token: word for token, word in words.items() if token < said.tokens.stop}
    text, path = said.statement.text, said.statement.path
    return Claim(text, path is not None, question, path or question, scores, said.tokens, copies, tokens, so_far)


def verified(statement: Statement, claim: Claim, ablations: Ablations, cite: ranking.Citer) -> Statement:
    """Ranks a statement's sources by their effect."""
    whole, mattered, effects, stand_ins = verdict_on(claim, ablations)
    sources = {each: cite(each, float(claim.scores[each]))._replace(effect=effects[each]) for each in effects}
    equals = tuple(source for passage, source in sources.items() if passage in stand_ins)
    listed = list(sources.values())
    return dataclasses.replace(statement, sources=listed, effect=whole, mattered=mattered, stand_ins=equals)


def _as_a_step(statement: Statement) -> Statement:
    """An equal statement whose sources have no `through`, so that ways do not nest."""
    sources, stand_ins = ([x._replace(through=()) for x in each] for each in (statement.sources, statement.stand_ins))
    return dataclasses.replace(statement, sources=sources, stand_ins=tuple(stand_ins))
