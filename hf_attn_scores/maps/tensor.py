"""AttentionMap: a tensor with no memory of its own, which holds a lazy expression."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..torch_compat import (
    DisableTorchFunction,
    DisableTorchFunctionSubclass,
    forbid_data_pointer,
    has_compatible_shallow_copy_type,
    is_view,
    make_wrapper_subclass,
)
from . import custom_functions
from .expression import nodes, trees
from .expression.factors import Factors
from .memory.layouts import new_layout
from .memory.sharing import History, Memory, keeping_history
from .operations import dispatch, elements
from .reading.lazy import HANDLERS, Lazy
from .saving import encoding

Function = Callable[..., Any]

_METADATA_METHODS = frozenset(
    getattr(Tensor, name)
    for name in """
        size dim ndimension numel nelement element_size stride storage_offset is_contiguous is_floating_point
        is_complex is_signed is_conj is_neg is_inference get_device dim_order __len__ __dir__
    """.split()  # noqa: SIM905
) | {is_view, torch.numel, torch.is_floating_point, torch.is_complex, Tensor.grad.__set__, Tensor.grad.__delete__}  # type: ignore[union-attr]
_GETITEM = Tensor.__getitem__
_CHANGED_BY_WRITES = {getattr(Tensor, name).__get__ for name in ("requires_grad", "grad_fn", "is_leaf")}
LOST_GRADIENT = (
    "A gradient reached an attention map through a call that cannot pass it on, such as torch.as_tensor or a custom "
    "autograd.Function. Give that call a.dense(), or use the map's own methods (a.to(...))."
)


class AttentionMap(Tensor):
    """Attention probabilities [batch, heads, queries, keys] that are rebuilt, a block at a time, when they are read.

    Indexing, elementwise maths and operations on the leading axes give another map. Once the query axis or the key
    axis is gone, the result is a plain tensor. Writes are seen by its views, as a plain tensor's are. A layer's map
    has a gradient, which is a map too: ask for it with `retain_grad`, `register_hook` or `torch.autograd.grad`.

    A map comes from a model, from `attention` or from `load`, and cannot be built directly.

    Raises:
        MemoryError: An operation needs the whole map as a plain tensor, and it would not fit.

    Example:
        >>> inputs = tokenizer("The cat sat on the mat", return_tensors="pt")
        >>> a = model(**inputs, output_attentions=True).attentions[0]
        >>> type(a.mean(1)).__name__, type(a[0, 0, -1]).__name__
        ('AttentionMap', 'Tensor')
    """

    _make: Callable[[], Lazy]
    _picked: tuple[Any, tuple[int, ...], int] | None = None  # where it lies in the map that integers took it from
    _history: History | None = None  # once it has a view, or has been written to
    _writes = 0  # those that `_held` has seen
    _edge: custom_functions.Edge | None = None  # the place in autograd's graph that `_held` accounts for
    _source: custom_functions.Source | None = None  # what it repeats, if a custom function's forward made it

    @functools.cached_property
    def _held(self) -> Lazy:
        return self._make() if self._picked is None else self._picked[0].lazy_at(self._picked[1])

    @functools.cached_property
    def _layout(self) -> Tensor:
        if self._picked is not None:
            return self._picked[0].layout[self._picked[1]]
        return new_layout(self._held.outer_shape, self._held.node.dtype)

    def __new__(cls, *args: Any, **kwargs: Any) -> AttentionMap:
        raise TypeError("An AttentionMap comes from a model, hf_attn_scores.attention or hf_attn_scores.load.")

    @property
    def backend(self) -> str | None:
        """The backend that ran the forward pass.

        Returns:
            A name such as "cpu" or "triton", or None if the map no longer depends on any forward pass.

        Example:
            >>> hfa.attention(*torch.randn(3, 1, 2, 16, 8))[1].backend
            'cpu'
        """
        return next((node.backend for node in trees.walk(self._held.node) if isinstance(node, Factors)), None)

    def dense(self) -> Tensor:
        """Build every value at once, in N x N memory.

        Returns:
            A plain tensor that is a copy: writing to it leaves the map as it was.

        Raises:
            MemoryError: The values would not fit. Slice or pool the map first.

        Example:
            >>> a = hfa.attention(*torch.randn(3, 1, 2, 1000, 8))[1]
            >>> a[0, 0, -64:].dense().shape
            torch.Size([64, 1000])
        """
        return unwrap(self).dense()

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:  # type: ignore[override]
        summary = f"AttentionMap(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        return summary if self.numel() > 1000 else f"{summary}\n{self.detach().dense()}"  # type: ignore[attr-defined]

    def _repr_html_(self) -> str | None:
        from .picture import picture_of

        return picture_of(self) if self.numel() else None

    def __format__(self, spec: str) -> str:
        return format(self.dense(), spec) if spec else repr(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _unpickle, encoding.encode(unwrap(self))

    def __copy__(self) -> Tensor:
        return self.detach()  # as a plain tensor's shallow copy, it shares the memory and has no history

    def __deepcopy__(self, memo: dict[int, Any]) -> AttentionMap:
        lazy = unwrap(self)
        node = trees.detached(lazy.node)
        if any(isinstance(each, Factors) and each.is_borrowed for each in trees.walk(node)):
            node = trees.map_tensors(node, torch.clone)
        return wrap(lazy.with_node(node))

    @classmethod
    def __torch_function__(cls, function: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is _GETITEM and type(args[0]) is cls and not torch.compiler.is_dynamo_compiling():
            picked = elements.pick(*args)
            if picked is not None:
                return picked
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        if function in _METADATA_METHODS or (name == "__get__" and function not in HANDLERS):
            if name == "__get__" and args[0]._history is not None and function in _CHANGED_BY_WRITES:
                args[0]._history.memory.catch_up_with_autograd()
                up_to_date(args[0], is_read=False)
            with DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        return dispatch.call(function, name, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only a net for calls that skip `__torch_function__`, such as those that autograd itself makes."""
        return dispatch.call_below_autograd(function, args, kwargs or {})


def empty_shell(
    shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None, offset: Any = None
) -> AttentionMap:
    shell = make_wrapper_subclass(AttentionMap, shape, strides, offset, None, dtype, torch.strided, device)
    forbid_data_pointer(shell)  # or `to_dlpack` would hand out a null pointer
    return shell


def shell_of(lazy: Lazy, layout: Tensor | None = None) -> AttentionMap:
    """A map that autograd knows nothing of. By default it is laid out contiguously."""
    placing = () if layout is None else (layout.stride(), layout.storage_offset())
    shell = empty_shell(lazy.outer_shape, lazy.node.dtype, lazy.node.device, *placing)
    shell._held = lazy
    if layout is not None:
        shell._layout = layout
    return shell


def deferred(
    make: Callable[[], Lazy], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> AttentionMap:
    """A map, with no gradient, that calls `make` when it is first read."""
    shell = empty_shell(shape, dtype, device)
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
        if grad is not None and not custom_functions.is_filled_in(grad):
            raise RuntimeError(LOST_GRADIENT)
        return None, None


def wrap(lazy: Lazy, layout: Tensor | None = None) -> AttentionMap:
    node = lazy.node
    if not node.requires_grad:
        return shell_of(lazy, layout)
    if not torch.is_grad_enabled():
        return shell_of(lazy.with_node(trees.detached(node)), layout)
    return anchored(shell_of(lazy, layout), node)


def map_of(factors: Factors) -> AttentionMap:
    """The map [B,H,Q,K] of a forward pass."""
    return wrap(Lazy.of_planes(factors, factors.normalizer.lse.shape[:2]))


def anchored(shell: AttentionMap, node: nodes.Node) -> AttentionMap:
    with DisableTorchFunctionSubclass():
        _Anchor.apply(shell, node.gradient_source())
        shell._edge = shell.grad_fn, 0
    return shell


def is_anchored(attention: AttentionMap) -> bool:
    with DisableTorchFunctionSubclass():
        return attention.requires_grad


@torch.compiler.disable
def up_to_date(attention: AttentionMap, is_read: bool = True) -> Lazy:
    """What it holds, after every write to it or to its views, and every function that it has passed through.

    Unless it `is_read`, writes may still wait in plain copies. Taking a view need not look at all of those.
    """
    if custom_functions.has_left_a_function(attention):
        custom_functions.take_up_history(attention)
    if (history := attention._history) is not None:
        if is_read and history.memory.copies:
            history.memory.catch_up(attention._layout)
        if attention._writes != history.memory.writes:
            with keeping_history():
                node = history.node
                attention._held = history.memory.frame.view(node, attention._layout, attention._held)
                attention._writes = history.memory.writes
                if attention._held.node.requires_grad and not is_anchored(attention):
                    anchored(attention, attention._held.node)
    return attention._held


def unwrap(attention: AttentionMap, is_read: bool = True) -> Lazy:
    is_current = attention._history is None and not custom_functions.has_left_a_function(attention)
    lazy = attention._held if is_current else up_to_date(attention, is_read)
    if lazy.node.requires_grad and not is_anchored(attention):
        return lazy.with_node(trees.detached(lazy.node))
    return lazy


def in_fp32(attention: Tensor) -> Tensor:
    """A map with the fp32 values that its readouts take. ``attention.float()`` has eager's rounded ones."""
    if not isinstance(attention, AttentionMap) or attention.dtype == torch.float64 or not attention.is_floating_point():
        return attention.float()
    lazy = unwrap(attention)
    return wrap(lazy.with_node(nodes.widened(lazy.node)))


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
    with DisableTorchFunction():
        return has_compatible_shallow_copy_type.decompose(target, source)


# `t.data = a` asks torch this one question, and never asks the map. Only wrapper subclasses have the dispatch key.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl(has_compatible_shallow_copy_type, _may_take_data, "PythonTLSSnapshot")
