"""Turns a reply's tokens into text, and finds where its final answer begins."""

from __future__ import annotations

import bisect
import itertools
import re
from typing import Any

_THINKING_BEGINS, THINKING_ENDS = ("<think>", "<|channel|>analysis"), ("</think>", "<|channel|>final<|message|>")
_LONGEST_CHARACTER = 4  # in tokens


def pieces_of(tokenizer: Any, ids: list[int], skip_special_tokens: bool) -> list[str]:
    """Returns the text of each token. A character that takes several tokens belongs to the last of them."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    pieces, before, done = [], 0, 0
    for count in range(1, len(ids) + 1):
        # A token's text may depend on the one before, as when SentencePiece drops a first space.
        known, text = (tokenizer.decode(ids[before:end], **options) for end in (done, count))
        is_unfinished = text.endswith("\ufffd") and count < min(len(ids), done + _LONGEST_CHARACTER)
        pieces.append("" if is_unfinished else text[len(known) :])
        if pieces[-1]:
            before, done = done, count
    return pieces


def final_answer_begins(pieces: list[str], is_thinking: bool) -> int:
    """Finds the first token after the model's thinking, which is past the last one if it never stopped."""
    text = "".join(pieces)
    end = max((text.rfind(mark) + len(mark) for mark in THINKING_ENDS if mark in text), default=0)
    if not end:
        return len(pieces) if is_thinking or any(mark in text for mark in _THINKING_BEGINS) else 0
    return bisect.bisect_left(list(itertools.accumulate(map(len, pieces))), end) + 1


def without_markup(thinking: str) -> str:
    return re.sub(r"</?think>|<\|channel\|>\w*|<\|start\|>assistant|<\|\w+\|>", "", thinking).strip()
