"""Cuts text into words, to tell which passages and statements say the same thing."""

from __future__ import annotations

import re

# Chinese and Japanese put no space between words, so each character counts as one.
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


def words_of(text: str) -> set[str]:
    return {word.lower() for word in WORD.findall(text)}


def is_slight(word: str) -> bool:
    """Whether a word is as short as articles and prepositions are. It needs no list for each language."""
    return len(word) <= 3 and word.isalpha()
