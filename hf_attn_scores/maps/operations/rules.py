"""The table that gives each torch function its one rule, and the running of a rule.

A rule is ``rule(function, *args, **kwargs)``. It raises `NeedsDenseError` for a form that it cannot do lazily.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...torch_compat import tree_leaves
from ..reading.lazy import Lazy, NeedsDenseError
from ..reading.limits import is_small
from ..tensor import AttentionMap, memory_of, unwrap
from . import views
from .operands import is_merged

Function = Callable[..., Any]
Decorated = TypeVar("Decorated", bound=Function)
# What is done for a map whose query or key axis a reshape has merged: the rule itself, another function, or dense.
ForMerged = Function | Literal["same", "dense"]

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


class Entry(NamedTuple):
    run: Function
    kind: Literal["handles", "composes", "intercepts"]
    merged: ForMerged


RULES: dict[Function, Entry] = {}


def _entering(functions: Sequence[str | Function], kind: Any, merged: ForMerged) -> Callable[[Decorated], Decorated]:
    def enter(run: Decorated) -> Decorated:
        for each in functions:
            spellings = (getattr(Tensor, each, None), vars(torch).get(each)) if isinstance(each, str) else (each,)
            for function in filter(callable, spellings):
                if RULES.setdefault(function, Entry(run, kind, merged)).run is not run:
                    raise ValueError(f"{function} already has a rule, in {RULES[function].run.__module__}.")
        return run

    return enter


def handles(*functions: str | Function, merged: ForMerged = "dense") -> Callable[[Decorated], Decorated]:
    """Enters a rule that is given each map as a `Lazy`. A name stands for the method and the function of torch."""
    return _entering(functions, "handles", merged)


def composes(*functions: str | Function, merged: ForMerged = "same") -> Callable[[Decorated], Decorated]:
    """Enters a rule that is written in torch calls on the maps. A small map that it returns is made plain."""
    return _entering(functions, "composes", merged)


def intercepts(*functions: str | Function) -> Callable[[Decorated], Decorated]:
    """Enters a rule about a map's memory or history, not its values. Its arguments and result pass untouched."""
    return _entering(functions, "intercepts", "same")


def rule_for(function: Function, args: Any, kwargs: dict[str, Any]) -> Entry | None:
    """The function's rule, if it has one that takes these arguments."""
    rule = RULES.get(function)
    return rule if rule and _takes(rule.run, len(args), tuple(_options(kwargs)) if kwargs else ()) else None


@functools.cache
def _takes(run: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(run).bind(None, *range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _options(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}


def run(rule: Entry, function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs a rule on a call, and returns what the user gets."""
    if rule.kind == "intercepts":
        return rule.run(function, *args, **kwargs)
    options, merged = _options(kwargs), list[Lazy]()
    if rule.kind == "handles":
        is_read = not views.only_takes_a_view(name, args)
        operands = [_unwrapped(each, merged, is_read or place > 0) for place, each in enumerate(args)]
        lazy_options = {key: _unwrapped(value, merged) for key, value in options.items()}
        if not merged or rule.merged == "same":
            return views.finished(rule.run(function, *operands, **lazy_options), function, name, args, kwargs)
    elif rule.merged != "same":
        merged = [unwrap(each) for each in (*args, *options.values()) if is_merged(each)]
    if not merged:
        result = rule.run(function, *args, **options)
    elif isinstance(rule.merged, str) or any(is_small(each.shape) for each in merged):
        raise NeedsDenseError
    else:
        result = rule.merged(function, *args, **options)
    return finished(result, function, name, args, kwargs)


def _unwrapped(argument: Any, merged: list[Lazy], is_read: bool = True) -> Any:
    """`argument` with a `Lazy` for each map. The merged ones are added to `merged`."""
    if isinstance(argument, AttentionMap):
        if (lazy := unwrap(argument, is_read)).merged is not None:
            merged.append(lazy)
        return lazy
    if type(argument) in (list, tuple):
        return type(argument)([_unwrapped(each, merged) for each in argument])
    return argument


def finished(results: Any, function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Does `views.finished` for results that came from torch calls on maps. A small new map becomes plain."""

    def convert(result: Any) -> Any:
        if not isinstance(result, AttentionMap):
            return result
        if name in views.NAMES:
            return unwrap(result)
        memory = memory_of(result)
        if any(each is result or (memory and memory_of(each) is memory) for each in tree_leaves(args)):
            return result
        return result.dense() if is_small(result.shape) else unwrap(result)

    return views.finished(views.each_of(results, convert), function, name, args, kwargs)
