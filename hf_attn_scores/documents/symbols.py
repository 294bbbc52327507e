"""Reads text in the Symbol and Wingdings fonts, where "m" is printed as μ and "þ" as a ticked box."""

from __future__ import annotations

from .tally import Tally

TICKED, UNTICKED = "☒", "☐"

_GREEK = "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ"
_SAME = " !#%&()*+,-./0123456789:;<=>?[]_{|}~\t\n"
_FONTS = {
    "symbol": {
        **dict(zip(_SAME, _SAME)),
        **dict(zip("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ", _GREEK)),
        **dict(zip("\xa2\xa3\xa5\xab\xac\xad\xae\xaf\xb0\xb1\xb2\xb3\xb4\xb6\xb7", "′≤∞↔←↑→↓°±″≥×∂•")),  # noqa: RUF001
        **dict(zip("\xb8\xb9\xba\xbb\xbe\xd2\xd3\xd4\xd6\xd7\xde\xe2\xe3\xe4\xe5", "÷≠≡≈—®©™√⋅⇒®©™∑")),
    },
    "wingdings": dict(zip(" \t\nJLlnoqx\x9f\xa7\xa8\xd8\xdf\xe0\xe8\xfb\xfc\xfd\xfe", " \t\n☺☹•■☐☐☒•▪☐➢←→→✗✓☒☑")),
    "wingdings 2": dict(zip(" \t\nOPQRST\xa3", " \t\n✗✓☒☑☒☒☐")),
    "wingdings 3": {" ": " "},
    "webdings": dict(zip(" ar", " ✓✗")),
}


def sign_for(character: str, font: str) -> str:
    """Gives the sign that `font` shows for a character that may be either a code or already the sign."""
    signs = _FONTS[font]
    if "\uf000" <= character <= "\uf0ff":
        return signs.get(chr(ord(character) - 0xF000), character)
    return character if character in signs.values() or character == "¬" else signs.get(character, character)


def as_printed(text: str, font: str, tally: Tally) -> str:
    """Gives the characters that `font` shows. Word may keep their codes in the private area from U+F000."""
    signs = _FONTS.get(font.lower())
    if signs is None:
        return text
    codes = (chr(ord(each) - 0xF000) if "\uf000" <= each <= "\uf0ff" else each for each in text)
    printed = "".join(signs.get(code, "\ufffd") if code <= "\xff" else code for code in codes)
    tally.skip("symbol, shown as \ufffd", printed.count("\ufffd"))
    return printed
