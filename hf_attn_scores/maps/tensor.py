"""AttentionMap: a tensor with no memory of its own, which holds a lazy expression.

All of a map's state is declared here, and other modules reach it through these functions. The package's `__init__`
connects the class to its torch operations.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..torch_compat import DisableTorchFunctionSubclass, forbid_data_pointer, is_transforming, make_wrapper_subclass
from . import custom_functions
from .custom_functions import Edge, Input, Output
from .expression import nodes, trees
from .expression.factors import Factors
from .memory.elements import IndexedMap, Path
from .memory.layouts import geometry_of, new_layout
from .memory.sharing import History, Memory, keeping_history
from .reading.lazy import Lazy
from .saving import encoding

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

    has_no_memory = True
    _make: Callable[[], Lazy]  # builds the expression at the first read, if the map was made without one
    _picked: tuple[IndexedMap, Path, int] | None = None  # (parent, indices, offset), if this map is `parent[i, j]`
    _indexed: IndexedMap | None = None  # this map as such a parent
    _history: History | None = None  # shared with its views, once it has any or has been written to
    _writes: int = 0  # how many of the history's writes `_held` includes
    _edge: Edge | None = None  # the place in autograd's graph that `_held` accounts for
    _input: Input | None = None  # the map that this one copies or views, if a custom function's forward made it
    _saved: tuple[Lazy, Tensor] | None = None  # an expression, and its dense values for safetensors to point to

    @functools.cached_property
    def _held(self) -> Lazy:
        """The expression, which may lack recent writes: see `up_to_date`."""
        return self._make() if self._picked is None else self._picked[0].lazy_at(self._picked[1])

    @functools.cached_property
    def _layout(self) -> Tensor:
        """Where the map would lie in the memory of eager's tensor."""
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


def _unpickle(description: str, tensors: dict[str, Tensor]) -> AttentionMap:
    """Pickles name this function, so it must keep its name and module."""
    return wrap(encoding.decode(description, tensors))


torch.serialization.add_safe_globals([_unpickle])


def empty_shell(
    shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None, offset: Any = None
) -> AttentionMap:
    """A map that has no expression yet."""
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
    """The map for an expression. It requires a gradient if the expression does and autograd is on."""
    node = lazy.node
    if not node.requires_grad:
        return shell_of(lazy, layout)
    if not torch.is_grad_enabled():
        return shell_of(lazy.with_node(trees.detached(node)), layout)
    return _anchored(shell_of(lazy, layout), node)


def map_of(factors: Factors) -> AttentionMap:
    """The map [B,H,Q,K] of a forward pass."""
    return wrap(Lazy.of_planes(factors, factors.normalizer.lse.shape[:2]))


def _anchored(shell: AttentionMap, node: nodes.Node) -> AttentionMap:
    with DisableTorchFunctionSubclass():
        _Anchor.apply(shell, node.gradient_source())
        shell._edge = shell.grad_fn, 0
    return shell


def _is_anchored(attention: AttentionMap) -> bool:
    with DisableTorchFunctionSubclass():
        return attention.requires_grad


def unwrap(attention: AttentionMap, is_read: bool = True) -> Lazy:
    """A map's present expression, detached if the map is. `is_read` is as for `up_to_date`."""
    is_current = attention._history is None and _edge_of(attention) == attention._edge
    lazy = attention._held if is_current else up_to_date(attention, is_read)
    if lazy.node.requires_grad and not _is_anchored(attention):
        return lazy.with_node(trees.detached(lazy.node))
    return lazy


@torch.compiler.disable
def up_to_date(attention: AttentionMap, is_read: bool = True) -> Lazy:
    """A map's expression after every write to it or its views, and every custom function that it has passed through.

    Unless the map `is_read`, writes may still wait in plain copies. Taking a view need not look at all of those.
    """
    if _edge_of(attention) != attention._edge:
        _take_up_history(attention)
    if (history := attention._history) is not None:
        if is_read and history.memory.copies:
            history.memory.catch_up(attention._layout)
        if attention._writes != history.memory.writes:
            with keeping_history():
                node = history.node
                attention._held = history.memory.frame.view(node, attention._layout, attention._held)
                attention._writes = history.memory.writes
                if attention._held.node.requires_grad and not _is_anchored(attention):
                    _anchored(attention, attention._held.node)
    return attention._held


def as_held(attention: AttentionMap) -> Lazy:
    """A map's expression with no look for writes. Only its shape, axes, dtype and device are sure to be current."""
    return attention._held


def in_fp32(attention: Tensor) -> Tensor:
    """A map with the fp32 values that its readouts take. ``attention.float()`` has eager's rounded ones."""
    if not isinstance(attention, AttentionMap) or attention.dtype == torch.float64 or not attention.is_floating_point():
        return attention.float()
    lazy = unwrap(attention)
    return wrap(lazy.with_node(nodes.widened(lazy.node)))


def values_to_point_at(attention: AttentionMap) -> Tensor:
    """Dense values that the map keeps alive, since nothing tells when a pointer to them is no longer used."""
    lazy = up_to_date(attention)
    if attention._saved is None or attention._saved[0] is not lazy:
        with torch.no_grad():
            attention._saved = lazy, lazy.dense("safetensors")
    return attention._saved[1]


# Views and writes


def layout_of(attention: AttentionMap) -> Tensor:
    return attention._layout


def layout_if_known(attention: AttentionMap) -> Tensor | None:
    return vars(attention).get("_layout")


def history_of(attention: AttentionMap) -> History:
    """Where writes to a map go."""
    if attention._history is None:
        lazy = unwrap(attention)
        attention._history = History.starting(Memory(lazy, attention._layout), lazy.node)
    return attention._history


def memory_of(attention: Any) -> Memory | None:
    """What a map shares with its views, or None if it has had no view and no write, or is no map."""
    return attention._history.memory if isinstance(attention, AttentionMap) and attention._history else None


def sharing(view: AttentionMap, history: History | None) -> AttentionMap:
    """Makes `view`, which is up to date, send its writes to `history`. With None it shares nothing."""
    view._history, view._writes = history, history.memory.writes if history else 0
    return view


def become(target: AttentionMap, lazy: Lazy, layout: Tensor | None) -> None:
    """Gives a map another expression and shape in place."""
    other = shell_of(lazy, layout)
    with DisableTorchFunctionSubclass():
        target.data = other
    target._held, target._layout, target._input = lazy, other._layout, None


def pick(attention: AttentionMap, index: Any) -> Tensor | None:
    """Does ``attention[index]`` for integers alone, or returns None if that needs the general rule."""
    if type(index) is int:
        index = (index,)
    elif type(index) is not tuple or not index or any(type(each) is not int for each in index):
        return None
    if is_transforming() or (torch.is_grad_enabled() and _edge_of(attention) != attention._edge):
        return None
    if attention._picked is not None and "_held" not in vars(attention):
        parent, path, offset = attention._picked
    else:
        parent = _as_parent(attention)
        path, offset = (), parent.offset
    if (found := parent.follow(path, offset, index)) is None:
        return None
    path, offset = found
    if (depth := len(path)) > parent.leading:
        return parent.plain_at(path)
    node = parent.lazy.node
    shell = empty_shell(parent.shape[depth:], node.dtype, node.device, parent.strides[depth:], offset)
    vars(shell).update(_picked=(parent, path, offset), _history=parent.history, _writes=parent.writes)
    return _anchored(shell, node) if node.requires_grad else shell


def _as_parent(a: AttentionMap) -> IndexedMap:
    known = a._indexed
    if known is None or known.lazy is not a._held or known.layout is not a._layout or known.history is not a._history:
        lazy = up_to_date(a, is_read=False)
        known = a._indexed = IndexedMap(lazy, a._layout, history_of(a), a._writes, _is_anchored(a))
    return known


# Custom autograd functions


def _edge_of(attention: AttentionMap) -> Edge | None:
    with DisableTorchFunctionSubclass():
        return None if (function := attention.grad_fn) is None else (function, attention.output_nr)


def account_for_history(attention: AttentionMap) -> None:
    """Notes that the map's expression already depends on the function that has just returned the map."""
    attention._edge = _edge_of(attention)


def pass_through(output: AttentionMap, given: AttentionMap) -> bool:
    """If a custom function has just returned `output` for `given`, gives it that map's expression as it is."""
    if output._input is None or output._input.edge != given._edge:
        return False
    output._held, output._history, output._writes = given._held, given._history, given._writes
    output._input, output._edge = None, _edge_of(output)
    return True


def note_input(result: Any, given: AttentionMap, is_copy: bool) -> None:
    """Lets `result` take up `given`'s history later, if it is a copy or a view of all of `given`."""
    if not isinstance(result, AttentionMap) or result is given:
        return
    memory = memory_of(given)
    if is_copy and (earlier := given._input) is not None:
        is_written = memory is not None and memory.writes != earlier.writes
        result._input = None if is_written else earlier._replace(base=earlier.lazy.node, writes=0)
    elif is_copy:
        lazy = unwrap(given)
        result._input = Input(given._edge, lazy, lazy.node, 0)
    elif memory_of(result) is memory is not None and geometry_of(result._layout) == geometry_of(given._layout):
        result._input = given._input or _as_input(given)


def _as_input(attention: AttentionMap) -> Input:
    lazy, history = attention._held, attention._history
    if history is None:
        return Input(attention._edge, lazy, lazy.node, 0)
    return Input(attention._edge, lazy, history.track.node, min(attention._writes, history.track.writes))


def _take_up_history(attention: AttentionMap) -> None:
    """Makes the expression of a custom function's output depend on that function, as autograd says the map does."""
    given, edge = attention._input, _edge_of(attention)
    attention._input, attention._edge = None, edge
    if edge is None:
        return
    output = Output(attention, edge, attention._held, shell_of, _node_of)
    with keeping_history():
        _, attention._held, base, attention._writes = custom_functions.with_history(output, given, _as_input(attention))
    if attention._history is not None:
        attention._history = History.starting(attention._history.memory, base, attention._writes)


def _node_of(grad: Any) -> nodes.Node | None:
    return unwrap(grad).node if isinstance(grad, AttentionMap) else None
