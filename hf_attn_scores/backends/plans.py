"""Plans for small calls that repeat, where Python would cost more than attention does.

A model's layers share a mask and their shapes, so the first one's checked call can serve the rest at other addresses.
"""

from __future__ import annotations

from collections.abc import Hashable

from torch import Tensor

from ..spec import Logits, is_capturing
from . import BACKENDS, choose_forward
from .cpu import CpuBackend
from .cpu.plan import CpuPlan, PackedTotals
from .interface import VECTOR_BYTES, RowTotals
from .triton.plan import TritonPlan, triton_plan

_MOST_QUERY_ELEMENTS = 1 << 18

# A checked forward pass under one mask, for any q, k and v that are laid out as the first call's. It keeps none of them
# alive. `forward(q, k, v)` returns the output in a model's layout, [B,Q,H,Dv], and the `Totals`.
Plan = CpuPlan | TritonPlan
Totals = RowTotals | PackedTotals


def layout_of(q: Tensor, k: Tensor, v: Tensor) -> Hashable | None:
    """A key that is equal for the tensors that one plan can serve, or None if no plan can serve these."""
    if not (type(q) is type(k) is type(v) is Tensor):
        return None
    if q.is_cpu and k.is_cpu and v.is_cpu:
        place = BACKENDS["cpu"]
    elif q.is_cuda and not (is_capturing(q) or (q.data_ptr() | k.data_ptr() | v.data_ptr()) % VECTOR_BYTES):
        place = BACKENDS["triton"], q.get_device(), k.get_device(), v.get_device()
    else:
        return None
    return place, q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype


def plan_for(logits: Logits, v: Tensor) -> Plan | None:
    """A plan for calls like this one, whose tensors have a `layout_of`, or None if it is large or unusual."""
    q, k = logits.q, logits.k
    if not (0 < q.numel() <= _MOST_QUERY_ELEMENTS and k.numel() and v.numel()):
        return None
    if logits.bias is not None or not q.stride(3) == k.stride(3) == v.stride(3) == 1:
        return None
    if q.is_cuda:
        return triton_plan(BACKENDS["triton"], logits, v)
    backend = choose_forward(logits, v.shape[3])
    return CpuPlan(backend, logits, v) if isinstance(backend, CpuBackend) else None
