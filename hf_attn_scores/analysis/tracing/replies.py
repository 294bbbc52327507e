"""Turns a reply's tokens into text, and finds where its final answer begins."""

from __future__ import annotations

import bisect
import itertools
import re
from typing import Any

from ...viewer.tokens import pieces_of

_THINKING_BEGINS, THINKING_ENDS = ("<think>", "<|channel|>analysis"), ("</think>", "<|channel|>final<|message|>")


def token_texts(tokenizer: Any, ids: list[int], skip_special_tokens: bool) -> list[str]:
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    return pieces_of(ids, lambda some: tokenizer.decode(some, **options))


def final_answer_begins(pieces: list[str], is_thinking: bool) -> int:
    """Finds the first token after the model's thinking, which is past the last one if it never stopped."""
    text = "".join(pieces)
    end = max((text.rfind(mark) + len(mark) for mark in THINKING_ENDS if mark in text), default=0)
    if not end:
        return len(pieces) if is_thinking or any(mark in text for mark in _THINKING_BEGINS) else 0
    return bisect.bisect_left(list(itertools.accumulate(map(len, pieces))), end) + 1


def without_markup(thinking: str) -> str:
    return re.sub(r"</?think>|<\|channel\|>\w*|<\|start\|>assistant|<\|\w+\|>", "", thinking).strip()
