"""What is known about an attention module between its calls: one object for each, kept outside the model."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..maps.keys import LatestKeys

Listener = Callable[[Tensor], None]


@dataclasses.dataclass(eq=False, slots=True)
class LayerState:
    edits: tuple[Any, ...] = ()  # each a `LayerEdit`, outermost block first
    listeners: tuple[Listener, ...] = ()  # each is called with every map
    muted_in: tuple[int, ...] = ()  # threads in which it returns no map, even if attentions were asked for
    keys: LatestKeys = dataclasses.field(default_factory=LatestKeys)


_states: dict[int, LayerState] = {}  # by the module's id, for as long as the module lives
_open_blocks: list[object] = []
_UNTOUCHED = LayerState()
_lock = threading.Lock()


def state_of(module: nn.Module) -> LayerState:
    """The module's state. Inside a compiled graph it is only for reading."""
    if torch.compiler.is_compiling():
        # To look a module up ties the graph to it, and layers could otherwise share one.
        return _states.get(id(module), _UNTOUCHED) if len(_open_blocks) > 0 else _UNTOUCHED
    try:
        return _states[id(module)]
    except KeyError:
        if not isinstance(module, nn.Module):  # a caller of the bare function may have none to give
            return LayerState()
        weakref.finalize(module, _states.pop, id(module), None)
        return _states.setdefault(id(module), LayerState())


@contextlib.contextmanager
def attached(field: Literal["edits", "listeners", "muted_in"], items: Mapping[nn.Module, Any]) -> Iterator[None]:
    """Adds an item to a field of each module's state, for the length of a block."""
    states = [(state_of(module), item) for module, item in items.items()]
    with _lock:
        _open_blocks.append(None)
        for state, item in states:
            setattr(state, field, (*getattr(state, field), item))
    try:
        yield
    finally:
        with _lock:
            _open_blocks.pop()
            for state, item in states:
                remaining = list(getattr(state, field))
                remaining.remove(item)
                setattr(state, field, tuple(remaining))
