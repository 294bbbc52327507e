"""Keeps a map's history when it passes through a custom autograd.Function, such as DeepSpeed's, DDP's or a hook's.

A loss on a map reaches the queries and keys directly, so the map's own N x N gradient never exists. The function's
backward is given a placeholder for it. If that goes on unchanged to the input that the map came from, the direct
route was right. Otherwise the backward pass raises.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..errors import warn
from ..torch_compat import BackwardHookNode, DisableTorchFunctionSubclass, is_forward_grad_enabled, will_execute
from . import tensor
from .expression import nodes, patches, trees
from .expression.cells import Cells
from .expression.factors import Factors
from .expression.nodes import Node
from .memory.layouts import place_of
from .memory.sharing import History, keeping_history
from .reading import limits
from .reading.lazy import Lazy

Edge = tuple[Any, int]  # a grad_fn, and which of its outputs a tensor is


class Source(NamedTuple):
    """A map as it was when a function was given it, with the history that the function's forward cannot see."""

    edge: Edge | None
    lazy: Lazy
    base: Node  # all that it shares with its views
    writes: int  # those that `lazy` and `base` have seen


def is_inside_forward() -> bool:
    """Whether a custom function's forward is running. Unlike no_grad, it turns forward mode off too."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def note_source(result: Any, given: tensor.AttentionMap, is_copy: bool) -> None:
    """Lets `result` take up `given`'s history later, if it is a copy or a view of all of `given`."""
    if not isinstance(result, tensor.AttentionMap) or result is given:
        return
    if is_copy and given._source is not None:
        source = given._source
        is_written = given._history is not None and given._history.memory.writes != source.writes
        result._source = None if is_written else source._replace(base=source.lazy.node, writes=0)
    elif is_copy:
        lazy = tensor.unwrap(given)
        result._source = Source(given._edge, lazy, lazy.node, 0)
    elif _is_whole_view(result, given):
        result._source = given._source or _as_it_is(given)


def _is_whole_view(view: tensor.AttentionMap, of: tensor.AttentionMap) -> bool:
    is_shared = view._history is not None and of._history is not None and view._history.memory is of._history.memory
    return is_shared and place_of(view._layout) == place_of(of._layout)


def _as_it_is(attention: tensor.AttentionMap) -> Source:
    lazy, history = attention._held, attention._history
    if history is None:
        return Source(attention._edge, lazy, lazy.node, 0)
    return Source(attention._edge, lazy, history.track.node, min(attention._writes, history.track.writes))


def edge_of(attention: tensor.AttentionMap) -> Edge | None:
    with DisableTorchFunctionSubclass():
        return None if (function := attention.grad_fn) is None else (function, attention.output_nr)


def has_left_a_function(attention: tensor.AttentionMap) -> bool:
    """Whether autograd has given the map a history that its nodes do not have yet."""
    return edge_of(attention) != attention._edge


def take_up_history(attention: tensor.AttentionMap) -> None:
    """Makes what is read from a function's result depend on that function, and on the input that it passed on."""
    source = attention._source
    attention._source, attention._edge = None, edge_of(attention)
    if attention._edge is None:
        return
    function = attention._edge[0]
    if isinstance(function, BackwardHookNode):  # or a map that the loss does not read would get N x N zeros
        function.set_materialize_grads(False)
    places = [place for place, edge in enumerate(function.next_functions) if source and edge == source.edge]
    with keeping_history():
        if source and places and source.lazy.node.requires_grad:
            node, base = _through_function(attention, places, source.lazy.node, source.base)
        else:
            source = _as_it_is(attention)
            node, base = (_without_gradient(attention, each) for each in (source.lazy.node, source.base))
    attention._held, attention._writes = source.lazy.with_node(node), source.writes
    if attention._history is not None:
        attention._history = History.starting(attention._history.memory, base, source.writes)


def _through_function(attention: tensor.AttentionMap, places: Sequence[int], *roots: Node) -> list[Node]:
    tensors = {id(each): each for root in roots for each in trees.tensors_of(root) if each.requires_grad}
    aliases = dict(zip(tensors, _crossing(attention, places, *tensors.values())))
    rebuilt = [trees.map_tensors(root, lambda each: aliases.get(id(each), each)) for root in roots]
    for old, new in zip(trees.walk(roots[0]), trees.walk(rebuilt[0])):
        if isinstance(old, Factors) and isinstance(new, Factors) and old.whole_rows is not None:
            new.whole_rows = old.whole_rows if old.whole_rows.learned_sinks is None else None
    return rebuilt


def _without_gradient(attention: tensor.AttentionMap, node: Node) -> Node:
    """The same values, with a history that raises if a gradient comes."""
    node = trees.detached(node)
    if isinstance(node, Factors):  # which stay factors, for the readouts that need logits
        lse = node.normalizer.lse
        (alias,) = _crossing(attention, (), lse)
        return trees.map_tensors(node, lambda each: alias if each is lse else each)
    (alias,) = _crossing(attention, (), torch.zeros(1, 1, 1, dtype=node.dtype, device=node.device))
    return patches.with_values_of(nodes.Dense(alias, node.shape), node)


def _crossing(attention: tensor.AttentionMap, places: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
    with DisableTorchFunctionSubclass():
        return _Crossing.apply(attention, places, *tensors)


def _refusal(function: Any) -> RuntimeError:
    return RuntimeError(
        f"The loss reads an attention map that came out of {function.name()}. A map keeps its gradient only through "
        "a function or hook that passes on both the map and its gradient, unread and unchanged. Give it a.dense(), or "
        "what you read from the map (a[:, :, -1], entropy). With gradient checkpointing, set use_reentrant=False."
    )


class _Placeholder(Node):
    """Stands for a map's gradient, and has no values."""

    def __init__(self, shape: nodes.Shape, dtype: torch.dtype, device: torch.device, function: Any) -> None:
        super().__init__(shape, dtype, device, False)
        self._function = function

    def plan(self, cells: Cells) -> NoReturn:
        raise _refusal(self._function)


def is_placeholder(grad: Any) -> bool:
    return isinstance(grad, tensor.AttentionMap) and isinstance(grad._held.node, _Placeholder)


class _Crossing(torch.autograd.Function):
    """Passes gradients on to a map's tensors, and has the function that returned the map run on a placeholder.

    `places` are those of the function's inputs that the map came from. With none, a gradient has no way on.
    """

    @staticmethod
    def forward(ctx: Any, attention: tensor.AttentionMap, places: Sequence[int], *tensors: Tensor) -> Any:
        assert attention._edge is not None
        lazy, ctx.edge, ctx.places = attention._held, attention._edge, places
        ctx.placeholder = lazy.with_node(_Placeholder(lazy.node.shape, lazy.node.dtype, lazy.node.device, ctx.edge[0]))
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (function, output), places = ctx.edge, ctx.places
        if not (places and will_execute(function)):
            if any(grad is not None for grad in grads):
                raise _refusal(function)
            return None, None, *grads

        placeholder = ctx.placeholder.with_node(copy.copy(ctx.placeholder.node))  # each pass has its own

        def is_ours(grad: Tensor | None) -> bool:
            return isinstance(grad, tensor.AttentionMap) and tensor.unwrap(grad).node is placeholder.node

        def take_back(returned: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Any:
            hook.remove()
            if not is_ours(given[output]):  # an exception ended the pass that this was for
                return None
            arrived = next((place for place in places if is_ours(returned[place])), None)
            if arrived is None:
                raise _refusal(function)
            return tuple(None if place == arrived else grad for place, grad in enumerate(returned))

        hook = function.register_hook(take_back)  # only now, so that it runs after any hook of the user's
        return tensor.shell_of(placeholder), None, *grads


def is_filled_in(grad: Any) -> bool:
    """Whether `grad` is the zeros that torch makes for a function's output that the loss does not read."""
    if type(grad) is not Tensor or grad.any():
        return False
    if grad.nbytes > limits.QUIET_BYTES:
        warn(
            f"torch made {limits.format_bytes(grad.nbytes)} of zeros as the gradient of an attention map that a custom "
            "autograd.Function returned. Call ctx.set_materialize_grads(False) in its forward."
        )
    return True
