"""Reads a request's options from the flat values that `vllm_xargs` can hold."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

OPT_IN = "output_attentions"
_NAMES = {f"attention_{option}": option for option in ("layers", "heads", "rows", "readout")}


def is_opted_in(xargs: Mapping[str, Any]) -> bool:
    """Says whether a request asks for attention. A value that is neither yes nor no counts, so that it is reported."""
    return xargs.get(OPT_IN, any(name in xargs for name in _NAMES)) not in (0, "false", None)


def options_of(xargs: Mapping[str, Any]) -> dict[str, Any]:
    if xargs.get(OPT_IN) not in (1, "true"):
        raise ValueError(f"`{OPT_IN}` must be true for attention to be captured, not {xargs.get(OPT_IN)!r:.60}.")
    for name in (name for name in xargs if name.startswith("attention_") and name not in _NAMES):
        raise ValueError(f"There is no option {name!r:.60}. The options are {', '.join(_NAMES)}.")
    options = {option: xargs[name] for name, option in _NAMES.items() if name in xargs}
    if (heads := options.get("heads")) is not None:
        options["heads"] = [_head(head) for head in (heads if isinstance(heads, list) else [heads])]
    if options.get("rows", "generated") != "generated":
        bounds = re.fullmatch(r"(-?\d{1,18})?:(-?\d{1,18})?", str(options["rows"]))
        if not bounds:
            raise ValueError(f'`rows` must be "generated", or a slice such as "-8:", not {options["rows"]!r:.60}.')
        options["rows"] = slice(*(bound and int(bound) for bound in bounds.groups()))
    return options


def _head(head: Any) -> Any:
    if isinstance(head, int):
        return head
    # As a number, 7.10 would be 7.1.
    if not isinstance(head, str) or not (pair := re.fullmatch(r"(-?\d{1,9})\.(\d{1,9})", head)):
        raise ValueError(f'`heads` takes whole numbers, or "layer.head" strings such as "7.10", not {head!r:.60}.')
    return int(pair[1]), int(pair[2])
