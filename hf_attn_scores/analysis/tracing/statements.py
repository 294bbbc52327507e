"""Cuts an answer into statements: its sentences, its list items, and the values of any JSON in it."""

from __future__ import annotations

import contextlib
import json
import re
from typing import NamedTuple

from ...documents.passages import sentence_spans

_STRING = r'"(?:[^"\\\n]|\\.)*'
_PYTHON_STRING = r"'(?:[^'\\\n]|\\.|'(?![ \t]*(?:[],:}\n]|$)))*"  # an apostrophe does not end it
_OBJECT_BEGINS = rf"""\{{(?=\s*(?:{_STRING}"|{_PYTHON_STRING}'|[^\W\d][\w-]*)\s*:)"""
# An array after a word is an index, and one of numbers is a citation unless it follows a colon or begins a line.
_ARRAY_BEGINS = r"""(?<![\w\])])\[(?=\s*[{"'])|(?:^|(?<=:))[ \t]*\[(?=\s*(?:\[|-?[\d.]+\s*,))"""
_JSON_BEGINS = re.compile(f"{_OBJECT_BEGINS}|{_ARRAY_BEGINS}", re.MULTILINE)
# Models write JSON loosely and are cut off in the middle of it, so a string may lack its end, or its quotes.
_JSON_PART = re.compile(
    rf"""\s*(?:(?P<mark>[][{{}}:,])|(?P<string>{_STRING}|{_PYTHON_STRING})["']?|//[^\n]*"""
    r"""|(?P<key>[^\W\d][\w-]*(?=\s*:(?!//)))|(?P<bare>[^][{},"`\n]+))"""
)
_THOUSANDS = re.compile(r"(?:,\d{3})+[\d.]*")


class StatementSpan(NamedTuple):
    """Says where a statement is in its answer."""

    start: int
    end: int
    path: str | None = None  # of a JSON value, such as "items.0.price"


def statement_spans(answer: str) -> list[StatementSpan]:
    spans: list[StatementSpan] = []
    position = 0
    while begins := _JSON_BEGINS.search(answer, position):
        spans += _prose(answer, position, begins.start())
        values, position = _json_values(answer, begins.start())
        spans += values
    return spans + _prose(answer, position, len(answer))


def _prose(answer: str, first: int, last: int) -> list[StatementSpan]:
    """The sentences of ``answer[first:last]`` that have a word in them, unlike a code fence or a table's rule."""
    spans = (StatementSpan(first + start, first + end) for start, end in sentence_spans(answer[first:last]))
    return [each for each in spans if re.search(r"\w", re.sub(r"```\w*", "", answer[each.start : each.end]))]


def _json_values(answer: str, position: int) -> tuple[list[StatementSpan], int]:
    """Reads the object or array at `position`. Returns its numbers, strings and constants, and where it ends."""
    path: list[str | int | None] = []  # None where an object's next key is due
    values = []
    while part := _JSON_PART.match(answer, position):
        position, kind = part.end(), part.lastgroup
        if part["mark"] in ("{", "["):
            path.append(None if part["mark"] == "{" else 0)
        elif part["mark"] in ("}", "]"):
            path.pop()
            if not path:
                break
        elif part["mark"] == ",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif kind in ("string", "key", "bare"):
            start = part.start(kind) + (kind == "string")
            if kind == "bare" and isinstance(path[-1], str) and (rest := _THOUSANDS.match(answer, position)):
                position = rest.end()
            text = answer[start : part.end(kind) if kind == "string" else position].rstrip()
            is_key = path[-1] is None or (isinstance(path[-1], str) and answer[position : position + 1] == ":")
            if is_key:
                path[-1] = _unescaped(text)
            elif text or kind == "string":
                values.append(StatementSpan(start, start + len(text), ".".join(map(str, path))))
    return values, position


def _unescaped(key: str) -> str:
    with contextlib.suppress(json.JSONDecodeError):
        return json.loads(f'"{key}"')
    return key
