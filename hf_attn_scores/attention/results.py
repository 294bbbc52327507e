"""The one way from a forward pass to its lazy map, for `hf_attn_scores.attention` and for a layer of any model."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import backends
from ..backends.interface import RowTotals, has_few_rows
from ..maps.expression.origins import LateOrigin
from ..maps.gradients import through_map
from ..maps.tensor import AttentionMap, map_of
from ..spec import Logits, Normalizer, Rule
from .autograd import Attended
from .keys import KeyStore, keeper_for
from .keys.holding import Holding, factors_of
from .keys.rooms import Room


class Destination(NamedTuple):
    """Where a layer's map goes. Such a map has tensors of its own, so that it outlasts any change to the KV cache."""

    store: KeyStore
    origin: LateOrigin
    show: Callable[[Tensor], None]  # calls the layer's listeners
    is_returned: bool  # or else only the listeners see the map


def hand_out(
    attended: Attended, dtype: torch.dtype, is_from_graph: bool, destination: Destination | None = None
) -> tuple[Tensor, AttentionMap | None]:
    """Returns the output [B,H,Q,Dv], tied to the map for autograd, and the map. Call it outside any compiled graph.

    With no `destination`, the map borrows the call's tensors, and reading it after they have changed raises.
    """
    out, logits, v, sinks, dropout, normalizer, moments, backend = attended
    if not isinstance(backend, str):  # a traced operator returns only tensors, so its choice is repeated here
        backend = backends.choose_forward(logits, *backend).name
    totals = RowTotals(normalizer, moments, backend)
    if is_from_graph and not logits.q.is_cpu:
        logits, totals = _copied_out_of_graph(logits, totals)
    if destination is None:
        weights = map_of(factors_of(_checkable(logits, is_from_graph), totals, dtype).borrow())
    elif destination.is_returned or totals.requires_grad:  # autograd may save any part of a map
        holding = _holding(logits, totals, destination.store)
        weights = holding.as_map(totals, logits.shape, dtype, logits.q.device, destination.origin)
    else:
        _lend(logits, totals, dtype, destination)
        return out, None
    if totals.requires_grad:
        out = through_map(out, weights, v, sinks, dropout)
    if destination is not None:
        destination.show(weights)
    return out, weights if destination is None or destination.is_returned else None


def _holding(logits: Logits, totals: RowTotals, store: KeyStore) -> Holding:
    return keeper_for(logits, totals.requires_grad, None, isinstance(store, Room))(store, logits.q, logits.k, totals)


def _lend(logits: Logits, totals: RowTotals, dtype: torch.dtype, destination: Destination) -> None:
    """Shows the listeners a map of the layer's own tensors, which are copied only if a listener keeps the map."""
    # Detached here, since `map_of` would do so on a copy of the factors, which `survivor` could not follow.
    logits = logits.map_tensors(lambda tensor: tensor.detach() if tensor.requires_grad else tensor)
    factors = factors_of(logits, totals, dtype)
    factors.origin = destination.origin
    survivor, weights = weakref.ref(factors), map_of(factors)
    try:
        destination.show(weights)
    finally:
        del factors, weights
        if (kept := survivor()) is not None:
            _holding(logits, totals, destination.store).give_to(kept)


def _checkable(logits: Logits, is_from_graph: bool) -> Logits:
    """Copies each tensor whose changes no version counter records: in inference mode, or under a CUDA graph."""
    return logits.map_tensors(lambda t: t.clone() if t.is_inference() or (is_from_graph and not t.is_cpu) else t)


def _copied_out_of_graph(logits: Logits, totals: RowTotals) -> tuple[Logits, RowTotals]:
    """Copies what a map keeps for each row. Compiled code may run as a CUDA graph, whose next run overwrites it."""
    mask = (logits.without_rule() if has_few_rows(logits) else logits).mask
    start, end, moments = (None if t is None else t.clone() for t in (mask.start, mask.end, totals.moments))
    rule = mask.rule and Rule(mask.rule.function, *(positions.clone() for positions in mask.rule.positions))
    normalizer = Normalizer(*(part.clone() for part in totals.normalizer))
    logits = logits._replace(mask=mask._replace(start=start, end=end, rule=rule))
    return logits, totals._replace(normalizer=normalizer, moments=moments)
