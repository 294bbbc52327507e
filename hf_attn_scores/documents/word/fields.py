"""Follows Word's fields, whose instructions are hidden and whose results and form values are shown."""

from __future__ import annotations

from ..numerals import integer
from ..symbols import TICKED, UNTICKED
from ..tally import Tally
from .package import Element, W, child, is_on, value

# Word draws these from the instruction, and stores no result.
_DRAWN = {"EQ": "equation", **dict.fromkeys(("SYMBOL", "MACROBUTTON", "LISTNUM", "AUTONUM", "AUTONUMLGL"), "field")}


class Fields:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._is_in_instruction: list[bool] = []  # of each open field
        self._open_instructions = 0
        self._is_named = True

    @property
    def hides_text(self) -> bool:
        return self._open_instructions > 0

    def read_instruction(self, text: str) -> None:
        if not self._is_named and (words := text.split()):
            self._is_named = True
            if noun := _DRAWN.get(words[0].upper()):
                self._tally.skip(noun)

    def pass_boundary(self, boundary: Element) -> str:
        """Takes a w:fldChar, and gives the value of the check box or drop-down that it begins."""
        kind = boundary.get(f"{W}fldCharType")
        if kind == "begin":
            shown = "" if self.hides_text else _form_value(child(boundary, "ffData"))
            self._is_in_instruction.append(True)
            self._open_instructions, self._is_named = self._open_instructions + 1, False
            return shown
        if self._is_in_instruction:
            self._open_instructions -= self._is_in_instruction.pop()
            self._is_in_instruction += [False] * (kind == "separate")
        return ""


def _form_value(form: Element | None) -> str:
    if (box := child(form, "checkBox")) is not None:
        return TICKED if is_on(value(box, "checked") or value(box, "default")) else UNTICKED
    if (menu := child(form, "ddList")) is not None:
        entries = dict(enumerate(entry.get(f"{W}val", "") for entry in menu.iterchildren(f"{W}listEntry")))
        return entries.get(integer(value(menu, "result") or value(menu, "default"), 0), "")
    return ""
