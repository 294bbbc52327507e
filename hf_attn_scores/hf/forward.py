"""The attention function that Transformers calls in each layer: read the inputs, edit, attend, hand out the map."""

from __future__ import annotations

import threading
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import backends, transforms
from ..attention.autograd import attend
from ..attention.keys import keeper_for
from ..attention.keys.rooms import Room, room_behind
from ..attention.results import copied_out_of_graph, with_backend_named
from ..backends.interface import RowTotals
from ..errors import warn_once
from ..maps.gradients import through_map
from ..spec import Dropout
from . import listeners
from .calls import Call, for_each_sequence, in_one_dtype, read_call
from .compat import Function
from .edits.layer_edits import edits_of
from .layer_state import LayerState, state_of
from .masks.compact import CompactMask
from .model_files import replaced_eager
from .origins import origin_of_call
from .readers import may_be_read
from .steps import Step, signature_of


def flash_scores_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output [B,Q,H,Dv], and the map [B,H,Q,K] if anything may read it."""
    layer, is_compiling = state_of(module), torch.compiler.is_compiling()
    is_wanted = may_be_read(module, keywords)
    dropout = float(dropout) if dropout and getattr(module, "training", True) else 0.0
    room, carrier = None if is_compiling else room_behind(key, value), cast(CompactMask, attention_mask)
    signature = room and signature_of(module, layer, room, query, attention_mask, keywords, scaling, dropout, is_wanted)
    if room and signature and (step := carrier.step) is not None and step.signature == signature:
        return step.run(module, layer, room, query, carrier)

    is_recorded = len(layer.listeners) > 0 and (is_compiling or len(layer.listeners_here()) > 0)
    keys, values = (key, value) if room is None else room.tokens()  # to hand a kernel a room's loan would copy it
    q, k, v = factors = in_one_dtype(query, keys, values)
    is_cast, room = v is not values, room if k is keys and v is values else None
    edits = edits_of(module, q, k, attention_mask) if layer.edits else None
    may_plan = not (is_recorded or dropout or is_compiling)
    call = read_call(module, factors, attention_mask, scaling, keywords, edits, may_plan, is_wanted, room is not None)
    if call is None:
        arguments = {"dropout": dropout, "scaling": scaling, **keywords}
        return _by_replaced_eager(module, edits is not None, query, key, value, attention_mask, arguments)

    if call.plan is None:
        q, k, v = factors = for_each_sequence(q, k), k, v
        out, totals, dropped = _attend(call, q, k, v, dropout, is_recorded)
    else:
        (out, totals), dropped = call.plan.forward(q, k, v), None
        if room and signature and q is query:
            carrier.step = Step(signature, call, q.dtype)

    weights = None
    if (is_wanted or is_recorded) and call.plan is None and transforms.rules_out_lazy_maps():
        weights = transforms.map_by_torch(call.form.of(q, k), totals.normalizer, query.dtype)
        if is_recorded:
            listeners.show(module, weights)
    elif is_wanted or is_recorded:
        hand_out = _hand_out_past_dynamo if call.plan is None else _hand_out
        results = dropped, out, totals, query.dtype
        out, weights = hand_out(module, layer, room, call, factors, attention_mask, *results, is_wanted, is_compiling)

    if call.output_sinks is not None:
        out = out * torch.sigmoid(totals.normalizer.lse - call.output_sinks).to(out.dtype).transpose(1, 2)
    if is_cast and not torch.is_autocast_enabled("cpu" if v.is_meta else v.device.type):
        out = out.to(value.dtype)
    return out, weights


@torch.compiler.disable
def _by_replaced_eager(
    module: nn.Module, is_edited: bool, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """Calls the function that the user has put in the place of `eager_attention_forward`."""
    cause = f"{type(module).__name__}'s eager_attention_forward has been replaced"
    # A sparse layer gives eager a mask, and anything else its indices.
    is_sparse = keywords.get("indices") is not None or keywords.get("block_indices") is not None
    if is_edited or is_sparse or listeners.of(module):
        raise ValueError(
            f"{cause}, and flash_scores cannot run the replacement in a layer that is sparse, or is being edited, "
            'recorded or traced. Put the original back, or use attn_implementation="eager".'
        )
    warn_once(f"{cause}, so the replacement runs in place of flash_scores, in N x N memory.")
    mask = mask + 0 if isinstance(mask, CompactMask) else mask  # the plain tensor that eager is given
    if keywords["scaling"] is None:  # the layer gave none, so the function's own default holds
        del keywords["scaling"]
    return cast(Function, replaced_eager(type(module)))(module, q, k, v, mask, **keywords)


def _attend(
    call: Call, q: Tensor, k: Tensor, v: Tensor, dropout: float, is_recorded: bool
) -> tuple[Tensor, RowTotals, Dropout | None]:
    """What a plan's `forward` does, for any call, and differentiably."""
    logits = call.form.of(q, k)
    # A vendor's kernel gives no moments, so there a readout that needs them makes its own pass.
    with_moments = is_recorded and (
        torch.compiler.is_compiling() or bool(dropout) or backends.vendor_for(logits, v.shape[3]) is None
    )
    out, totals, dropped = attend(logits, v, call.sinks, dropout, None, with_moments)
    return out.transpose(1, 2).contiguous(), totals, dropped


def _hand_out(
    module: nn.Module,
    layer: LayerState,
    room: Room | None,
    call: Call,
    factors: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    dropped: Dropout | None,
    out: Tensor,
    totals: RowTotals,
    dtype: torch.dtype,
    is_wanted: bool,
    is_from_graph: bool,
) -> tuple[Tensor, Tensor | None]:
    """Shows the map to the layer's listeners. Returns the output, and the map, with tensors of its own, if wanted."""
    keeper, (q, k, v) = call.keeper, factors
    layer = state_of(module) if is_from_graph else layer  # a graph may have been given a stand-in
    is_wanted = is_wanted and not (layer.muted_in and threading.get_ident() in layer.muted_in)
    if not (is_wanted or listeners.of(module)):
        return out, None
    origin = origin_of_call(module, layer, mask, call.shape)
    if keeper is None:
        logits = call.form.of(q, k)
        logits, totals = copied_out_of_graph(logits, totals) if is_from_graph else (logits, totals)
        totals = with_backend_named(logits, totals)
        if not (is_wanted or totals.requires_grad):  # autograd may save any part of a map
            listeners.lend(module, room, logits, totals, dtype, origin)
            return out, None
        keeper = keeper_for(logits, totals.requires_grad, None, room is not None)
    weights = keeper(room or layer.keys, q, k, totals).as_map(totals, call.shape, dtype, q.device, origin)
    if totals.requires_grad:
        out = through_map(out.transpose(1, 2), weights, v, call.sinks, dropped).transpose(1, 2)
    if layer.listeners:
        listeners.show(module, weights)
    return out, weights if is_wanted else None


_hand_out_past_dynamo = torch.compiler.disable(_hand_out)  # which would cost a planned call a few percent
