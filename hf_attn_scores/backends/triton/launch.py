"""Allocates results and launches the kernels. Nothing here waits for the GPU."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ...spec import Dropout, Logits, Normalizer
from ..interface import Forward, Gradients, empty_output
from . import backward as backward_kernels
from . import forward as forward_kernels
from . import readouts, tuning

Operand = tuple[Tensor, int, int, int, int]

_MOST_SPLITS = 64


class Problem(NamedTuple):
    """The kernels' first argument. The fields in capitals, and which are None, are fixed at compile time."""

    q: Operand
    k: Operand
    start: Tensor | None  # [B,Q]
    end: Tensor | None
    key_valid: Tensor | None  # [B,K]
    allowed: Operand | None
    bias: Operand | None
    scale: float
    softcap: float | None
    kv_heads: int
    GROUP: Any
    SIZE: Any
    PADDED_SIZE: Any
    VALUE_SIZE: Any
    PADDED_VALUE_SIZE: Any
    ROWS: Any
    KEYS: Any
    PRECISION: Any


def _operand(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    tensor = tensor.resolve_neg()
    return tensor, *(0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride()))


def _rows_operand(tensor: Tensor | None) -> Any:
    """For tensors whose last axis is read in whole vectors."""
    return _operand(tensor if tensor is None or tensor.stride(3) == 1 else tensor.contiguous())


def _padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class _Launcher:
    def __init__(self, logits: Logits, value_size: int = 0) -> None:
        self.logits, self.value_size, self.device = logits, value_size, logits.q.device
        self.batch, self.heads, self.queries, self.keys = logits.shape
        self.chip, self.kv_heads = tuning.chip_of(self.device), logits.k.shape[1]
        start, end, key_valid, allowed = logits.mask[:4]
        if start is not None and end is not None:
            start, end = (bound.expand(self.batch, 1, self.queries, 1).contiguous() for bound in (start, end))
        if key_valid is not None:
            key_valid = key_valid.expand(self.batch, 1, 1, self.keys).contiguous().view(torch.uint8)
            start, end = self._without_outer_padding(start, end, key_valid)
        self.start, self.end = start, end
        dense = _operand(None if allowed is None else allowed.view(torch.uint8)), _operand(logits.bias)
        self._fields = (_rows_operand(logits.q), _rows_operand(logits.k), start, end, key_valid, *dense)
        is_dense = allowed is not None or logits.bias is not None
        self._masks: tuning.Masks = "dense" if is_dense else "intervals" if key_valid is None else "padding"

    def _without_outer_padding(self, start: Any, end: Any, key_valid: Tensor) -> tuple[Any, Any]:
        if self.queries <= tuning.FEW_ROWS:  # these few launches would cost more than the tiles that they skip
            return start, end
        shape = (self.batch, 1, self.queries, 1)
        first = key_valid.argmax(3, keepdim=True).int().expand(shape)
        last = (self.keys - key_valid.flip(3).argmax(3, keepdim=True)).int().expand(shape)
        if start is not None:
            first, last = torch.maximum(start, first), torch.minimum(end, last)
        return first.contiguous(), last.contiguous()

    def tiling(self, kernel: Any) -> tuning.Tiling:
        q = self.logits.q
        has_few_rows = self.queries * self.heads // self.kv_heads <= tuning.FEW_ROWS
        size = _padded(max(q.shape[3], self.value_size))
        return tuning.tiling_for(kernel.__name__, self.chip, size, q.itemsize, has_few_rows, self._masks)

    def row_tiles(self, kernel: Any) -> int:
        return (
            self.batch * self.kv_heads * _ceil_div(self.queries * self.heads // self.kv_heads, self.tiling(kernel).rows)
        )

    def splits(self, kernel: Any) -> int:
        """How many programs share the keys of a tile of rows, so that every processor has two."""
        wanted = 2 * self.chip.processors // self.row_tiles(kernel)
        return max(1, min(wanted, _ceil_div(self.keys, self.tiling(kernel).keys), _MOST_SPLITS))

    def viewers(self, kernel: Any) -> Tensor:
        """[B,tiles,2]: for each tile of keys, a range of queries outside which none sees it."""
        width = self.tiling(kernel).keys
        edges = torch.arange(0, self.keys, width, dtype=torch.int32, device=self.device).repeat(self.batch, 1)
        if self.start is None or self.end is None:
            return torch.stack([torch.zeros_like(edges), torch.full_like(edges, self.queries)], dim=2)
        furthest = self.end.view(self.batch, -1).cummax(1).values
        nearest = self.start.view(self.batch, -1).flip(1).cummin(1).values.flip(1)
        first = torch.searchsorted(furthest, edges, right=True, out_int32=True)
        return torch.stack([first, torch.searchsorted(nearest, edges + width, out_int32=True)], dim=2)

    def empty(self, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(self.batch, self.heads, self.queries, width, dtype=dtype, device=self.device)

    def run(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, groups: int | None = None) -> None:
        q, tiling, groups = self.logits.q, self.tiling(kernel), groups or self.kv_heads
        # Triton's default for fp32 is TF32, which has the precision of fp16.
        precision = "tf32x3" if q.itemsize == 4 and not self.chip.is_amd else "ieee"
        sizes = (q.shape[3], _padded(q.shape[3]), self.value_size, _padded(self.value_size))
        constants = map(tl.constexpr, (self.heads // groups, *sizes, tiling.rows, tiling.keys, precision))
        softcap = None if self.logits.softcap is None else float(self.logits.softcap)
        problem = Problem._make((*self._fields, float(self.logits.scale), softcap, groups, *constants))
        options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": True}
        with torch.cuda.device(self.device) if q.is_cuda else contextlib.nullcontext():
            kernel[grid](problem, self.queries, self.keys, *arguments, **options)


def _per_row(tensors: Any) -> Any:
    return tensors and tuple(tensor.contiguous() for tensor in tensors)


def _dropout(dropout: Dropout | None) -> tuple[Tensor, int, float] | None:
    if dropout is None:
        return None
    probability, seeds = dropout
    return seeds.contiguous(), int(probability * 2**24), 1 / (1 - probability) if probability < 1 else 0.0


def forward(
    logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
) -> Forward:
    launcher, kernel = _Launcher(logits, 0 if v is None else v.shape[3]), forward_kernels.forward
    # Written in its final dtype, except by the interpreter, which rounds to bf16 wrongly.
    out = None if v is None else empty_output(logits.q, v.shape[3], v.dtype if v.is_cuda else None)
    lse, residual, moments = launcher.empty(1), launcher.empty(1), launcher.empty(4) if with_moments else None
    results, splits = (_operand(out), lse, residual, moments), launcher.splits(kernel)
    partials = launcher.empty(splits * (_padded(launcher.value_size) + 4)) if splits > 1 else None
    arguments = (_rows_operand(v), _operand(sinks), _dropout(dropout), results, partials)
    launcher.run(kernel, (launcher.row_tiles(kernel), splits), *arguments)
    if partials is not None:
        merge = forward_kernels.merge
        launcher.run(merge, (launcher.row_tiles(merge),), _operand(sinks), results, partials, splits)
    return Forward(out, Normalizer(lse, residual), moments)


def backward(
    logits: Logits,
    normalizer: Normalizer,
    v: Tensor,
    dropout: Dropout | None,
    grad_out: Tensor,
    delta: Tensor,
    with_logits: bool,
) -> Gradients:
    launcher = _Launcher(logits, v.shape[3])
    shared = (_per_row(normalizer), _rows_operand(v), _dropout(dropout), _rows_operand(grad_out), delta.contiguous())
    grad_q, grad_k, grad_v = (
        empty_output(logits.q, logits.q.shape[3]),
        *(delta.new_empty(t.shape) for t in (logits.k, v)),
    )
    grad_logits = launcher.empty(launcher.keys).zero_() if with_logits else None
    kernel = backward_kernels.query_gradients
    launcher.run(kernel, (launcher.row_tiles(kernel),), *shared, _operand(grad_q), grad_logits)
    kernel = backward_kernels.key_gradients
    viewers = launcher.viewers(kernel)
    launcher.run(
        kernel, (viewers.numel() // 2 * launcher.kv_heads,), *shared, viewers, _operand(grad_k), _operand(grad_v)
    )
    return Gradients(grad_q, grad_k, grad_v, grad_logits)


def block(logits: Logits, normalizer: Normalizer | None) -> Tensor:
    launcher, kernel = _Launcher(logits), readouts.block
    out = launcher.empty(launcher.keys).fill_(-torch.inf if normalizer is None else 0)
    launcher.run(kernel, (launcher.row_tiles(kernel), launcher.splits(kernel)), _per_row(normalizer), out)
    return out


def top_k(logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
    launcher, kernel = _Launcher(logits), readouts.top_k
    if not 0 < count <= min(launcher.keys, launcher.tiling(kernel).keys):
        raise ValueError(f"The Triton kernel cannot take the top {count} of {launcher.keys} keys.")
    values, keys = launcher.empty(count), launcher.empty(count, torch.int64)
    launcher.run(kernel, (launcher.row_tiles(kernel),), _per_row(normalizer), count, values, keys)
    values, order = values.sort(dim=3, descending=True, stable=True)
    return values, keys.gather(3, order)


def spans(logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
    launcher, kernel = _Launcher(logits), readouts.spans
    out = launcher.empty(len(spans))
    launcher.run(
        kernel, (launcher.row_tiles(kernel), len(spans)), _per_row(normalizer), spans.contiguous(), out, take_max
    )
    return out


def columns(logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
    launcher, kernel = _Launcher(logits), readouts.columns
    batch, heads, queries, keys = logits.shape
    out, viewers = normalizer.lse.new_empty(batch, heads, 1, keys), launcher.viewers(kernel)
    weights = None if weights is None else weights.expand(batch, heads, queries, 1).contiguous()
    arguments = (_per_row(normalizer), weights, viewers, out, heads // launcher.kv_heads, take_max)
    launcher.run(kernel, (viewers.numel() // 2 * heads,), *arguments, groups=heads)
    return out
