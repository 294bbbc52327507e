"""Defines what `trace` returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...terminal import printable
from ...viewer.page import Page


class _SourceTuple(NamedTuple):
    text: str
    start: int
    end: int
    score: float


class Source(_SourceTuple):
    """Names a sentence, row or line of the context that an answer was read from. It unpacks to its first four.

    Attributes:
        text: The passage, which is ``document[start:end]``.
        start: Where it begins in its document, in characters.
        end: Where it ends.
        score: Its share of the chosen heads' attention, from 0 to 1.
        document: The document's index or name, or the message's number. None if the context is one string.
        page: Its page, from 1, in a text whose pages end in form feeds. Otherwise None.
        effect: With `verify`, the nats of the statement's log-probability that are lost when this source is hidden.

    Example:
        >>> context, answer = "We open at nine. The key is in the greenhouse.", "The key is in the greenhouse."
        >>> result = hfa.trace(model, tokenizer, context, "Where is the key?", answer=answer)
        >>> text, start, end, score = result.sources[0]
        >>> text == context[start:end], start, end
        (True, 17, 46)
    """

    document: int | str | None = None
    page: int | None = None
    effect: float | None = None

    def _with(self, **attributes: Any) -> Source:
        vars(self).update({name: value for name, value in attributes.items() if value is not None})
        return self

    def _replace(self, **changes: Any) -> Source:
        return super()._replace(**changes)._with(**vars(self))

    def __repr__(self) -> str:
        items = (f"{name}={value!r}" for name, value in (self._asdict() | vars(self)).items())
        return f"Source({', '.join(items)})"


class AnswerToken(NamedTuple):
    """Holds one token of an answer, and where the model looked as it chose that token.

    Attributes:
        text: The token's text. A character that takes several tokens belongs to the last of them.
        sources: This token's own sources, best first, or none if there is no clear source.

    Example:
        >>> context, answer = "We open at nine. The key is in the greenhouse.", "The key is in the greenhouse."
        >>> result = hfa.trace(model, tokenizer, context, "Where is the key?", answer=answer)
        >>> token = result.tokens[-2]
        >>> token.text, token.sources[0].text
        (' greenhouse', 'The key is in the greenhouse.')
    """

    text: str
    sources: list[Source]


@dataclasses.dataclass(frozen=True)
class Statement:
    """Holds one sentence, list item or JSON value of an answer, and its own sources.

    Attributes:
        text: The statement, which is ``answer[start:end]``. A JSON string comes without its quotes.
        start: Where it begins in the answer, in characters.
        end: Where it ends.
        sources: Up to five, best first, or none if there is no clear source.
        path: A JSON value's keys and indices, such as "items.0.price". Otherwise None.
        effect: With `verify`, the nats that it loses when the whole context is hidden.
        mattered: With `verify`, whether the context did. If not, its sources are only the least irrelevant.
        stand_ins: With `verify`, two sources of which either will do, so that hiding one alone costs little.

    Example:
        >>> context, answer = "Tenant: Ada Byrne\\nRent: 940 euros", '{"tenant": "Ada Byrne", "rent": 940}'
        >>> result = hfa.trace(model, tokenizer, context, "Give the tenant and the rent as JSON.", answer=answer)
        >>> [(each.path, each.text, each.sources[0].text) for each in result.statements]
        [('tenant', 'Ada Byrne', 'Tenant: Ada Byrne'), ('rent', '940', 'Rent: 940 euros')]
    """

    text: str
    start: int
    end: int
    sources: list[Source]
    path: str | None = None
    effect: float | None = None
    mattered: bool | None = None
    stand_ins: tuple[Source, ...] = ()


def remark_on(statement: Statement) -> str:
    """Says in words what a statement's ranking does not."""
    if statement.mattered is False:
        return "nothing in the context mattered"
    if not statement.sources:
        return "no clear source"
    ranks = [str(n) for n, each in enumerate(statement.sources, 1) if any(each is own for own in statement.stand_ins)]
    return f"sources {' and '.join(ranks)} stand in for each other" if ranks else ""


@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    """Holds an answer and where it came from. It prints as a ranking, and a notebook shows it as a page.

    Attributes:
        question: What was asked.
        answer: The model's final answer, or the one that was supplied.
        sources: Up to five: those of the first statement of substance, then the best of each later one.
        tokens: The answer's tokens, each with its own sources.
        thinking: What a reasoning model wrote before its answer, which is not traced.
        heads: The ``(layer, head)`` pairs that were read.
        statements: The answer's sentences, list items and JSON values, each with its own sources.

    Example:
        >>> context, answer = "We open at nine. The key is in the greenhouse.", "The key is in the greenhouse."
        >>> result = hfa.trace(model, tokenizer, context, "Where is the key?", answer=answer)
        >>> result.sources[0].text, len(result.heads)
        ('The key is in the greenhouse.', 8)
    """

    question: str
    answer: str
    sources: list[Source]
    tokens: list[AnswerToken]
    thinking: str
    heads: list[tuple[int, int]]
    _page: Page
    statements: list[Statement] = dataclasses.field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Version 0.1.0 ranked an answer as one statement.
        whole = Statement(state["answer"], 0, len(state["answer"]), state["sources"])
        vars(self).update({"statements": [whole], **state})

    @property
    def fields(self) -> dict[str, Statement]:
        """Give the statements of a JSON answer by path.

        Returns:
            A dict, which is empty if the answer has no JSON. Where a path comes twice, it has the first.

        Example:
            >>> answer = '{"items": [{"price": 65}]}'
            >>> result = hfa.trace(model, tokenizer, "Seats: 140\\nPrice: 65", "List it as JSON.", answer=answer)
            >>> result.fields["items.0.price"].sources[0].text
            'Price: 65'
        """
        fields: dict[str, Statement] = {}
        for statement in self.statements:
            if statement.path is not None:
                fields.setdefault(statement.path, statement)
        return fields

    def to_html(self) -> str:
        """Make the interactive page, on which selecting answer tokens lights up the context.

        Returns:
            One self-contained HTML document, which needs no network.

        Example:
            >>> page = hfa.trace(model, tokenizer, "We open at nine.", "When?", answer="At nine.").to_html()
            >>> "<html" in page
            True
        """
        return self._page.html()

    def _repr_html_(self) -> str:
        return self._page.in_a_frame()

    def __repr__(self) -> str:
        return "\n".join(report(self, _at_offsets))


def _at_offsets(source: Source) -> str:
    document = "" if source.document is None else repr(source.document)
    return printable(f"  {figures_of(source)}  {document}[{source.start}:{source.end}]  {one_line(source.text)}")


def figures_of(source: Source) -> str:
    return f"{source.score:4.0%}" + ("" if source.effect is None else f"  {source.effect:5.1f} nats")


def one_line(text: str) -> str:
    return " ".join(text.split())


def report(result: Trace, line_for: Callable[[Source], str], emphasise: Callable[[str], str] = str) -> Iterator[str]:
    """Yields the lines that show a result in a terminal: the answer, and then each statement with its sources."""
    yield emphasise(printable(result.answer))
    for statement in result.statements or [Statement("", 0, 0, [])]:
        yield ""
        if len(result.statements) > 1 or statement.path is not None:
            label = "" if statement.path is None else f"{statement.path}: "
            yield emphasise(printable(one_line(label + statement.text)))
        yield from map(line_for, statement.sources)
        if remark := remark_on(statement):
            yield f"  {remark}"
