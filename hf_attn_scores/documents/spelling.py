"""Spells in plain text what a page shows by its layout, in one way for every kind of file."""

from __future__ import annotations

from collections.abc import Iterable

_LEVEL = "0123456789+-\u2212=()"
_RAISED = str.maketrans(_LEVEL, "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻⁼⁽⁾")
_LOWERED = str.maketrans(_LEVEL, "₀₁₂₃₄₅₆₇₈₉₊₋₋₌₍₎")


def raised(text: str) -> str:
    """Spells a superscript so that it cannot join the number before it: 10³, 2^(1.5), but 1st."""
    return _shifted(text, _RAISED, "^")


def lowered(text: str) -> str:
    return _shifted(text, _LOWERED, "_")


def _shifted(text: str, forms: dict[int, int], sign: str) -> str:
    core = text.strip()
    if set(core) <= set(_LEVEL):
        return text.translate(forms)
    is_part_of_the_word = sign == "^" and core in ("st", "nd", "rd", "th", "er", "re", "e", "o", "a", "®", "™", "*")
    return text if is_part_of_the_word else text.replace(core, f"{sign}({core})")


def are_two_numbers(before: str, size_before: float, after: str, size_after: float) -> bool:
    """Whether digits that touch differ so much in size that they read apart, as a price tag's cents do."""
    small, large = sorted((size_before, size_after))
    return small < 0.85 * large and before[-1:].isdigit() and after[:1].isdigit()


def row_of(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
