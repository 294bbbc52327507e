"""Packs tensors and a page's data into one self-contained HTML document."""

from __future__ import annotations

import base64
import html
import json
import re
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

FRAME = {
    "title": "Attention",
    "sandbox": "allow-scripts allow-downloads",
    "style": "width:100%;height:860px;border:0",
}
_EXPLORER_SCRIPTS = ("words", "basics", "reading", "pictures", "text", "matrix", "heads", "figure", "main")


def array(values: Tensor) -> dict[str, Any]:
    content = values.contiguous().cpu().numpy().tobytes()
    return {"type": str(values.dtype).removeprefix("torch."), "bytes": base64.b64encode(content).decode()}


def halves(values: Tensor) -> dict[str, Any]:
    """Packs weights in 16 bits, relative to the largest, which keeps each within 0.05% of itself."""
    scale = float(values.nan_to_num(0, 0, 0).abs().max()) or 1.0
    return {**array((values / scale).half()), "scale": scale}


def places(indices: Tensor, length: int) -> dict[str, Any]:
    return array(indices.cpu().to(torch.uint16 if length <= 1 << 16 else torch.int32))


def asset(name: str) -> str:
    return (files(__package__) / "assets" / name).read_text("ascii")


def document(title: str, subtitle: str, items: list[dict[str, Any]], first: int = 0, **more: Any) -> str:
    """Makes the explorer's page, which opens at head number `first`."""
    data = {"title": title, "subtitle": subtitle, "items": items, "first": first, **more}
    return filled("page", _EXPLORER_SCRIPTS, data)


def filled(template: str, scripts: Sequence[str], data: dict[str, Any]) -> str:
    """Puts the styles, scripts and data into a page. It is ASCII, so it can be written in any encoding."""
    parts = {"css": asset("page.css"), "js": "\n".join(asset(f"{name}.js") for name in scripts)}
    parts["connect"] = "'self'" if data.get("live") == "server" else "'none'"
    # With no "<" in it, nothing in the data can end its element.
    parts["data"] = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], asset(f"{template}.html"))


def in_a_frame(page: str) -> str:
    """Wraps a page for a notebook, whose own styles and scripts must not mix with the page's."""
    attributes = " ".join(f'{name}="{value}"' for name, value in FRAME.items())
    return f'<iframe {attributes} srcdoc="{html.escape(page)}"></iframe>'
