"""Puts a trace into words for a terminal or a page, and into plain data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...terminal import printable

if TYPE_CHECKING:
    from .results import Source, Statement, Trace


def one_line(text: str) -> str:
    return " ".join(text.split())


def label_of(statement: Statement) -> str:
    return statement.text if statement.path is None else f"{statement.path}: {statement.text}"


def where_in_words(document: int | str | None, page: int | None, place: str | None) -> str:
    name = "" if document is None else f"[{document}]" if isinstance(document, int) else str(document)
    return ", ".join(filter(None, [name, f"page {page}" if page else "", place]))


def content_of(source: Source) -> str:
    """A passage's text, or a region's box."""
    return (
        one_line(source.text)
        if source.text or not source.box
        else "box ({:.0f}, {:.0f}, {:.0f}, {:.0f})".format(*source.box)
    )


def figures_of(source: Source) -> str:
    return f"{source.score:4.0%}" + ("" if source.effect is None else f"  {source.effect:5.1f} nats")


def way_of(source: Source) -> list[str]:
    """Describes each statement by which a source was reached."""
    return [f"through {'the thinking' if x.in_thinking else 'the answer'}: {label_of(x)}" for x in source.through]


def remark_on(statement: Statement) -> str:
    """A note to show under a statement's sources, or an empty string."""
    if statement.mattered is False:
        return "nothing in the context mattered"
    if not statement.sources:
        return "no clear source"
    ranks = [str(n) for n, each in enumerate(statement.sources, 1) if any(each is own for own in statement.stand_ins)]
    return f"sources {', '.join(ranks[:-1])} and {ranks[-1]} stand in for each other" if ranks else ""


def notices_on(result: Trace) -> list[str]:
    """What a reader must know of the whole trace."""
    cut_off = "The reply was cut off, by `max_new_tokens` or the end of the model's context."
    return [*[cut_off] * bool(result.truncated), *result.unread]


def at_offsets(source: Source) -> str:
    document = "" if source.document is None else repr(source.document)
    where = (
        f"{document}[{source.start}:{source.end}]"
        if source.text
        else where_in_words(source.document, source.page, source.place)
    )
    return printable("  " + "  ".join(filter(None, [figures_of(source), where, content_of(source)])))


def report(result: Trace, line_for: Callable[[Source], str], emphasise: Callable[[str], str] = str) -> Iterator[str]:
    """Yields the lines that show a result in a terminal: the answer, and then each statement with its sources."""
    yield emphasise(printable(result.answer))
    if not result.statements:
        yield from ("", "  no clear source")
    for statement in result.statements:
        yield ""
        if len(result.statements) > 1 or statement.path is not None:
            yield emphasise(printable(one_line(label_of(statement))))
        for source in statement.sources:
            yield line_for(source)
            yield from (f"        {printable(one_line(step))}" for step in way_of(source))
        if remark := remark_on(statement):
            yield f"  {remark}"
    if notices := notices_on(result):
        yield from ("", *(printable(one_line(notice)) for notice in notices))


def as_data(result: Trace) -> dict[str, Any]:
    def fields_of(thing: object, *names: str) -> dict[str, Any]:
        return {name: getattr(thing, name) for name in names}

    def source(own: Source) -> dict[str, Any]:
        through = [fields_of(each, "text", "start", "end", "path", "in_thinking") for each in own.through]
        data = own._asdict() | {"box": own.box and list(own.box), "through": through or None}
        return {name: value for name, value in data.items() if value is not None}

    def statement(own: Statement) -> dict[str, Any]:
        verified = fields_of(own, "effect", "mattered") | {"stand_ins": list(map(source, own.stand_ins))}
        data = fields_of(own, "text", "start", "end", "path") | {"sources": list(map(source, own.sources))}
        return data | ({} if own.effect is None else verified)

    cited = {"sources": list(map(source, result.sources)), "statements": list(map(statement, result.statements))}
    rest = fields_of(result, "question", "thinking", "truncated") | {"unread": list(result.unread)}
    return {"answer": result.answer} | cited | rest
