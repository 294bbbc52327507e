"""A layer whose attention is seen by watching its torch calls: its name, edits, patches and listeners."""

from __future__ import annotations

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import warn_once
from ..maps.expression.origins import LateOrigin
from ..modules.hosts import Outcome, Shape
from ..modules.source import signs_in
from ..spec import Edits
from .edits.layer_edits import edits_of
from .edits.patches import apply_patches
from .edits.targets import head_count
from .layer_state import active_listeners, show_to_listeners, state_of
from .layers import is_attention, runs_our_function
from .origins import origin_of_call

WAYS_OUT = (
    "Attention is seen where it calls F.scaled_dot_product_attention or nn.MultiheadAttention, or takes a softmax of "
    "a matrix product. flash-attn, xformers, SageAttention, FlexAttention, TorchScript and code that is compiled "
    "inside the model cannot be seen: switch the model to SDPA or to its eager code."
)


class WatchedLayer:
    """Implements `Layer`. `mask` is the one that Transformers gave the layer, if that is known."""

    def __init__(self, module: nn.Module, mask: Tensor | None = None, root: nn.Module | None = None) -> None:
        self._module, self._mask, self._root, state = module, mask, root, state_of(module)
        listeners = active_listeners(module) if state.listeners else []
        self.keys, self.is_listened_to, self.is_patched = state.keys, bool(listeners), bool(state.patches)
        self.wants_values = any(each.takes_values for each in listeners)
        self.is_edited = bool(state.edits)
        self.is_observed = self.is_listened_to or self.is_patched or self.is_edited

    def edits(self, shape: Shape, device: torch.device) -> Edits | None:
        if not self.is_edited:
            return None
        names_heads = any(each.heads is not None for each in state_of(self._module).edits)
        if names_heads and (stated := head_count(self._module)) not in (None, shape[1]):
            raise ValueError(
                f"`edit` cannot tell the heads of {type(self._module).__name__} apart: it states {stated}, and its map "
                f"is {list(shape)}. Leave out `heads`, or change the map's planes with `patch`."
            )
        return edits_of(self._module, shape, device, self._mask)

    def origin(self, shape: Shape) -> LateOrigin:
        return origin_of_call(self._module, state_of(self._module), self._mask, shape, self._root)

    def patched(self, weights: Tensor) -> Tensor:
        return apply_patches(self._module, weights)

    def show(self, weights: Tensor, values: Tensor | None) -> None:
        show_to_listeners(self._module, weights, values)


@dataclasses.dataclass(eq=False)
class Watching:
    """Implements `Host`, for as long as it is not removed."""

    root: weakref.ref[nn.Module] | None = None  # where the layers' paths start, outside a Transformers model
    mask: Tensor | None = None
    has_seen_attention: bool = False  # in any thread

    def is_on(self) -> bool:
        return True

    def can_skip(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
        return False

    def wants_maps(self, module: nn.Module, kwargs: dict[str, Any], is_outermost: bool) -> bool:
        return True

    def layer(self, module: nn.Module) -> WatchedLayer:
        return WatchedLayer(module, self.mask, self.root() if self.root else None)

    def sees_for_itself(self, module: nn.Module) -> bool:
        return runs_our_function(module)

    def report(self, module: nn.Module, outcome: Outcome) -> None:
        state = state_of(module)
        for witness in state.witnesses:
            witness(outcome)
        if outcome != "nothing":
            self.has_seen_attention = True
            return
        if state.seems_to_attend is None:
            state.seems_to_attend = is_attention(module)
        if state.seems_to_attend:
            warn_of_unseen(module)
        elif self.root is not None and self.root() is module and not (state.witnesses or self.has_seen_attention):
            warn_once(f"No attention was seen in {type(module).__name__}. {WAYS_OUT}", UserWarning)


def warn_of_unseen(module: nn.Module) -> None:
    warn_once(f"{why_unseen(module)} It runs as it was written, and gives no lazy maps. {WAYS_OUT}")


def why_unseen(module: nn.Module) -> str:
    name, package = type(module).__name__, signs_in(module).package
    return f"No attention was seen in {name}{package and f', whose code can call {package}'}."
