"""Keeps a dict to its few latest entries. A hit is then a plain look-up, with no lock and no bookkeeping."""

from collections.abc import Hashable
from typing import TypeVar

_MOST_ENTRIES = 8

Value = TypeVar("Value")


def remember(cache: dict[Hashable, Value], key: Hashable, value: Value) -> Value:
    """Stores and returns `value`, and drops the oldest entries if there are too many. Any thread may call this."""
    cache[key] = value
    if len(cache) > _MOST_ENTRIES:
        for oldest in list(cache)[:-_MOST_ENTRIES]:  # an iterator would race with other threads
            cache.pop(oldest, None)
    return value
