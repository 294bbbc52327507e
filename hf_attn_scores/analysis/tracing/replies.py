"""Turns a reply's tokens into its thinking and its answer, and a supplied reply into tokens."""

from __future__ import annotations

import bisect
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...viewer.tokens import pieces_from_ids
from .context import owners_of
from .prompts import CHANNELS, TAGS, Prompt, encode
from .results import Statement
from .statements import statement_spans
from .words import WORD

_THINKING_BEGINS, _THINKING_ENDS = zip(TAGS, CHANNELS)
_MARKUP = re.compile(r"</?think>|<\|channel\|>\w*|<\|start\|>assistant|<\|\w+\|>")
_LATEST_END = re.compile(rf"(?s:.*)(?:{'|'.join(map(re.escape, _THINKING_ENDS))})")


class Said(NamedTuple):
    """Holds one statement of a reply, before it has sources, and says which tokens wrote it."""

    statement: Statement
    pieces: range  # of its `Section`
    tokens: range  # of the reply


class Section(NamedTuple):
    """Holds the thinking or the answer."""

    text: str
    pieces: dict[int, str]  # the text of each token that has any, by its position in the reply
    words: dict[int, str]  # the word that a token is part of, in lower case, likewise
    statements: list[Said]


def supplied_tokens(tokenizer: Any, prompt: Prompt, reply: str) -> tuple[list[int], list[int]]:
    """Returns the tokens that must follow the prompt, and then those of `reply` as this model would write it."""
    ended = _LATEST_END.match(reply)
    answer = reply[ended.end() :] if ended else reply
    if not answer.strip() or (not ended and reply.lstrip().startswith(_THINKING_BEGINS)):
        raise ValueError("`answer` has nothing but thinking. End that with </think>, and put the answer after it.")
    if not ended:
        return encode(tokenizer, prompt.before_answer, is_only_text=False)[0], encode(tokenizer, answer)[0]
    thought = _MARKUP.sub("", ended[0])
    if prompt.has_channels:
        opening, answer = f"{CHANNELS[0]}<|message|>", answer.lstrip()
        parts = opening, thought.strip(), f"<|end|><|start|>assistant{CHANNELS[1]}", answer
    else:
        parts = ("", thought.lstrip(), TAGS[1], answer) if prompt.is_thinking else (TAGS[0], thought, TAGS[1], answer)
    return [], [token for n, part in enumerate(parts) for token in encode(tokenizer, part, is_only_text=n % 2 == 1)[0]]


def sections_of(tokenizer: Any, reply: list[int], prompt: Prompt, is_supplied: bool) -> tuple[Section, Section]:
    """Returns the thinking, which may be empty, and the answer."""
    marked = pieces_from_ids(tokenizer, reply, skip_special_tokens=False)
    text, first = "".join(marked), 0
    if ended := _LATEST_END.match(text):
        first = bisect.bisect_left(list(itertools.accumulate(map(len, marked))), ended.end()) + 1
    elif not is_supplied and (prompt.is_thinking or any(mark in text for mark in _THINKING_BEGINS)):
        first = len(reply)
    if first == len(reply):
        raise RuntimeError(f"The model was still thinking after {len(reply)} tokens. Raise `max_new_tokens`.")
    answer = pieces_from_ids(tokenizer, reply[first:], skip_special_tokens=not is_supplied)
    return _section([*_without_markup(marked[:first])], 0, in_thinking=True), _section(answer, first, in_thinking=False)


def is_cut_off(tokenizer: Any, reply: list[int], most: int) -> bool:
    """Whether a generated reply used all of its room, and its last token is text and not an end token."""
    return len(reply) >= most and bool(tokenizer.decode(reply[-1:], skip_special_tokens=True))


def _without_markup(pieces: list[str]) -> Iterator[str]:
    characters = list("".join(pieces))
    for mark in _MARKUP.finditer("".join(pieces)):
        characters[mark.start() : mark.end()] = [""] * len(mark[0])
    for start, end in itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0)):
        yield "".join(characters[start:end])


def _section(texts: list[str], first: int, in_thinking: bool) -> Section:
    pieces = {first + number: piece for number, piece in enumerate(texts) if piece}
    positions, padded = list(pieces), "".join(texts)
    text = padded.strip()
    bounds = list(itertools.accumulate(map(len, pieces.values()), initial=len(padded.lstrip()) - len(padded)))
    found = list(WORD.finditer(text))
    owners = owners_of(list(itertools.pairwise(bounds)), [word.span() for word in found])
    words = {position: found[owner][0].lower() for position, owner in zip(positions, owners) if owner < len(found)}
    statements = []
    for start, end, path in statement_spans(text):
        own = range(bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, end) if end > start else 0)
        before = positions[own.start - 1] + 1 if own.start else first  # a character may take several tokens
        statement = Statement(text[start:end], start, end, [], path, in_thinking=in_thinking)
        statements.append(Said(statement, own, range(before, positions[own[-1]] + 1 if own else before)))
    return Section(text, pieces, words, statements)
