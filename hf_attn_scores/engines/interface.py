"""An engine as `trace` sees it."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

from torch import Tensor

from .selection import Selection


class Engine(Protocol):
    name: str
    context_length: int
    heads: dict[int, int]  # how many each layer has
    mask_kinds: dict[int, Hashable]  # equal for layers that see equally far back

    def own_tokenizer(self) -> Any: ...

    def generate(self, ids: list[int], most: int, selection: Selection) -> tuple[list[int], Mapping[int, Tensor]]:
        """The greedy reply, and the maps."""


def is_instance(model: Any, package: str, name: str) -> bool:
    """Without importing the package: if nobody has, nothing is an instance of its classes."""
    return package in sys.modules and isinstance(model, getattr(sys.modules[package], name, ()))
