"""Says what an element's CSS does to its text: hides it, sets it apart, raises it or strikes it out."""

from __future__ import annotations

import re

from ..flow import Marks

Style = dict[str, str]

_SIDES = [f"{box}{side}" for box in ("margin", "padding") for side in ("", "-left", "-right", "-inline")]
_PADDING = "padding", "padding-top", "padding-bottom"
PROPERTIES = {
    *("display", "visibility", "opacity", "animation", "animation-name", "transition", "font-size", "overflow", "clip"),
    *("width", "height", "max-height", "position", "left", "top", "bottom", "text-indent", "float", "vertical-align"),
    *("text-decoration", "white-space", "list-style", "content", *_SIDES, *_PADDING),
}
_LENGTH = re.compile(r"([-+]?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20}))([a-z%]*)")
_PIXELS = {"pt": 4 / 3, "em": 16, "rem": 16, "ex": 8, "%": 0.16, "in": 96, "cm": 38, "mm": 3.8}
_OFF_THE_PAGE, _LEAST_SHIFT = -999, 2.5


def pixels(value: str | None) -> float | None:
    match = _LENGTH.fullmatch(value) if value else None
    return float(match[1]) * _PIXELS.get(match[2], 1) if match else None


def is_hidden(style: Style) -> bool:
    """Whether the element is out of sight with all that it holds, which covers text meant for screen readers."""
    if not style:
        return False
    is_placed = style.get("position") in ("absolute", "fixed")
    offsets = ("text-indent", "left", "top") if is_placed else ("text-indent",)
    sizes = (pixels(style.get(name)) for name in ("width", "height", "max-height"))
    is_padded = any(pixels(length) for name in _PADDING for length in style.get(name, "").split())
    return bool(
        style.get("display") == "none"
        or (pixels(style.get("opacity")) == 0 and not style.keys() & {"animation", "animation-name", "transition"})
        or (is_placed and re.fullmatch(r"rect\((?:[01](?:px)?[ ,]*){4}\)", style.get("clip", "")))
        or any((pixels(style.get(name)) or 0) <= _OFF_THE_PAGE for name in offsets)
        or (style.get("overflow") == "hidden" and any(size in (0, 1) for size in sizes) and not is_padded)
    )


def stands_apart(style: Style) -> bool:
    """Whether an inline element has room beside it, or is out of line with its neighbours."""
    if not style:
        return False
    return (
        style.get("float", "none") != "none"
        or style.get("position") in ("absolute", "fixed")
        or style.get("vertical-align") in ("top", "text-top")
        or any((pixels(length) or 0) >= 2 for name in _SIDES for length in _across(style.get(name, "").split()))
    )


def _across(lengths: list[str]) -> list[str]:
    return lengths[1::2] or lengths


def marks_of(tag: str, style: Style, is_inline: bool) -> Marks:
    is_struck = tag in ("s", "del", "strike") or "line-through" in style.get("text-decoration", "")
    struck: Marks = ("struck",) if is_struck else ()
    # Style sheets often put <sup> on the baseline and then move it up, so the tag decides.
    alignment = {"sup": "super", "sub": "sub"}.get(tag) or (style.get("vertical-align") if is_inline else None)
    rise = pixels(alignment) or 0
    if is_inline and style.get("position") == "relative" and "font-size" in style and alignment not in ("super", "sub"):
        rise += (pixels(style.get("bottom")) or 0) - (pixels(style.get("top")) or 0)
    if alignment == "super" or rise >= _LEAST_SHIFT:
        return (*struck, "raised")
    return (*struck, "lowered") if alignment == "sub" or rise <= -_LEAST_SHIFT else struck
