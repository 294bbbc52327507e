"""The attention function that Transformers calls in each layer: read the inputs, edit, attend, hand out the map."""

from __future__ import annotations

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn

from .. import backends, transforms
from ..attention.autograd import Attended, attend
from ..attention.inputs import in_one_dtype
from ..attention.keys.rooms import Room, room_behind
from ..attention.planned import CheckedCall
from ..attention.results import Destination, hand_out
from ..errors import warn_once
from ..modules.entries import run_watched
from ..modules.hosts import Outcome
from ..modules.weights import attend_patched
from .calls import for_each_sequence, read_call
from .compat import Function
from .edits.layer_edits import edits_of
from .layer_state import active_listeners, show_to_listeners, state_of
from .masks.compact import CompactMask
from .model_files import replaced_eager
from .origins import origin_of_call
from .readers import may_be_read
from .steps import RepeatedStep, signature_of
from .watched import WAYS_OUT, WatchedLayer, Watching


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
    edits = edits_of(module, (len(k), *q.shape[1:3], k.shape[2]), q.device, attention_mask) if layer.edits else None
    may_plan = not (is_recorded or dropout or is_compiling or layer.patches)
    call = read_call(module, factors, attention_mask, scaling, keywords, edits, may_plan, is_wanted, room is not None)
    if call is None:
        arguments = {"dropout": dropout, "scaling": scaling, **keywords}
        return _by_replaced_eager(module, query, key, value, attention_mask, arguments)

    weights: Tensor | None = None
    if layer.patches:
        out, weights = _patched(module, attention_mask, call, factors, dropout, query.dtype)
    elif call.plan is not None:  # with no gradient, graph or listener, all that `hand_out` would do is call the keeper
        out, totals = call.plan.forward(q, k, v)
        if room and signature and q is query:
            carrier.step = RepeatedStep(signature, call, q.dtype)
        if call.keeper is not None and not (layer.muted_in and layer.is_muted_here()):
            origin = origin_of_call(module, layer, attention_mask, call.shape)
            holding = call.keeper(room or layer.keys, q, k, totals)
            weights = holding.as_map(totals, call.shape, query.dtype, q.device, origin)
    else:
        attended = _attend(call, for_each_sequence(q, k), k, v, dropout, is_recorded)
        if (is_wanted or is_recorded) and not transforms.rules_out_lazy_maps():
            out, weights = _with_lazy_map(module, attention_mask, room, attended, query.dtype, is_wanted, is_compiling)
        else:
            out = attended.out.transpose(1, 2).contiguous()
            if is_wanted or is_recorded:  # a transform or an export must see the map being made
                weights = transforms.map_by_torch(attended.logits, attended.normalizer, query.dtype)
                if is_recorded:
                    show_to_listeners(module, weights, v)
        if call.output_sinks is not None:
            out = out * torch.sigmoid(attended.normalizer.lse - call.output_sinks).to(out.dtype).transpose(1, 2)

    if is_cast and not torch.is_autocast_enabled("cpu" if v.is_meta else v.device.type):
        out = out.to(value.dtype)
    return out, weights


@torch.compiler.disable
def _by_replaced_eager(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, keywords: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """Calls the function that the user has put in the place of `eager_attention_forward`, and watches it."""
    cause = f"{type(module).__name__}'s eager_attention_forward has been replaced"
    # A sparse layer gives eager a mask, and anything else its indices.
    if keywords.get("indices") is not None or keywords.get("block_indices") is not None:
        raise ValueError(
            f"{cause}, and flash_scores cannot run the replacement in a sparse layer. Put the original back, or use "
            'attn_implementation="eager".'
        )
    if keywords["scaling"] is None:  # the layer gave none, so the function's own default holds
        del keywords["scaling"]
    function, host = cast(Function, replaced_eager(type(module))), _Replacement(mask=mask)
    if transforms.rules_out_lazy_maps() and not host.layer(module).is_observed:
        return function(module, q, k, v, mask, **keywords)
    return run_watched(module, host, function, (module, q, k, v, mask), keywords)


class _Replacement(Watching):
    """The `Host` of one call of a replaced `eager_attention_forward`."""

    def sees_for_itself(self, module: nn.Module) -> bool:
        return False

    def report(self, module: nn.Module, outcome: Outcome) -> None:
        if outcome == "nothing" and self.layer(module).is_observed:
            raise ValueError(
                f"{type(module).__name__}'s eager_attention_forward has been replaced by a function in which no "
                f"attention was seen, so the layer cannot be recorded, edited or patched. {WAYS_OUT}"
            )
        if outcome == "nothing":
            warn_once(f"No attention was seen in the function that replaces eager_attention_forward. {WAYS_OUT}")


@torch.compiler.disable(reason="hf_attn_scores.patch needs a break in the graph. Compile without fullgraph=True.")
def _patched(
    module: nn.Module,
    mask: Tensor | None,
    call: CheckedCall,
    factors: tuple[Tensor, ...],
    dropout: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Returns the output [B,Q,H,Dv] and the map of a layer whose weights a user's function changes."""
    if transforms.rules_out_lazy_maps():
        raise NotImplementedError("`patch` does not work under torch.func, export or tracing. Use backward().")
    q, k, v = factors
    logits = call.form.of(for_each_sequence(q, k), k)
    out, weights = attend_patched(WatchedLayer(module, mask), logits, v, call.sinks, dropout, dtype)
    if call.output_sinks is not None:
        lse = attend(logits, v[..., :1], None, 0.0, None).normalizer.lse
        out = out * torch.sigmoid(lse - call.output_sinks).to(out.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _attend(call: CheckedCall, q: Tensor, k: Tensor, v: Tensor, dropout: float, is_recorded: bool) -> Attended:
    """Runs a call that has no plan, differentiably."""
    logits = call.form.of(q, k)
    # A vendor's kernel gives no moments, so there a readout that needs them makes its own pass.
    with_moments = is_recorded and (
        torch.compiler.is_compiling() or bool(dropout) or backends.vendor_for(logits, v.shape[3]) is None
    )
    return attend(logits, v, call.sinks, dropout, None, with_moments)


@torch.compiler.disable
def _with_lazy_map(
    module: nn.Module,
    mask: Tensor | None,
    room: Room | None,
    attended: Attended,
    dtype: torch.dtype,
    is_wanted: bool,
    is_from_graph: bool,
) -> tuple[Tensor, Tensor | None]:
    """Shows the lazy map to the layer's listeners. Returns the output [B,Q,H,Dv], and the map if it is wanted."""
    layer = state_of(module)  # a graph may have been given a stand-in
    out, weights, is_wanted = attended.out, None, is_wanted and not layer.is_muted_here()
    if is_wanted or active_listeners(module):
        origin = origin_of_call(module, layer, mask, attended.logits.shape)
        show = functools.partial(show_to_listeners, module, values=attended.v) if layer.listeners else lambda _: None
        destination = Destination(room or layer.keys, origin, show, is_wanted)
        out, weights = hand_out(attended, dtype, is_from_graph, destination)
    return out.transpose(1, 2).contiguous(), weights
