"""Gradients with respect to a layer's map. The output never used the map, but its gradient is known: ``dO v^T``,
times what dropout did to each cell.

So the output passes through a `_Tap`, whose backward pass hands the map that product as a lazy map. `_MapHistory`
then drops it, since the kernel's backward pass has already carried it to the queries and keys.
"""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..lasting_copies import compact_copy
from ..spec import Dropout
from ..torch_compat import DisableTorchFunctionSubclass, is_keeping_graph, version_of
from ..transforms import refuse_second_derivatives, refuse_transformed_gradients
from .custom_functions import is_filled_in
from .expression import nodes
from .expression.cells import COLUMNS, PLANES, Cells, simplify
from .expression.factors import Factors
from .expression.kernel_gradients import WholeRows
from .reading.lazy import Lazy
from .reading.products import Product
from .tensor import LOST_GRADIENT, AttentionMap, account_for_history, as_held, shell_of, up_to_date

LOSS_ON_THE_MAP = (
    "The gradient with respect to an attention map was asked for, but the loss reads that same map, or the model "
    "changes it or uses it twice. flash_scores gives only the part that comes straight through one product with the "
    'values. Read a.detach() in the loss, or ask in a backward pass of its own, or use attn_implementation="eager".'
)
_CHANGED_BY_A_HOOK = (
    "A hook changed the gradient of an attention map, which flash_scores cannot pass on to the model. Keep the "
    'gradient and return None, or use attn_implementation="eager".'
)
MAP_OUTPUT, LSE_OUTPUT = range(2)  # of `_MapHistory`


class GradientChannel:
    """Carries the values `v` from a layer's forward pass to the making of its map's gradient, if anyone asks."""

    def __init__(self, attention: AttentionMap) -> None:
        lazy = as_held(attention)
        self._origin, self._shape, self._axes = lazy.node.origin, lazy.shape, lazy.axes
        self._map, self._dtype = weakref.ref(attention), attention.dtype
        self._v: Tensor | None = None
        self.hooks: dict[int, Any] = {}  # the map's backward hooks, which outlive the map
        self.requests = 0
        self.delivered: nodes.Node | None = None
        weakref.finalize(attention, self._release_unless_hooked)

    def tap(self, out: Tensor, attention: AttentionMap, v: Tensor, dropout: Dropout | None) -> Tensor:
        """Returns `out` [B,H,Q,Dv], as if it had been computed from this channel's map, dropout and `v`."""
        self._v, self._v_version, self._dropout = v.detach(), None if v.is_inference() else version_of(v), dropout
        with DisableTorchFunctionSubclass():
            return _Tap.apply(out, attention, self)

    def _release_unless_hooked(self) -> None:
        if not (self.hooks or self.requests):
            self._v = None

    @property
    def is_asked_for(self) -> bool:
        attention = self._map()
        return bool(self.hooks or self.requests or (attention is not None and attention.retains_grad))

    def gradient(self, grad_out: Tensor | None) -> AttentionMap | None:
        """The map's gradient as a lazy map that owns its tensors, or None if nobody asked for it."""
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
        self.delivered = nodes.cast(dropped_out(product, self._dropout) if self._dropout else product, self._dtype)
        if (origin := self._origin) is not None:
            self.delivered.origin = lambda: origin()._replace(is_shares=False)
        return shell_of(Lazy(self.delivered, self._shape, self._axes))


def _times_values(grad_out: Tensor, v: Tensor) -> nodes.Node:
    rows, values = (compact_copy(each).flatten(0, 1) for each in (grad_out, v))
    left, right = (nodes.Dense(each, (len(each), each.shape[1], each.shape[2])) for each in (rows, values))
    kv_head_of_plane = simplify(np.arange(len(rows)) // max(1, grad_out.shape[1] // v.shape[1]))
    return Product([left, nodes.view(right, Cells.all(right.shape).along(PLANES, kv_head_of_plane)).transposed()])


def dropped_out(node: nodes.Node, dropout: Dropout) -> nodes.Node:
    """`node` with the very cells dropped that a kernel drops."""
    keys = torch.arange(node.shape[COLUMNS], device=node.device).view(1, 1, -1)
    operands = [nodes.Dense(each, node.shape) for each in (*dropout.seeds.flatten(0, 1).split(1, -1), keys)]
    arguments = (*map(nodes.Child, range(4)), dropout.probability)
    return nodes.Elementwise([node, *operands], "dropped_out", arguments, {}, node.dtype)


class _MapHistory(torch.autograd.Function):
    """The history of a layer's map. Whatever is read from the map depends on the logsumexp that this returns."""

    @staticmethod
    def forward(
        ctx: Any, attention: AttentionMap, lse: Tensor, channel: GradientChannel
    ) -> tuple[AttentionMap, Tensor]:
        ctx.channel = channel
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(attention)
        return attention, lse.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[None, Tensor | None, None]:
        channel = ctx.channel
        delivered, channel.delivered = channel.delivered, None
        if grad_lse is not None and channel.is_asked_for:
            raise RuntimeError(LOSS_ON_THE_MAP)
        if delivered is None and is_filled_in(grad):
            grad = None
        if (up_to_date(grad).node if isinstance(grad, AttentionMap) else grad) is not delivered:
            raise RuntimeError(_CHANGED_BY_A_HOOK if channel.hooks else LOST_GRADIENT)
        return None, grad_lse, None


class _Tap(torch.autograd.Function):
    """Passes a layer's output on unchanged, as if it had been computed from the map."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, attention: AttentionMap, channel: GradientChannel) -> Tensor:
        ctx.channel = channel
        ctx.set_materialize_grads(False)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None) -> tuple[Tensor | None, AttentionMap | None, None]:
        return grad_out, ctx.channel.gradient(grad_out), None


def through_map(
    out: Tensor, attention: AttentionMap, v: Tensor, sinks: Tensor | None, dropout: Dropout | None
) -> Tensor:
    """Returns `out` [B,H,Q,Dv], with a history that includes the new map that stands for its weights."""
    factors = as_held(attention).node
    assert isinstance(factors, Factors)
    # A copy, since a sharded model frees its parameters after each layer.
    factors.whole_rows = WholeRows(sinks.clone() if sinks is not None and sinks.requires_grad else None)
    channel, lse = open_channel(attention, factors.normalizer.lse)
    factors.normalizer = factors.normalizer._replace(lse=lse)
    return channel.tap(out, attention, v, dropout)


def open_channel(attention: AttentionMap, source: Tensor) -> tuple[GradientChannel, Tensor]:
    """Lets a map's gradient be asked for. Whatever is read from the map must depend on the returned `source`."""
    channel = GradientChannel(attention)
    with DisableTorchFunctionSubclass():
        _, source = _MapHistory.apply(attention, source, channel)
        account_for_history(attention)
    return channel, source
