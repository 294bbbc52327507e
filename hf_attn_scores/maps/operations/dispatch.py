"""Where each torch call on a map goes: to a write, to its rule, to torch's decomposition, or to dense values."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from ... import torch_compat
from ...torch_compat import DisableTorchFunctionSubclass, is_transforming, operator_name, tree_leaves, tree_map_only
from ..custom_functions import Placeholder, is_filled_in, is_inside_forward
from ..reading.lazy import NeedsDenseError
from ..reading.limits import check_fits
from ..tensor import AttentionMap, as_held, memory_of, note_input, pick, shell_of, unwrap, up_to_date
from . import conversions, decompositions, rules, views, writes
from .rules import RULES, Function

_METADATA_METHODS = frozenset(
    getattr(Tensor, name)
    for name in """
        size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point
        is_complex is_signed is_conj is_neg is_inference get_device dim_order __len__ __dir__
    """.split()  # noqa: SIM905
) | {torch_compat.is_view, torch.numel, torch.is_floating_point, torch.is_complex}
_METADATA_METHODS |= {Tensor.grad.__set__, Tensor.grad.__delete__}  # type: ignore[union-attr]
_GETITEM = Tensor.__getitem__
_PYTHON_FLOAT_BYTES = 32  # the object and the list's pointer to it
_CHANGED_BY_WRITES = {getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")}


def is_metadata(function: Function) -> bool:
    """Whether a function reads a tensor's shape, dtype or the like, and none of its values."""
    return function in _METADATA_METHODS or (getattr(function, "__name__", "") == "__get__" and function not in RULES)


def torch_function(cls: type, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A map's `__torch_function__`. It answers the cheapest calls itself."""
    if function is _GETITEM and type(args[0]) is cls and not torch.compiler.is_dynamo_compiling():
        picked = pick(*args)
        if picked is not None:
            return picked
    kwargs = kwargs or {}
    name = getattr(function, "__name__", "")
    if is_metadata(function):
        if name == "__get__" and function in _CHANGED_BY_WRITES and (memory := memory_of(args[0])) is not None:
            memory.catch_up_with_autograd()
            up_to_date(args[0], is_read=False)
        with DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    return _call(function, name, args, kwargs)


@torch.compiler.disable
def _call(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if not args and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
    result = _routed(function, name, args, kwargs)
    if is_inside_forward() and args and isinstance(args[0], AttentionMap):
        note_input(result, args[0], is_copy=name == "clone")
    return result


def _routed(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    rule = rules.rule_for(function, args, kwargs)
    is_intercepted = rule is not None and rule.kind == "intercepts"
    if not is_intercepted and writes.changes_a_map(name, args, kwargs):
        return writes.perform(function, name, args, kwargs)
    if is_intercepted or (kwargs.get("out") is None and not (is_transforming() and _is_transformed((args, kwargs)))):
        with contextlib.suppress(NeedsDenseError):
            if rule is not None:
                return rules.run(rule, function, name, args, kwargs)
            return rules.finished(decompositions.run(function, args, kwargs), function, name, args, kwargs)
    return _call_dense(function, name, args, kwargs)


def _is_transformed(arguments: Any) -> bool:
    """Whether a tensor of torch.func is among them. Its transforms cannot follow one into a map."""
    return any(type(each) is Tensor and torch_compat.is_wrapped(each) for each in tree_leaves(arguments))


def _is_placeholder(grad: Any) -> bool:
    return isinstance(grad, AttentionMap) and isinstance(as_held(grad).node, Placeholder)


def torch_dispatch(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """A map's `__torch_dispatch__`. Only calls that skip `__torch_function__` arrive, such as autograd's own."""
    aten, name, kwargs = torch.ops.aten, operator_name(function), kwargs or {}
    if function is aten.add.Tensor and all(isinstance(each, AttentionMap) for each in args):  # gradients add up
        with torch.no_grad():
            return _call(torch.add, "add", args, kwargs)
    if function is aten.add.Tensor:
        for grad, other in (args, args[::-1]):
            if _is_placeholder(grad) and is_filled_in(other):
                return grad
    if function is aten.isnan.default and _is_placeholder(args[0]):  # anomaly detection asks
        return torch.zeros((), dtype=torch.bool, device=args[0].device)
    if function in (aten.clone.default, aten.detach.default, aten.alias.default) or (
        function is aten.view.default and tuple(args[1]) == as_held(args[0]).outer_shape
    ):
        result = shell_of(up_to_date(args[0])) if name == "clone" else views.alias_of(args[0])
        note_input(result, args[0], is_copy=name == "clone")
        return result
    if name == "to" and conversions.changed_sample(function, *args, **kwargs) is None:  # only in inference mode
        return args[0]
    for parameter, argument in zip(torch_compat.schema_of(function).arguments, args):
        is_written = parameter.alias_info and parameter.alias_info.is_write
        if is_written and any(isinstance(each, AttentionMap) for each in tree_leaves(argument)):
            raise writes.refusal(name)
    with torch.no_grad():
        return _call_dense(function, name, args, kwargs, is_watched=False)


def _call_dense(function: Function, name: str, args: Any, kwargs: dict[str, Any], is_watched: bool = True) -> Any:
    """Runs a call on dense values. If `is_watched`, a result that is a view of them passes its writes to the map."""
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
    versions = [torch_compat.version_of(each) for each in values.values()]
    plain_args, plain_kwargs = tree_map_only(AttentionMap, lambda each: values[id(each)], (args, kwargs))
    result = function(*plain_args, **plain_kwargs)
    if versions != [torch_compat.version_of(each) for each in values.values()]:
        raise writes.refusal(name)
    if is_watched and (name in views.NAMES or views.has_view_of(result, values.values())):
        return views.shared(result, function, name, args, kwargs)
    return result
