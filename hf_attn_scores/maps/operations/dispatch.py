"""How a torch call on a map finds its way: to a write, a lazy handler, a composite, dense values, or an error."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch_compat import (
    is_transforming,
    is_wrapped,
    operator_name,
    schema_of,
    tree_leaves,
    tree_map_only,
    version_of,
)
from .. import custom_functions, gradients
from ..expression import trees
from ..memory.synced import EXPORTS
from ..reading.lazy import COMPOSITES, HANDLERS, Lazy, NeedsDenseError
from ..reading.limits import check_fits, is_small
from ..tensor import AttentionMap, history_of, shell_of, unwrap, up_to_date, wrap
from . import conversions, merged, views, writes

Function = Callable[..., Any]

_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_PYTHON_FLOAT_BYTES = 32  # the object and the list's pointer to it
_NO_MEMORY = "An attention map has no memory of its own to point to. Call a.dense(), on a slice if it is large."
_SETTING_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_POINTERS = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage)
_ASKING_FOR_A_GRADIENT = (Tensor.retain_grad, Tensor.register_hook)
_BACKWARD_PASSES = (torch.autograd.backward, Tensor.backward)
_ABOUT_AUTOGRAD = frozenset((*_SETTING_REQUIRES_GRAD, *_ASKING_FOR_A_GRADIENT, *_BACKWARD_PASSES, torch.autograd.grad))


@torch.compiler.disable
def call(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    result = _routed(function, name, args, kwargs)
    if custom_functions.is_inside_forward() and args and isinstance(args[0], AttentionMap):
        custom_functions.note_source(result, args[0], is_copy=name == "clone")
    return result


def _routed(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _ABOUT_AUTOGRAD and (result := _for_autograd(function, args, kwargs)) is not _DENSE:
        return result
    if function in _POINTERS:
        if not _is_being_saved():
            raise RuntimeError(f"`{name}` is not available. {_NO_MEMORY}")
        return function(_copy_to_save(args[0]))
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
    if writes.changes_a_map(name, args, kwargs):
        return writes.perform(function, name, args, kwargs)
    if name in EXPORTS and _shares_memory_on_export(name, args[0], kwargs):
        return views.exported(function, name, args, kwargs)
    if name == "clone":
        return wrap(unwrap(args[0]), torch.empty_like(args[0]._layout, **kwargs))
    if name == "view_as" and args[1] is args[0]:  # as autograd does to an input that a custom function returns
        return views.shared(unwrap(args[0]), function, name, args, kwargs)
    may_be_lazy = kwargs.get("out") is None and not (is_transforming() and _is_transformed((args, kwargs)))
    if may_be_lazy and (result := _without_going_dense(function, name, args, kwargs)) is not _DENSE:
        return result
    return _call_dense(function, name, args, kwargs)


def _shares_memory_on_export(name: str, attention: AttentionMap, kwargs: dict[str, Any]) -> bool:
    """Otherwise torch copies or raises."""
    is_tracked = attention.requires_grad and torch.is_grad_enabled() and not kwargs.get("force")
    return not (is_tracked or is_transforming()) and (attention.is_cpu or name == "__dlpack__")


def _is_transformed(arguments: Any) -> bool:
    """torch.func cannot follow its tensors into a map."""
    return any(type(each) is Tensor and is_wrapped(each) for each in tree_leaves(arguments))


def _for_autograd(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is Tensor.register_hook and _only_awaits_backward(args[1]):
        sources = [tensor for tensor in trees.tensors_of(unwrap(args[0]).node) if tensor.requires_grad]
        return [source.register_hook(args[1]) for source in sources][-1]
    if function in _ASKING_FOR_A_GRADIENT:
        return gradients.ask(function, *args, **kwargs)
    if function in _SETTING_REQUIRES_GRAD:
        if [*args[1:], *kwargs.values()] == [False]:
            return args[0].detach_() if args[0].requires_grad else args[0]
        if not args[0].requires_grad:
            raise RuntimeError(gradients.NOT_A_LAYERS_MAP)
        return args[0]
    inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
    if not any(isinstance(each, AttentionMap) for each in tree_leaves(inputs)):
        return _DENSE
    if function is torch.autograd.grad:
        return gradients.grad(*args, **kwargs)
    return gradients.backward(function, *args, **kwargs)


def call_below_autograd(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    aten = torch.ops.aten
    if function is aten.add.Tensor and all(isinstance(each, AttentionMap) for each in args):  # gradients add up
        with torch.no_grad():
            return call(torch.add, "add", args, kwargs)
    if function is aten.add.Tensor:
        for grad, other in (args, args[::-1]):
            if custom_functions.is_placeholder(grad) and custom_functions.is_filled_in(other):
                return grad
    if function is aten.isnan.default and custom_functions.is_placeholder(args[0]):  # anomaly detection asks
        return torch.zeros((), dtype=torch.bool, device=args[0].device)
    if function in (aten.clone.default, aten.detach.default, aten.alias.default) or (
        function is aten.view.default and tuple(args[1]) == args[0]._held.outer_shape
    ):
        is_copy = function is aten.clone.default
        result = shell_of(up_to_date(args[0])) if is_copy else views.alias_of(args[0])
        custom_functions.note_source(result, args[0], is_copy)
        return result
    if operator_name(function) == "to" and _converts_nothing(function, args, kwargs):  # only in inference mode
        return args[0]
    for parameter, argument in zip(schema_of(function).arguments, args):
        is_written = parameter.alias_info and parameter.alias_info.is_write
        if is_written and any(isinstance(each, AttentionMap) for each in tree_leaves(argument)):
            raise writes.refusal(operator_name(function))
    with torch.no_grad():
        return _call_dense(function, operator_name(function), args, kwargs, is_watched=False)


_DENSE: Any = object()


def _converts_nothing(function: Function, args: Any, kwargs: dict[str, Any]) -> bool:
    operands = [unwrap(each, is_read=False) if isinstance(each, AttentionMap) else each for each in args]
    return not any(map(torch.is_tensor, kwargs.values())) and conversions.changes_nothing(function, *operands, **kwargs)


def _unwrapped(argument: Any, found: list[Lazy], is_read: bool = True) -> Any:
    if isinstance(argument, AttentionMap):
        found.append(unwrap(argument, is_read))
        return found[-1]
    if type(argument) in (list, tuple):
        return type(argument)([_unwrapped(each, found) for each in argument])
    return argument


@functools.cache
def _fits(handler: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(handler).bind(None, *range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _tried(handler: Function | None, function: Function, args: Any, options: dict[str, Any]) -> Any:
    if handler is None or not _fits(handler, len(args), tuple(options)):
        return _DENSE
    try:
        return handler(function, *args, **options)
    except NeedsDenseError:
        return _DENSE


def _without_going_dense(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    options = {_NUMPY_KEYWORDS.get(key, key): value for key, value in kwargs.items() if key != "out"}
    handler, found = HANDLERS.get(function), list[Lazy]()
    if handler is conversions.convert and _has_plain_copies(args[0]) and _converts_nothing(function, args, kwargs):
        return args[0]  # without comparing the copies
    is_read = not views.only_takes_a_view(name, args)
    operands = tuple(_unwrapped(each, found, is_read or place > 0) for place, each in enumerate(args))
    lazy_options = {key: _unwrapped(value, found) for key, value in options.items()}
    is_merged = any(lazy.merged is not None for lazy in found)
    result = _DENSE
    if not is_merged or handler in conversions.FOR_ANY_SHAPE:
        result = _tried(handler, function, operands, lazy_options)
        if handler is conversions.convert and result is operands[0]:
            return args[0]
    if result is _DENSE:
        result = _tried(COMPOSITES.get(function), function, args, options)
        if result is _DENSE and is_merged:
            result = _tried(merged.call, function, args, options)
        if result is _DENSE:
            return _DENSE
        if name not in views.NAMES:
            return views.finished(_plain_if_small(result, args), function, name, args, kwargs)
        result = views.each_of(result, lambda each: unwrap(each) if isinstance(each, AttentionMap) else each)
    return views.finished(result, function, name, args, kwargs)


def _has_plain_copies(tensor: Tensor) -> bool:
    return isinstance(tensor, AttentionMap) and tensor._history is not None and bool(tensor._history.memory.copies)


def _plain_if_small(result: Any, args: Any) -> Any:
    """Makes a composite's small results dense. A view of an argument stays as it is."""
    histories = [history_of(each) for each in tree_leaves(args) if isinstance(each, AttentionMap)]

    def convert(each: Any) -> Any:
        if not isinstance(each, AttentionMap) or each._history in histories:
            return each
        return each.dense() if is_small(each.shape) else unwrap(each)

    return views.each_of(result, convert)


def _only_awaits_backward(hook: Function) -> bool:
    """FSDP hooks each of a model's outputs to learn when the backward pass gets there. It ignores the gradient."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp")


def _is_being_saved() -> bool:
    """safetensors takes a pointer only to read. What anyone else wrote through one would be lost."""
    frame: Any = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("hf_attn_scores.maps.", "torch.")):
        frame = frame.f_back
    return bool(frame) and frame.f_globals.get("__name__", "").startswith("safetensors.")


def _copy_to_save(attention: AttentionMap) -> Tensor:
    """The map keeps it, since nothing tells when the pointer is no longer used."""
    lazy = up_to_date(attention)
    if vars(attention).get("_saved", (None,))[0] is not lazy:
        with torch.no_grad():
            vars(attention)["_saved"] = lazy, lazy.dense("safetensors")
    return vars(attention)["_saved"][1]


def _call_dense(function: Function, name: str, args: Any, kwargs: dict[str, Any], is_watched: bool = True) -> Any:
    maps = {id(each): unwrap(each) for each in tree_leaves((args, kwargs)) if isinstance(each, AttentionMap)}
    if not maps:
        raise TypeError(f"`{name}` was given an attention map inside a container it does not know. Pass a.dense().")
    first, *others = maps.values()
    extra_bytes = sum(math.prod(other.shape) * other.node.dtype.itemsize for other in others)
    if name == "tolist":
        extra_bytes += math.prod(first.shape) * _PYTHON_FLOAT_BYTES
    check_fits(first.outer_shape, first.node.dtype, first.node.device, name, extra_bytes)
    is_recorded = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_recorded):  # an inference tensor has no version
        values = {key: lazy.dense() for key, lazy in maps.items()}
    versions = [version_of(each) for each in values.values()]
    plain_args, plain_kwargs = tree_map_only(AttentionMap, lambda each: values[id(each)], (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    if versions != [version_of(each) for each in values.values()]:
        raise writes.refusal(name)
    if is_watched and (name in views.NAMES or views.has_view_of(result, values.values())):
        return views.shared(result, function, name, args, kwargs)
    return result
