"""hf_attn_scores.attention for a decoding step on the CPU, where checking a call would cost as much as running it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .. import transforms
from ..backends import plans
from ..backends.interface import Plan, RowTotals, has_few_rows
from ..maps.reading.lazy import Lazy
from ..maps.tensor import AttentionMap, deferred
from ..spec import LogitForm, Logits
from ..torch_compat import is_transforming, version_of
from .results import factors_of

_MOST_REMEMBERED = 8
_CPU = torch.device("cpu")


class Step(NamedTuple):
    """A call that has been checked, for any tensors that are laid out as its own were."""

    plan: Plan
    form: LogitForm
    shape: tuple[int, int, int, int]

    def run(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, AttentionMap]:
        out, totals = self.plan.forward(q, k, v)
        make = functools.partial(self._lazy, q, k, (version_of(q), version_of(k)), totals)
        return out.transpose(1, 2), deferred(make, self.shape, q.dtype, _CPU)

    @torch.inference_mode(False)
    def _lazy(self, q: Tensor, k: Tensor, versions: tuple[int, int], totals: RowTotals) -> Lazy:
        logits = self.form.of(q.detach(), k.detach())
        factors = factors_of(logits, totals, q.dtype)
        return Lazy.of_planes(factors.borrow(zip((logits.q, logits.k), versions)), self.shape[:2])


remembered: dict[Hashable, Step] = {}


def key_if_repeatable(q: Tensor, k: Tensor, v: Tensor, *options: Hashable) -> Hashable | None:
    if transforms.is_building_a_graph() or is_transforming() or not q.is_cpu:
        return None
    if q.requires_grad or k.requires_grad or v.requires_grad or q.is_inference() or k.is_inference():
        return None
    layout = plans.layout_of(q, k, v)
    return layout and (layout, options)


def remember(key: Hashable, logits: Logits, v: Tensor) -> Step | None:
    if logits.shape[2] != 1 or not has_few_rows(logits) or (plan := plans.plan_for(logits, v)) is None:
        return None
    if len(remembered) >= _MOST_REMEMBERED:
        remembered.clear()
    step = remembered[key] = Step(plan, logits.form, logits.shape)
    return step
