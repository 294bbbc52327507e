"""Keeps a map's history when it passes through a custom autograd.Function, such as DeepSpeed's, DDP's or a hook's.

A loss on a map reaches the queries and keys directly, so the map's own N x N gradient never exists. The function's
backward is given a placeholder for it. If that goes on unchanged to the input that the map came from, the direct
route was right. Otherwise the backward pass raises.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..errors import warn
from ..torch_compat import BackwardHookNode, DisableTorchFunctionSubclass, is_forward_grad_enabled, will_execute
from .expression import nodes, patches, trees
from .expression.cells import Cells
from .expression.factors import Factors
from .expression.nodes import Node
from .reading import limits
from .reading.lazy import Lazy

Edge = tuple[Any, int]  # a grad_fn, and which of its outputs a tensor is


class Input(NamedTuple):
    """A map as it was when a function was given it, with the history that the function's forward cannot see."""

    edge: Edge | None
    lazy: Lazy
    base: Node  # all that the map shares with its views
    writes: int  # how many writes `lazy` and `base` include


class Output(NamedTuple):
    """A map that a function returned, and the two conversions with which a placeholder for its gradient is handled."""

    attention: Tensor
    edge: Edge
    lazy: Lazy
    as_map: Callable[[Lazy], Tensor]
    node_of: Callable[[Any], Node | None]


def is_inside_forward() -> bool:
    """Whether a custom function's forward is running. Unlike no_grad, it turns forward mode off too."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def with_history(output: Output, given: Input | None, as_it_is: Input) -> Input:
    """The nodes for a function's output, which depend on that function and on the input that it passed on.

    `given` is that input, if there is one. Otherwise the output keeps the values `as_it_is`, and refuses gradients.
    """
    function = output.edge[0]
    if isinstance(function, BackwardHookNode):  # or a map that the loss does not read would get N x N zeros
        function.set_materialize_grads(False)
    slots = [slot for slot, edge in enumerate(function.next_functions) if given and edge == given.edge]
    if given and slots and given.lazy.node.requires_grad:
        node, base = _through_function(output, slots, given.lazy.node, given.base)
    else:
        given = as_it_is
        node, base = (_without_gradient(output, each) for each in (given.lazy.node, given.base))
    return given._replace(lazy=given.lazy.with_node(node), base=base)


def _through_function(output: Output, slots: Sequence[int], *roots: Node) -> list[Node]:
    tensors = {id(each): each for root in roots for each in trees.tensors_of(root) if each.requires_grad}
    aliases = dict(zip(tensors, _crossing(output, slots, *tensors.values())))
    rebuilt = [trees.map_tensors(root, lambda each: aliases.get(id(each), each)) for root in roots]
    for old, new in zip(trees.walk(roots[0]), trees.walk(rebuilt[0])):
        if isinstance(old, Factors) and isinstance(new, Factors) and old.whole_rows is not None:
            new.whole_rows = old.whole_rows if old.whole_rows.learned_sinks is None else None
    return rebuilt


def _without_gradient(output: Output, node: Node) -> Node:
    """The same values, with a history that raises if a gradient comes."""
    node = trees.detached(node)
    if isinstance(node, Factors):  # which stay factors, for the readouts that need logits
        lse = node.normalizer.lse
        (alias,) = _crossing(output, (), lse)
        return trees.map_tensors(node, lambda each: alias if each is lse else each)
    (alias,) = _crossing(output, (), torch.zeros(1, 1, 1, dtype=node.dtype, device=node.device))
    return patches.with_values_of(nodes.Dense(alias, node.shape), node)


def _crossing(output: Output, slots: Sequence[int], *tensors: Tensor) -> tuple[Tensor, ...]:
    with DisableTorchFunctionSubclass():
        return _Crossing.apply(output.attention, output, slots, *tensors)


def _refusal(function: Any) -> RuntimeError:
    return RuntimeError(
        f"The loss reads an attention map that came out of {function.name()}. A map keeps its gradient only through "
        "a function or hook that passes on both the map and its gradient, unread and unchanged. Give it a.dense(), or "
        "what you read from the map (a[:, :, -1], entropy). With gradient checkpointing, set use_reentrant=False."
    )


class Placeholder(Node):
    """Stands for a map's gradient, and has no values."""

    def __init__(self, shape: nodes.Shape, dtype: torch.dtype, device: torch.device, function: Any) -> None:
        super().__init__(shape, dtype, device, False)
        self._function = function

    def recipe(self, cells: Cells) -> NoReturn:
        raise _refusal(self._function)


class _Crossing(torch.autograd.Function):
    """Passes gradients on to a map's tensors, and has the function that returned the map run on a placeholder.

    `slots` number the function's inputs that the map came from. With none, a gradient has no way on.
    """

    @staticmethod
    def forward(ctx: Any, attention: Tensor, output: Output, slots: Sequence[int], *tensors: Tensor) -> Any:
        node, ctx.edge, ctx.slots = output.lazy.node, output.edge, slots
        ctx.as_map, ctx.node_of = output.as_map, output.node_of  # not `output`, whose map would refer to itself
        ctx.placeholder = output.lazy.with_node(Placeholder(node.shape, node.dtype, node.device, output.edge[0]))
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (function, number), slots, node_of = ctx.edge, ctx.slots, ctx.node_of
        if not (slots and will_execute(function)):
            if any(grad is not None for grad in grads):
                raise _refusal(function)
            return None, None, None, *grads

        placeholder = copy.copy(ctx.placeholder.node)  # each pass has its own

        def take_back(returned: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> Any:
            hook.remove()
            if node_of(given[number]) is not placeholder:  # an exception ended the pass that this was for
                return None
            arrived = next((slot for slot in slots if node_of(returned[slot]) is placeholder), None)
            if arrived is None:
                raise _refusal(function)
            return tuple(None if slot == arrived else grad for slot, grad in enumerate(returned))

        hook = function.register_hook(take_back)  # only now, so that it runs after any hook of the user's
        return ctx.as_map(ctx.placeholder.with_node(placeholder)), None, None, *grads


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
