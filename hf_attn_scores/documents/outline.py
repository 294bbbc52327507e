"""Makes a document of paragraphs, and names where each one is by the heading above it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from .document import Document, Part, document_of
from .flow import Paragraph

_LONGEST_TITLE = 32


def outlined(paragraphs: Sequence[Paragraph], unread: Iterable[str]) -> Document:
    return document_of(_parts(paragraphs), unread)


def _parts(paragraphs: Sequence[Paragraph]) -> Iterator[Part]:
    under, last_row = "", 0
    counts: Counter[str] = Counter()  # since the last heading
    for index, (text, kind, number, region) in enumerate(paragraphs):
        if region:
            place = region
        elif kind == "heading":
            place, under, last_row = f'heading "{_title(text)}"', f'under "{_title(text)}", ', 0
            counts.clear()
        elif kind == "row":
            counts["table"] += not 0 < last_row < number
            table, last_row = f"table {counts['table']}, " * (counts["table"] > 1), number
            place = f"{under}{table}row {number}"
        else:
            counts[kind] += 1
            place = f"{under}{kind} {counts[kind]}"
        following = paragraphs[index + 1] if index + 1 < len(paragraphs) else None
        is_run_on = (
            following and following.kind == kind and (kind == "item" or (kind == "row" and following.number > 1))
        )
        text = f"{'#' * min(number, 6)} {' '.join(text.split())}" if kind == "heading" else text
        ending = "\n" if is_run_on else "\n\n" if following else ""
        yield Part(text, kind in ("heading", "row"), place, ending=ending)


def _title(heading: str) -> str:
    title = " ".join(heading[: 4 * _LONGEST_TITLE].split())
    return title if len(title) <= _LONGEST_TITLE else f"{title[: _LONGEST_TITLE - 1].rstrip()}\u2026"
