"""Gives what a form's controls show."""

from __future__ import annotations

from selectolax.lexbor import LexborNode

from ..numerals import integer
from ..symbols import TICKED, UNTICKED

CONTROLS = "input", "select", "textarea"


def shown_in(control: LexborNode) -> str:
    attributes = control.attributes
    if control.tag == "select":
        return _choices(control)
    kind = (attributes.get("type") or "").lower()
    value = control.text() if control.tag == "textarea" else attributes.get("value")
    if kind in ("checkbox", "radio"):
        return TICKED if "checked" in attributes else UNTICKED
    if kind in ("hidden", "file"):
        return ""
    if value:
        return "•" * len(value) if kind == "password" else value
    if kind in ("submit", "reset"):
        return kind.title()
    return f"({hint})" if (hint := attributes.get("placeholder")) else ""


def _choices(select: LexborNode) -> str:
    """A list box shows every option, and a drop-down only the chosen one."""
    options = select.css("option")
    if "multiple" in select.attrs or integer(select.attrs.get("size"), 1) > 1:
        return "\n".join(f"{TICKED if 'selected' in each.attrs else UNTICKED} {_label(each)}" for each in options)
    selected = [each for each in options if "selected" in each.attrs]
    shown = selected[-1:] or [each for each in options if "disabled" not in each.attrs]
    return _label(shown[0]) if shown else ""


def _label(option: LexborNode) -> str:
    return " ".join((option.attrs.get("label") or option.text()).split())
