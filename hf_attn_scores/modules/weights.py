"""A layer's weights, from its softmax to the product with its values: edited, patched, differentiable and shown."""

from __future__ import annotations

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..attention.autograd import new_seeds
from ..attention.inputs import joined_edits
from ..attention.keys import keeper_for
from ..attention.softmax import Softmax
from ..attention.weighting import before_dropout, times_values
from ..backends.interface import RowTotals
from ..errors import warn_once
from ..lasting_copies import compact_copy, with_own_mask
from ..maps.expression import nodes, trees
from ..maps.expression.cells import COLUMNS, Cells
from ..maps.expression.nodes import Child, Dense, Elementwise, Node
from ..maps.gradients import GradientChannel, dropped_out, open_channel
from ..maps.reading.lazy import Lazy
from ..maps.reading.limits import format_bytes, is_small
from ..maps.tensor import AttentionMap, as_held, pass_through, unwrap, wrap
from ..spec import Dropout, Edits, Logits
from .hosts import Layer, Shape
from .plain import plain_values
from .scores import keys_before_sinks, logits_in


class Weights:
    """The result of one softmax, until it has met its values."""

    def __init__(self, layer: Layer, shape: Shape, node: Node, of_sinks: Node | None = None) -> None:
        self._of_sinks = of_sinks  # the columns that a model has put after its keys', and will drop
        self.layer, self.shape, self._softmax = layer, shape, node if isinstance(node, Softmax) else None
        node.origin = self._origin = layer.origin(shape)
        self._own = self._patched(node) if layer.is_patched else node  # what the output is computed from
        self.node = self._own  # what the model is given
        self._zero: Dense | None = None
        self._channels: list[tuple[GradientChannel, AttentionMap, bool]] = []  # each with whether it follows dropout
        self.is_shown = False

    @staticmethod
    def of_logits(layer: Layer, logits: Logits, sinks: Tensor | None, dtype: torch.dtype) -> Weights:
        """The weights of a fused call. They get copies of its tensors."""
        own = with_own_mask(logits).form.of(compact_copy(logits.q), compact_copy(logits.k))
        return Weights(layer, logits.shape, Softmax(own, None if sinks is None else sinks.clone(), dtype))

    @staticmethod
    def of_scores(layer: Layer, shape: Shape, scores: Node, dtype: torch.dtype) -> Weights:
        """The softmax along the rows of an expression: in the kernels if they can take it, or else streamed."""
        keys = keys_before_sinks(scores)
        edits, logits = layer.edits((*shape[:3], keys), scores.device), logits_in(scores, *shape[:2])
        edits = edits and edits._replace(bias=F.pad(edits.bias, (0, shape[3] - keys)))
        if logits is None and (is_small(shape) or not scores.has_product):
            logits = _stored_logits(plain_values(scores).expand(scores.shape).unflatten(0, shape[:2]))
        if logits is None:
            node = streamed(wrap(Lazy.of_planes(scores, shape[:2])), edits, dtype)
        else:
            node = Softmax(with_edits(logits, edits), None, dtype)
        if keys == shape[3]:
            return Weights(layer, shape, node)
        of_keys, of_sinks = (
            Cells.all(node.shape).along(COLUMNS, each) for each in (range(keys), range(keys, shape[3]))
        )
        return Weights(layer, (*shape[:3], keys), nodes.view(node, of_keys), nodes.view(node, of_sinks))

    def _patched(self, node: Node) -> Node:
        result = self.layer.patched(wrap(Lazy.of_planes(node, self.shape[:2])))
        lazy = unwrap(result) if isinstance(result, AttentionMap) else None
        if lazy is None or lazy.merged is not None or set(lazy.axes) != {2, 3}:
            lazy = Lazy.of_tensor(result if lazy is None else lazy.dense("patch"), (2, 3), copy=True)
        return nodes.cast(lazy.with_axes((2, 3)).node, node.dtype)

    def for_model(self, scores: Lazy) -> AttentionMap:
        """What the softmax of `scores` returns."""
        if self._of_sinks is None:
            return self.as_map(scores.shape, scores.axes)
        return wrap(scores.with_node(nodes.Concat([self.node, self._of_sinks], COLUMNS)))

    def as_map(self, shape: tuple[int, ...], axes: tuple[int, int]) -> AttentionMap:
        attention = wrap(Lazy(self.node, shape, axes))
        if attention.requires_grad and not self._channels and not isinstance(self._own, Softmax):
            # These reads pass through no logsumexp, so the node itself must depend on the channel.
            zero = nodes.zeros(self._own.shape, self._own)
            self._zero = zero = Dense(zero.tensors()[0] + self._own.gradient_source()[:0].sum(), zero.shape)
            self.node = Elementwise([self._own, zero], "torch.add", (Child(0), Child(1)), {}, self._own.dtype)
            self.node.origin = self._own.origin
            attention = wrap(Lazy(self.node, shape, axes))
        self.follow(attention)
        return attention

    def follow(self, attention: AttentionMap) -> None:
        """Lets the gradient of a map be asked for, if it is these weights in another shape or dtype, or dropped out."""
        lazy = as_held(attention)
        source, dropout = before_dropout(lazy.node)
        if (
            source is not self.node
            or lazy.merged
            or not attention.requires_grad
            or any(each is attention for _, each, _ in self._channels)
        ):
            return
        channel, zero = open_channel(attention, self._own.gradient_source()[:0].sum())
        self._channels.append((channel, attention, dropout is not None))
        if isinstance(self._own, Softmax):
            self._own.depend_on(zero)
        elif self._zero is not None:
            self._zero.values = self._zero.values + zero.to(self._zero.dtype)

    def follow_hooked(self, attention: AttentionMap) -> None:
        """Sends the gradient of one of these maps through the copy of it that torch has made for backward hooks."""
        for place, (channel, earlier, follows_dropout) in enumerate(self._channels):
            if pass_through(attention, earlier):
                channel.requests = 1
                self._channels[place] = channel, attention, follows_dropout
                return

    def is_part_of(self, root: Node) -> bool:
        is_alike = root.shape[0] == self.node.shape[0]
        return is_alike and any(node is self.node or node.origin is self._origin for node in trees.walk(root))

    def times(self, node: Node, v: Tensor, is_whole: bool = True) -> Tensor:
        """Multiplies `node`, which the model has made of these weights, by `v` [B,Hkv,K,Dv], and shows the weights.

        Unless `node` is made from all of them and from no others, they are shown as the softmax left them.
        """
        (source, dropout), heads = before_dropout(node), self.shape[1]
        is_listened_to = self.layer.is_listened_to and not self.is_shown
        shown, is_part = None, node.shape != self.node.shape
        if is_part and self.layer.wants_values:
            raise ValueError(
                "This model multiplies parts of its weights by different values, so `record` has no one tensor of them "
                "to hand over. Leave out values=True."
            )
        if is_listened_to and (source is self.node or is_part or not is_whole):
            shown = self.as_map(self.shape, (2, 3))
        elif is_listened_to:
            shown = wrap(Lazy.of_planes(source, self.shape[:2]))
        if source is not self.node:
            out = times_values(node, v, heads)
        else:
            own = self._own if dropout is None else dropped_out(self._own, dropout)
            out = times_values(own, v, heads, is_listened_to, is_read=False)
            for channel, attention, follows_dropout in self._channels if torch.is_grad_enabled() else ():
                out = channel.tap(out, attention, v, None if follows_dropout else dropout)
        self._share_keys()
        if shown is not None:
            self.layer.show(shown, v)
        self._channels, self.is_shown = [], True
        return out

    def attend(self, v: Tensor, dropout: float) -> tuple[Tensor, AttentionMap]:
        """Does the rest of a fused call. Returns the output [B,H,Q,Dv] and the weights."""
        attention = self.as_map(self.shape, (2, 3))
        return self.times(with_dropout(self.node, dropout) if dropout else self.node, v), attention

    def show(self, v: Tensor | None) -> None:
        """Shows the weights as the softmax left them, unless they have been shown."""
        if self.layer.is_listened_to and not self.is_shown:
            self.is_shown = True
            self.layer.show(self.as_map(self.shape, (2, 3)), v)

    def _share_keys(self) -> None:
        """Lets the maps of decoding steps hold one copy of their keys."""
        node = self._softmax
        if node is not None and node.has_run and not node.requires_grad and self.shape[2] < self.shape[3]:
            logits, totals = node.logits, RowTotals(node.normalizer, node.moments, node.backend)
            keeper_for(logits, False)(self.layer.keys, logits.q, logits.k, totals).give_to(node)


def attend_patched(
    layer: Layer, logits: Logits, v: Tensor, sinks: Tensor | None, dropout: float, dtype: torch.dtype
) -> tuple[Tensor, AttentionMap]:
    """Runs a fused call whose weights a user's function changes. Returns the output [B,H,Q,Dv] and those weights."""
    return Weights.of_logits(layer, logits, sinks, dtype).attend(v, dropout)


def with_dropout(node: Node, probability: float) -> Node:
    return dropped_out(node, Dropout(probability, new_seeds((1, *node.shape[:2]), node.device)))


def with_edits(logits: Logits, edits: Edits | None) -> Logits:
    both = logits.edits and edits and joined_edits([logits.edits, edits])
    return logits._replace(edits=both or logits.edits or edits)


def _stored_logits(scores: Tensor) -> Logits:
    """Dense scores [B,H,Q,K] in the form that a kernel takes: a bias on queries and keys that are zero."""
    if not is_small(scores.shape):
        warn_once(
            f"This model builds its attention scores N x N ({format_bytes(scores.nbytes)} in one layer), by a call "
            "that has no lazy form. Its maps are exact, and hold those scores."
        )
    batch, heads, queries, keys = scores.shape
    # A kernel takes the lowest numbers for hidden keys, even where a row has no others.
    bias = scores - scores.detach().amax(-1, keepdim=True).nan_to_num(neginf=0)
    return Logits(bias.new_zeros(batch, heads, queries, 1), bias.new_zeros(batch, 1, keys, 1), 1.0, bias=bias)


def streamed(scores: Tensor, edits: Edits | None, dtype: torch.dtype, may_hide_rows: bool = False) -> Node:
    """The softmax of lazy scores [B,H,Q,K], edited. Under an edit, or if `may_hide_rows`, a hidden row is zero."""
    if edits is None and not may_hide_rows:
        return unwrap(cast(AttentionMap, scores.softmax(-1, dtype))).node
    for rows, bias in zip(edits.rows.split(1, 3), edits.bias.split(1, 2)) if edits else ():
        scores = torch.where(rows, scores + bias, scores)
    is_empty = scores.detach().amax(-1, keepdim=True) <= (torch.finfo(dtype).min / 2 if edits else -torch.inf)
    return unwrap(cast(AttentionMap, scores.masked_fill(is_empty, 0).softmax(-1, dtype).masked_fill(is_empty, 0))).node
