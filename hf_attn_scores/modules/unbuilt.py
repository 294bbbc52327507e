"""Large masks that a model makes on the spot, such as ``ones(n, n).tril()``. Each is built only if it has to be."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..maps.expression.operators import MATHS
from ..maps.memory.sharing import Memory
from ..maps.operations import dispatch, views
from ..maps.reading.lazy import Lazy
from ..maps.tensor import AttentionMap, as_held, memory_of, wrap
from ..spec import unexpand
from ..torch_compat import (
    DisableTorchFunctionSubclass,
    forbid_data_pointer,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
)
from .plain import become_plain, memory_behind, view_in

Function = Callable[..., Any]

_SHORTEST_SIDE, _FEWEST_CELLS = 512, 1 << 20  # of a matrix that is worth leaving unbuilt
_FILLS = ("ones", "full", "zeros", "empty")
FACTORIES = frozenset(
    {torch.eye, *(f for name in _FILLS for f in (getattr(torch, name), getattr(Tensor, f"new_{name}")))}
)
JOINS = frozenset({"cat", "concat", "concatenate"})
_CELLWISE = JOINS.union(("tril", "triu"), (function.__name__ for function in MATHS.values()))
WRITES = frozenset(f"{name}_" for name in (*_CELLWISE, "fill", "zero", "fill_diagonal", "copy")).union(
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "iand", "ior")
)
# The calls that give a map from a map, at little cost and with the values that plain tensors would have.
KEEPING_LAZY = _CELLWISE.union(
    WRITES,
    views.NAMES - {"as_strided"},
    "to type type_as float double half bfloat16 bool long int byte cpu cuda clone".split(),  # noqa: SIM905
)
_OF_MASKS = KEEPING_LAZY.union("any all index_select repeat pad zeros_like ones_like full_like".split())  # noqa: SIM905
_DEEPEST = 20  # a tensor that is written to more often than this is quicker plain
_MOST_CELLS_TO_RESTORE = 1 << 26

_built: weakref.WeakKeyDictionary[Memory, Tensor] = weakref.WeakKeyDictionary()


def is_large(shape: Sequence[int]) -> bool:
    return len(shape) >= 2 and min(shape[-2:]) >= _SHORTEST_SIDE and shape[-2] * shape[-1] >= _FEWEST_CELLS


class Unbuilt(Tensor):
    """A tensor whose values are a lazy map's, until a call needs more than a mask does. Then it is a plain tensor."""

    held: AttentionMap
    has_no_memory = True

    @staticmethod
    def of(held: AttentionMap) -> Unbuilt:
        placing = held.shape, held.stride(), held.storage_offset(), None, held.dtype, torch.strided, held.device
        forbid_data_pointer(result := make_wrapper_subclass(Unbuilt, *placing))
        result.held = held
        return result

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = tree_map_only(Unbuilt, _values_of, (args, kwargs or {}))
        return function(*plain_args, **plain_kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return built(self).__reduce_ex__(protocol)


def map_behind(mask: Tensor) -> AttentionMap | None:
    """The lazy values of a tensor that has them: an `Unbuilt`, or any other with a method `as_map`."""
    if type(mask) is Unbuilt:
        return None if (memory := memory_of(mask.held)) and memory in _built else mask.held
    return mask.as_map() if hasattr(type(mask), "as_map") else None  # type: ignore[attr-defined]


def _values_of(mask: Unbuilt) -> Tensor:
    if map_behind(mask) is not None:
        values = memory_behind(mask.held)
        _built[memory_of(mask.held)] = values  # type: ignore[index]
    return view_in(_built[memory_of(mask.held)], mask.held)  # type: ignore[index]


def built(mask: Tensor) -> Tensor:
    return become_plain(mask, _values_of(mask)) if type(mask) is Unbuilt else mask


def build_those_kept_by(module: nn.Module) -> None:
    """Builds the masks that a module has stored, as it would have. One that is very large waits until it is needed."""
    for each in (*vars(module).values(), *module.buffers(recurse=False)):
        if type(each) is Unbuilt and each.numel() <= _MOST_CELLS_TO_RESTORE:
            built(each)


def is_for_a_parameter(name: str) -> bool:
    """Whether this is the call of `detach` with which nn.Parameter takes any tensor that is not plain."""
    frame: Any = sys._getframe() if name == "detach" else None
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("torch.", "hf_attn_scores.")):
        if frame.f_code is nn.Parameter.__new__.__code__:
            return True
        frame = frame.f_back
    return False


@torch.compiler.disable
def _call(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    name, tensors = function.__name__, [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    masks = [each for each in tensors if type(each) is Unbuilt]
    if all(map_behind(each) is not None for each in masks) and not is_for_a_parameter(name):
        if dispatch.is_metadata(function):
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        is_write = name in WRITES
        is_tracked = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        may_write = args[:1] and args[0] is masks[0] and not is_tracked and as_held(masks[0].held).node.depth < _DEEPEST
        if name in _OF_MASKS and kwargs.get("out") is None and (may_write or not is_write):
            if _stays_lazy(name, masks[0], tensors) and (result := _on_maps(function, name, args, kwargs, masks)):
                return result[0]
            if name in _CELLWISE and not any(is_large(each.shape) for each in masks):  # a few rows of a large mask
                plain_args, plain_kwargs = tree_map_only(Unbuilt, lambda each: each.held.dense(), (args, kwargs))
                return function(*plain_args, **plain_kwargs)
    plain_args, plain_kwargs = tree_map_only(Tensor, built, (args, kwargs))
    return function(*plain_args, **plain_kwargs)


def _stays_lazy(name: str, first: Unbuilt, tensors: list[Tensor]) -> bool:
    """Whether the other operands are thin, as the positions and the padding are that masks are made from."""
    if name in views.NAMES or name in ("to", "type_as"):
        return True
    most = math.prod(first.shape[-2:]) // 4
    others = (each for each in tensors if type(each) is not Unbuilt)
    are_thin = all(type(each) in (Tensor, nn.Parameter) and unexpand(each).numel() <= most for each in others)
    return are_thin and is_large(first.shape)


def _on_maps(
    function: Function, name: str, args: Any, kwargs: dict[str, Any], masks: list[Unbuilt]
) -> tuple[Any] | None:
    """Runs a call on the masks' maps. None if the result is a plain view, which must lie in built memory."""
    lazy_args, lazy_kwargs = tree_map_only(Unbuilt, lambda each: each.held, (args, kwargs))
    result = function(*lazy_args, **lazy_kwargs)
    if name in views.NAMES and type(args[0]) is Unbuilt and any(type(each) is Tensor for each in tree_leaves(result)):
        return None
    given = {id(each.held): each for each in masks}

    def as_mask(held: AttentionMap) -> Tensor:
        # A learned bias stays a map, which autograd can follow.
        return given[id(held)] if id(held) in given else held if held.requires_grad else Unbuilt.of(held)

    return (tree_map_only(AttentionMap, as_mask, result),)


def filled(function: Function, args: Sequence[Any], kwargs: dict[str, Any], may: Callable[[], bool]) -> Unbuilt | None:
    """The result of one of `FACTORIES`, if it may be a large mask."""
    name, options = function.__name__.removeprefix("new_"), {**kwargs}
    like, given = (args[:1], args[1:]) if name != function.__name__ else ((), args)
    given = (options.pop("size"), *given) if "size" in options else (*given, *given)[:2] if name == "eye" else given
    size, rest = (given[0], given[1:]) if given and isinstance(given[0], tuple | list) else (given, ())
    if options.keys() - {"dtype", "device", "fill_value"} or not (all(type(n) is int for n in size) and is_large(size)):
        return None
    if name in ("zeros", "empty") and size[-1] != size[-2]:  # far more often a buffer than a mask
        return None
    cell = function(*like, 1 if name == "eye" else (), *rest, **options)
    if type(cell) is not Tensor or cell.is_meta or cell.is_complex() or not may():
        return None
    held: Any = _as_map((cell.zero_() if name == "empty" else cell).expand(tuple(size)))
    return Unbuilt.of(held.tril().triu() if name == "eye" else held)


def outer(function: Function, first: Tensor, second: Tensor, may: Callable[[], bool]) -> Unbuilt | None:
    """The result of elementwise maths on two plain tensors, if it is a large mask that broadcasting makes of them."""
    if first.requires_grad or second.requires_grad or first.is_meta or first.is_complex() or second.is_complex():
        return None
    sizes = list(zip((1, 1, *first.shape)[::-1], (1, 1, *second.shape)[::-1]))
    if not is_large([max(each) for each in sizes[:2]]) or any(n != m and 1 not in (n, m) for n, m in sizes):
        return None
    shape = np.broadcast_shapes(first.shape, second.shape)
    if math.prod(shape) < 2 * max(first.numel(), second.numel()) or first.device != second.device:
        return None
    if first.is_floating_point() and shape[-1] != shape[-2]:  # far more often activations than a mask
        return None
    return Unbuilt.of(function(_as_map(first.expand(shape)), second)) if may() else None


def _as_map(tensor: Tensor) -> AttentionMap:
    return wrap(Lazy.of_tensor(tensor, (tensor.dim() - 2, tensor.dim() - 1), copy=True))
