"""The attention function that Transformers calls in each layer."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends, transforms
from ..attention import copied_out_of_graph, follow_autocast, map_of
from ..autograd import Attended, attend
from ..spec import Logits, check_factors
from . import recording
from .keeping import kept_factors
from .keywords import logits_of, sinks_of, weights_leave_out_sinks
from .readers import may_be_read
from .short_calls import plan_for

# Layers that return no map even though attentions were asked for.
MUTED: ContextVar[frozenset[nn.Module]] = ContextVar("muted", default=frozenset())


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
    is_recorded, is_wanted = recording.is_recorded(module), may_be_read(module, keywords)
    dropout = float(dropout) if dropout and getattr(module, "training", True) else 0.0
    is_compiling = torch.compiler.is_compiling()
    is_plain = not (is_recorded or dropout or is_compiling)
    if is_plain and (plan := plan_for(module, query, key, value, attention_mask, scaling, keywords)):
        return plan.attend(module, query, key, value, is_wanted and module not in MUTED.get())
    q, k, v = follow_autocast(query, key, value)
    if not q.dtype == k.dtype == v.dtype:  # such as RoPE in fp32 beside values in half precision
        common = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(common), k.to(common), v.to(common)
    check_factors(q, k, v)
    logits = logits_of(module, q, k, attention_mask, scaling, keywords)
    sinks = sinks_of(logits, keywords)
    sinks_come_after = sinks is not None and weights_leave_out_sinks(module)
    # A vendor's kernel gives no moments, so there a readout that needs them makes its own pass.
    with_moments = is_recorded and (is_compiling or bool(dropout) or backends.vendor_for(logits, v.shape[3]) is None)
    attended = attend(logits, v, None if sinks_come_after else sinks, dropout, None, with_moments)
    out = attended.out
    if sinks is not None and sinks_come_after:
        out = out * torch.sigmoid(attended.normalizer.lse - sinks).to(out.dtype)
    if not torch.is_autocast_enabled(q.device.type if q.device.type != "meta" else "cpu"):
        out = out.to(value.dtype)
    weights = None
    if (is_wanted or is_recorded) and transforms.rules_out_lazy_maps():
        weights = transforms.plain_map(logits, attended.normalizer, query.dtype)
        if is_recorded:
            recording.show(module, weights, logits, attended, query.dtype)
    elif is_wanted or is_recorded:
        weights = _hand_out(module, logits, attended, query.dtype, is_wanted, is_compiling)
    return out.transpose(1, 2).contiguous(), weights


@torch.compiler.disable
def _hand_out(
    module: nn.Module, logits: Logits, attended: Attended, dtype: torch.dtype, wanted: bool, is_from_graph: bool
) -> Tensor | None:
    if is_from_graph:
        logits, attended = copied_out_of_graph(logits, attended)
    weights = None
    if wanted and module not in MUTED.get():
        weights = map_of(kept_factors(module, logits, attended, dtype))
    if recording.is_recorded(module):
        recording.show(module, weights, logits, attended, dtype)
    return weights
