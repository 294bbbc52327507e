"""Ranks a context's passages by the attention that a token or a statement gave them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from torch import Tensor

from .replies import Said
from .results import Source, Statement
from .words import words_of

CLEAR_SHARE = 0.05  # where the fact is absent, the best passage mostly gets less
CLEAR_SHARE_OF_A_REGION = 0.025  # what a thing draws is spread over all of it, and over the thumbnail
MOST_SOURCES = 5
_FIRST_ROW_OF_A_VALUE = 0.25

Citer = Callable[[int, float], Source]  # makes a source of a passage and its score


def ranked(shares: Tensor, cite: Citer) -> list[Source]:
    values, order = (each.tolist() for each in shares.topk(min(MOST_SOURCES, len(shares))))
    if values[0] < CLEAR_SHARE_OF_A_REGION:
        return []
    sources = [cite(passage, share) for share, passage in zip(values, order) if share >= values[0] / 10]
    return sources if values[0] >= CLEAR_SHARE or not sources[0].text else []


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


def shares_of_what_is_new(rows: Tensor, said: Said, words: Sequence[str | None], question: str) -> Tensor:
    """As `shares_of`, but only over the statement's words that the question lacks. `words` has that of each row.

    In a picture the other rows look at a label, or at nothing.
    """
    asked, is_a_value = words_of(question), said.statement.path is not None
    new = [row for row in said.pieces if words[row] is not None and words[row] not in asked]
    return rows[new].mean(0) if new and not is_a_value else shares_of(rows, said.pieces, is_a_value)


def substance_first(statements: list[Statement], question: str) -> list[Statement]:
    """The statements that have sources. Last come any that only introduce the answer, or did not need the context."""

    def lacks_substance(statement: Statement) -> bool:
        adds_nothing = statement.text.endswith((":", "?", "\uff1a")) or words_of(statement.text) <= words_of(question)
        return (statement.path is None and adds_nothing) or statement.mattered is False

    return sorted((each for each in statements if each.sources), key=lacks_substance)


def key_of(source: Source) -> Hashable:
    """Tells passages apart. A picture's regions all have the same text and offsets."""
    return source.document, source.start, source.page, source.place, source.box


def of_whole_answer(statements: list[Statement], question: str) -> list[Source]:
    """The sources of the first statement of substance, and then the best of each other one."""
    distinct: dict[object, Source] = {}
    for number, statement in enumerate(substance_first(statements, question)):
        for source in statement.sources[: 1 if number else None]:
            distinct.setdefault(key_of(source), source)
    return list(distinct.values())[:MOST_SOURCES]
