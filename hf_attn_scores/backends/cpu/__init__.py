"""The native CPU backend: allocates results and calls csrc/."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ...spec import Dropout, Logits, Normalizer
from ..interface import Forward, Gradients, empty_output, kernel_declines
from . import library
from .abi import FLOATS, INT32, INT64, Call

_MAX_GRADIENT_COPIES = 16


def _empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")  # whatever torch's default device and dtype are


def _adjacent_columns(tensor: Tensor) -> Tensor:
    """The kernel reads any strides, but only adjacent columns with vector loads."""
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _call(logits: Logits) -> Call:
    return Call(logits if logits.k.stride(3) == 1 else logits._replace(k=logits.k.contiguous()))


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
    def _load_failure(self) -> str | None:
        try:
            _ = self.library
        except library.UnavailableError as error:
            return str(error)
        return None

    def declines(self, logits: Logits, value_size: int) -> str | None:
        q = logits.q
        if not q.is_cpu:
            return f"it takes CPU tensors, and these are on {q.device.type}."
        return kernel_declines(logits, value_size) or self._load_failure

    def forward(
        self, logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
    ) -> Forward:
        rows = logits.q.shape[:3]
        value_size = 0 if v is None else v.shape[3]
        out = None if v is None else empty_output(logits.q, value_size)
        lse, residual = _empty(*rows, 1), _empty(*rows, 1)
        moments = _empty(*rows, 4) if with_moments else None
        call = _call(logits).per_key("v", None if v is None else _adjacent_columns(v), value_size).integer(value_size)
        call.per_row("sinks", sinks, 1).dropout(dropout).row_output(out, value_size)
        call.row_output(lse, 1).row_output(residual, 1).row_output(moments, 4).run(self.library, "hfa_forward")
        return Forward(out, Normalizer(lse, residual), moments)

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
        call.per_row("delta", delta, 1).integer(parts).output(progress, (batch, kv_heads, parts, 1), INT64)
        call.row_output(grad_q, head_size)
        copies = []
        for size in (head_size, value_size):
            shape = (batch, kv_heads * parts, keys, -(-size // 16) * 16)
            padded = _empty(*shape).zero_()
            call.output(padded, shape)
            copies.append(padded.unflatten(1, (kv_heads, parts))[..., :size])
        call.row_output(grad_logits, keys).run(self.library, "hfa_backward")
        grad_k, grad_v = (copy.sum(2) if parts > 1 else copy.squeeze(2) for copy in copies)
        return Gradients(grad_q, grad_k, grad_v, grad_logits)

    def block(self, logits: Logits, normalizer: Normalizer | None) -> Tensor:
        out = _empty(*logits.shape)
        _call(logits).normalizer(normalizer).row_output(out, out.shape[3]).run(self.library, "hfa_block")
        return out

    def top_k(self, logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
        if not 0 < count <= logits.shape[3]:
            raise ValueError(f"Cannot take the top {count} of {logits.shape[3]} keys.")
        values, keys = (_empty(*logits.shape[:3], count, dtype=dtype) for dtype in (torch.float32, torch.int64))
        call = _call(logits).normalizer(normalizer).integer(count)
        call.row_output(values, count).row_output(keys, count, INT64).run(self.library, "hfa_top_k")
        return values, keys

    def spans(self, logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
        count = len(spans)
        out = _empty(*logits.shape[:3], count)
        call = _call(logits).normalizer(normalizer).input("spans", spans[None, None], (1, 1, count, 2), INT32)
        call.integer(count).integer(take_max).row_output(out, count).run(self.library, "hfa_spans")
        return out

    def columns(self, logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
        batch, heads, _, keys = logits.shape
        out = _empty(batch, heads, 1, keys)
        call = _call(logits).normalizer(normalizer).per_row("weights", weights, 1).integer(take_max)
        call.output(out, (batch, heads, 1, keys)).run(self.library, "hfa_columns")
        return out
