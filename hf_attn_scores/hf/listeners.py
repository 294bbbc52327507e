"""Functions that are shown each map of a layer while it runs. `record` and the analyses are built on them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..torch_compat import is_transforming
from ..transforms import is_recomputing
from .layer_state import Listener, Listening, attached, state_of


def listening(
    listeners: Mapping[nn.Module, Listener], to_every_thread: bool = False
) -> contextlib.AbstractContextManager[None]:
    """A block within which each module's maps are shown to its listener: by default, those of this thread's calls."""
    thread = None if to_every_thread else threading.get_ident()
    return attached("listeners", {module: Listening(listener, thread) for module, listener in listeners.items()})


def active_listeners(module: nn.Module) -> list[Listener]:
    """The module's listeners in this thread, or none while a checkpoint is recomputed."""
    return [] if is_recomputing() else state_of(module).listeners_here()


@torch.compiler.disable
def show(module: nn.Module, weights: Tensor) -> None:
    """Calls the module's listeners with a map."""
    # A checkpoint must not count what a listener saves, because its recompute leaves the listeners out.
    uncounted = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with contextlib.nullcontext() if is_transforming() else uncounted:  # torch.func allows no such hooks
        for listener in active_listeners(module):
            listener(weights)
