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
    *("right", "transform", "scale", "clip-path", "content-visibility", "color", "background-clip", "text-shadow"),
    *("-webkit-text-stroke", "-webkit-text-fill-color", "flex-direction", "flex-wrap", "flex-flow"),
    *("grid-template-columns", "grid-auto-flow", "grid-column", "grid-row", "grid-area"),
}
_LENGTH = re.compile(r"([-+]?(?:\d{1,9}(?:\.\d{0,20})?|\.\d{1,20}))([a-z%]*)")
_PIXELS = {"pt": 4 / 3, "em": 16, "rem": 16, "ex": 8, "%": 0.16, "in": 96, "cm": 38, "mm": 3.8, "vw": 12.8, "vh": 10}
_OFF_THE_PAGE, _LEAST_SHIFT = -999, 2.5
_SIZE_NAMES = {"xx-small": 9, "x-small": 10, "small": 13, "large": 18, "x-large": 24, "xx-large": 32}
_SIZE_OF_TAG = {"small": "smaller", "big": "larger"}
_NO_SCALE = re.compile(r"scale(?:[xy]|3d)?\((?:[^(),]*,)?\s*0(?:\.0*)?%?\s*[,)]")
_TRANSLATION = re.compile(r"translate(?:[xy]|3d)?\(([^()]*)\)")
_EMPTY_CLIP = re.compile(r"inset\(\s*(?:[5-9]\d|100)%\s*\)|circle\(\s*0(?:px|%)?[ )].*")
_CLEAR = re.compile(r"transparent|#\w{3}0|#\w{6}00|(?:rgb|hsl)a?\((?:(?:[^,]*,){3}|[^/]*/)\s*0(?:\.0*)?%?\s*\)")


def pixels(value: str | None) -> float | None:
    match = _LENGTH.fullmatch(value) if value else None
    return float(match[1]) * _PIXELS.get(match[2], 1) if match else None


def font_size(tag: str, style: Style, outer: float) -> float:
    """An element's font size in pixels, given its parent's."""
    stated = style.get("font-size") or _SIZE_OF_TAG.get(tag, "inherit")
    stated = {"inherit": "100%", "smaller": "83%", "larger": "120%"}.get(stated, stated)
    if (size := pixels(stated)) is None:
        return _SIZE_NAMES.get(stated, 16)
    return size * outer / 16 if stated.endswith(("em", "%")) and not stated.endswith("rem") else size


def is_clear(tag: str, style: Style, outer: bool) -> bool:
    """Whether an element's letters are filled with no colour, given whether its parent's are."""
    colours = (style.get(name, "inherit") for name in ("-webkit-text-fill-color", "color"))
    stated = next((each for each in colours if each not in ("inherit", "currentcolor", "unset")), None)
    has_own_colour = tag in ("a", "button", "input", "select", "textarea", "mark", "font", "svg")
    return bool(_CLEAR.fullmatch(stated)) if stated else outer and not has_own_colour


def paints_clear_text(style: Style) -> bool:
    """Whether letters of no colour show all the same, by a gradient, an outline or a shadow."""
    return "text" in style.get("background-clip", "") or any(
        style.get(name, "none") != "none" for name in ("text-shadow", "-webkit-text-stroke", "animation")
    )


def is_hidden(style: Style, is_inline: bool = False) -> bool:
    """Whether the element is out of sight with all that it holds, which covers text meant for screen readers."""
    if not style:
        return False
    is_placed = style.get("position") in ("absolute", "fixed")
    is_box = is_placed or "float" in style or style.get("display", "inline" if is_inline else "block") != "inline"
    is_still = not style.keys() & {"animation", "animation-name", "transition"}
    transform = style.get("transform", "") if is_box and is_still else ""
    shifts = [style.get("text-indent"), *(each for move in _TRANSLATION.findall(transform) for each in move.split(","))]
    if is_placed:
        is_stretched = (pixels(style.get("right")) or 0) < 0  # past both sides of the window
        shifts += style.get("top"), None if is_stretched else style.get("left")
    sizes = (pixels(style.get(name)) for name in ("width", "height", "max-height"))
    is_padded = any(pixels(length) for name in _PADDING for length in style.get(name, "").split())
    return bool(
        style.get("display") == "none"
        or (pixels(style.get("opacity")) == 0 and is_still)
        or _NO_SCALE.search(transform)
        or (is_box and is_still and style.get("scale") == "0")
        or (is_still and _EMPTY_CLIP.fullmatch(style.get("clip-path", "")))
        or (is_box and style.get("content-visibility") == "hidden")
        or (is_placed and re.fullmatch(r"rect\((?:[01](?:px)?[ ,]*){4}\)", style.get("clip", "")))
        or any((pixels(shift.strip()) or 0) <= _OFF_THE_PAGE for shift in shifts if shift)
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
