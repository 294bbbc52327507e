"""Short calls that repeat, such as decoding steps. Checking one costs as much as running it, so that is done once."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import transforms
from ..backends import plans
from ..maps.reading.lazy import Lazy
from ..maps.tensor import AttentionMap, deferred
from ..small_caches import remember
from ..spec import LogitForm, Logits, form_of, shape_of
from ..torch_compat import is_transforming, version_of
from .keys import Keeper, keeper_for
from .keys.holding import LateCall, factors_of

_CPU = torch.device("cpu")


class CheckedCall(NamedTuple):
    """All of a call but its queries, keys and values. With a plan, it serves any that are laid out as its own were."""

    form: LogitForm
    shape: tuple[int, int, int, int]  # of the map
    sinks: Tensor | None = None
    output_sinks: Tensor | None = None  # sinks that shrink the output but not the weights
    plan: plans.Plan | None = None
    keeper: Keeper | None = None  # if the call has a plan and its maps need tensors of their own


calls: dict[Hashable, CheckedCall] = {}  # each has a plan


def plan_call(
    key: Hashable, logits: Logits, v: Tensor, with_keeper: bool = False, is_in_room: bool = False
) -> CheckedCall | None:
    """Plans a call and stores it in `calls`, unless it is large or unusual."""
    if (plan := plans.plan_for(logits, v)) is None:
        return None
    keeper = keeper_for(logits, False, plan, is_in_room) if with_keeper else None
    return remember(calls, key, CheckedCall(form_of(logits), shape_of(logits), None, None, plan, keeper))


def key_if_repeatable(q: Tensor, k: Tensor, v: Tensor, *options: Hashable) -> Hashable | None:
    """The key in `calls` for a call of `hf_attn_scores.attention`, if that is on the CPU and needs no gradient."""
    if transforms.is_building_a_graph() or is_transforming() or not q.is_cpu:
        return None
    if q.requires_grad or k.requires_grad or v.requires_grad or q.is_inference() or k.is_inference():
        return None
    layout = plans.layout_of(q, k, v)
    return layout and (layout, options)


def decode(call: CheckedCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, AttentionMap]:
    """Runs a planned call of `hf_attn_scores.attention`. Its map borrows `q` and `k`, and is made when first read."""
    assert call.plan is not None
    out, totals = call.plan.forward(q, k, v)
    make = LateCall((_borrowing, call, q, k, (version_of(q), version_of(k)), totals))
    return out.transpose(1, 2), deferred(make, call.shape, q.dtype, _CPU)


@torch.inference_mode(False)
def _borrowing(call: CheckedCall, q: Tensor, k: Tensor, versions: tuple[int, int], totals: plans.Totals) -> Lazy:
    logits = call.form.of(q.detach(), k.detach())
    factors = factors_of(logits, totals, q.dtype).borrow(zip((logits.q, logits.k), versions))
    return Lazy.of_planes(factors, call.shape[:2])
