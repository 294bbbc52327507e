"""Finds what a Word file's sections add to its body: the headers and footers in use, and the marks of notes."""

from __future__ import annotations

from collections.abc import Iterator

from ..numerals import integer, numeral
from ..tally import Tally
from .package import Element, Package, W, child, is_on, name_of, value


class Sections:
    def __init__(self, package: Package, tally: Tally) -> None:
        self._package, self._tally, self._settings = package, tally, package.part_of_kind("settings")
        sections = package.document.iter(f"{W}sectPr")
        self._sections = [each for each in sections if name_of(each.getparent()) != "sectPrChange"]
        self._current = 0
        self._counts = {"footnote": 0, "endnote": 0}

    def margins(self, kind: str) -> Iterator[Element]:
        """Yields each "header" or "footer" that some page shows. Word keeps those that were switched off, too."""
        inherited: dict[str, str] = {}
        shown: dict[str, bool] = {}
        has_even_pages = is_on(value(self._settings, "evenAndOddHeaders"))
        for section in self._sections:
            for reference in section.iterchildren(f"{W}{kind}Reference"):
                identifier = next((each for name, each in reference.items() if name.endswith("}id")), "")
                inherited[reference.get(f"{W}type", "default")] = identifier
            pages = {"first": is_on(value(section, "titlePg")), "default": True, "even": has_even_pages}
            shown |= {inherited[page]: True for page, is_used in pages.items() if is_used and page in inherited}
        return map(self._package.part_named_by, shown)

    def start_next(self) -> None:
        self._current += 1
        for kind in self._counts:
            if self._setting(kind, "numRestart") == "eachSect":
                self._counts[kind] = 0

    def next_mark(self, kind: str) -> str:
        """Counts a "footnote" or an "endnote", and gives its printed number."""
        number = integer(self._setting(kind, "numStart"), 1) + self._counts[kind]
        self._counts[kind] += 1
        style = self._setting(kind, "numFmt") or ("decimal" if kind == "footnote" else "lowerRoman")
        return numeral(number, style, self._tally)

    def _setting(self, kind: str, name: str) -> str | None:
        section = self._sections[self._current] if self._current < len(self._sections) else None
        return value(child(section, f"{kind}Pr"), name) or value(self._settings, f"{kind}Pr", name)
