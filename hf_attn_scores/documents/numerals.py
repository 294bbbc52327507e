"""Reads the numbers in a file's markup, and writes those of its lists and notes as they are printed."""

from __future__ import annotations

import re

from .tally import Tally

_LATIN, _GREEK = "abcdefghijklmnopqrstuvwxyz", "αβγδεζηθικλμνξοπρστυφχψω"
_ROMAN = [("", one, one * 2, one * 3, one + five, five, five + one, five + one * 2, five + one * 3, one + ten)
          for one, five, ten in ("m??", "cdm", "xlc", "ivx")]  # fmt: skip


def integer(text: str | None, default: int) -> int:
    """Reads the number that an attribute begins with, as a browser does."""
    match = re.match(r"\s*([-+]?[0-9]{1,12})", text or "")
    return int(match[1]) if match else default


def numeral(number: int, style: str, tally: Tally) -> str:
    """Spells `number` in a style that CSS names, as "lower-roman", or that Word does, as "lowerRoman"."""
    if style == "decimal" or not 0 < number < 4000:
        return str(number)
    system = re.sub("^(?:lower|upper)-?", "", style).lower()
    if system == "roman":
        text = "".join(place[int(digit)] for place, digit in zip(_ROMAN, f"{number:04}"))
    elif system in ("alpha", "latin", "greek"):
        text = _counted_in(_GREEK if system == "greek" else _LATIN, number)
    elif system in ("letter", "chicago"):  # after z, Word goes on with aa, bb, cc
        signs = _LATIN if system == "letter" else "*†‡§"
        text = signs[(number - 1) % len(signs)] * ((number - 1) // len(signs) + 1)
    elif system in ("decimalzero", "decimal-leading-zero"):
        text = f"{number:02}"
    elif system == "ordinal":
        text = f"{number}{'th' if number % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(number % 10, 'th')}"
    else:
        tally.skip("list number, given in digits though printed in words or another script")
        text = str(number)
    return text.upper() if style.startswith("upper") else text


def _counted_in(letters: str, number: int) -> str:
    rest, last = divmod(number - 1, len(letters))
    return (_counted_in(letters, rest) if rest else "") + letters[last]
