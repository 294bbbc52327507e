"""What is known about an attention module between its calls: one object for each, kept outside the model."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..attention.keys import LatestKeys
from ..maps.expression.origins import LayerName
from ..modules.hosts import Outcome
from ..torch_compat import identity_of, is_replica, is_transforming
from ..transforms import is_recomputing

Listener = Callable[..., None]  # takes a map, and the values too if it is listening with them


Field = Literal["edits", "patches", "listeners", "witnesses", "muted_in"]


class Listening(NamedTuple):
    listener: Listener
    thread: int | None  # the thread whose calls the listener is shown, or None for all
    takes_values: bool = False


class Naming(NamedTuple):
    name: LayerName | None
    model: weakref.ref[nn.Module]
    steps: tuple[str, ...]  # the attribute names that lead from the model to the layer


class Share(NamedTuple):
    """Which slice of the batch a replica of nn.DataParallel runs."""

    number: int
    replicas: int
    devices: int  # a small batch leaves some of them without a replica


@dataclasses.dataclass(eq=False, slots=True)
class LayerState:
    edits: tuple[Any, ...] = ()  # each a `LayerEdit`, outermost block first
    patches: tuple[Any, ...] = ()  # each a `LayerPatch`, in the same order
    listeners: tuple[Listening, ...] = ()
    witnesses: tuple[Callable[[Outcome], None], ...] = ()  # each is told how a watched call went
    seems_to_attend: bool | None = None  # by its code, once a watched call has not
    muted_in: tuple[int, ...] = ()  # threads in which the layer returns no map, even if attentions were asked for
    keys: LatestKeys = dataclasses.field(default_factory=LatestKeys)
    share: Share | None = None  # if the module is a replica
    naming: Naming | None = None  # once the layer has handed out a map

    def is_muted_here(self) -> bool:
        return threading.get_ident() in self.muted_in

    def listeners_here(self) -> list[Listening]:
        """The listeners to the calls of this thread."""
        here = threading.get_ident()
        return [each for each in self.listeners if each.thread is None or each.thread == here]


_states: dict[int, LayerState] = {}  # by the module's id, for as long as the module lives
_open_blocks: list[set[int]] = []  # for each `edit` or `record` block, the `identity_of` its modules
_UNTOUCHED = LayerState()
_lock = threading.RLock()  # the garbage collector may end a block, at any moment


def state_of(module: nn.Module) -> LayerState:
    """The module's state. A compiled graph may get a shared stand-in, and must not write to it."""
    if torch.compiler.is_compiling():
        # To look a module up ties the graph to it, and layers could otherwise share one.
        return _states.get(id(module), _UNTOUCHED) if len(_open_blocks) > 0 else _UNTOUCHED
    try:
        return _states[id(module)]
    except KeyError:
        if not isinstance(module, nn.Module):  # a caller of the bare function may have none to give
            return LayerState()
        if is_replica(module):
            _refuse_if_left_out(module)
            return LayerState()
        return _stored(module, LayerState())


def _stored(module: nn.Module, state: LayerState) -> LayerState:
    weakref.finalize(module, _states.pop, id(module), None)
    return _states.setdefault(id(module), state)


def has_open_blocks() -> bool:
    return len(_open_blocks) > 0


def adopt(replica: nn.Module, original: nn.Module, share: Share, listener: Listener) -> None:
    """Gives a replica the original's edits, for good, and `listener` in place of any that the original has."""
    state, own = _states.get(id(original), _UNTOUCHED), _stored(replica, LayerState())
    own.edits, own.patches, own.witnesses, own.share = state.edits, state.patches, state.witnesses, share
    listeners = state.listeners_here()
    own.listeners = (Listening(listener, None, any(each.takes_values for each in listeners)),) if listeners else ()


def _refuse_if_left_out(replica: nn.Module) -> None:
    if any(identity_of(replica) in modules for modules in tuple(_open_blocks)) and not is_recomputing():
        raise RuntimeError(
            "This layer is a replica that nn.DataParallel's own `parallel_apply` does not run, so `edit` and `record` "
            "cannot tell which part of the batch it has. Use nn.DataParallel as it is, or DistributedDataParallel."
        )


@contextlib.contextmanager
def attached(field: Field, items: Mapping[nn.Module, Any]) -> Iterator[None]:
    """Adds an item to a field of each module's state, for the length of a block."""
    states = [(state_of(module), item) for module, item in items.items()]
    modules = set() if field == "muted_in" else set(map(identity_of, items))
    with _lock:
        _open_blocks.append(modules)
        for state, item in states:
            setattr(state, field, (*getattr(state, field), item))
    try:
        yield
    finally:
        with _lock:
            _open_blocks.remove(modules)
            for state, item in states:
                remaining = list(getattr(state, field))
                remaining.remove(item)
                setattr(state, field, tuple(remaining))


def listening(
    listeners: Mapping[nn.Module, Listener], to_every_thread: bool = False, with_values: bool = False
) -> contextlib.AbstractContextManager[None]:
    """A block within which each module's maps are shown to its listener: by default, those of this thread's calls."""
    thread = None if to_every_thread else threading.get_ident()
    return attached(
        "listeners", {module: Listening(listener, thread, with_values) for module, listener in listeners.items()}
    )


def active_listeners(module: nn.Module) -> list[Listening]:
    """The module's listeners in this thread, or none while a checkpoint is recomputed."""
    return [] if is_recomputing() else state_of(module).listeners_here()


@torch.compiler.disable
def show_to_listeners(module: nn.Module, weights: Tensor, values: Tensor | None) -> None:
    """Calls the module's listeners with a map. One that takes the values gets a copy, since a cache may change them."""
    # A checkpoint must not count what a listener saves, because its recompute leaves the listeners out.
    uncounted = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
    with contextlib.nullcontext() if is_transforming() else uncounted:  # torch.func allows no such hooks
        for listener, _, takes_values in active_listeners(module):
            listener(weights, values.clone()) if takes_values and values is not None else listener(weights)
