"""Bounds what reading one file may cost. Each limit is far above real documents, and keeps memory under 2 GiB."""

from __future__ import annotations

from typing import NamedTuple


class Limit(NamedTuple):
    most: int
    unit: str

    def check(self, amount: int) -> None:
        if amount > self.most:
            raise self.refusal()

    def refusal(self) -> ValueError:
        """Like every reader's error, its message continues a sentence that begins with the file's name."""
        return ValueError(f"is over the limit of {self.most:,} {self.unit}. Save the part that you need on its own.")


FILE_BYTES = Limit(256_000_000, "bytes")
TEXT_BYTES = Limit(64_000_000, "bytes of text and markup")
UNPACKED_BYTES = Limit(64_000_000, "bytes of unpacked XML")
PACKED_FILES = Limit(100_000, "packed files")
CHARACTERS = Limit(64_000_000, "characters of text")
HTML_TAGS = Limit(1_000_000, "tags")
MARKUP_NODES = Limit(5_000_000, "tags and attributes")
HTML_DEPTH = Limit(5_000, "levels of nesting")
DEPTH = Limit(256, "levels of nesting")  # libxml2's own
CELLS = Limit(2_000_000, "table cells")  # a merged cell counts once for each place that it covers
STYLE_CHARACTERS = Limit(8_000_000, "characters of CSS")
STYLE_TESTS = Limit(500_000_000, "comparisons of a style rule with a tag")
PICTURE_PIXELS = Limit(64_000_000, "pixels in one picture")
FILE_PIXELS = Limit(256_000_000, "pixels")
FILE_PICTURES = Limit(50, "pages to read as pictures")
ROW_CHARACTERS = Limit(16_000_000, "characters in one row")
