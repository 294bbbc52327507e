"""Allocates results and launches the kernels. Nothing here waits for the GPU."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ...spec import Dropout, Logits, Normalizer
from ..interface import FEW_ROWS, Forward, Gradients, KeptKeys, empty_output, has_few_rows
from . import backward as backward_kernels
from . import forward as forward_kernels
from . import readouts, tuning
from .arguments import (
    Launch,
    Operand,
    Problem,
    cells_operand,
    constant,
    descriptor,
    layout_of,
    packed_operand,
    padded,
    readable,
    rows_operand,
)
from .tiles import INTERPRETED

_FEWEST_TILES_IN_A_SPLIT = 1 if INTERPRETED else 4  # with fewer, the second launch costs more than it saves
_new: Any = tuple.__new__  # makes a named tuple with no call into Python
_MERGE = tuning.Tiling(FEW_ROWS, 16, 4, 1)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _by_sequence(logits: Logits) -> tuple[Any, Any, Any]:
    """The mask's intervals and padding, as the kernels read them."""
    start, end, key_valid = logits.mask.start, logits.mask.end, logits.mask.key_valid
    batch, _, queries, keys = logits.shape
    if start is not None and end is not None:
        start, end = (bound.expand(batch, 1, queries, 1).contiguous() for bound in (start, end))
    return start, end, None if key_valid is None else key_valid.expand(batch, 1, 1, keys).contiguous().view(torch.uint8)


def _splits(chip: tuning.Chip, row_tiles: int, key_tiles: int) -> int:
    """How many programs share the keys of a tile of rows, so that every processor has two."""
    wanted = 2 * chip.processors // row_tiles
    return max(1, min(wanted, key_tiles // _FEWEST_TILES_IN_A_SPLIT, forward_kernels.MOST_SPLITS.value))


class Launcher:
    """What the kernels of one call share: the operands, the mask, and how the work is cut into tiles."""

    def __init__(self, logits: Logits, value_size: int = 0, features: tuning.Features = "plain") -> None:
        self.logits, self.value_size, self.device = logits, value_size, logits.q.device
        self.batch, self.heads, self.queries, self.keys = logits.shape
        self.chip, self.kv_heads = tuning.chip_of(self.device), logits.k.shape[1]
        self.q, self.k = rows_operand(logits.q), rows_operand(logits.k)
        self.start, self.end, self.key_valid = _by_sequence(logits)
        if self.key_valid is not None and not has_few_rows(logits):  # with few rows, trimming costs more than it saves
            self.start, self.end = self._without_outer_padding(self.start, self.end, self.key_valid)
        key_valid, allowed = logits.mask.key_valid, logits.mask.allowed
        self._dense = cells_operand(None if allowed is None else allowed.view(torch.uint8)), cells_operand(logits.bias)
        self.edits = logits.edits.number if logits.edits else 0
        self._edits: tuple[Any, Any] = None, None
        if (edits := logits.edits) is not None:
            rows = packed_operand(edits.rows.view(torch.uint8), edits.number)
            self._edits = rows, packed_operand(edits.bias, self.keys)
        if any(self._dense) or edits is not None:
            features = "dense"
        elif features == "plain" and (key_valid is not None or logits.softcap is not None):
            features = "extras"
        size = padded(max(logits.q.shape[3], value_size))
        self.work = tuning.Work(size, logits.q.itemsize, has_few_rows(logits), features)

    def _without_outer_padding(self, start: Any, end: Any, key_valid: Tensor) -> tuple[Any, Any]:
        shape = (self.batch, 1, self.queries, 1)
        first = key_valid.argmax(3, keepdim=True).int().expand(shape)
        last = (self.keys - key_valid.flip(3).argmax(3, keepdim=True)).int().expand(shape)
        if start is not None:
            first, last = torch.maximum(start, first), torch.minimum(end, last)
        return first.contiguous(), last.contiguous()

    def tiling(self, kernel: Any) -> tuning.Tiling:
        return tuning.tiling_for(kernel.__name__, self.chip, self.work)

    def rows_by_tma(self, kernel: Any) -> int | None:
        """How many queries the copy engine fetches at once, or None if the kernel loads them itself."""
        tiling = self.tiling(kernel)
        return tiling.rows if tiling.tma else None

    def keys_by_tma(self, kernel: Any) -> int | None:
        """The same for keys and values. The copy engine cannot leave out padding, which may hold NaN."""
        tiling = self.tiling(kernel)
        return tiling.keys if tiling.tma and self.key_valid is None else None

    def row_tiles(self, kernel: Any) -> int:
        rows = self.queries * self.heads // self.kv_heads
        return self.batch * self.kv_heads * _ceil_div(rows, self.tiling(kernel).rows)

    def key_tiles(self, kernel: Any) -> int:
        return _ceil_div(self.keys, self.tiling(kernel).keys)

    def splits(self, kernel: Any) -> int:
        return _splits(self.chip, self.row_tiles(kernel), self.key_tiles(kernel))

    def viewers(self, kernel: Any) -> Tensor:
        """[B,tiles,4]: for each tile of keys, the queries that may see some of it, and those that see all of it."""
        if self.start is None or self.end is None:
            viewers = torch.zeros(self.batch, self.key_tiles(kernel), 4, dtype=torch.int32, device=self.device)
            viewers[:, :, 1::2] = self.queries
            return viewers
        width = self.tiling(kernel).keys
        edges = torch.arange(0, self.keys, width, dtype=torch.int32, device=self.device).repeat(2, self.batch, 1)
        bounds = torch.stack([self.end, self.start]).view(2, self.batch, self.queries)
        # Before these queries every end, or every start, is at or before the tile's first key.
        up_to = torch.searchsorted(bounds.cummax(2).values, edges, right=True, out_int32=True)
        # From these on, every one is past its last key.
        from_on = torch.searchsorted(bounds.flip(2).cummin(2).values.flip(2), edges + width, out_int32=True)
        return torch.stack([up_to[0], from_on[1], from_on[0], up_to[1]], dim=2)

    def empty(self, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(self.batch, self.heads, self.queries, width, dtype=dtype, device=self.device)

    def problem(self, kernel: Any, groups: int | None = None) -> Problem:
        q, _, scale, softcap, _, bias, edits = self.logits
        tiling, groups = self.tiling(kernel), groups or self.kv_heads
        # Triton's default for fp32 is TF32, which has the precision of fp16.
        precision = "tf32x3" if q.itemsize == 4 and not self.chip.is_amd else "ieee"
        sizes = q.shape[3], padded(q.shape[3]), self.value_size, padded(self.value_size)
        # Folding skips a rounding that readers make, which shows in fp32's row sums once logits pass 100.
        folds_scale = q.itemsize == 2 and softcap is None and bias is None and edits is None and scale > 1e-30
        options = precision, folds_scale, self.edits, padded(self.edits)
        constants = map(constant, (self.heads // groups, *sizes, tiling.rows, tiling.keys, *options))
        mask = self.start, self.end, self.key_valid, *self._dense, *self._edits
        numbers = float(scale), None if softcap is None else float(softcap), groups
        return Problem._make((self.q, self.k, *mask, *numbers, *constants))

    def launch(self, kernel: Any, *grid: int) -> Launch:
        return Launch(kernel, grid, self.device, self.tiling(kernel))

    def run(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, groups: int | None = None) -> None:
        self.launch(kernel, *grid)(self.problem(kernel, groups), self.queries, self.keys, *arguments)


def _per_row(tensors: Any) -> Any:
    return tensors and tuple(tensor.contiguous() for tensor in tensors)


def _dropout(dropout: Dropout | None) -> tuple[Tensor, int, float] | None:
    if dropout is None:
        return None
    probability, seeds = dropout
    return seeds.contiguous(), int(probability * 2**24), 1 / (1 - probability) if probability < 1 else 0.0


class _Repeated:
    """A launch under one mask, for any q and k that are laid out as the first, which are `readable`.

    It keeps no q or k alive, and does as little as it can in a call: a decoding step makes one for each layer.
    """

    def __init__(self, launcher: Launcher, kernel: Any) -> None:
        problem = launcher.problem(kernel)
        self._q_layout, self._k_layout, self._rest = problem.q[1:], problem.k[1:], problem[2:]
        self._rows, self._keys, self._chip = launcher.logits.shape[:3], launcher.keys, launcher.chip
        self._like_rows = launcher.empty(1)  # `empty_like` is the quickest way to allocate

    def _problem(self, q: Tensor, k: Tensor) -> Problem:
        return _new(Problem, (_new(Operand, (q, *self._q_layout)), _new(Operand, (k, *self._k_layout)), *self._rest))

    def _with_keys(self, k_layout: tuple[Any, ...], mask: tuple[Any, ...], keys: int) -> Any:
        other = object.__new__(type(self))
        vars(other).update(vars(self), _k_layout=k_layout, _rest=(*mask, *self._rest[3:]), _keys=keys)
        return other

    def _empty(self, width: int) -> Tensor:
        return self._like_rows.new_empty((*self._rows, width))


class RepeatedForward(_Repeated):
    """The forward kernel's launch. With `tokens_first` its output is [B,Q,H,Dv], as a model wants it."""

    def __init__(
        self,
        logits: Logits,
        v: Tensor | None,
        sinks: Tensor | None,
        dropout: Dropout | None,
        with_moments: bool,
        tokens_first: bool = False,
    ) -> None:
        value_size, kernel = 0 if v is None else v.shape[3], forward_kernels.forward
        extras: tuning.Features = "extras" if with_moments or dropout else "plain"
        launcher = Launcher(logits, value_size, "moments" if with_moments and v is not None else extras)
        super().__init__(launcher, kernel)
        if v is not None:
            # Written in its final dtype, except by the interpreter, which rounds to bf16 wrongly.
            out = empty_output(logits.q, value_size, None if INTERPRETED else v.dtype)
            if tokens_first:
                out = out.new_empty(launcher.batch, launcher.queries, launcher.heads, value_size).transpose(1, 2)
            self._v_layout, self._out_layout = layout_of(v), layout_of(out)
            out = out.transpose(1, 2) if tokens_first else out
            like: dict[str, Any] = {"dtype": out.dtype, "device": out.device}
            self._new_out = functools.partial(torch.empty_strided, out.shape, out.stride(), **like)
        self._sinks, self._dropout, self._with_moments = cells_operand(sinks), _dropout(dropout), with_moments
        self._splits, self._tile = launcher.splits(kernel), launcher.keys_by_tma(kernel)
        self._forward = launcher.launch(kernel, launcher.row_tiles(kernel), self._splits)
        self._merge = Launch(forward_kernels.merge, (math.prod(self._rows),), launcher.device, _MERGE)

    def for_other_keys(self, logits: Logits, v: Tensor) -> RepeatedForward:
        """Adapts a launch for few rows to any number of keys, under a mask that has the same parts."""
        other = self._with_keys(layout_of(logits.k), _by_sequence(logits), logits.k.shape[2])
        row_tiles, width = self._forward.grid[0], self._forward.tiling.keys
        other._v_layout, other._splits = layout_of(v), _splits(self._chip, row_tiles, _ceil_div(other._keys, width))
        other._forward = self._forward.on_grid(row_tiles, other._splits)
        return other

    def __call__(self, q: Tensor, k: Tensor, v: Tensor | None) -> Forward:
        problem, splits, (_, heads, queries) = self._problem(q, k), self._splits, self._rows
        out = values = written = None
        if v is not None:
            out = self._new_out()
            values, written = _new(Operand, (v, *self._v_layout)), _new(Operand, (out, *self._out_layout))
        lse, residual = torch.empty_like(self._like_rows), torch.empty_like(self._like_rows)
        moments = self._empty(4) if self._with_moments else None
        results = written, lse, residual, moments
        partials = self._empty(splits * (problem.PADDED_VALUE_SIZE.value + 4)) if splits > 1 else lse
        tiles = (descriptor(problem.k, self._tile), descriptor(values, self._tile)) if self._tile else (None, None)
        self._forward(problem, queries, self._keys, values, *tiles, self._sinks, self._dropout, results, partials)
        if splits > 1:
            sizes = problem.VALUE_SIZE, problem.PADDED_VALUE_SIZE
            self._merge(heads, queries, splits, self._sinks, results, partials, *sizes)
        return _new(Forward, (out, _new(Normalizer, (lse, residual)), moments, "triton"))


def forward(
    logits: Logits, v: Tensor | None, sinks: Tensor | None, dropout: Dropout | None, with_moments: bool
) -> Forward:
    q, k, v = readable(logits.q), readable(logits.k), None if v is None else readable(v)
    return RepeatedForward(logits._replace(q=q, k=k), v, sinks, dropout, with_moments)(q, k, v)


def backward(
    logits: Logits,
    normalizer: Normalizer,
    v: Tensor,
    dropout: Dropout | None,
    grad_out: Tensor,
    delta: Tensor,
    with_logits: bool,
    with_edits: bool,
) -> Gradients:
    launcher = Launcher(logits, v.shape[3], "extras" if dropout else "plain")
    values, grad_rows = rows_operand(v), rows_operand(grad_out)
    shared = _per_row(normalizer), values, _dropout(dropout), grad_rows, delta.contiguous()
    grad_q = empty_output(logits.q, logits.q.shape[3])
    grad_k, grad_v = delta.new_empty(logits.k.shape), delta.new_empty(v.shape)
    grad_logits = launcher.empty(launcher.keys).zero_() if with_logits else None
    kernel = backward_kernels.query_gradients
    tiles = (descriptor(each, launcher.keys_by_tma(kernel)) for each in (launcher.k, values))
    launcher.run(kernel, (launcher.row_tiles(kernel),), *shared, *tiles, rows_operand(grad_q), grad_logits)
    kernel = backward_kernels.key_gradients
    grid = (launcher.batch * launcher.kv_heads * launcher.key_tiles(kernel),)
    grad_edits = delta.new_empty(*logits.k.shape[:3], padded(launcher.edits)) if with_edits else None
    tiles = (descriptor(each, launcher.rows_by_tma(kernel)) for each in (launcher.q, grad_rows))
    results = tuple(map(rows_operand, (grad_k, grad_v, grad_edits)))
    launcher.run(kernel, grid, *shared, *tiles, launcher.viewers(kernel), results)
    if grad_edits is not None:
        grad_edits = grad_edits[..., : launcher.edits].sum(1, keepdim=True).mT
    return Gradients(grad_q, grad_k, grad_v, grad_logits, grad_edits)


def block(logits: Logits, normalizer: Normalizer | None) -> Tensor:
    launcher, kernel = Launcher(logits), readouts.block
    out = launcher.empty(launcher.keys).fill_(-torch.inf if normalizer is None else 0)
    launcher.run(kernel, (launcher.row_tiles(kernel), launcher.splits(kernel)), _per_row(normalizer), out)
    return out


def top_k(logits: Logits, normalizer: Normalizer, count: int) -> tuple[Tensor, Tensor]:
    launcher, kernel = Launcher(logits), readouts.top_k
    if not 0 < count <= min(launcher.keys, launcher.tiling(kernel).keys):
        raise ValueError(f"The Triton kernel cannot take the top {count} of {launcher.keys} keys.")
    values, keys = launcher.empty(count), launcher.empty(count, torch.int64)
    launcher.run(kernel, (launcher.row_tiles(kernel),), _per_row(normalizer), count, values, keys)
    values, order = values.sort(dim=3, descending=True, stable=True)
    return values, keys.gather(3, order)


def spans(logits: Logits, normalizer: Normalizer, spans: Tensor, take_max: bool) -> Tensor:
    launcher, kernel = Launcher(logits), readouts.spans
    out = launcher.empty(len(spans))
    launcher.run(
        kernel, (launcher.row_tiles(kernel), len(spans)), _per_row(normalizer), spans.contiguous(), out, take_max
    )
    return out


def columns(logits: Logits, normalizer: Normalizer, weights: Tensor | None, take_max: bool) -> Tensor:
    launcher, kernel = Launcher(logits), readouts.columns
    batch, heads, queries, keys = logits.shape
    out = normalizer.lse.new_empty(batch, heads, 1, keys)
    weights = None if weights is None else weights.expand(batch, heads, queries, 1).contiguous()
    q_tiles = descriptor(launcher.q, launcher.rows_by_tma(kernel))
    arguments = q_tiles, _per_row(normalizer), weights, launcher.viewers(kernel), out, heads // launcher.kv_heads
    launcher.run(kernel, (batch * heads * launcher.key_tiles(kernel),), *arguments, take_max, groups=heads)
    return out


class RepeatedKeep(_Repeated):
    """The launch of the `keep` kernel. Every call must have the same `with_logits`."""

    def __init__(self, logits: Logits) -> None:
        launcher, kernel = Launcher(logits), readouts.keep
        super().__init__(launcher, kernel)
        self._keep = launcher.launch(kernel, launcher.batch * launcher.kv_heads * launcher.key_tiles(kernel))
        self._layouts: dict[int, tuple[Any, ...]] = {}  # of the kept keys, by their number
        self._groups = launcher.batch * launcher.kv_heads

    def like(self, forward: RepeatedForward) -> RepeatedKeep:
        """Adapts this launch to the keys and the mask that `for_other_keys` gave to `forward`."""
        other = self._with_keys(forward._k_layout, forward._rest[:3], forward._keys)
        other._keep = self._keep.on_grid(self._groups * _ceil_div(other._keys, self._keep.tiling.keys))
        other._layouts = {}
        return other

    def __call__(
        self, q: Tensor, k: Tensor, kept: KeptKeys, verdicts: Tensor, entry: int, with_logits: bool
    ) -> Tensor | None:
        keys, is_written = kept
        if (slots := keys.shape[2]) not in self._layouts:
            self._layouts[slots] = layout_of(keys)
        copies, out = _new(Operand, (keys, *self._layouts[slots])), self._empty(self._keys) if with_logits else None
        self._keep(self._problem(q, k), self._rows[2], self._keys, copies, is_written, slots, verdicts, entry, out)
        return out


def keep(logits: Logits, kept: KeptKeys, verdicts: Tensor, entry: int, with_logits: bool) -> Tensor | None:
    q, k = readable(logits.q), readable(logits.k)
    return RepeatedKeep(logits._replace(q=q, k=k))(q, k, kept, verdicts, entry, with_logits)
