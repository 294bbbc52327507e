"""The native CPU backend: allocates results and calls csrc/."""

from __future__ import annotations

import functools
import math
from array import array

import torch
from torch import Tensor

from ...spec import Dropout, Logits, Normalizer
from ..interface import Forward, Gradients, empty_output, kernel_declines
from . import abi, library
from .abi import FLOATS, INT32, INT64, Call, RepeatedCall

_MAX_GRADIENT_COPIES = 16
_OUTPUT_DTYPES = (torch.float32, torch.bfloat16)


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")  # whatever torch's default device and dtype are


def _adjacent_columns(tensor: Tensor) -> Tensor:
    """The kernel reads any strides, but only adjacent columns with vector loads."""
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _call(logits: Logits) -> Call:
    return Call(logits if logits.k.stride(3) == 1 else logits._replace(k=logits.k.contiguous()))


def _output_dtype(v: Tensor) -> torch.dtype:
    return v.dtype if v.dtype in _OUTPUT_DTYPES else torch.float32


def _forward_call(logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, to: Forward) -> Call:
    value_size, (out, (lse, residual), moments) = 0 if v is None else v.shape[3], to
    call = _call(logits).per_key("v", None if v is None else _adjacent_columns(v), value_size).integer(value_size)
    call.per_row("sinks", sinks, 1).dropout(dropout).row_output("out", out, value_size, _OUTPUT_DTYPES)
    return call.row_output("lse", lse, 1).row_output("residual", residual, 1).row_output("moments", moments, 4)


def _backward_parts(groups: int) -> int:
    """How many tasks share each KV head, so that tasks divide evenly among threads."""
    threads = torch.get_num_threads()
    return 1 if groups >= 8 * threads else min(threads // math.gcd(threads, groups), _MAX_GRADIENT_COPIES)


class CpuBackend:
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        self._instruction_set = instruction_set

    @functools.cached_property
    def library(self) -> library.Library:
        return library.load(self._instruction_set)

    @functools.cached_property
    def load_failure(self) -> str | None:
        try:
            _ = self.library
        except library.UnavailableError as error:
            return str(error)
        return None

    def declines(self, logits: Logits, value_size: int) -> str | None:
        q = logits.q
        if not q.is_cpu:
            return f"it takes CPU tensors, and these are on {q.device.type}."
        return kernel_declines(logits, value_size) or self.load_failure

    def forward(
        self, logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        rows = logits.q.shape[:3]
        value_size = 0 if v is None else v.shape[3]
        out = None if v is None else empty_output(logits.q, value_size, _output_dtype(v))
        result = Forward(
            out, Normalizer(_empty(*rows, 1), _empty(*rows, 1)), _empty(*rows, 4) if with_moments else None
        )
        _forward_call(logits, v, sinks, dropout, result).run(self.library, "hfa_forward")
        return result

    def extend(self, kept: Tensor, k: Tensor, same: int, count: int) -> bool:
        return abi.extend(self.library, kept, k, same, count)

    def backward(
        self,
        logits: Logits,
        normalizer: Normalizer,
        v: Tensor,
        dropout: Dropout | None,
        grad_out: Tensor,
        delta: Tensor,
        with_logits: bool,
    ) -> Gradients:
        batch, kv_heads, keys, head_size = logits.k.shape
        value_size, parts = v.shape[3], _backward_parts(batch * kv_heads)
        progress = _empty(batch, kv_heads, parts, 1, dtype=torch.int64).zero_()
        grad_q = empty_output(logits.q, head_size)
        grad_logits = _empty(*logits.shape).zero_() if with_logits else None
        call = _call(logits).normalizer(normalizer).per_key("v", _adjacent_columns(v), value_size).integer(value_size)
        call.dropout(dropout).per_row("grad_out", _adjacent_columns(grad_out), value_size, FLOATS)
        call.per_row("delta", delta, 1).integer(parts).output("progress", progress, (batch, kv_heads, parts, 1), INT64)
        call.row_output("grad_q", grad_q, head_size)
        copies = []
        for name, size in (("grad_k", head_size), ("grad_v", value_size)):
            shape = (batch, kv_heads * parts, keys, -(-size // 16) * 16)
            padded = _empty(*shape).zero_()
            call.output(name, padded, shape)
            copies.append(padded.unflatten(1, (kv_heads, parts))[..., :size])
        call.row_output("grad_logits", grad_logits, keys).run(self.library, "hfa_backward")
        grad_k, grad_v = (copy.sum(2) if parts > 1 else copy.squeeze(2) for copy in copies)
        return Gradients(grad_q, grad_k, grad_v, grad_logits)

    def block(self, logits: Logits, normalizer: Normalizer | None) -> Tensor:
        out = _empty(*logits.shape)
        _call(logits).normalizer(normalizer).row_output("out", out, out.shape[3]).run(self.library, "hfa_block")
        return out

    def top_k(self, logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
        if not 0 < count <= logits.shape[3]:
            raise ValueError(f"Cannot take the top {count} of {logits.shape[3]} keys.")
        values, keys = (_empty(*logits.shape[:3], count, dtype=dtype) for dtype in (torch.float32, torch.int64))
        call = _call(logits).normalizer(normalizer).integer(count)
        call.row_output("values", values, count).row_output("keys", keys, count, INT64).run(self.library, "hfa_top_k")
        return values, keys

    def spans(self, logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
        count = len(spans)
        out = _empty(*logits.shape[:3], count)
        call = _call(logits).normalizer(normalizer).input("spans", spans[None, None], (1, 1, count, 2), INT32)
        call.integer(count).integer(take_max).row_output("out", out, count).run(self.library, "hfa_spans")
        return out

    def columns(self, logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
        batch, heads, _, keys = logits.shape
        out = _empty(batch, heads, 1, keys)
        call = _call(logits).normalizer(normalizer).per_row("weights", weights, 1).integer(take_max)
        call.output("out", out, (batch, heads, 1, keys)).run(self.library, "hfa_columns")
        return out


class RepeatedForward:
    """A forward pass under one mask, for any q, k and v that are laid out as the first, with adjacent columns."""

    def __init__(self, backend: CpuBackend, logits: Logits, v: Tensor) -> None:
        batch, heads, queries, _ = logits.shape
        self._library, self._dtype, self._residual_offset = backend.library, v.dtype, 4 * batch * heads * queries
        self._out = _empty(batch, queries, heads, v.shape[3], dtype=_output_dtype(v))
        self._blank_normalizer = array("f", bytes(2 * self._residual_offset))
        stand_in = _empty(batch, heads, queries, 1)
        result = Forward(self._out.transpose(1, 2), Normalizer(stand_in, stand_in), None)
        names = ("q", "k", "v", "out", "lse", "residual")
        self._call = RepeatedCall(_forward_call(logits, v, None, None, result), names)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, array[float]]:
        """The output [B,Q,H,Dv], and the normalizer's two parts [2,B,H,Q]."""
        out, normalizer = torch.empty_like(self._out), self._blank_normalizer[:]
        lse = normalizer.buffer_info()[0]
        addresses = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), lse, lse + self._residual_offset
        self._call.run(self._library, "hfa_forward", addresses)
        return out if self._dtype in _OUTPUT_DTYPES else out.to(self._dtype), normalizer
