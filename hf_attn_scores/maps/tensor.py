"""AttentionMap, and how a torch call on it finds its way: to a lazy handler, to dense values, or to an error."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import encoding, nodes, ops  # noqa: F401  (ops registers the handlers)
from .factors import Factors
from .lazy import HANDLERS, Lazy, NeedsDenseError
from .limits import check_fits

Function = Callable[..., Any]

_METADATA_METHODS = frozenset(
    getattr(Tensor, name)
    for name in """
        size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point
        is_complex is_signed is_conj is_neg is_inference get_device dim_order _is_view __len__ __dir__
    """.split()  # noqa: SIM905
) | {torch.numel, torch.is_floating_point, torch.is_complex}
_IN_PLACE_OPERATORS = {
    **{f"__i{name}__": name for name in ("add", "sub", "mul", "pow")},
    **{"__itruediv__": "div", "__idiv__": "div", "__ifloordiv__": "floor_divide", "__imod__": "remainder"},
    **{f"__i{name}__": f"bitwise_{name}" for name in ("and", "or", "xor")},
    "__setitem__": "masked_fill",
}
_CPU = torch.device("cpu")
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_PYTHON_FLOAT_BYTES = 32  # the object and the list's pointer to it
_NO_GRADIENT = (
    "No gradient flows through an attention map itself: it is rebuilt from queries and keys, and the model's output "
    "never used it. A loss on the map does train the model. For gradients with respect to it, use "
    'attn_implementation="eager".'
)
_NO_MEMORY = "An attention map has no memory of its own to point to. Call a.dense(), on a slice if it is large."
_REFUSED: dict[Function, str] = {
    **dict.fromkeys((Tensor.retain_grad, Tensor.register_hook, Tensor.requires_grad_), _NO_GRADIENT),
    **dict.fromkeys((Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage), _NO_MEMORY),
}


class AttentionMap(Tensor):
    """Attention probabilities [batch, heads, queries, keys] that are rebuilt, a block at a time, when they are read.

    Indexing, elementwise maths and operations on the leading axes give another map. Once the query axis or the key
    axis is gone, the result is a plain tensor. Anything else makes the map dense first, if it fits.
    """

    _make: Callable[[], Lazy]

    @functools.cached_property
    def _held(self) -> Lazy:
        return self._make()

    def __new__(cls, *args: Any, **kwargs: Any) -> AttentionMap:
        raise TypeError("An AttentionMap comes from a model, hf_attn_scores.attention or hf_attn_scores.load.")

    @property
    def backend(self) -> str | None:
        """The backend that ran the forward pass."""
        return next((node.backend for node in nodes.walk(self._held.node) if isinstance(node, Factors)), None)

    def dense(self) -> Tensor:
        """The values as a plain tensor. Raises MemoryError if they would not fit."""
        return unwrap(self).dense()

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:  # type: ignore[override]
        summary = f"AttentionMap(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        return summary if self.numel() > 1000 else f"{summary}\n{self.detach().dense()}"  # type: ignore[attr-defined]

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec) if spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickle, encoding.encode(unwrap(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> AttentionMap:
        node = nodes.detached(self._held.node)
        if any(isinstance(each, Factors) and each.is_borrowed for each in nodes.walk(node)):
            node = nodes.map_tensors(node, torch.clone)
        return wrap(self._held.with_node(node))

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler, name = HANDLERS.get(function), getattr(function, "__name__", "")
        if function in _METADATA_METHODS or (handler is None and name == "__get__"):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        return _call(function, handler, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only a net for calls that skip `__torch_function__`, such as those that autograd itself makes."""
        aten, kwargs = torch.ops.aten, kwargs or {}
        if function in (aten.clone.default, aten.detach.default, aten.alias.default) or (
            function is aten.view.default and tuple(args[1]) == args[0]._held.shape
        ):
            return _shell(args[0]._held)
        for parameter, argument in zip(function._schema.arguments, args):
            if isinstance(argument, AttentionMap) and parameter.alias_info and parameter.alias_info.is_write:
                raise _in_place_error(function._opname)
        with torch.no_grad():
            return _call_dense(function, function._opname, args, kwargs)


def _shell(lazy: Lazy) -> AttentionMap:
    shell = Tensor._make_wrapper_subclass(AttentionMap, lazy.shape, dtype=lazy.node.dtype, device=lazy.node.device)
    shell._held = lazy
    return shell


def deferred(
    make: Callable[[], Lazy], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = _CPU
) -> AttentionMap:
    """A map, with no gradient, that calls `make` when it is first read."""
    shell = Tensor._make_wrapper_subclass(AttentionMap, shape, dtype=dtype, device=device)
    shell._make = make
    return shell


class _Anchor(torch.autograd.Function):
    """Gives a map `requires_grad`. Gradients go through its node's tensors, so one that arrives here would be lost."""

    @staticmethod
    def forward(ctx: Any, lazy: Lazy, source: Tensor) -> AttentionMap:
        ctx.set_materialize_grads(False)
        return _shell(lazy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        if grad is not None:
            raise RuntimeError(
                "A gradient reached an attention map through a call that cannot pass it on, such as torch.as_tensor "
                "or a custom autograd.Function. Give that call a.dense(), or use the map's own methods (a.to(...))."
            )
        return None, None


def wrap(lazy: Lazy) -> AttentionMap:
    node = lazy.node
    if not node.requires_grad:
        return _shell(lazy)
    if not torch.is_grad_enabled():
        return _shell(lazy.with_node(nodes.detached(node)))
    while node.children:
        node = next(child for child in node.children if child.requires_grad)
    return _Anchor.apply(lazy, next(tensor for tensor in node.tensors() if tensor.requires_grad))


def unwrap(attention: AttentionMap) -> Lazy:
    lazy = attention._held
    if lazy.node.requires_grad and not attention.requires_grad:
        return lazy.with_node(nodes.detached(lazy.node))
    return lazy


def _unpickle(description: str, tensors: dict[str, Tensor]) -> AttentionMap:
    return wrap(encoding.decode(description, tensors))


torch.serialization.add_safe_globals([_unpickle])


def _unwrap_argument(argument: Any) -> Any:
    if isinstance(argument, AttentionMap):
        return unwrap(argument)
    return type(argument)(map(_unwrap_argument, argument)) if type(argument) in (list, tuple) else argument


def _wrap_result(result: Any) -> Any:
    if isinstance(result, tuple):
        return type(result)([_wrap_result(each) for each in result])
    return wrap(result) if isinstance(result, Lazy) else result


@functools.cache
def _fits(handler: Function, positional: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(handler).bind(None, *range(positional), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@torch.compiler.disable
def _call(function: Function, handler: Function | None, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is Tensor.register_hook and _only_awaits_backward(args[1]):
        sources = [tensor for tensor in nodes.tensors_of(unwrap(args[0]).node) if tensor.requires_grad]
        return [source.register_hook(args[1]) for source in sources][-1]
    _refuse_if_impossible(function, name, args, kwargs)
    if name == "clone" or (name == "view_as" and args[1] is args[0]):
        # DDP and backward hooks do this inside an autograd.Function, where the node must keep its history.
        source = args[0] if args else kwargs["input"]
        return wrap(unwrap(source)) if torch.is_grad_enabled() else _shell(source._held)
    if handler is not None and kwargs.get("out") is None:
        options = {_NUMPY_KEYWORDS.get(key, key): _unwrap_argument(v) for key, v in kwargs.items() if key != "out"}
        operands = _unwrap_argument(tuple(args)) or ((options.pop("input"),) if "input" in options else ())
        if _fits(handler, len(operands), tuple(options)):
            try:
                return _wrap_result(handler(function, *operands, **options))
            except NeedsDenseError:
                pass
    return _call_dense(function, name, args, kwargs)


def _only_awaits_backward(hook: Function) -> bool:
    """FSDP hooks each of a model's outputs to learn when the backward pass gets there. It ignores the gradient."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp")


def _refuse_if_impossible(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> None:
    if function in _REFUSED:
        raise RuntimeError(f"`{name}` is not available. {_REFUSED[function]}")
    if function is torch.autograd.grad or function in (torch.autograd.backward, Tensor.backward):
        inputs = args[1] if function is torch.autograd.grad else kwargs.get("inputs")
        if any(isinstance(each, AttentionMap) for each in tree_leaves(inputs)):
            raise RuntimeError(_NO_GRADIENT)
    writes_first = name in _IN_PLACE_OPERATORS or name == "__set__" or kwargs.get("inplace")
    writes_first = writes_first or (name.endswith("_") and not name.endswith("__"))
    if writes_first and isinstance(args[0] if args else next(iter(kwargs.values())), AttentionMap):
        raise _in_place_error(name)
    if "out" in kwargs and any(isinstance(each, AttentionMap) for each in tree_leaves(kwargs["out"])):
        raise _in_place_error(name)


def _in_place_error(name: str) -> RuntimeError:
    plain = _IN_PLACE_OPERATORS.get(name, name.removesuffix("_"))
    instead = f"Write `a = a.{plain}(...)` instead, or" if hasattr(Tensor, plain) else "Instead,"
    return RuntimeError(
        f"An attention map cannot be changed in place (`{name}`). {instead} change a plain copy: a.dense()."
    )


def _call_dense(function: Function, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    maps = {id(each): unwrap(each) for each in tree_leaves((args, kwargs)) if isinstance(each, AttentionMap)}
    if not maps:
        raise TypeError(f"`{name}` was given an attention map inside a container it does not know. Pass a.dense().")
    first, *others = maps.values()
    extra_bytes = sum(math.prod(other.shape) * other.node.dtype.itemsize for other in others)
    if name == "tolist":
        extra_bytes += math.prod(first.shape) * _PYTHON_FLOAT_BYTES
    check_fits(first.shape, first.node.dtype, first.node.device, name, extra_bytes)
    values = {key: lazy.dense() for key, lazy in maps.items()}
    args, kwargs = tree_map_only(AttentionMap, lambda each: values[id(each)], (args, kwargs))
    return function(*args, **kwargs)
