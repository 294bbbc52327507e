"""A repeated forward pass on the CPU.

Each call into torch is slow here, since a layer's weights have just pushed the dispatcher out of the caches. So what
a map will need is kept as plain bytes, which become tensors when it is first read.
"""

from __future__ import annotations

import ctypes
import functools
import math
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ...spec import Logits, Normalizer
from ..interface import FREE_MOMENTS
from . import OUTPUT_DTYPES, CpuBackend, empty, forward_call, output_dtype
from .abi import RepeatedCall

_CHECKSUM_BYTES = 16
_STAND_IN_CHECKSUMS = empty(1, 1, 1, 2, dtype=torch.int64)


class PackedTotals(NamedTuple):
    """`RowTotals` as plain bytes, after two checksums of the keys. Its tensors are made when they are read."""

    words: array[int]  # the two checksums, and then in fp32 the normalizer [2,B,H,Q] and the moments
    rows: tuple[int, ...]
    backend: str
    requires_grad: bool

    @property
    def normalizer(self) -> Normalizer:
        both = torch.frombuffer(self.words, dtype=torch.float32, count=2 * math.prod(self.rows), offset=_CHECKSUM_BYTES)
        return Normalizer(*both.view(2, *self.rows, 1).unbind())

    @property
    def moments(self) -> Tensor:
        offset = _CHECKSUM_BYTES + 8 * math.prod(self.rows)
        return torch.frombuffer(self.words, dtype=torch.float32, offset=offset).view(*self.rows, FREE_MOMENTS)


def _tensor_of(dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).as_strided(shape, strides)


class CpuPlan:
    """The `Plan` of the native kernels. The first call's tensors have adjacent columns."""

    def __init__(self, backend: CpuBackend, logits: Logits, v: Tensor) -> None:
        q, (batch, heads, queries, _) = logits.q, logits.shape
        self._library, self._dtype, self._rows = backend.library, v.dtype, (batch, heads, queries)
        self._out = empty(batch, queries, heads, v.shape[3], dtype=output_dtype(v))
        self._lse_bytes = 4 * batch * heads * queries
        self._blank_totals = array("q", bytes(_CHECKSUM_BYTES + (2 + FREE_MOMENTS) * self._lse_bytes))
        stand_in, moments = empty(batch, heads, queries, 1), empty(batch, heads, queries, FREE_MOMENTS)
        outputs = self._out.transpose(1, 2), Normalizer(stand_in, stand_in), moments, _STAND_IN_CHECKSUMS
        call = forward_call(logits, v, None, None, *outputs)
        self._call = RepeatedCall(call, ("q", "k", "v", "out", "lse", "residual", "free_moments", "checksums"))
        packed_strides = torch.empty_like(q).stride()
        self._q_has_gaps, self._q_bytes = packed_strides != q.stride(), q.nbytes
        self._q_layout = q.dtype, q.shape, packed_strides

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, PackedTotals]:
        out, totals = torch.empty_like(self._out), self._blank_totals[:]
        lse = (checksums := totals.buffer_info()[0]) + _CHECKSUM_BYTES
        moments = (residual := lse + self._lse_bytes) + self._lse_bytes
        addresses = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), lse, residual, moments, checksums
        self._call.run(self._library, "hfa_forward", addresses)
        packed = tuple.__new__(PackedTotals, (totals, self._rows, CpuBackend.name, False))  # with no call into Python
        return out if self._dtype in OUTPUT_DTYPES else out.to(self._dtype), packed

    def ask_for_checksums(self, earlier_keys: int, checked_keys: int) -> None:
        """Has later calls take a checksum of the keys before `earlier_keys`, and one of the rest up to `checked_keys`.

        The two add up, modulo 2^64. Both stay 0 until this is called, and in a call with many rows.
        """
        self._call.ask_for_checksums(earlier_keys, checked_keys)

    def copy_queries(self, q: Tensor) -> Callable[[], Tensor]:
        """Copies the bytes of `q` now, and returns a function that makes a tensor of them."""
        packed = q.clone() if self._q_has_gaps else q
        return functools.partial(_tensor_of, *self._q_layout, ctypes.string_at(packed.data_ptr(), self._q_bytes))
