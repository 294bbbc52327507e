"""Applies the functions of `patch` blocks to a layer's weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...modules.checkpoints import Scope, enclosing_checkpoints
from ...spec import describe
from ..layer_state import state_of
from .layer_edits import is_unedited


class LayerPatch(NamedTuple):
    function: Callable[[Any], Any]
    scope: Scope


def apply_patches(module: nn.Module, weights: Tensor) -> Tensor:
    """Runs each function that covers the present call, the outermost block's first."""
    state, checkpoints = state_of(module), enclosing_checkpoints()
    if state.share is not None and state.share.replicas > 1:
        raise RuntimeError(
            "Under nn.DataParallel a layer sees only a part of the batch, which `patch` would take for the whole. "
            "Use DistributedDataParallel, or one device."
        )
    for function, scope in () if is_unedited() else state.patches:
        if not scope.covers(checkpoints, 0) or (result := function(weights)) is None:
            continue
        if not isinstance(result, Tensor) or not result.is_floating_point():
            given = describe(result) if isinstance(result, Tensor) else f"a {type(result).__name__}"
            raise TypeError(f"The function of `patch` must return weights as floats, or None, but it returned {given}.")
        if result.shape != weights.shape or result.device != weights.device:
            raise ValueError(
                f"The function of `patch` was given weights {list(weights.shape)} on {weights.device}, but returned "
                f"{list(result.shape)} on {result.device}. Return the same shape, as by .expand_as(weights). In "
                "generate, each step has its own."
            )
        weights = result.clone()  # an inner block may write to it
    return weights
