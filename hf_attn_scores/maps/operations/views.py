"""Turns a call's results into tensors that share memory with its arguments just where eager's would."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ...torch_compat import share_memory, tree_leaves, tree_map_only
from ..reading.lazy import Lazy
from ..tensor import AttentionMap, history_of, layout_if_known, layout_of, sharing, shell_of, up_to_date, wrap
from .operands import stand_in

Function = Callable[..., Any]

# The calls that never give a copy, but for indexing with arrays. `__get__` stands for properties, such as `mT`.
_ALWAYS = frozenset(
    """
    __get__ __getitem__ chunk detach diagonal expand movedim narrow permute select split squeeze t transpose unsqueeze
    """.split()  # noqa: SIM905
)
# The calls that may give a view.
NAMES = _ALWAYS.union(
    """
    __pos__ adjoint as_strided broadcast_to conj contiguous expand_as flatten moveaxis positive ravel reshape reshape_as
    resolve_conj resolve_neg split_with_sizes swapaxes swapdims tensor_split unbind unflatten view view_as
    """.split()  # noqa: SIM905
)
_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


def each_of(results: Any, convert: Callable[..., Any], *others: Any) -> Any:
    """Converts a call's one result, or each of several, beside the matching item of `others`."""
    if isinstance(results, tuple | list) and results and isinstance(results[0], Tensor | Lazy):
        return type(results)([convert(*each) for each in zip(results, *others)])
    return convert(results, *others)


def has_view_of(result: Any, tensors: Iterable[Tensor]) -> bool:
    results = result if isinstance(result, tuple | list) else (result,)
    if not results or not isinstance(results[0], Tensor):
        return False
    return any(share_memory(r, tensor) for tensor in tensors for r in results if isinstance(r, Tensor))


def _is_permuted(tensor: Any) -> bool:
    if isinstance(tensor, list | tuple):
        return any(map(_is_permuted, tensor))
    tensor = layout_if_known(tensor) if isinstance(tensor, AttentionMap) else tensor
    if not isinstance(tensor, Tensor) or tensor.is_contiguous():
        return False
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and stride]
    return strides != sorted(strides, reverse=True)


def has_arrays(index: Any) -> bool:
    entries = index if isinstance(index, tuple) else (index,)
    return any(isinstance(each, list | tuple | range) or getattr(each, "ndim", 0) for each in entries)


def only_takes_a_view(name: str, args: Any) -> bool:
    return name in _ALWAYS and not (name == "__getitem__" and has_arrays(args[1]))


def finished(results: Any, function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Turns a rule's results into the tensors that the user gets, laid out as eager's would be."""
    if name in NAMES and not (name == "__getitem__" and has_arrays(args[1])):
        return shared(results, function, name, args, kwargs)
    first = results[0] if isinstance(results, tuple) and results else results
    if isinstance(first, Lazy) and _is_permuted((*args, *kwargs.values())):
        # torch's results follow the order of their operands' strides, which decides whether a later reshape copies.
        with contextlib.suppress(RuntimeError, TypeError):  # a call that needs values gives a contiguous result
            meta_args, meta_kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
            return each_of(results, _unshared, function(*meta_args, **meta_kwargs))
    return each_of(results, _unshared)


def _unshared(result: Any, layout: Tensor | None = None) -> Any:
    if not isinstance(result, Lazy):
        return result
    if layout is None or result.merged is not None:
        return wrap(result)
    return wrap(result, torch.empty_like(layout, dtype=result.node.dtype, device="meta"))


def shared(results: Any, function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Ties each result that would be a view under eager to the map that it came from, so that they share writes."""
    if name == "__getitem__" and has_arrays(args[1]):
        return each_of(results, _unshared)
    if name == "__getitem__" and isinstance(args[0], AttentionMap):
        sources, meta_args, meta_kwargs = [args[0]], (layout_of(args[0]), args[1]), kwargs
    else:
        sources = [each for each in tree_leaves((args, kwargs)) if isinstance(each, AttentionMap)]
        meta_args, meta_kwargs = tree_map_only(AttentionMap, stand_in, (args, kwargs))
    try:
        layouts = function(*meta_args, **meta_kwargs)
    except RuntimeError:  # such as a `view` that eager's strides would not allow
        return each_of(results, _unshared)

    def share(result: Any, layout: Any) -> Any:
        is_tensor = isinstance(layout, Tensor) and layout.is_meta
        source = next((each for each in sources if is_tensor and share_memory(layout, layout_of(each))), None)
        if source is None:
            return _unshared(result, layout if is_tensor else None)
        if layout is layout_of(source):
            return source
        history = history_of(source)
        if function in _DETACHING or (history.node.requires_grad and not torch.is_grad_enabled()):
            history = history.detached()
        if isinstance(result, Lazy):
            return sharing(wrap(result, layout), history)
        is_stale = name == "as_strided"  # it may reach outside the view that was made dense
        return history.watch(layout, lambda: history.read(layout) if is_stale else result)

    return each_of(results, share, layouts)


def alias_of(attention: AttentionMap) -> AttentionMap:
    """A view of all of a map that autograd knows nothing of."""
    lazy = up_to_date(attention)
    return sharing(shell_of(lazy, layout_of(attention).detach()), history_of(attention).detached())
