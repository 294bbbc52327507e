"""Ranks a context's passages by the attention that a token or a statement gave them."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from .results import Source, Statement
from .words import words_of

CLEAR_SHARE = 0.05  # where the fact is absent, the best passage mostly gets less
MOST_SOURCES = 5
_FIRST_ROW_OF_A_VALUE = 0.25

Citer = Callable[[int, float], Source]  # makes a source of a passage and its score


def ranked(shares: Tensor, cite: Citer) -> list[Source]:
    values, order = (each.tolist() for each in shares.topk(min(MOST_SOURCES, len(shares))))
    if values[0] < CLEAR_SHARE:
        return []
    return [cite(passage, share) for share, passage in zip(values, order) if share >= values[0] / 10]


def shares_of(rows: Tensor, tokens: range, is_a_value: bool) -> Tensor:
    """Averages the rows [answer, passages] that chose a statement's tokens.

    A JSON value is short, and the row that chose its first token looks wherever the model expected it to come from.
    Later rows have read part of the value, and look at its real source. So the first row counts less, and the row after
    the value's last token is added.
    """
    own = rows[tokens.start : tokens.stop + is_a_value] if tokens else rows[:0]
    weights = own.new_ones(len(own))
    if is_a_value:
        weights[:1] = _FIRST_ROW_OF_A_VALUE
    return weights / weights.sum() @ own


def substance_first(statements: list[Statement], question: str) -> list[Statement]:
    """The statements that have sources. Last come any that only introduce the answer, or did not need the context."""

    def lacks_substance(statement: Statement) -> bool:
        adds_nothing = statement.text.endswith((":", "?", "\uff1a")) or words_of(statement.text) <= words_of(question)
        return (statement.path is None and adds_nothing) or statement.mattered is False

    return sorted((each for each in statements if each.sources), key=lacks_substance)


def of_whole_answer(statements: list[Statement], question: str) -> list[Source]:
    """The sources of the first statement of substance, and then the best of each other one."""
    distinct: dict[object, Source] = {}
    for number, statement in enumerate(substance_first(statements, question)):
        for source in statement.sources[: 1 if number else None]:
            distinct.setdefault((source.document, source.start), source)
    return list(distinct.values())[:MOST_SOURCES]
