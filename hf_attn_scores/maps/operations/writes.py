"""In-place operations. Each works out its new values as any other call does, and puts them in the map's history."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import torch_compat
from ...torch_compat import DisableTorchFunctionSubclass, tree_leaves
from ..expression import nodes, patches
from ..expression.cells import Cells
from ..memory.layouts import geometry_of
from ..memory.sharing import keeping_history, one_write_at_a_time
from ..reading.lazy import Lazy
from ..reading.limits import check_fits
from ..tensor import AttentionMap, become, history_of, layout_of, memory_of, sharing, unwrap, up_to_date, wrap
from .rules import RULES, Function
from .views import has_arrays

_OPERATORS = {
    **{f"__i{name}__": name for name in ("add", "sub", "mul", "pow")},
    **{"__itruediv__": "div", "__idiv__": "div", "__ifloordiv__": "floor_divide", "__imod__": "remainder"},
    **{f"__i{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"__ilshift__": "bitwise_left_shift", "__irshift__": "bitwise_right_shift"},
}
_RESHAPING = ("squeeze_", "unsqueeze_", "transpose_", "t_", "swapaxes_", "swapdims_", "detach_")
_IMPOSSIBLE = ("resize_", "resize_as_", "set_", "as_strided_", "share_memory_", "__set__")
_DATA_SETTER = Tensor.data.__set__  # type: ignore[attr-defined]


def refusal(name: str) -> RuntimeError:
    return RuntimeError(f"`{name}` cannot change an attention map in place. Change a plain copy: a.dense().")


def changes_a_map(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if kwargs.get("out") is not None:
        return any(isinstance(each, AttentionMap) for each in tree_leaves(kwargs["out"]))
    is_in_place = name[-1:] == "_" and (name[-2:] != "__" or name in _OPERATORS or name in ("__setitem__", "__set__"))
    return (is_in_place or bool(kwargs.get("inplace"))) and isinstance(_split(args, kwargs)[0], AttentionMap)


def _split(args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Separates a call's target from its other arguments. `torch.nn.init` passes even the target by name."""
    if args:
        return args[0], args[1:], kwargs
    first, *others = kwargs.items()
    return first[1], (), dict(others)


def perform(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Carries out a call that writes to a map, in place or through ``out=``."""
    with one_write_at_a_time:
        return _performed(function, name, args, kwargs)


def _performed(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if (out := kwargs.get("out")) is not None:
        results = function(*args, **{key: value for key, value in kwargs.items() if key != "out"})
        for target, result in zip(tree_leaves(out), tree_leaves(results), strict=True):
            _replace(target, result)
        return out
    target, args, kwargs = _split(args, kwargs)
    if name == "__setitem__":
        return assign(target, *args)
    if function == _DATA_SETTER:
        return _take_data(target, *args)
    if name in _IMPOSSIBLE:
        raise refusal(f"a.{function.__self__.__name__} = ..." if name == "__set__" else name)  # type: ignore[attr-defined]
    if name in _RESHAPING:
        _reshape(target, name[:-1], args, kwargs)
    elif name in _AS_ASSIGNMENTS:
        assign(target, *_AS_ASSIGNMENTS[name](target, *args, **kwargs))
    elif kwargs.get("inplace"):
        _replace(target, function(target, *args, **{**kwargs, "inplace": False}))
    elif (twin := getattr(Tensor, _OPERATORS.get(name, name[:-1]), None)) in RULES:
        _replace(target, twin(target, *args, **kwargs))
    else:
        assign(target, ..., function(unwrap(target).dense(name).clone(), *args, **kwargs))
    return target


def _replace(target: Tensor, result: Tensor) -> None:
    if result.shape != target.shape:
        raise RuntimeError(f"A result of shape {list(result.shape)} does not fit in place of {list(target.shape)}.")
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"A result of type {result.dtype} can't be cast to the target's type, {target.dtype}.")
    target[...] = result


def _on_the_diagonal(target: Tensor, fill_value: Any, wrap: bool = False) -> tuple[Any, Any]:
    if target.dim() > 2 and len(set(target.shape)) > 1:
        raise RuntimeError("fill_diagonal_ needs a matrix, or dimensions of equal length. Try a[b, h].fill_diagonal_.")
    shape = target.shape
    steps = np.arange(0, shape[0] * shape[1] if wrap and len(shape) == 2 else min(shape) * (shape[1] + 1), shape[1] + 1)
    return (steps // shape[1], steps % shape[1]) if len(shape) == 2 else (np.arange(shape[0]),) * len(shape), fill_value


def _along(target: Tensor, dim: int, index: Tensor) -> tuple[Any, ...]:
    return (*[slice(None)] * range(target.dim())[dim], index.reshape(-1))


def _put(target: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> tuple[Any, Any]:
    if accumulate:
        return ..., torch.index_put(target, indices, values, True)
    return tuple(indices), values


_AS_ASSIGNMENTS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "zero_": lambda target: (..., 0),
    "fill_": lambda target, value: (..., value),
    "copy_": lambda target, other, non_blocking=False: (..., other),
    "fill_diagonal_": _on_the_diagonal,
    "index_fill_": lambda target, dim, index, value: (_along(target, dim, index), value),
    "index_copy_": lambda target, dim, index, source: (_along(target, dim, index), source),
    "index_put_": _put,
}


def assign(target: AttentionMap, index: Any, value: Any) -> None:
    """Does ``target[index] = value``, the write to which all others come down."""
    up_to_date(target, is_read=False)
    history = history_of(target)
    written = _layout_around(target, index) if history.memory.copies else layout_of(target)
    history.memory.catch_up(written)
    lazy = unwrap(target, is_read=False)
    if _is_already_there(target, index, value):
        return
    like = lazy.node
    value = (value if isinstance(value, Tensor) else torch.tensor(value, dtype=like.dtype)).to(like.device, like.dtype)
    mask = index[0] if isinstance(index, tuple) and len(index) == 1 else index
    if isinstance(mask, Tensor) and (mask.dtype, mask.shape) == (torch.bool, target.shape) and value.numel() == 1:
        index, value = ..., torch.where(mask.to(like.device), value.reshape(()), target)
    positions = wrap(history.memory.frame.view(patches.Positions(history.node), layout_of(target), lazy))[index]
    while value.dim() > positions.dim() and len(value) == 1:
        value = value[0]
    value = value.expand(positions.shape)
    where = unwrap(positions) if isinstance(positions, AttentionMap) else None
    if where is not None and (cells := _cells_of(where.node)) is not None:
        node = patches.patched(history.node, cells, _held_like(where, value).node)
    else:
        check_fits(positions.shape, torch.int64, like.device, "writing to scattered cells")
        flat, values = (each.dense() if isinstance(each, AttentionMap) else each for each in (positions, value))
        node = patches.scattered(history.node, flat.numpy(force=True).ravel(), values.reshape(-1))
    history.put(node, torch.is_grad_enabled())
    history.memory.refresh_copies(written)


def _layout_around(target: AttentionMap, index: Any) -> Tensor:
    """A view that holds all the cells of ``target[index]``."""
    entries = index if isinstance(index, tuple) else (index,)
    is_view = all(each is None or each is ... or type(each) in (int, slice) for each in entries)
    return layout_of(target)[index] if is_view else layout_of(target)


def _is_already_there(target: AttentionMap, index: Any, value: Any) -> bool:
    """Whether `value` is the very view being assigned to, as when Python ends ``a[i] *= 2``."""
    if not isinstance(value, Tensor) or has_arrays(index):
        return False
    if isinstance(value, AttentionMap):
        source = layout_of(value) if memory_of(value) and history_of(value) == history_of(target) else None
    else:
        source = history_of(target).layout_of(value)
    return source is not None and geometry_of(source) == geometry_of(layout_of(target)[index])


def _cells_of(positions: nodes.Node) -> Cells | None:
    if isinstance(positions, nodes.View) and isinstance(positions.children[0], patches.Positions):
        return positions.cells
    return Cells.all(positions.shape) if isinstance(positions, patches.Positions) else None


def _held_like(where: Lazy, value: Tensor) -> Lazy:
    value = value if where.merged is None else value.reshape(where.shape)
    if isinstance(value, AttentionMap):
        lazy = unwrap(value)
        if lazy.merged is None and set(lazy.axes) == set(where.axes):
            return lazy.with_axes(where.axes)
        value = lazy.dense("writing a map whose queries and keys lie along other dimensions")
    return Lazy.of_tensor(value, where.axes, copy=True)


def _reshape(target: AttentionMap, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    with keeping_history():  # a new shape is no reason to lose it
        result, lazy, history = getattr(target, name)(*args, **kwargs), unwrap(target), history_of(target)
    if isinstance(result, AttentionMap):
        lazy, history = unwrap(result), history_of(result)
    elif name in ("squeeze", "unsqueeze"):  # of the query axis or the key axis
        lazy = Lazy(lazy.node, lazy.shape, lazy.axes, tuple(result.shape))
    else:
        raise refusal(f"{name}_")
    become(target, lazy, getattr(layout_of(target), name)(*args, **kwargs))
    sharing(target, history)
    if name == "detach":
        with DisableTorchFunctionSubclass():
            target.detach_()


def _take_data(target: AttentionMap, source: Tensor) -> None:
    """Does ``target.data = source``, after which the target's earlier views no longer follow it."""
    lazy = up_to_date(target)
    if (source.shape, source.dtype, source.device) != (target.shape, target.dtype, target.device):
        raise RuntimeError("An attention map's `data` keeps its shape, dtype and device. Write `a = ...` instead.")
    become(target, lazy.with_node(patches.with_values_of(lazy.node, _held_like(lazy, source).node)), None)
    sharing(target, None)


def _may_take_data(target: Tensor, source: Tensor) -> bool:
    if getattr(source, "has_no_memory", False) and not isinstance(target, AttentionMap):
        raise RuntimeError("An attention map has no memory to give a plain tensor. Write `t.data = a.dense()`.")
    with torch_compat.DisableTorchFunction():
        return torch_compat.has_compatible_shallow_copy_type.decompose(target, source)


# `t.data = a` asks torch this one question, and never asks the map. Only wrapper subclasses have the dispatch key.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl(torch_compat.has_compatible_shallow_copy_type, _may_take_data, "PythonTLSSnapshot")
