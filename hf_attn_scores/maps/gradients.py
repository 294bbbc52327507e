"""Gradients with respect to a layer's map. The output never used the map, but its gradient is known: ``dO v^T``,
times what dropout did to each cell.

So the output passes through a `_Tap`, whose backward pass hands the map that product as a lazy map. The map's `_Source`
then drops it, since the kernel's backward pass has already carried it to the queries and keys.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..lasting_copies import compact_copy
from ..spec import Dropout
from ..torch_compat import DisableTorchFunctionSubclass, backward_hooks_of, is_keeping_graph, version_of
from ..transforms import refuse_second_derivatives, refuse_transformed_gradients
from .custom_functions import is_filled_in
from .expression import nodes
from .expression.cells import COLUMNS, PLANES, Cells, simplify
from .expression.factors import Factors
from .expression.kernel_gradients import WholeRows
from .reading.lazy import Lazy
from .reading.products import Product
from .tensor import LOST_GRADIENT, AttentionMap, shell_of, up_to_date

NOT_A_LAYERS_MAP = (
    "Gradients exist only with respect to a map just as its layer returned it, from a forward pass that tracked "
    "gradients. Ask for that map's gradient, and slice or reduce it afterwards. For the gradients of your own "
    "calculation, start it from a.dense(). To checkpoint a function of a map, set use_reentrant=False."
)
_LOSS_ON_THE_MAP = (
    "The gradient with respect to an attention map was asked for, but the loss reads that same map, and flash_scores "
    "gives only the part that comes through the model's output. Read a.detach() in the loss, or ask in a backward pass "
    'of its own, or use attn_implementation="eager".'
)
_CHANGED_BY_A_HOOK = (
    "A hook changed the gradient of an attention map, which flash_scores cannot pass on to the model. Keep the "
    'gradient and return None, or use attn_implementation="eager".'
)
_SOURCE_OF_MAP, _SOURCE_OF_LSE = range(2)


class _Link:
    """What a layer's map and its output share, until the backward pass."""

    def __init__(self, attention: AttentionMap, v: Tensor, dropout: Dropout | None) -> None:
        self._dropout, self._origin = dropout, attention._held.node.origin
        self._map, self._dtype = weakref.ref(attention), attention.dtype
        self._v: Tensor | None = v.detach()
        self._v_version = None if v.is_inference() else version_of(v)
        self.hooks: dict[int, Any] = {}  # the map's own, which outlive it
        self.requests = 0
        self.delivered: nodes.Node | None = None
        weakref.finalize(attention, self._release_unless_hooked)

    def _release_unless_hooked(self) -> None:
        if not self.hooks:
            self._v = None

    @property
    def is_asked_for(self) -> bool:
        attention = self._map()
        return bool(self.hooks or self.requests or (attention is not None and attention.retains_grad))

    def gradient(self, grad_out: Tensor | None) -> AttentionMap | None:
        """The map's gradient if anyone waits for it, with tensors of its own."""
        v = self._v
        if not is_keeping_graph():
            self._v = None
        if grad_out is None or v is None or not self.is_asked_for:
            return None
        refuse_transformed_gradients(grad_out)
        refuse_second_derivatives()
        if self._v_version is not None and version_of(v) != self._v_version:
            raise RuntimeError("The values of this attention map were changed in place after the forward pass.")
        product = _times_values(grad_out, v)
        self.delivered = nodes.cast(_dropped_out(product, self._dropout) if self._dropout else product, self._dtype)
        if (origin := self._origin) is not None:
            self.delivered.origin = lambda: origin()._replace(is_shares=False)
        return shell_of(Lazy.of_planes(self.delivered, grad_out.shape[:2]))


def _times_values(grad_out: Tensor, v: Tensor) -> nodes.Node:
    rows, values = (compact_copy(each).flatten(0, 1) for each in (grad_out, v))
    left, right = (nodes.Dense(each, (len(each), each.shape[1], each.shape[2])) for each in (rows, values))
    kv_head_of_plane = simplify(np.arange(len(rows)) // max(1, grad_out.shape[1] // v.shape[1]))
    return Product([left, nodes.view(right, Cells.all(right.shape).along(PLANES, kv_head_of_plane)).transposed()])


def _dropped_out(gradient: nodes.Node, dropout: Dropout) -> nodes.Node:
    keys = torch.arange(gradient.shape[COLUMNS], device=gradient.device).view(1, 1, -1)
    operands = [nodes.Dense(each, gradient.shape) for each in (*dropout.seeds.flatten(0, 1).split(1, -1), keys)]
    arguments = (*map(nodes.Child, range(4)), dropout.probability)
    return nodes.Elementwise([gradient, *operands], "dropped_out", arguments, {}, gradient.dtype)


class _Source(torch.autograd.Function):
    """The history of a layer's map. Whatever is read from the map depends on the logsumexp that this returns."""

    @staticmethod
    def forward(ctx: Any, attention: AttentionMap, lse: Tensor, link: _Link) -> tuple[AttentionMap, Tensor]:
        ctx.link = link
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(attention)
        return attention, lse.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[None, Tensor | None, None]:
        link = ctx.link
        delivered, link.delivered = link.delivered, None
        if grad_lse is not None and link.is_asked_for:
            raise RuntimeError(_LOSS_ON_THE_MAP)
        if delivered is None and is_filled_in(grad):
            grad = None
        if (up_to_date(grad).node if isinstance(grad, AttentionMap) else grad) is not delivered:
            raise RuntimeError(_CHANGED_BY_A_HOOK if link.hooks else LOST_GRADIENT)
        return None, grad_lse, None


class _Tap(torch.autograd.Function):
    """Passes a layer's output on unchanged, as if it had been computed from the map."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, attention: AttentionMap, link: _Link) -> Tensor:
        ctx.link = link
        ctx.set_materialize_grads(False)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None) -> tuple[Tensor | None, AttentionMap | None, None]:
        return grad_out, ctx.link.gradient(grad_out), None


def through_map(
    out: Tensor, attention: AttentionMap, v: Tensor, sinks: Tensor | None, dropout: Dropout | None
) -> Tensor:
    """Returns `out` [B,H,Q,Dv], with a history that includes the new map that stands for its weights."""
    factors, link = attention._held.node, _Link(attention, v, dropout)
    assert isinstance(factors, Factors)
    # A copy, since a sharded model frees its parameters after each layer.
    factors.whole_rows = WholeRows(sinks.clone() if sinks is not None and sinks.requires_grad else None)
    with DisableTorchFunctionSubclass():
        _, lse = _Source.apply(attention, factors.normalizer.lse, link)
        attention._edge = attention.grad_fn, _SOURCE_OF_MAP
        factors.normalizer = factors.normalizer._replace(lse=lse)
        return _Tap.apply(out, attention, link)


def _source_of(attention: AttentionMap) -> Any:
    source = attention.grad_fn
    if not isinstance(getattr(source, "link", None), _Link):
        raise RuntimeError(NOT_A_LAYERS_MAP)
    return source


def ask(function: Callable[..., Any], attention: AttentionMap, *args: Any, **kwargs: Any) -> Any:
    """Runs `retain_grad` or `register_hook`."""
    link = _source_of(attention).link
    with DisableTorchFunctionSubclass():
        result = function(attention, *args, **kwargs)
        if (hooks := backward_hooks_of(attention)) is not None:
            link.hooks = hooks
    return result


def _edge_of(tensor: Any) -> Any:
    # With maps among them, torch would call us again. To switch that off would hold for the whole backward pass.
    return GradientEdge(_source_of(tensor), _SOURCE_OF_MAP) if isinstance(tensor, AttentionMap) else tensor


def backward(function: Callable[..., None], outputs: Any, inputs: Any, **options: Any) -> None:
    """Runs a backward pass whose `inputs` include maps."""
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    for each in inputs:
        if isinstance(each, AttentionMap):
            each.retain_grad()
    function(outputs, inputs=list(map(_edge_of, inputs)), **options)


def grad(outputs: Any, inputs: Sequence[Any], *, allow_unused: bool, materialize_grads: bool, **options: Any) -> Any:
    """Runs `torch.autograd.grad` with maps among its `inputs`."""
    sources = [_source_of(each) for each in inputs if isinstance(each, AttentionMap)]
    edges = [*map(_edge_of, inputs), *(GradientEdge(source, _SOURCE_OF_LSE) for source in sources)]
    with _requested([source.link for source in sources]):
        results = torch.autograd.grad(outputs, edges, allow_unused=True, **options)
    gradients, through_readouts = results[: len(inputs)], results[len(inputs) :]
    if any(each is not None for each in through_readouts):
        raise RuntimeError(_LOSS_ON_THE_MAP)
    if materialize_grads:
        return tuple(torch.zeros_like(of) if each is None else each for each, of in zip(gradients, inputs))
    if not allow_unused and (unused := [place for place, each in enumerate(gradients) if each is None]):
        raise RuntimeError(f"The outputs do not depend on the inputs at {unused}. Pass allow_unused=True to get None.")
    return gradients


@contextlib.contextmanager
def _requested(links: Sequence[_Link]) -> Iterator[None]:
    for link in links:
        link.requests += 1
    try:
        yield
    finally:
        for link in links:
            link.requests -= 1
            link.delivered = None
