"""Gives a pass that a checkpoint recomputes the edits that its forward pass had, wherever `backward` is called."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, cast

from torch.autograd.function import FunctionCtx

from ..maps.custom_functions import is_inside_forward
from ..torch_compat import checkpoint_in, checkpoint_that_is_saving, is_keeping_graph
from ..transforms import is_recomputing

_LEASES = "hf_attn_scores_edits"


class Checkpoint(NamedTuple):
    """A gradient checkpoint, or any autograd.Function, which may run a part of the forward pass again."""

    owner: Any  # an object of autograd's that lives for as long as a recomputation may come
    is_recomputing: bool
    frame: FrameType | None = None  # that runs it, if it is on the stack


def callers() -> Iterator[FrameType]:
    """The frames above the caller's own, innermost first."""
    frame = sys._getframe(1).f_back
    while frame is not None:
        yield frame
        frame = frame.f_back


def enclosing_checkpoints() -> list[Checkpoint]:
    """The checkpoints around this call, innermost first. DeepSpeed's and Unsloth's are plain autograd.Functions."""
    found = list(_on_the_stack())
    saving = checkpoint_that_is_saving()  # a checkpoint that works through a module's hooks is on no stack
    return found if saving is None else [Checkpoint(saving, False), *found]


def _on_the_stack() -> Iterator[Checkpoint]:
    lacks_context = is_inside_forward()
    may_be_in_a_function = lacks_context or is_recomputing()
    for frame in callers():
        name = frame.f_code.co_name
        if may_be_in_a_function and name in ("forward", "backward") and (context := _context_in(frame)) is not None:
            lacks_context &= name == "backward"
            yield Checkpoint(context, name == "backward", frame)
        elif (found := checkpoint_in(frame)) is not None:
            yield Checkpoint(*found, frame)
    if lacks_context:
        yield Checkpoint(None, False)


def _context_in(frame: FrameType) -> FunctionCtx | None:
    first = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
    return first if isinstance(first, FunctionCtx) else None


class Lease:
    """Keeps a block's edits on their layers while the block, or any checkpoint within it, refers to this object."""

    def __init__(self, release: Callable[[], object]) -> None:
        weakref.finalize(self, release).atexit = False


class Scope:
    """Says which calls a block edits: those within it, and their recomputations."""

    def __init__(self, lease: Lease) -> None:
        self._lease, self.is_open = weakref.ref(lease), True
        self._around = {id(each.owner) for each in enclosing_checkpoints()}  # their recomputation reopens the block

    def covers(self, checkpoints: list[Checkpoint], bias_version: int) -> bool:
        """Whether a call within these checkpoints is edited. If it is, each of them will remember that."""
        lease = self._lease()
        within = [each for each in checkpoints if not (self.is_open and id(each.owner) in self._around)]
        recomputed = next((each.owner for each in within if each.is_recomputing), None)
        if not (self.is_open if recomputed is None else lease in vars(recomputed).get(_LEASES, ())):
            return False
        if recomputed is not None and _leases_of(recomputed)[lease] != bias_version:
            raise RuntimeError(
                "The `bias` of an edit was changed in place after the forward pass, so a checkpoint cannot repeat "
                "that pass. Give each block a tensor of its own, or call backward() first."
            )
        for owner, *_ in within:
            if owner is None:
                raise RuntimeError(
                    "This layer runs inside an autograd.Function whose `forward` takes no `ctx`, so an edit or a patch "
                    "could not be repeated if the backward pass ran the layer again. Use torch.utils.checkpoint."
                )
            _leases_of(owner)[lease] = bias_version
        return True


def _leases_of(owner: Any) -> dict[Lease | None, int]:
    """The blocks that a checkpoint's forward pass was in, each with the version that its bias had."""
    if _LEASES not in vars(owner):
        leases: dict[Lease | None, int] = vars(owner).setdefault(_LEASES, {})
        if isinstance(owner, FunctionCtx):  # the loss keeps this alive, even once the backward pass is over
            cast(Any, owner).register_hook(lambda *_: None if is_keeping_graph() else leases.clear())
    return vars(owner)[_LEASES]
