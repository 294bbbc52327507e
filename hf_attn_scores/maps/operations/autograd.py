"""The calls of autograd that are given a map: asking for its gradient, and setting `requires_grad`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ...torch_compat import DisableTorchFunctionSubclass, backward_hooks_of, tree_leaves
from ..expression import trees
from ..gradients import LOSS_ON_THE_MAP, LSE_OUTPUT, MAP_OUTPUT, GradientChannel
from ..reading.lazy import NeedsDenseError
from ..tensor import AttentionMap, unwrap
from .rules import Function, intercepts

_NOT_A_LAYERS_MAP = (
    "Gradients exist only with respect to a map just as its layer returned it, from a forward pass that tracked "
    "gradients. Ask for that map's gradient, and slice or reduce it afterwards. For the gradients of your own "
    "calculation, start it from a.dense(). To checkpoint a function of a map, set use_reentrant=False."
)


def _grad_fn_of(attention: AttentionMap) -> Any:
    source = attention.grad_fn
    if not isinstance(getattr(source, "channel", None), GradientChannel):
        raise RuntimeError(_NOT_A_LAYERS_MAP)
    return source


@intercepts(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _set_requires_grad(function: Function, attention: AttentionMap, requires_grad: bool = True) -> Tensor:
    if requires_grad and not attention.requires_grad:
        raise RuntimeError(_NOT_A_LAYERS_MAP)
    return attention.detach_() if attention.requires_grad and not requires_grad else attention


def _only_awaits_backward(hook: Function) -> bool:
    """FSDP hooks each of a model's outputs to learn when the backward pass gets there. It ignores the gradient."""
    return (getattr(getattr(hook, "func", hook), "__module__", None) or "").startswith("torch.distributed.fsdp")


@intercepts(Tensor.retain_grad, Tensor.register_hook)
def _ask_for_gradient(function: Function, attention: AttentionMap, *args: Any, **kwargs: Any) -> Any:
    if function is Tensor.register_hook and _only_awaits_backward(args[0]):
        sources = [tensor for tensor in trees.tensors_of(unwrap(attention).node) if tensor.requires_grad]
        return [source.register_hook(args[0]) for source in sources][-1]
    channel = _grad_fn_of(attention).channel
    with DisableTorchFunctionSubclass():
        result = function(attention, *args, **kwargs)
        if (hooks := backward_hooks_of(attention)) is not None:
            channel.hooks = hooks
    return result


def _as_edge(tensor: Any) -> Any:
    # Given a map, torch would dispatch here again, and disabling that would last for the whole backward pass.
    return GradientEdge(_grad_fn_of(tensor), MAP_OUTPUT) if isinstance(tensor, AttentionMap) else tensor


def _maps_among(inputs: Any) -> list[AttentionMap]:
    if maps := [each for each in tree_leaves(inputs) if isinstance(each, AttentionMap)]:
        return maps
    raise NeedsDenseError  # a map is only among the outputs or their gradients


@intercepts(torch.autograd.backward, Tensor.backward)
def _backward(function: Function, outputs: Any, inputs: Any = None, **options: Any) -> None:
    for each in _maps_among(inputs):
        each.retain_grad()
    function(outputs, inputs=list(map(_as_edge, [inputs] if isinstance(inputs, Tensor) else inputs)), **options)


@intercepts(torch.autograd.grad)
def _grad(
    function: Function, outputs: Any, inputs: Any, *, allow_unused: bool, materialize_grads: bool, **options: Any
) -> tuple[Tensor | None, ...]:
    sources = list(map(_grad_fn_of, _maps_among(inputs)))
    edges = [*map(_as_edge, inputs), *(GradientEdge(source, LSE_OUTPUT) for source in sources)]
    with _requested([source.channel for source in sources]):
        results = torch.autograd.grad(outputs, edges, allow_unused=True, **options)
    gradients, through_readouts = results[: len(inputs)], results[len(inputs) :]
    if any(each is not None for each in through_readouts):
        raise RuntimeError(LOSS_ON_THE_MAP)
    if materialize_grads:
        return tuple(torch.zeros_like(of) if each is None else each for each, of in zip(gradients, inputs))
    if not allow_unused and (unused := [place for place, each in enumerate(gradients) if each is None]):
        raise RuntimeError(f"The outputs do not depend on the inputs at {unused}. Pass allow_unused=True to get None.")
    return gradients


@contextlib.contextmanager
def _requested(channels: Sequence[GradientChannel]) -> Iterator[None]:
    for channel in channels:
        channel.requests += 1
    try:
        yield
    finally:
        for channel in channels:
            channel.requests -= 1
            channel.delivered = None
