"""Small calls on the CPU, where Python would cost more than attention does.

The layers of a forward pass share a mask and their shapes, so the first one's checked call serves the rest with other
addresses. A map's nodes are made when it is first read.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.cpu import CpuBackend, RepeatedForward
from ..maps.factors import Factors, KeyBuffer
from ..maps.lazy import Lazy
from ..maps.tensor import deferred
from ..spec import Logits, Normalizer, check_factors
from . import keeping
from .keywords import KEYWORDS_WITH_TENSORS, is_causal, logits_of
from .mask import CompactMask

_MOST_QUERY_ELEMENTS = 1 << 18
_MOST_PLANS = 8

_plans_without_a_mask: dict[Hashable, Plan | None] = {}


class Plan:
    def __init__(self, backend: CpuBackend, logits: Logits, v: Tensor) -> None:
        self._forward = RepeatedForward(backend, logits, v)
        self._options = logits.scale, logits.softcap, logits.mask
        self._shape, self._keys_in_use = logits.shape, keeping.keys_in_use(logits)

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, is_wanted: bool
    ) -> tuple[Tensor, Tensor | None]:
        out, normalizer = self._forward(q, k, v)
        if not is_wanted:
            return out, None
        keys = keeping.shared_keys(module, k, self._shape, self._keys_in_use)
        if keys is None:
            rows = keeping.as_dense_rows(Logits(q, k, *self._options), "cpu")
            return out, deferred(functools.partial(_lazy, rows, normalizer, q.dtype), self._shape, q.dtype)
        own_q = q.clone(memory_format=torch.contiguous_format)
        make = functools.partial(_lazy_from_keys, own_q, keys, self._shape[3], self._options, normalizer)
        return out, deferred(make, self._shape, q.dtype)


def _lazy(logits: Logits, normalizer: Tensor, dtype: torch.dtype, keys: KeyBuffer | None = None) -> Lazy:
    factors = Factors(logits, Normalizer(*normalizer.unbind()), dtype, "cpu", keys=keys)
    return Lazy.of_planes(factors, logits.q.shape[:2])


def _lazy_from_keys(q: Tensor, keys: KeyBuffer, count: int, options: Any, normalizer: Tensor) -> Lazy:
    return _lazy(Logits(q, keys.tensor[:, :, :count], *options), normalizer, q.dtype, keys)


def plan_for(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float | None, keywords: dict[str, Any]
) -> Plan | None:
    """None unless this is plain inference, with a mask that is intervals and padding."""
    if not (type(q) is type(k) is type(v) is Tensor and q.is_cpu and k.is_cpu and v.is_cpu):
        return None
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    if torch.is_autocast_enabled("cpu") or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return None
    for name in KEYWORDS_WITH_TENSORS.intersection(keywords):
        if keywords[name] is not None:
            return None
    if type(mask) is CompactMask and mask.values is mask.slice_of is mask.allowed is mask.rule is None:
        plans, causal = vars(mask).setdefault("plans", {}), None
    elif mask is None:
        plans, causal = _plans_without_a_mask, is_causal(module, keywords)
    else:
        return None
    layouts = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype
    key = layouts, type(module), scaling, keywords.get("softcap"), causal, backends.BACKENDS["cpu"]
    try:
        return plans[key]
    except KeyError:
        if len(plans) >= _MOST_PLANS:
            plans.clear()
    plan = plans[key] = _new_plan(module, q, k, v, mask, scaling, keywords)
    return plan


def _new_plan(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float | None, keywords: dict[str, Any]
) -> Plan | None:
    if not (q.dtype == k.dtype == v.dtype and 0 < q.numel() <= _MOST_QUERY_ELEMENTS and k.numel() and v.numel()):
        return None
    check_factors(q, k, v)
    logits = logits_of(module, q, k, mask, scaling, keywords)
    backend = backends.choose(logits, v.shape[3])
    is_plain = logits.bias is None and q.stride(3) == k.stride(3) == v.stride(3) == 1
    return Plan(backend, logits, v) if is_plain and isinstance(backend, CpuBackend) else None
