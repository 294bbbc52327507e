"""Makes calls of a module run under a `Watch`. The module gets no hook, and its copies and pickles get nothing."""

from __future__ import annotations

import contextvars
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .. import transforms
from ..engines.overrides import intercept
from ..maps.custom_functions import is_inside_forward
from ..torch_compat import (
    CALL_OVERRIDE,
    REPLICATE,
    call_of,
    function_modes,
    tree_leaves,
    uncompiled,
    without_innermost_mode,
)
from . import nested, unbuilt
from .calls import Call
from .checkpoints import enclosing_checkpoints
from .hosts import Host
from .watch import Watch

Function = Callable[..., Any]

_IS_WATCHED = "hf_attn_scores_is_watched"  # marks a checkpoint whose forward pass was
_RECOMPUTERS = ("recompute_fn", "run_function", "forward_function")  # where checkpoints keep what they run again
_skipping: contextvars.ContextVar[type | None] = contextvars.ContextVar("skipping", default=None)  # a kind of host
_lock = threading.RLock()


class _Entry:
    """What a watched module runs when it is called."""

    def __init__(self, module: nn.Module, replaced: Function | None, hosts: tuple[Host, ...] = ()) -> None:
        self.module, self.replaced, self.hosts = weakref.ref(module), replaced, hosts

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        assert module is not None
        if not transforms.rules_out_lazy_maps():
            for host in self.hosts:
                if host.is_on():
                    inner = uncompiled(module)
                    return run_watched(module, host, call_of(module) if inner is module else inner, args, kwargs)
        return (self.replaced or call_of(module))(*args, **kwargs)


def _entry_of(module: nn.Module) -> _Entry | None:
    entry = vars(module).get(CALL_OVERRIDE)
    return entry if isinstance(entry, _Entry) else None


def is_watched(module: nn.Module) -> bool:
    return (entry := _entry_of(module)) is not None and any(host.is_on() for host in entry.hosts)


def watch(roots: Iterable[nn.Module], host: Host) -> list[nn.Module]:
    """Watches these modules and all within them. Returns those that `host` was not yet watching, for `unwatch`."""
    _watch_replicas()
    added = []
    with _lock:
        for root in roots:
            for module in root.modules():
                # torch's own leaves neither attend nor call anything that does.
                is_leaf = type(module).__module__.startswith("torch.") and next(module.children(), None) is None
                entry = _entry_of(module) or _Entry(module, vars(module).get(CALL_OVERRIDE))
                if host not in entry.hosts and (module is root or not is_leaf):
                    entry.hosts, vars(module)[CALL_OVERRIDE] = (host, *entry.hosts), entry
                    added.append(module)
    return added


def unwatch(modules: Iterable[nn.Module], host: Host) -> None:
    with _lock:
        for module in modules:
            if (entry := _entry_of(module)) is not None:
                entry.hosts = tuple(each for each in entry.hosts if each != host)
                if not entry.hosts:
                    del vars(module)[CALL_OVERRIDE]
                    vars(module).update({CALL_OVERRIDE: entry.replaced} if entry.replaced else {})


@functools.cache
def _watch_replicas() -> None:
    """A replica of nn.DataParallel is a shallow copy, whose entry would run the original."""

    def replicate(original: Function, module: nn.Module) -> nn.Module:
        replica = original(module)
        if (entry := _entry_of(module)) is not None:
            setattr(replica, CALL_OVERRIDE, _Entry(replica, None, entry.hosts))
        return replica

    intercept(nn.Module, REPLICATE, replicate)


def run_watched(module: nn.Module, host: Host, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs `function` as a call of `module`."""
    if not torch.compiler.is_compiling():
        if _skipping.get() is type(host):
            return function(*args, **kwargs)
        if nested.may_nest(module, args, kwargs):
            return _run_unwatched(functools.partial(nested.run_encoder, function, args, kwargs))
        if nested.is_nested_layer(module, args):
            function = functools.partial(nested.run_layer, function)
        for mode in function_modes():
            if type(mode) is Watch:
                return _run_within(mode, mode.call, module, host, function, args, kwargs)
    return _run_outermost(module, host, function, args, kwargs)


def _run_unwatched(function: Callable[[], Any]) -> Any:
    """Runs a module that leaves all its attention to watched modules within it."""
    mode = (function_modes() or [None])[-1]
    if type(mode) is not Watch:
        return function()
    mode.call.has_attended_within = True
    with without_innermost_mode():
        return function()


@torch.compiler.disable
def _run_outermost(module: nn.Module, host: Host, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if transforms.is_recomputing():  # it must run as its forward pass did
        owner = next((each.owner for each in enclosing_checkpoints() if each.is_recomputing), None)
        if owner is not None and _IS_WATCHED not in vars(owner):
            return function(*args, **kwargs)
    if host.can_skip(module, args, kwargs):
        token = _skipping.set(type(host))
        try:
            return function(*args, **kwargs)
        finally:
            _skipping.reset(token)
    mode = Watch(_repeat_in_checkpoints)
    with mode:
        result = _run_within(mode, None, module, host, function, args, kwargs)
    for each in tree_leaves(result) if mode.has_unbuilt else ():
        unbuilt.built(each)
    return result


def _run_within(
    mode: Watch,
    parent: Call | None,
    module: nn.Module,
    host: Host,
    function: Function,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    wants_maps = (parent is not None and parent.wants_maps) or host.wants_maps(module, kwargs, parent is None)
    mode.call = call = Call(module, host, parent, wants_maps, id(sys._getframe()))
    try:
        result = function(*args, **kwargs)
        mode.end(call)
    finally:
        mode.call = parent or call
    call.has_attended = call.has_attended or host.sees_for_itself(module)
    if parent is not None:
        parent.has_attended_within |= call.has_attended or call.has_attended_within
    host.report(
        module, "attended" if call.has_attended else "attended within" if call.has_attended_within else "nothing"
    )
    return result


def _repeat_in_checkpoints(call: Call) -> None:
    """Has each checkpoint around a call recompute it under a watch too, even after the model is no longer watched."""
    if not (torch.is_grad_enabled() or is_inside_forward()) or transforms.is_recomputing():
        return
    calls = [call]
    while calls[-1].parent is not None:
        calls.append(calls[-1].parent)
    for checkpoint in sorted(enclosing_checkpoints(), key=lambda each: each.frame is None):
        if checkpoint.owner is None or _IS_WATCHED in (fields := vars(checkpoint.owner)):
            continue
        frame, frames = checkpoint.frame, set()
        while frame is not None:
            frames.add(id(frame))
            frame = frame.f_back
        caller = next((each.module for each in calls if each.frame in frames), None)
        fields[_IS_WATCHED] = True
        for name in fields.keys() & _RECOMPUTERS:
            fields[name] = functools.partial(_recompute, fields[name], calls[-1].module, caller, calls[-1].host)


def _recompute(
    function: Function, root: nn.Module, caller: nn.Module | None, host: Host, /, *args: Any, **kwargs: Any
) -> Any:
    added = [] if is_watched(root) else watch([root], host)
    try:
        return function(*args, **kwargs) if caller is None else run_watched(caller, host, function, args, kwargs)
    finally:
        unwatch(added, host)
