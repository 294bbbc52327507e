"""A repeated decoding call on a GPU. Each step has one more key, so its plan is made from that of the step before."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from ...small_caches import remember
from ...spec import Band, Logits, Mask
from ..checked import Checked
from ..interface import RowTotals, band_of, has_few_rows
from ..reference import REFERENCE

_latest: dict[Hashable, TritonPlan] = {}  # by all that defines a call but the number of its keys


class TritonPlan:
    """The `Plan` of the Triton kernels. It adapts the launches of `earlier`, whose call had another number of keys."""

    def __init__(self, backend: Checked, logits: Logits, v: Tensor, earlier: TritonPlan | None) -> None:
        self._backend, self._form = backend, logits.form
        self._forward: Any
        self._keep: Any = None
        if earlier is None:
            self._forward = backend.RepeatedForward(logits, v, None, None, False, tokens_first=True)
        else:
            self._forward = earlier._forward.for_other_keys(logits, v)
            self._keep = earlier._keep and earlier._keep.like(self._forward)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, RowTotals]:
        result = self._forward(q, k, v)
        return result.out, tuple.__new__(RowTotals, result[1:])  # which makes no call into Python

    def keep(self, q: Tensor, k: Tensor, *arguments: Any) -> Tensor | None:
        """Runs the `keep` primitive on these queries and keys."""
        if self._keep is None:
            logits = self._form.of(q, k)
            if not self._backend.passes("keep", logits, *arguments):
                return REFERENCE.keep(logits, *arguments)
            self._keep = self._backend.RepeatedKeep(logits)
        return self._keep(q, k, *arguments)


def triton_plan(backend: Checked, logits: Logits, v: Tensor) -> TritonPlan | None:
    """A plan for an unedited call with few rows. With more, a vendor's kernel may be faster."""
    if not has_few_rows(logits) or logits.edits is not None:
        return None
    if band_of(logits) == Band(None, None):
        logits = logits._replace(mask=Mask(key_valid=logits.mask.key_valid))
    q, k, mask = logits.q, logits.k, logits.mask
    layout = q.shape, q.stride(), q.dtype, q.device, k.shape[1], v.shape[3]
    kind = backend, layout, logits.scale, logits.softcap, mask.start is None, mask.key_valid is None
    earlier = _latest.get(kind)
    if earlier is None and backend.declines(logits, v.shape[3]):
        return None
    readable = backend.readable
    if not (readable(q) is q and readable(k) is k and readable(v) is v):
        return None
    if earlier is None and not backend.passes("forward", logits, v, None, None, False):
        return None
    return remember(_latest, kind, TritonPlan(backend, logits, v, earlier))
