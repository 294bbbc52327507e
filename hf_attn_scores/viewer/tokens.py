"""Labels a map's rows and keys with the tokens that a user gave."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers.decoders import ByteLevel

_MOST_UNFINISHED = 8  # tokens in a row that may each end inside a character
_BYTE_LEVEL_MARKS, _SENTENCEPIECE_SPACE = ("\u0120", "\u010a"), "\u2581"


class Axis(NamedTuple):
    """Says which tokens a map's rows, or its keys, are."""

    positions: np.ndarray  # in the whole sequence
    tokens: list[str] | None

    def taking(self, places: np.ndarray) -> Axis:
        return Axis(self.positions[places], self.tokens and [self.tokens[place] for place in places])

    def packed(self) -> dict[str, Any]:
        first, length = int(self.positions[0]), len(self.positions)
        is_a_range = np.array_equal(self.positions, np.arange(first, first + length))
        return {"length": length, "positions": first if is_a_range else self.positions.tolist(), "tokens": self.tokens}


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def tokens_by_item(tokens: Any, items: int) -> list[list[str] | None]:
    """Reads one list of tokens, or one for each item of a batch."""
    tokens = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if tokens is None:
        return [None] * items
    if not is_list(tokens) or not tokens:
        raise TypeError(
            f"`tokens` must be a list with a string for each token, not {tokens!r:.60}. "
            "Pass tokenizer.convert_ids_to_tokens(input_ids[0])."
        )
    lists = list(tokens) if all(map(is_list, tokens)) else [tokens]
    if len(lists) not in (1, items):
        raise ValueError(
            f"`tokens` has {len(lists)} lists, and the batch has {items} items. "
            'For cross-attention, pass {"queries": ..., "keys": ...}.'
        )
    return [*map(readable, lists)] * (items // len(lists))


def readable(tokens: Sequence[Any]) -> list[str]:
    """Turns a vocabulary's tokens, or words, into pieces that join to the text."""
    texts = [str(token) for token in tokens]
    if any(text[:1].isspace() or text[-1:].isspace() for text in texts):
        return texts
    if any(text.startswith(_BYTE_LEVEL_MARKS) for text in texts):
        return pieces_of(texts, ByteLevel().decode)
    if any(text.startswith(_SENTENCEPIECE_SPACE) for text in texts):
        return [text.replace(_SENTENCEPIECE_SPACE, " ").replace("<0x0A>", "\n") for text in texts]
    return [text[2:] if re.match("##.", text) else " " * (number > 0) + text for number, text in enumerate(texts)]


def pieces_of(tokens: list[Any], decode: Callable[[list[Any]], str]) -> list[str]:
    """Returns the text of each token. A character that takes several tokens belongs to the last of them."""
    pieces, before, done = [], 0, 0
    for count in range(1, len(tokens) + 1):
        # A token's text may depend on the one before, as when SentencePiece drops a first space.
        known, text = decode(tokens[before:done]), decode(tokens[before:count])
        is_unfinished = text.endswith("\ufffd") and count < min(len(tokens), done + _MOST_UNFINISHED)
        pieces.append("" if is_unfinished else text[len(known) :])
        if pieces[-1]:
            before, done = done, count
    return pieces
