"""Operations on a map whose axes a reshape has merged, as in ``a.flatten()``. They run on the shape that it holds."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...spec import ALL
from ..memory.layouts import new_layout
from ..reading.lazy import HANDLERS, NeedsDenseError
from ..reading.limits import check_fits, is_small
from ..tensor import AttentionMap, unwrap
from . import elementwise, indexing, shapes, views
from .operands import alike, is_merged, stand_in, unmerged

Function = Callable[..., Any]

_OVER_MANY = "sum mean nansum amax amin any all logsumexp var std count_nonzero"
_OVER_ONE = "max min argmax argmin prod median sort argsort cumsum cumprod logcumsumexp cummax cummin"
# Where `dim` is among the arguments that follow the map.
_PLACES = dict.fromkeys(f"{_OVER_MANY} {_OVER_ONE}".split(), 0) | dict.fromkeys(("topk", "kthvalue", "quantile"), 1)
_NORMS = ("norm", "linalg_norm", "linalg_vector_norm")


def call(function: Function, *args: Any, **kwargs: Any) -> Any:
    """Runs a torch function on a merged map, by translating it to the shape that the map is held in."""
    name, handler = function.__name__, HANDLERS.get(function)
    if any(is_merged(each) and is_small(each.shape) for each in (*args, *kwargs.values())):
        raise NeedsDenseError
    if (handler is elementwise.apply and len(args) + len(kwargs) > (name == "where")) or name == "allclose":
        operands, shape = alike([*args, *kwargs.values()])
        result = function(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :])))
        return result.reshape(shape) if shape and isinstance(result, Tensor) else result
    if not args or not is_merged(args[0]):
        raise NeedsDenseError
    if name == "__getitem__":
        return _index(*args)
    if handler is shapes.permute_dims:
        inner, groups = unmerged(args[0])
        order = function(new_layout(list(range(len(groups))), inner.dtype), *args[1:], **kwargs).shape
        return inner.permute([dim for each in order for dim in groups[each]]).reshape([args[0].shape[d] for d in order])
    if handler is shapes.expand and function(args[0]._layout, *args[1:], **kwargs).shape == args[0].shape:
        return args[0]
    if (name in _PLACES or name in _NORMS) and not any(isinstance(each, Tensor) for each in args[1:]):
        return _along_dims(function, args[0], list(args[1:]), kwargs)
    raise NeedsDenseError


def _index(a: AttentionMap, index: Any) -> Tensor:
    """Indexes a merged map, by unravelling each position into the dimensions that were merged."""
    if isinstance(index, AttentionMap) and index.shape == a.shape:
        values, mask = alike([a, index])[0]
        return values[mask]
    (inner, groups), entries = unmerged(a), indexing.one_per_dimension(tuple(a.shape), index)
    layout_index = tuple(torch.from_numpy(np.array(e)) if isinstance(e, np.ndarray) else e for e in entries)
    shape, remaining = a._layout[layout_index].shape, iter(groups)
    translated: list[Any] = []
    for entry in entries:
        sizes = [1] if entry is None else [inner.shape[dim] for dim in next(remaining)]
        positions = range(math.prod(sizes))
        if len(sizes) == 1 or (isinstance(entry, slice) and positions[entry] == positions):
            translated += [entry if len(sizes) == 1 else ALL] * len(sizes)
            continue
        if isinstance(entry, slice):
            if any(isinstance(each, np.ndarray) for each in (*entries, *translated)):
                raise NeedsDenseError
            check_fits((len(positions[entry]), len(sizes)), torch.int64, torch.device("cpu"), "slicing a flat map")
            entry = np.asarray(positions[entry], dtype=np.int64)
        translated += np.unravel_index(entry, sizes)
    return inner[tuple(translated)].reshape(shape)


def _along_dims(function: Function, a: AttentionMap, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name, (inner, groups) = function.__name__, unmerged(a)
    layouts, place = function(stand_in(a), *args, **kwargs), _PLACES.get(name, 1)
    dim = args[place] if len(args) > place else kwargs.get("dim", -1 if name in ("topk", "sort", "argsort") else None)
    if name == "linalg_norm" and kwargs.get("ord", args[0] if args else None) is not None:
        raise NeedsDenseError  # its meaning depends on the number of dimensions
    if dim is None or isinstance(dim, bool) or np.size(dim) == 0:
        results = function(inner, *args, **kwargs)
    else:
        dims = [each for outer in np.ravel(dim) for each in groups[outer]]
        if len(dims) > 1 and name not in (*_OVER_MANY.split(), *_NORMS):
            results = _extremes(name, inner, dims, *args, **kwargs)
        else:
            given, inner_dim = len(args) > place, dims[0] if len(dims) == 1 else tuple(dims)
            args[place : place + 1] = [inner_dim] * given
            results = function(inner, *args, **(kwargs if given else {**kwargs, "dim": inner_dim}))
    return views.each_of(results, lambda result, layout: result.reshape(layout.shape), layouts)


def _extremes(name: str, inner: AttentionMap, dims: list[int], *args: Any, **kwargs: Any) -> Any:
    """Finds the largest or smallest cells over merged dimensions: the best of each row, then the best of those."""
    first, last = dims[0], dims[-1]
    if name not in ("topk", "max", "min", "argmax", "argmin") or last not in unwrap(inner).axes:
        raise NeedsDenseError
    options = dict(zip(("k", "dim", "largest"), args)) | kwargs

    def best(values: Tensor, dim: int) -> Any:
        if name == "topk":
            return values.topk(min(options["k"], values.shape[dim]), dim, options.get("largest", True))
        return getattr(torch, name[-3:])(values, dim, keepdim=True)

    if name == "topk" and options["k"] >= inner.shape[last]:
        raise NeedsDenseError
    candidates, columns = best(inner, last)
    result = best(candidates.flatten(first, last), first)
    rows = result.indices // max(1, candidates.shape[last])
    indices = rows * inner.shape[last] + columns.flatten(first, last).gather(first, result.indices)
    return indices if name.startswith("arg") else type(result)((result.values, indices))
