"""What watching a model asks of the code above it, which knows a layer's name, edits, patches and listeners."""

from __future__ import annotations

from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from ..attention.keys import LatestKeys
from ..maps.expression.origins import LateOrigin
from ..spec import Edits

Shape = tuple[int, int, int, int]  # of a map: [B,H,Q,K]
Outcome = Literal["attended", "attended within", "nothing", "met no values"]


class Layer(Protocol):
    """One attention of a module's present call."""

    keys: LatestKeys
    is_observed: bool  # it has a listener, an edit or a patch
    is_listened_to: bool
    is_edited: bool
    is_patched: bool
    wants_values: bool

    def edits(self, shape: Shape, device: torch.device) -> Edits | None: ...

    def origin(self, shape: Shape) -> LateOrigin: ...

    def patched(self, weights: Tensor) -> Tensor:
        """What the layer's patches make of its map."""

    def show(self, weights: Tensor, values: Tensor | None) -> None:
        """Calls the layer's listeners."""


class Host(Protocol):
    """One reason to watch a model."""

    def is_on(self) -> bool: ...

    def can_skip(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whether an outermost call has nothing to gain from a watch, which costs time in every torch call."""

    def wants_maps(self, module: nn.Module, kwargs: dict[str, Any], is_outermost: bool) -> bool:
        """Whether this call, and the calls within it, must give maps even where plain weights would be small."""

    def layer(self, module: nn.Module) -> Layer: ...

    def sees_for_itself(self, module: nn.Module) -> bool:
        """Whether a module hands its attention to this package, so that a watch has nothing to see."""

    def report(self, module: nn.Module, outcome: Outcome) -> None:
        """Hears of each call that has returned, and at the end, of each softmax whose weights met no values."""
