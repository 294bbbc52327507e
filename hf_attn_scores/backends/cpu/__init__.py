"""The native CPU backend: allocates results and calls csrc/."""

from __future__ import annotations

import ctypes
import functools
import math
import mmap

import torch
from torch import Tensor

from ...spec import Dropout, Logits, Normalizer
from ..interface import ALL_MOMENTS, FREE_MOMENTS, Forward, Gradients, empty_output, kernel_declines
from . import abi, library
from .abi import FLOATS, INT32, INT64, Call

_CPU = torch.device("cpu")
_MAX_GRADIENT_COPIES = 16
_OWN_MAPPING_BYTES = 32 << 20  # from here malloc gives fresh pages, and not pages of its heap
_EACH_HEAD, _SUM_OF_HEADS, _MAX_OF_HEADS = range(3)
OUTPUT_DTYPES = (torch.float32, torch.bfloat16)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(*shape, dtype=dtype, device=_CPU)  # whatever torch's default device and dtype are


def _in_huge_pages(unwritten: Tensor) -> Tensor:
    """Asks Linux for huge pages under a large result, as NumPy does. Faults on small ones cost more than the kernel."""
    if unwritten.nbytes >= _OWN_MAPPING_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -unwritten.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(unwritten.data_ptr() + skipped), ctypes.c_size_t(unwritten.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return unwritten


def _adjacent_columns(tensor: Tensor | None) -> Tensor | None:
    """The tensor, or a contiguous copy: only adjacent columns are read with vector loads."""
    return tensor if tensor is None or tensor.stride(3) == 1 else tensor.contiguous()


def _call(logits: Logits) -> Call:
    return Call(logits if logits.k.stride(3) == 1 else logits._replace(k=logits.k.contiguous()))


def output_dtype(v: Tensor) -> torch.dtype:
    return v.dtype if v.dtype in OUTPUT_DTYPES else torch.float32


def forward_call(
    logits: Logits,
    v: Tensor | None,
    sinks: Tensor | None,
    dropout: Dropout | None,
    out: Tensor | None,
    normalizer: Normalizer,
    moments: Tensor | None,
    checksums: Tensor | None = None,
) -> Call:
    """The checked arguments of `hfa_forward`, which writes `out`, `normalizer`, `moments` and `checksums`."""
    value_size, (lse, residual) = 0 if v is None else v.shape[3], normalizer
    call = _call(logits).per_key("v", _adjacent_columns(v), value_size).integer(value_size)
    call.per_row("sinks", sinks, 1).dropout(dropout).row_output("out", out, value_size, OUTPUT_DTYPES)
    call.row_output("lse", lse, 1).row_output("residual", residual, 1)
    every, free = (None, moments) if moments is None or moments.shape[3] == FREE_MOMENTS else (moments, None)
    call.row_output("moments", every, ALL_MOMENTS).row_output("free_moments", free, FREE_MOMENTS)
    return call.integer(0).integer(0).output("checksums", checksums, (1, 1, 1, 2), INT64)


def _backward_parts(groups: int) -> int:
    """How many tasks share each KV head, so that tasks divide evenly among threads."""
    threads = torch.get_num_threads()
    return 1 if groups >= 8 * threads else min(threads // math.gcd(threads, groups), _MAX_GRADIENT_COPIES)


class CpuBackend:
    name = "cpu"

    def __init__(self, instruction_set: str | None = None) -> None:
        self._instruction_set, self._rows_of_pass = instruction_set, 0

    def reading(self, rows_of_pass: int) -> CpuBackend:
        """This backend, for blocks that are rounded as in a forward pass with so many rows for each KV head."""
        reader = object.__new__(type(self))
        vars(reader).update(vars(self), _rows_of_pass=rows_of_pass, library=self.library)
        return reader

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
        out = None if v is None else empty_output(logits.q, value_size, output_dtype(v))
        normalizer = Normalizer(empty(*rows, 1), empty(*rows, 1))
        moments = empty(*rows, ALL_MOMENTS if with_moments else FREE_MOMENTS)
        forward_call(logits, v, sinks, dropout, out, normalizer, moments).run(self.library, "hfa_forward")
        return Forward(out, normalizer, moments, self.name)

    def extend(self, kept: Tensor, k: Tensor, first: int, known: int, held: int, count: int) -> int:
        return abi.extend(self.library, kept, k, first, known, held, count)

    def backward(
        self,
        logits: Logits,
        normalizer: Normalizer,
        v: Tensor | None,
        dropout: Dropout | None,
        grad_out: Tensor | None,
        delta: Tensor,
        with_logits: bool,
        with_edits: bool,
        statistic: Tensor | None = None,  # in place of `v` and `grad_out`: see `statistic_gradients`
    ) -> Gradients:
        v, grad_out = _adjacent_columns(v), _adjacent_columns(grad_out)
        batch, kv_heads, keys, head_size = logits.k.shape
        value_size, parts = 0 if v is None else v.shape[3], _backward_parts(batch * kv_heads)
        progress = empty(batch, kv_heads, parts, 1, dtype=torch.int64).zero_()
        grad_q = empty_output(logits.q, head_size)
        grad_logits = empty(*logits.shape).zero_() if with_logits else None
        call = _call(logits).normalizer(normalizer).per_key("v", v, value_size).integer(value_size)
        call.dropout(dropout).per_row("grad_out", grad_out, value_size, FLOATS).per_row("statistic", statistic, 3)
        call.per_row("delta", delta, 1).integer(parts).output("progress", progress, (batch, kv_heads, parts, 1), INT64)
        call.row_output("grad_q", grad_q, head_size)
        copies = []
        for name, size in (("grad_k", head_size), ("grad_v", value_size)):
            shape = (batch, kv_heads * parts, keys, -(-size // 16) * 16)
            padded = empty(*shape).zero_()
            call.output(name, padded, shape)
            copies.append(padded.unflatten(1, (kv_heads, parts))[..., :size])
        shape = (batch, kv_heads * parts, logits.edits.number if logits.edits else 0, keys)
        grad_edits = empty(*shape).zero_() if with_edits else None
        call.row_output("grad_logits", grad_logits, keys).output("grad_edits", grad_edits, shape)
        call.run(self.library, "hfa_backward")
        grad_k, grad_v = (copy.sum(2) if parts > 1 else copy.squeeze(2) for copy in copies)
        return Gradients(grad_q, grad_k, grad_v, grad_logits, None if grad_edits is None else grad_edits.sum(1, True))

    def statistic_gradients(self, logits: Logits, normalizer: Normalizer, terms: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of q and k, if that of each p is ``a + b t + c t^2``, where ``t = ln p + shift``.

        `terms` [B,H,Q,4] holds each row's a, shift, b and c.
        """
        gradients = self.backward(logits, normalizer, None, None, None, -terms[..., :1], False, False, terms[..., 1:])
        return gradients.q, gradients.k

    def block(self, logits: Logits, normalizer: Normalizer | None) -> Tensor:
        return self._block(logits, normalizer, _EACH_HEAD, _in_huge_pages(empty(*logits.shape)))

    def exp(self, exponents: Tensor) -> Tensor:
        """The kernels' own exponential of fp32 values. It matches a map's cells to the bit, unlike torch's."""
        row, nothing, zero = exponents.reshape(1, 1, 1, -1), empty(1, 1, 1, 0), empty(1, 1, 1, 1).zero_()
        logits = Logits(nothing, empty(1, 1, row.shape[3], 0), 1.0, bias=row)
        return self._block(logits, Normalizer(zero, zero), _EACH_HEAD, empty(*row.shape)).view(exponents.shape)

    def over_heads(self, logits: Logits, normalizer: Normalizer, take_max: bool) -> Tensor:
        """The sum or the maximum of the probabilities over the heads: [B,1,Q,K]."""
        out = empty(logits.shape[0], 1, *logits.shape[2:])
        self._block(logits, normalizer, _MAX_OF_HEADS if take_max else _SUM_OF_HEADS, out.expand(logits.shape))
        return out

    def _block(self, logits: Logits, normalizer: Normalizer | None, over_heads: int, out: Tensor) -> Tensor:
        call = _call(logits).normalizer(normalizer).integer(over_heads).integer(self._rows_of_pass)
        call.row_output("out", out, out.shape[3]).run(self.library, "hfa_block")
        return out

    def top_k(self, logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
        if not 0 < count <= logits.shape[3]:
            raise ValueError(f"Cannot take the top {count} of {logits.shape[3]} keys.")
        values, keys = (empty(*logits.shape[:3], count, dtype=dtype) for dtype in (torch.float32, torch.int64))
        call = _call(logits).normalizer(normalizer).integer(count)
        call.row_output("values", values, count).row_output("keys", keys, count, INT64).run(self.library, "hfa_top_k")
        return values, keys

    def spans(self, logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
        count = len(spans)
        out = empty(*logits.shape[:3], count)
        call = _call(logits).normalizer(normalizer).input("spans", spans[None, None], (1, 1, count, 2), INT32)
        call.integer(count).integer(take_max).row_output("out", out, count).run(self.library, "hfa_spans")
        return out

    def columns(self, logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
        batch, heads, _, keys = logits.shape
        out = empty(batch, heads, 1, keys)
        call = _call(logits).normalizer(normalizer).per_row("weights", weights, 1).integer(take_max)
        call.output("out", out, (batch, heads, 1, keys)).run(self.library, "hfa_columns")
        return out
