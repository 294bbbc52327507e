"""Defines what `trace` returns."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...documents.document import Box
from ...maps.pooling import pooled, step_for
from ...migrations import set_trace_state
from ...viewer import packing
from ...viewer.heads import HeadData, details_of, packed_item
from ...viewer.pictures import Picture
from ...viewer.summaries import HeadSummary
from . import reports

_PAGE_ROOM, _MEAN_BINS = 2_800_000, 128


# It is a tuple of its first four fields too, as every release has promised. A further field needs only a default.
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class Source(collections.namedtuple("Source", "text start end score")):  # type: ignore[misc]
    """Names a sentence, a row or a picture's region that an answer was read from. It unpacks to its first four.

    Attributes:
        text: The passage, which is ``document[start:end]``. For a region it is "", and the offsets are 0.
        start: Where it begins in its document, in characters.
        end: Where it ends.
        score: Its share of the chosen heads' attention, from 0 to 1, raised by what reached it `through` the reply.
        document: The document's index or name, or the message's number. None if the context is one string.
        page: Its page, from 1, in a text whose pages end in form feeds, or among a file's pictures. Otherwise None.
        effect: With `verify`, the nats of the statement's log-probability that are lost when this source is hidden.
            What could replace it is out of sight: the reply's earlier copies of it, and the other stand-ins.
        box: ``(left, top, right, bottom)``, in a picture's pixels or in points from the top left of a PDF's page.
        place: In words, where a person finds it: in a web page, in a Word file, or among one message's pictures.
        through: The statements of the thinking or the answer by which it was reached, from the context on, or ``()``.

    Example:
        >>> context, answer = "We open at nine. The key is in the greenhouse.", "The key is in the greenhouse."
        >>> result = hfa.trace(model, tokenizer, context, "Where is the key?", answer=answer)
        >>> text, start, end, score = result.sources[0]
        >>> text == context[start:end], start, end
        (True, 17, 46)
    """

    text: str
    start: int
    end: int
    score: float
    _: dataclasses.KW_ONLY
    document: int | str | None = None
    page: int | None = None
    effect: float | None = None
    box: Box | None = None
    place: str | None = None
    through: tuple[Statement, ...] = ()

    ndim = 0  # so that pandas takes it for one record, with every field, and not for a list of four

    def __new__(cls, text: str, start: int, end: int, score: float, **optional: Any) -> Source:
        if unknown := optional.keys() - cls.__annotations__.keys():
            raise TypeError(f"A Source has no field {unknown.pop()!r}.")
        source = super().__new__(cls, text, start, end, score)
        # Only the fields that apply are stored, and so printed.
        vars(source).update({name: value for name, value in optional.items() if value != getattr(cls, name)})
        return source

    # The tuple's own two would drop the optional fields.
    def _replace(self, **changes: Any) -> Source:
        return Source(**self._asdict() | changes)

    def _asdict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Source.__annotations__ if name != "_"}

    def __repr__(self) -> str:
        way = {"through": tuple(each.text for each in self.through)} if self.through else {}
        items = (f"{name}={value!r}" for name, value in (super()._asdict() | vars(self) | way).items())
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
        sources: Best first, or none if there is no clear source. There are up to five, and any further stand-ins.
        path: A JSON value's keys and indices, such as "items.0.price". Otherwise None.
        effect: With `verify`, the nats that it loses when the whole context is hidden.
        mattered: With `verify`, whether the context did. If not, its sources are only the least irrelevant, and a
            JSON value has none that lacks it.
        stand_ins: With `verify`, every source of which any one will do, so that hiding one alone costs little.
        in_thinking: It is part of the thinking, which its offsets then refer to. Only `Source.through` has these.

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
    in_thinking: bool = False


class Evidence(NamedTuple):
    """Holds what a trace's page shows beyond the public fields. Rows are the answer's tokens, keys the context's."""

    model_name: str
    mean: HeadData  # of the `traced` heads
    heads: list[HeadData]
    traced: list[tuple[int, int]]
    documents: list[tuple[int, str]]  # the key at which each begins, and its name
    passages: list[tuple[int, int, str]]  # the first key, the one after the last, and the document and page in words
    rows: list[range]  # of each statement
    cited: list[list[int]]  # for each statement, the passage of each of its sources
    leading: int  # the statement to show first
    pictures: list[Picture]
    marks: dict[int, tuple[int, Box]]  # for each passage that lies on one of `pictures`: which one, and where


@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    """Holds an answer and where it came from. It prints as a ranking, and a notebook shows it as a page.

    Attributes:
        question: What was asked.
        answer: The model's final answer, or the one that was supplied.
        sources: Up to five: those of the first statement of substance, then the best of each later one.
        tokens: The answer's tokens, each with its own sources.
        thinking: What a reasoning model wrote before its answer. Sources are followed back through it.
        heads: The ``(layer, head)`` pairs that were read.
        statements: The answer's sentences, list items and JSON values, each with its own sources.
        truncated: Whether the reply was cut off. None for a stored trace that did not record it.
        unread: The notes of `read_document` on what the files had and the model was not given, such as pictures.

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
    _evidence: Evidence
    statements: list[Statement]
    truncated: bool | None = None
    unread: tuple[str, ...] = ()
    _followed: Sequence[dict[int, float]] = ()  # for each token, the weights of passages reached through the reply

    __setstate__ = set_trace_state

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

    def to_dict(self) -> dict[str, Any]:
        """Give the answer, its statements and their sources as plain data, which is what ``trace --json`` prints.

        Returns:
            A dict of lists, dicts, strings and numbers. A source has only the keys that apply to it.

        Example:
            >>> result = hfa.trace(model, tokenizer, "Seats: 140\\nPrice: 65", "The price?", answer='{"price": 65}')
            >>> result.to_dict()["statements"][0]["sources"][0]["text"]
            'Price: 65'
        """
        return reports.as_data(self)

    def to_html(self) -> str:
        """Make the interactive page, on which selecting answer tokens lights up the context.

        Returns:
            One self-contained HTML document, which needs no network.

        Example:
            >>> page = hfa.trace(model, tokenizer, "We open at nine.", "When?", answer="At nine.").to_html()
            >>> "<html" in page
            True
        """
        name, mean, heads, traced, documents, passages, rows, cited, leading, pictures, marks = self._evidence
        statements = list(map(_packed_statement, self.statements, rows, cited))
        payload = {"statements": statements, "passages": passages, "heads": traced, "leading": leading}
        followed = {row: [*weights.items()] for row, weights in enumerate(self._followed) if weights}
        payload |= _if_any(followed=followed, thinking=self.thinking, notices=reports.notices_on(self))
        payload |= _if_any(marks={passage: [n, pictures[n].parts(box)] for passage, (n, box) in marks.items()})
        item = _packed_heads(mean, heads, traced, pictures)
        item["axes"][:1] = [keys | {"documents": documents} for keys in item["axes"][:1]]
        return packing.document(self.question, name, [item], trace=payload)

    def _repr_html_(self) -> str:
        return packing.in_a_frame(self.to_html())

    def __repr__(self) -> str:
        return "\n".join(reports.report(self, reports.at_offsets))


def _packed_heads(
    mean: HeadData, heads: list[HeadData], traced: list[tuple[int, int]], pictures: list[Picture]
) -> dict[str, Any]:
    """The page's room goes to the mean first, and then to the traced heads."""
    if rows := len(mean.weights):
        steps = step_for(rows, _MEAN_BINS), step_for(len(mean.keys.positions), _MEAN_BINS)
        picture = pooled(mean.weights, *steps) if mean.places is None else None
        heads = [dataclasses.replace(mean, summary=HeadSummary({}, picture, steps)), *heads]
    ranks = {head: rank for rank, head in enumerate([(None, None), *traced])}
    ranked = sorted(heads, key=lambda each: ranks.get((each.layer, each.head), len(ranks)))
    return packed_item(
        heads, details_of([each for each in ranked if len(each.weights)], room=_PAGE_ROOM), rows, pictures=pictures
    )


def _if_any(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


def _packed_statement(statement: Statement, rows: range, passages: list[int]) -> dict[str, Any]:
    sources = [
        {"passage": passage, "score": source.score, "effect": source.effect} | _if_any(way=reports.way_of(source))
        for passage, source in zip(passages, statement.sources)
    ]
    words = {"label": reports.label_of(statement), "remark": reports.remark_on(statement)}
    return {
        "first": rows.start,
        "last": rows.stop,
        "sources": sources,
        **words,
        **_if_any(idle=statement.mattered is False, field=statement.path is not None),
    }
