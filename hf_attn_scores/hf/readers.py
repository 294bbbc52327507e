"""Whether anything may read a layer's map. A map costs a copy of the queries, so it is left out if nothing can."""

from __future__ import annotations

import functools
import inspect
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from ..errors import LIBRARY_FOLDERS
from ..torch_compat import CALL_WITH_HOOKS, forward_hooks_of, global_forward_hooks
from . import compat

# These packages' hooks read no map: they collect requested outputs, or move tensors between devices.
_PASSIVE_PACKAGES = ("transformers.", "torch.distributed.", "accelerate.")

_library_code: dict[int, CodeType] = {}  # by id, since code is slow to hash


def may_be_read(module: nn.Module, keywords: dict[str, Any]) -> bool:
    """Whether anything may read this call's map. It looks at the stack, so only the attention function may ask."""
    if keywords.get("output_attentions") or compat.is_collecting_attentions() is not False:
        return True
    if torch.compiler.is_dynamo_compiling():  # there is no stack to look at
        return has_hooks(module) or "forward" in vars(module) or _has_wrapped_forward(type(module))
    if _takes_the_flag(type(module)) and sys._getframe(2).f_locals.get("output_attentions", True):  # type: ignore[arg-type]
        return True
    return _returns_to_a_reader()


def _returns_to_a_reader() -> bool:
    """Whether a hook, or code that is not the libraries' own, lies between the attention function and the collector."""
    frame: FrameType | None = sys._getframe(3)
    while frame is not None:
        if id(code := frame.f_code) not in _library_code:
            if code is compat.COLLECTING_CALL:
                return False
            if _is_a_reader(frame):
                return True
        frame = frame.f_back
    return True


def _is_a_reader(frame: FrameType) -> bool:
    code = frame.f_code
    if code is CALL_WITH_HOOKS:
        return has_hooks(frame.f_locals["self"])
    if code.co_filename.startswith(LIBRARY_FOLDERS):
        if "output_attentions" in code.co_varnames:  # a part of the model that gathers attentions with no collector
            return bool(frame.f_locals.get("output_attentions"))
        _library_code[id(code)] = code
        return False
    if frame.f_globals.get("__name__") == "accelerate.hooks":  # `device_map` wraps each `forward`
        hook = getattr(frame.f_locals.get("module"), "_hf_hook", None)
        return not all(map(_is_passive, getattr(hook, "hooks", [hook])))
    return True


def has_hooks(module: nn.Module) -> bool:
    return not all(map(_is_passive, (*global_forward_hooks.values(), *forward_hooks_of(module).values())))


def _is_passive(hook: Any) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith(_PASSIVE_PACKAGES)


@torch.compiler.assume_constant_result
def _has_wrapped_forward(module_class: type[nn.Module]) -> bool:
    """Whether the user has wrapped or overridden the `forward` that calls the attention function."""
    code = getattr(module_class.forward, "__code__", None)
    if code is not None and code.co_filename.startswith(LIBRARY_FOLDERS):
        return False
    return hasattr(module_class.forward, "__wrapped__") or not compat.routes_attention(module_class.forward)


@functools.cache
def _takes_the_flag(module_class: Any) -> bool:
    """Whether such a layer is told `output_attentions`, which it may not pass on to the attention function."""
    return "output_attentions" in inspect.signature(module_class.forward).parameters
