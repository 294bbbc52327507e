"""AttentionMap: a tensor with no memory of its own, which holds a lazy expression."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import dispatch, encoding, nodes
from .factors import Factors
from .layouts import new_layout
from .lazy import HANDLERS, Lazy
from .sharing import History, Memory, keeping_history

Function = Callable[..., Any]

_METADATA_METHODS = frozenset(
    getattr(Tensor, name)
    for name in """
        size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point
        is_complex is_signed is_conj is_neg is_inference get_device dim_order _is_view __len__ __dir__
    """.split()  # noqa: SIM905
) | {torch.numel, torch.is_floating_point, torch.is_complex}
_CHANGED_BY_WRITES = {getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")}
_CPU = torch.device("cpu")


class AttentionMap(Tensor):
    """Attention probabilities [batch, heads, queries, keys] that are rebuilt, a block at a time, when they are read.

    Indexing, elementwise maths and operations on the leading axes give another map. Once the query axis or the key
    axis is gone, the result is a plain tensor. Writes are seen by its views, as a plain tensor's are.
    """

    _make: Callable[[], Lazy]
    _history: History | None = None  # once it has a view, or has been written to
    _writes = 0  # those that `_held` has seen

    @functools.cached_property
    def _held(self) -> Lazy:
        return self._make()

    @functools.cached_property
    def _layout(self) -> Tensor:
        return new_layout(self._held.outer_shape, self._held.node.dtype)

    def __new__(cls, *args: Any, **kwargs: Any) -> AttentionMap:
        raise TypeError("An AttentionMap comes from a model, hf_attn_scores.attention or hf_attn_scores.load.")

    @property
    def backend(self) -> str | None:
        """The backend that ran the forward pass."""
        return next((node.backend for node in nodes.walk(self._held.node) if isinstance(node, Factors)), None)

    def dense(self) -> Tensor:
        """A copy of the values as a plain tensor. Raises MemoryError if they would not fit."""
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
        lazy = unwrap(self)
        node = nodes.detached(lazy.node)
        if any(isinstance(each, Factors) and each.is_borrowed for each in nodes.walk(node)):
            node = nodes.map_tensors(node, torch.clone)
        return wrap(lazy.with_node(node))

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function in _METADATA_METHODS or (name == "__get__" and function not in HANDLERS):
            if name == "__get__" and args[0]._history is not None and function in _CHANGED_BY_WRITES:
                up_to_date(args[0])
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        return dispatch.call(function, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only a net for calls that skip `__torch_function__`, such as those that autograd itself makes."""
        return dispatch.call_below_autograd(function, args, kwargs or {})


def _empty_shell(shape: Any, dtype: torch.dtype, device: torch.device, **placing: Any) -> AttentionMap:
    shell = Tensor._make_wrapper_subclass(AttentionMap, shape, dtype=dtype, device=device, **placing)
    torch._C._set_throw_on_mutable_data_ptr(shell)  # or `to_dlpack` would hand out a null pointer
    return shell


def shell_of(lazy: Lazy, layout: Tensor | None = None) -> AttentionMap:
    """A map that autograd knows nothing of. By default it is laid out contiguously."""
    placing = {} if layout is None else {"strides": layout.stride(), "storage_offset": layout.storage_offset()}
    shell = _empty_shell(lazy.outer_shape, lazy.node.dtype, lazy.node.device, **placing)
    shell._held = lazy
    if layout is not None:
        shell._layout = layout
    return shell


def deferred(
    make: Callable[[], Lazy], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = _CPU
) -> AttentionMap:
    """A map, with no gradient, that calls `make` when it is first read."""
    shell = _empty_shell(shape, dtype, device)
    shell._make = make
    return shell


class _Anchor(torch.autograd.Function):
    """Gives a map `requires_grad`. Gradients go through its node's tensors, so one that arrives here would be lost."""

    @staticmethod
    def forward(ctx: Any, shell: AttentionMap, source: Tensor) -> AttentionMap:
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(shell)
        return shell

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        if grad is not None:
            raise RuntimeError(
                "A gradient reached an attention map through a call that cannot pass it on, such as torch.as_tensor "
                "or a custom autograd.Function. Give that call a.dense(), or use the map's own methods (a.to(...))."
            )
        return None, None


def wrap(lazy: Lazy, layout: Tensor | None = None) -> AttentionMap:
    node = lazy.node
    if not node.requires_grad:
        return shell_of(lazy, layout)
    if not torch.is_grad_enabled():
        return shell_of(lazy.with_node(nodes.detached(node)), layout)
    return _anchored(shell_of(lazy, layout))


def _anchored(shell: AttentionMap) -> AttentionMap:
    with torch._C.DisableTorchFunctionSubclass():
        return _Anchor.apply(shell, shell._held.node.gradient_source())


def _is_anchored(attention: AttentionMap) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        return attention.requires_grad


@torch.compiler.disable
def up_to_date(attention: AttentionMap) -> Lazy:
    """What it holds, after every write to it or to its views."""
    if (history := attention._history) is not None:
        history.memory.catch_up()
        if attention._writes != history.memory.writes:
            with keeping_history():
                node = history.node
                attention._held = history.memory.frame.view(node, attention._layout, attention._held)
                attention._writes = history.memory.writes
                if attention._held.node.requires_grad and not _is_anchored(attention):
                    _anchored(attention)
    return attention._held


def unwrap(attention: AttentionMap) -> Lazy:
    lazy = attention._held if attention._history is None else up_to_date(attention)
    if lazy.node.requires_grad and not _is_anchored(attention):
        return lazy.with_node(nodes.detached(lazy.node))
    return lazy


def history_of(attention: AttentionMap) -> History:
    """Where writes to it go."""
    if attention._history is None:
        lazy = unwrap(attention)
        attention._history = History.starting(Memory(lazy, attention._layout), lazy.node)
    return attention._history


def sharing(view: AttentionMap, history: History) -> AttentionMap:
    """Makes `view`, which is up to date, one of those that `history` serves."""
    view._history, view._writes = history, history.memory.writes
    return view


def _unpickle(description: str, tensors: dict[str, Tensor]) -> AttentionMap:
    return wrap(encoding.decode(description, tensors))


torch.serialization.add_safe_globals([_unpickle])


def _may_take_data(target: Tensor, source: Tensor) -> bool:
    if isinstance(source, AttentionMap) and not isinstance(target, AttentionMap):
        raise RuntimeError("An attention map has no memory to give a plain tensor. Write `t.data = a.dense()`.")
    with torch._C.DisableTorchFunction():
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


# `t.data = a` asks torch this one question, and never asks the map. Only wrapper subclasses have the dispatch key.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_has_compatible_shallow_copy_type", _may_take_data, "PythonTLSSnapshot")
