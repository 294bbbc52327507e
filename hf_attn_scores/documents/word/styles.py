"""Works out the formatting of a paragraph or a run from its own properties and from its styles."""

from __future__ import annotations

import re

from ..flow import Marks
from ..limits import DEPTH
from ..numerals import integer
from .package import Element, W, child, is_on, name_of, value

Properties = dict[str, str]

_TOGGLES = "vanish", "strike"
_OF_RUNS = [W + name for name in (*_TOGGLES, "dstrike", "vertAlign", "position", "rFonts", "sz", "color")]
_EFFECTS = [f"{{*}}{name}" for name in ("outline", "shadow", "emboss", "imprint", "glow", "textOutline", "textFill")]
_LEAST_SHIFT = 4  # in half points


class Styles:
    def __init__(self, part: Element) -> None:
        self._styles = {style.get(f"{W}styleId"): style for style in part.iterchildren(f"{W}style")}
        defaults = (name for name, style in self._styles.items() if is_on(style.get(f"{W}default")))
        self._default = next((name for name in defaults if self._styles[name].get(f"{W}type") == "paragraph"), None)
        self._of_document = _stated(child(part, "docDefaults", "rPrDefault"))
        self._resolved: dict[str | None, Properties] = {}

    def of_paragraph(self, paragraph: Element) -> Properties:
        name = value(paragraph, "pPr", "pStyle") or self._default
        return {**self._of_document, **self.named(name), **_stated(paragraph)}

    def of_run(self, run: Element, paragraph: Properties) -> Properties:
        if child(run, "rPr") is None:
            return paragraph
        style = self.named(value(run, "rPr", "rStyle"))
        # A switch that is on in the styles of both the paragraph and the run is off.
        cancelled = {name: "off" for name in _TOGGLES if is_on(style.get(name)) and is_on(paragraph.get(name))}
        return {**paragraph, **style, **cancelled, **_stated(run)}

    def is_shaded(self, table: Element) -> bool:
        """Whether a table, or any part of its style, has shading."""
        return has_shading(child(table, "tblPr")) or "shaded part" in self.named(value(table, "tblPr", "tblStyle"))

    def named(self, name: str | None) -> Properties:
        if name not in self._resolved:
            chain: list[Element] = []
            style = self._styles.get(name)
            while style is not None and style not in chain:
                chain.append(style)
                DEPTH.check(len(chain))
                style = self._styles.get(value(style, "basedOn"))
            properties = {key: stated for style in reversed(chain) for key, stated in _stated(style).items()}
            if any(has_shading(each.getparent()) for style in chain for each in style.iter(f"{W}shd")):
                properties["shaded part"] = "on"
            title = value(chain[0], "name") if chain else name
            if heading := re.fullmatch(r"heading ?([1-9])|title", title or "", re.I):
                properties["outlineLvl"] = str(int(heading[1] or 1) - 1)
            self._resolved[name] = properties | ({"style": name} if name and "numId" in properties else {})
        return self._resolved[name]


def _stated(element: Element | None) -> Properties:
    """What a style, a paragraph or a run itself says."""
    properties = {}
    if (of_run := child(element, "rPr")) is not None:
        for each in of_run.iterchildren(*_OF_RUNS):
            properties[name_of(each)] = each.get(f"{W}ascii") if each.tag == f"{W}rFonts" else each.get(f"{W}val", "on")
        has_effect = next(of_run.iterchildren(*_EFFECTS), None) is not None
        if has_effect or has_shading(of_run) or value(of_run, "highlight") not in (None, "none", "white"):
            properties["backdrop"] = "on"
    if (of_paragraph := child(element, "pPr")) is not None:
        for path in (("outlineLvl",), ("numPr", "numId"), ("numPr", "ilvl")):
            properties[path[-1]] = value(of_paragraph, *path)
        if has_shading(of_paragraph) or child(of_paragraph, "framePr") is not None:
            properties["backdrop"] = "on"
    return {name: stated for name, stated in properties.items() if stated is not None}


def has_shading(properties: Element | None) -> bool:
    shading = child(properties, "shd")
    return shading is not None and (
        shading.get(f"{W}val", "clear") not in ("clear", "nil")
        or shading.get(f"{W}fill", "auto").lower() not in ("auto", "ffffff")
    )


def is_white(run: Properties) -> bool:
    """Whether a run is white, with no shading or outline of its own or of its paragraph to show it."""
    return run.get("color", "").lower() == "ffffff" and "backdrop" not in run


def heading_level(paragraph: Properties) -> int:
    level = integer(paragraph.get("outlineLvl"), 9)
    return level + 1 if 0 <= level < 9 else 0


def marks_of(run: Properties) -> Marks:
    struck: Marks = ("struck",) if is_on(run.get("strike")) or is_on(run.get("dstrike")) else ()
    rise = integer(run["position"], 0) if "position" in run else 0
    if run.get("vertAlign") == "superscript" or rise >= _LEAST_SHIFT:
        return (*struck, "raised")
    return (*struck, "lowered") if run.get("vertAlign") == "subscript" or rise <= -_LEAST_SHIFT else struck
