"""Small calls, where Python would cost more than attention does.

The layers of a forward pass share a mask and their shapes, so the first one's checked call serves the rest with other
addresses. On a CPU each call into torch is slow, since a layer's weights have just pushed the dispatcher out of the
caches. So there a map keeps plain bytes, and its tensors and nodes are made when it is first read.
"""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import backends
from ..backends.cpu import CpuBackend, RepeatedForward
from ..backends.interface import VECTOR_BYTES, band_of, has_few_rows
from ..maps.factors import Factors, KeyBuffer
from ..maps.lazy import Lazy
from ..maps.tensor import deferred
from ..spec import Band, Logits, Mask, Normalizer, check_factors, is_capturing
from ..transforms import is_transforming
from . import keeping
from .device_keys import Holding, Sharer
from .keywords import KEYWORDS_WITH_TENSORS, is_causal, logits_of
from .mask import CompactMask
from .model_files import warn_if_eager_was_replaced

_MOST_QUERY_ELEMENTS = 1 << 18
_MOST_PLANS = 8

_plans_without_a_mask: dict[Hashable, Plan | None] = {}
_latest_gpu_plans: dict[Hashable, GpuPlan] = {}


class _MapLayout(NamedTuple):
    """What the maps of one plan share. It turns the bytes that each keeps into tensors."""

    shape: tuple[int, ...]
    q_shape: tuple[int, ...]
    q_strides: tuple[int, ...]
    dtype: torch.dtype
    options: tuple[Any, ...]

    @torch.inference_mode(False)  # whatever the first reader's mode, a later one may need gradients
    def lazy(self, logits: Logits, normalizer: array[float], keys: KeyBuffer | None = None) -> Lazy:
        parts = torch.frombuffer(normalizer, dtype=torch.float32).view(2, *self.shape[:3], 1).unbind()
        return Lazy.of_planes(Factors(logits, Normalizer(*parts), self.dtype, "cpu", keys=keys), self.shape[:2])

    @torch.inference_mode(False)
    def lazy_from_bytes(self, q_bytes: array[int], keys: KeyBuffer, normalizer: array[float]) -> Lazy:
        q = torch.frombuffer(q_bytes, dtype=self.dtype).as_strided(self.q_shape, self.q_strides)
        return self.lazy(Logits(q, keys.tensor[:, :, : self.shape[3]], *self.options), normalizer, keys)


class CpuPlan:
    def __init__(self, backend: CpuBackend, logits: Logits, v: Tensor) -> None:
        q, strides = logits.q, torch.empty_like(logits.q).stride()
        self._forward = RepeatedForward(backend, logits, v)
        self._layout = _MapLayout(logits.shape, q.shape, strides, q.dtype, (logits.scale, logits.softcap, logits.mask))
        self._q_has_gaps, self._blank_q = strides != q.stride(), array("B", bytes(q.nbytes))
        self._keys_in_use = keeping.keys_in_use(logits)

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, is_wanted: bool
    ) -> tuple[Tensor, Tensor | None]:
        out, normalizer = self._forward(q, k, v)
        if not is_wanted:
            return out, None
        layout = self._layout
        keys = keeping.shared_keys(module, k, layout.shape, self._keys_in_use)
        if keys is None:
            rows = keeping.as_dense_rows(Logits(q, k, *layout.options), "cpu")
            return out, deferred(functools.partial(layout.lazy, rows, normalizer), layout.shape, layout.dtype)
        packed_q, q_bytes = q.clone() if self._q_has_gaps else q, self._blank_q[:]
        ctypes.memmove(q_bytes.buffer_info()[0], packed_q.data_ptr(), len(q_bytes))
        make = functools.partial(layout.lazy_from_bytes, q_bytes, keys, normalizer)
        return out, deferred(make, layout.shape, layout.dtype)


class GpuPlan:
    """`earlier` is the plan of a call that differed only in the number of its keys, which spares most of the work."""

    def __init__(self, backend: Any, logits: Logits, v: Tensor, earlier: GpuPlan | None) -> None:
        self._backend, self._options, self._share = backend, logits[2:], Sharer(logits)
        self._shape, self._dtype, self._device = logits.shape, v.dtype, v.device
        self._forward: Any
        self._keep: Any = None
        if earlier is None:
            self._forward = backend.RepeatedForward(logits, v, None, None, False, tokens_first=True)
        else:
            self._forward = earlier._forward.for_other_keys(logits, v)
            self._keep = earlier._keep and earlier._keep.like(self._forward)

    def attend(
        self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, is_wanted: bool
    ) -> tuple[Tensor, Tensor | None]:
        out, normalizer, _ = self._forward(q, k, v)
        if not is_wanted:
            return out, None
        holding = self._share(module, q, k, self._keep or self._first_keep)
        return out, deferred(functools.partial(_lazy_of, holding, normalizer), self._shape, self._dtype, self._device)

    def _first_keep(self, q: Tensor, k: Tensor, *arguments: Any) -> Tensor | None:
        logits = Logits(q, k, *self._options)
        if not self._backend.passes("keep", logits, *arguments):
            return backends.REFERENCE.keep(logits, *arguments)
        self._keep = keep = self._backend.RepeatedKeep(logits)
        return keep(q, k, *arguments)


@torch.inference_mode(False)
def _lazy_of(holding: Holding, normalizer: Normalizer) -> Lazy:
    return Lazy.of_planes(holding.new_factors(normalizer, "triton"), normalizer.lse.shape[:2])


Plan = CpuPlan | GpuPlan


def plan_for(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, scaling: float | None, keywords: dict[str, Any]
) -> Plan | None:
    """None unless this is plain inference, with a mask that is intervals and padding."""
    if not (type(q) is type(k) is type(v) is Tensor):
        return None
    if q.is_cpu and k.is_cpu and v.is_cpu:
        place, backend = None, backends.BACKENDS["cpu"]
    elif q.is_cuda and not (is_capturing(q) or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % VECTOR_BYTES):
        place, backend = (q.get_device(), k.get_device(), v.get_device()), backends.BACKENDS["triton"]
    else:
        return None
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return None
    if torch.is_autocast_enabled("cuda" if place else "cpu"):
        return None
    if torch._C._is_tracing() or is_transforming():
        return None
    for name in KEYWORDS_WITH_TENSORS.intersection(keywords):
        if keywords[name] is not None:
            return None
    if type(mask) is CompactMask and mask.values is mask.slice_of is mask.allowed is mask.rule is None:
        plans, causal = vars(mask).setdefault("plans", {}), None
    elif mask is None:
        warn_if_eager_was_replaced(type(module))  # these plans outlive the forward pass whose call was checked
        plans, causal = _plans_without_a_mask, is_causal(module, keywords)
    else:
        return None
    layouts = q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype
    key = layouts, type(module), scaling, keywords.get("softcap"), causal, place, backend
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
    if logits.bias is not None or not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        return None
    if q.is_cuda:
        return _new_gpu_plan(logits, v)
    backend = backends.choose(logits, v.shape[3])
    return CpuPlan(backend, logits, v) if isinstance(backend, CpuBackend) else None


def _new_gpu_plan(logits: Logits, v: Tensor) -> GpuPlan | None:
    (q, k, scale, softcap, mask, _), triton = logits, backends.BACKENDS["triton"]
    if not has_few_rows(logits):  # a vendor's kernel may be faster
        return None
    if band_of(logits) == Band(None, None):
        logits = logits._replace(mask=(mask := Mask(key_valid=mask.key_valid)))
    layout = q.shape, q.stride(), q.dtype, q.device, k.shape[1], v.shape[3]
    key = triton, layout, scale, softcap, mask.start is None, mask.key_valid is None
    earlier = _latest_gpu_plans.get(key)
    if earlier is None and triton.declines(logits, v.shape[3]):
        return None
    readable = triton.readable
    if not (readable(q) is q and readable(k) is k and readable(v) is v):
        return None
    if earlier is None and not triton.passes("forward", logits, v, None, None, False):
        return None
    if len(_latest_gpu_plans) >= _MOST_PLANS and earlier is None:
        _latest_gpu_plans.clear()
    plan = _latest_gpu_plans[key] = GpuPlan(triton, logits, v, earlier)
    return plan
