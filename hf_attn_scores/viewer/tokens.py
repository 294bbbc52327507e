"""Turns tokens into the pieces of text that they stand for, one piece each, for every page and report."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tokenizers import decoders, pre_tokenizers

BROKEN = "\ufffd"  # what a decoder gives for part of a character
_MOST_UNFINISHED = 32  # tokens in a row that may each end inside a character
_BYTE_ALPHABET, _BYTE_LEVEL_MARKS = frozenset(pre_tokenizers.ByteLevel.alphabet()), ("\u0120", "\u010a")
_END_OF_WORD = "</w>"  # CLIP's
_SENTENCEPIECE = re.compile(r"\u2581|<0x[0-9A-F]{2}>$")
# Thai, Lao, Tibetan, Myanmar, Khmer, Chinese and Japanese, with their punctuation.
_UNSPACED = re.compile(r"[\u0e00-\u109f\u1780-\u17ff\u2e80-\u312f\u31f0-\u9fff\uff01-\uff9f\U00020000-\U0003ffff]")


class Axis(NamedTuple):
    """Says which tokens a map's rows, or its keys, are. Traces pickle this class."""

    positions: np.ndarray  # in the whole sequence, and negative where there is none or it is unknown
    tokens: list[str] | None

    def taking(self, places: np.ndarray) -> Axis:
        return Axis(self.positions[places], self.tokens and [self.tokens[place] for place in places])

    def packed(self) -> dict[str, Any]:
        first, length = int(self.positions[0]), len(self.positions)
        is_a_range = first >= 0 and np.array_equal(self.positions, np.arange(first, first + length))
        return {"length": length, "positions": first if is_a_range else self.positions.tolist(), "tokens": self.tokens}


def is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def pieces_from_names(tokens: Sequence[Any]) -> list[str]:
    """For a vocabulary's names of tokens, or for words, where no tokenizer is at hand."""
    if all(isinstance(token, bytes) for token in tokens):
        return _pieces(list(tokens), lambda some: b"".join(some).decode(errors="replace"))
    names = [str(token) for token in tokens]
    if _are_byte_level(names):
        names = [name.replace(_END_OF_WORD, _BYTE_LEVEL_MARKS[0]) for name in names]
        return _pieces(names, decoders.ByteLevel().decode)
    if any(map(_SENTENCEPIECE.match, names)):
        return _pieces(names, lambda some: decoders.ByteFallback().decode(some).replace("\u2581", " "))
    if any(name != name.strip() or not name or BROKEN in name for name in names):  # decoded already
        return names
    return [_as_a_word(before, name) for before, name in itertools.pairwise(["", *names])]


def pieces_from_ids(tokenizer: Any, ids: list[int], skip_special_tokens: bool = False) -> list[str]:
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    return _pieces(ids, lambda some: tokenizer.decode(some, **options))


def pieces_from_text(text: str, encoded: Any) -> list[str]:
    """Cuts `text` where its tokens end, which keeps the case and the accents that a tokenizer may drop.

    `encoded` has the tokens' offsets and the mask of special tokens.
    """
    pieces, done, offsets = [], 0, encoded["offset_mapping"]
    names, added = encoded.tokens(), encoded["special_tokens_mask"]
    for name, is_added, (_, end), following in itertools.zip_longest(names, added, offsets, offsets[1:]):
        end = following[0] if following and following[0] < end <= following[1] else end
        pieces.append(name if is_added else text[done:end])
        done = max(done, end)
    return pieces


def _are_byte_level(names: list[str]) -> bool:
    """Such names spell bytes as Latin letters. With no mark for a space, it shows in their being UTF-8."""
    spelled = [name for name in names if _BYTE_ALPHABET.issuperset(name)]
    if any(name.startswith(_BYTE_LEVEL_MARKS) or name.endswith(_END_OF_WORD) for name in spelled):
        return not any(re.match(r" \S", name) for name in names)
    text = decoders.ByteLevel().decode(spelled).strip(BROKEN)  # a slice may begin or end inside a character
    return sum(not each.isascii() for each in text) > 2 * text.count(BROKEN)


def _as_a_word(before: str, name: str) -> str:
    if re.match("##.", name):
        return name[2:]
    return name if not before or _UNSPACED.match(before[-1]) or _UNSPACED.match(name) else f" {name}"


def _pieces(tokens: list[Any], decode: Callable[[list[Any]], str]) -> list[str]:
    """A character that takes several tokens belongs to the last of them, and the others may be left empty."""
    pieces, start, finished, shown = [], 0, 0, 0
    for count in range(1, len(tokens) + 1):
        text = decode(tokens[start:count])
        may_go_on = count < min(len(tokens), finished + _MOST_UNFINISHED)
        whole = text.rstrip(BROKEN) if may_go_on else text
        pieces.append(whole[shown:])
        shown = max(shown, len(whole))
        if pieces[-1] and whole == text:
            # A token's text may depend on the one before, as when SentencePiece drops a first space.
            start, finished = finished, count
            shown = len(decode(tokens[start:count]))
    return pieces
