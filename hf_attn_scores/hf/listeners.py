"""Functions that are shown each map of a layer while it runs. `record` and the analyses are built on them."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..attention.keys import keeper_for
from ..attention.keys.rooms import Room
from ..attention.results import factors_of
from ..backends.interface import RowTotals
from ..maps.expression.origins import LateOrigin
from ..maps.tensor import map_of
from ..spec import Logits
from ..torch_compat import is_transforming
from ..transforms import is_recomputing
from .layer_state import Listener, Listening, attached, state_of


def listening(
    listeners: Mapping[nn.Module, Listener], to_every_thread: bool = False
) -> contextlib.AbstractContextManager[None]:
    """A block within which each module's maps are shown to its listener: by default, those of this thread's calls."""
    thread = None if to_every_thread else threading.get_ident()
    return attached("listeners", {module: Listening(listener, thread) for module, listener in listeners.items()})


def of(module: nn.Module) -> list[Listener]:
    """The listeners to be shown the map of the present call: none while a checkpoint is recomputed."""
    return [] if is_recomputing() else state_of(module).listeners_here()


@torch.compiler.disable
def show(module: nn.Module, weights: Tensor) -> None:
    """Calls the module's listeners with a map."""
    # A checkpoint must not count what a listener saves, because its recompute leaves the listeners out.
    uncounted = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with contextlib.nullcontext() if is_transforming() else uncounted:  # torch.func allows no such hooks
        for listener in of(module):
            listener(weights)


def lend(
    module: nn.Module, room: Room | None, logits: Logits, totals: RowTotals, dtype: torch.dtype, origin: LateOrigin
) -> None:
    """Calls the module's listeners with a map of the layer's own tensors, which are copied only if it is kept."""
    factors = factors_of(logits, totals, dtype)
    factors.origin = origin
    survivor, weights = weakref.ref(factors), map_of(factors)
    try:
        show(module, weights)
    finally:
        del factors, weights
        if (kept := survivor()) is not None:
            keeper = keeper_for(logits, kept.requires_grad, None, room is not None)
            keeper(room or state_of(module).keys, logits.q, logits.k, totals).give_to(kept)
