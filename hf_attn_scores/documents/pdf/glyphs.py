"""Reads a page's glyphs from PDFium: the letters that each stands for, and where and how large it is."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import math
import re
import unicodedata
from typing import Any, NamedTuple

import pypdfium2 as pdfium
import pypdfium2.raw as raw

from ..document import Box
from ..symbols import sign_for
from .drawing import Drawing, address
from .geometry import turned

UNKNOWN = "\ufffd"
_LIGATURE = re.compile("[\ufb00-\ufdff\ufe70-\ufefc\u2e80-\u2fd5]")  # and other shapes that stand for plain letters
_MATH_FONT = re.compile(r"CMEX|CMMI|MTMI|MathExtension|[TPL]XEX|MTEX|MT-?Extra|Math(?!ilde)|Size\d", re.IGNORECASE)
# Word gives its bullets and ticks the private codes of the Symbol and Wingdings fonts.
_BULLETS = dict(zip("\uf0b7\uf0a7\uf0d8\uf076\uf0fc\uf0fe\uf0a8", "•▪➢❖✓☑☐"))
_SIGN_FONT = re.compile(r"Pi(?![a-z])|\bAdv")
_SYMBOL_FONT = re.compile(r"(?:[A-Z]{6}\+)?(?:(Open)?Symbol(?:MT)?|StandardSym\w+)(?:[-,].*)?")
_STEEPEST_SKEW = 4


@dataclasses.dataclass(slots=True)
class Glyph:
    text: str
    index: int
    order: int  # see `Run.order`
    owner: int  # the address of its text object
    box: Box  # as wide as its advance and as high as its font
    ink: Box
    left: float  # this and the next two are on the page turned by `angle`
    right: float
    baseline: float
    size: float
    angle: int
    is_math: bool
    is_unknown: bool
    follows_a_space: bool  # one that the file prints


class _Style(NamedTuple):
    size: float
    angle: int
    font: str


def is_right_to_left(text: str) -> bool:
    return text >= "\u0590" and unicodedata.bidirectional(text[0]) in ("R", "AL")


def glyphs_of(drawing: Drawing, text_page: pdfium.PdfTextPage) -> list[Glyph]:
    """Gives the glyphs other than spaces, about in the order in which they are drawn."""
    glyphs: list[Glyph] = []
    styles: dict[int, _Style] = {}
    handle, order, loose = text_page.raw, 0, raw.FS_RECTF()
    gap: set[str] = set()  # since the last glyph. At a jump, PDFium makes up a space or a line break
    left, right, bottom, top, x, y = (ctypes.c_double() for _ in range(6))
    for index in range(text_page.count_chars()):
        character = chr(min(raw.FPDFText_GetUnicode(handle, index), 0x10FFFF))
        is_unknown = raw.FPDFText_HasUnicodeMapError(handle, index) == 1
        if character.isspace() and (not is_unknown or character == " "):
            gap.add("jump" if raw.FPDFText_IsGenerated(handle, index) == 1 else "space")
            continue
        text_object = raw.FPDFText_GetTextObject(handle, index)
        if (owner := address(text_object)) not in drawing.texts:
            continue
        if owner not in styles:
            styles[owner] = _style(drawing, handle, index, text_object)
        size, angle, font = styles[owner]
        if character in "\x02\xad\ufffe" and (character == "\xad" or raw.FPDFText_IsHyphen(handle, index) == 1):
            character, is_unknown = "-", False
        raw.FPDFText_GetLooseCharBox(handle, index, loose)
        raw.FPDFText_GetCharBox(handle, index, left, right, bottom, top)
        raw.FPDFText_GetCharOrigin(handle, index, x, y)
        ink = drawing.displayed((left.value, bottom.value, right.value, top.value))
        box = drawing.displayed((loose.left, loose.bottom, loose.right, loose.top))
        if not math.isfinite(sum(ink) + sum(box) + size) or size <= 0:
            continue
        if is_unknown and (font or not " " < character <= "~"):  # old TeX's nameless fonts are nearly ASCII
            character = UNKNOWN
        if character not in _BULLETS and (symbol_font := _SYMBOL_FONT.fullmatch(font)):
            character, is_guess = _symbol(character, is_stand_in=bool(symbol_font[1]))
            is_unknown |= is_guess
        if glyphs and (last := glyphs[-1]).ink == ink and last.owner == owner:
            last.text += character
            continue
        if glyphs and gap:
            order += 2 if "jump" in gap and glyphs[-1].owner != owner else 1
        follows_a_space, gap = "space" in gap, set()
        if character.isdigit():
            character = _digit_or_sign(character, turned(ink, angle), font)
        start, _, end, _ = turned(box, angle)
        baseline = turned(drawing.displayed((x.value, y.value, x.value, y.value)), angle)[1]
        is_math = bool(_MATH_FONT.search(font)) and character not in ".,"
        glyphs.append(
            Glyph(
                character,
                index,
                order,
                owner,
                box,
                ink,
                start,
                end,
                baseline,
                size,
                angle,
                is_math,
                is_unknown,
                follows_a_space,
            )
        )
    _measure_bitmap_fonts([glyph for glyph in glyphs if not styles[glyph.owner].font])
    for glyph in glyphs:
        glyph.text = _letters(glyph.text)
    return [glyph for glyph in glyphs if glyph.text]


def _style(drawing: Drawing, handle: Any, index: int, text_object: Any) -> _Style:
    raw.FPDFText_GetMatrix(handle, index, matrix := raw.FS_MATRIX())
    a, b, c, d, _, _ = pdfium.PdfMatrix.from_raw(matrix).multiply(drawing.to_display).get()
    size = raw.FPDFText_GetFontSize(handle, index)
    angle = math.degrees(math.atan2(b * size, a * size))
    square = 90 * round(angle / 90)
    name = ctypes.create_string_buffer(256)
    raw.FPDFFont_GetBaseFontName(raw.FPDFTextObj_GetFont(text_object), name, len(name))
    return _Style(
        abs(size * (a * d - b * c)) / (math.hypot(a, b) or 1),
        (square if abs(angle - square) <= _STEEPEST_SKEW or not math.isfinite(angle) else round(angle)) % 360,
        name.value.decode("latin-1"),
    )


def _symbol(character: str, is_stand_in: bool) -> tuple[str, bool]:
    """Reads a code of the Symbol font, and says if that is a guess: LibreOffice's stand-in also replaces Wingdings."""
    if is_stand_in and character >= "\uf000" and sign_for(character, "wingdings") != character:
        return character, False
    sign = sign_for(character, "symbol")
    return sign, is_stand_in and sign != character


def _digit_or_sign(digit: str, ink: Box, font: str) -> str:
    """Journals' fonts of signs call their minus "2" and their plus "1", so that -5.4 would read 25.4."""
    width, height = ink[2] - ink[0], ink[3] - ink[1]
    if 0 < height < 0.45 * width:
        return "\u2212"
    return UNKNOWN if digit != "0" and 0 < height < 1.05 * width and _SIGN_FONT.search(font) else digit


def _measure_bitmap_fonts(glyphs: list[Glyph]) -> None:
    """Corrects the size of a Type 3 font, whose units are its own, by the height of its glyphs."""
    by_size: dict[float, list[Glyph]] = {}
    for glyph in glyphs:
        by_size.setdefault(glyph.size, []).append(glyph)
    for size, alike in by_size.items():
        heights = sorted((ink := turned(glyph.ink, glyph.angle))[3] - ink[1] for glyph in alike)
        if (tall := heights[len(heights) * 4 // 5]) > 2 * size:
            for glyph in alike:
                glyph.size = tall / 0.7


@functools.lru_cache(4096)
def _letters(text: str) -> str:
    """Spells one glyph in plain letters, in the order in which they are read."""
    if len(text) > 1 and any(map(is_right_to_left, text)) and not _is_in_order(text):
        text = text[::-1]
    text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _LIGATURE.sub(lambda shape: unicodedata.normalize("NFKC", shape[0]).strip(), text)
    kinds = ((each, unicodedata.category(each)) for each in text)
    return "".join(
        _BULLETS.get(each, UNKNOWN) if kind in ("Cc", "Co") else each for each, kind in kinds if kind != "Cf"
    )


def _is_in_order(letters: str) -> bool:
    """Whether PDFium expanded one of Unicode's own ligatures. It gives the letters of any other glyph backwards."""
    return letters in _ligatures() and letters[::-1] not in _ligatures()


@functools.cache
def _ligatures() -> frozenset[str]:
    return frozenset(unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB1D, 0xFEFD))
