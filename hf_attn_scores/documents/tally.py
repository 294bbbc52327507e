"""Counts, over one file, what its reader left unread and how much of each limit it has used."""

from __future__ import annotations

from collections import Counter

from .limits import Limit


class Tally:
    def __init__(self) -> None:
        self._skipped: Counter[str] = Counter()
        self._spent: Counter[Limit] = Counter()

    def skip(self, noun: str, count: int = 1) -> None:
        """Records a thing that the text lacks. What follows a comma in `noun` stays behind its plural."""
        if count:
            self._skipped[noun] += count

    def spend(self, limit: Limit, amount: int) -> None:
        self._spent[limit] += amount
        limit.check(self._spent[limit])

    def notes(self) -> list[str]:
        kinds = ((count, *noun.partition(",")) for noun, count in self._skipped.items())
        return [f"{count:,} {noun}{'s' * (count > 1)}{comma}{rest}" for count, noun, comma, rest in kinds]
