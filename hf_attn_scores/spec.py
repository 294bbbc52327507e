"""What defines the logits, and the checks on it.

Every tensor here is 4-D, [batch, head, row, column], and an axis of size 1 broadcasts.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
MAX_LENGTH = 2**31 - 1024  # positions are int32 in the kernels, with room to round up to a tile
BLOCK_CELLS = 1 << 22  # of a block on the CPU, where it should stay in the cache
_LARGEST_BLOCK = 1 << 26
_MEMORY_PER_CELL = 1280  # bytes of a card: a formula holds about ten fp32 blocks at once, which is then 3% of it
_UNKNOWN_MEMORY = 16 << 30  # for a device that does not say, such as MPS, which shares the host's

ALL = slice(None)
Selector = slice | Tensor


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype != torch.float64 else dtype


def block_cells(device: torch.device) -> int:
    """The most cells of a map that exist at once in a blockwise loop.

    Each block costs the same time in Python, so an accelerator needs large ones to stay busy.
    """
    if device.type == "cpu":
        return BLOCK_CELLS
    properties = getattr(getattr(torch, device.type, None), "get_device_properties", None)
    memory = getattr(properties(device), "total_memory", _UNKNOWN_MEMORY) if properties else _UNKNOWN_MEMORY
    # The nearest power of two, since cards report a little less than their nominal size.
    return min(_LARGEST_BLOCK, 1 << round(math.log2(memory / _MEMORY_PER_CELL)))


def select(tensor: Tensor, *selectors: Selector) -> Tensor:
    """Select along the leading axes, one selector each, leaving alone those that broadcast."""
    for axis, selector in enumerate(selectors):
        if selector is ALL or tensor.shape[axis] == 1:
            continue
        if isinstance(selector, slice):
            tensor = tensor[(ALL,) * axis + (selector,)]
        else:
            tensor = tensor.index_select(axis, selector.to(tensor.device))
    return tensor


def select_optional(tensor: Tensor | None, *selectors: Selector) -> Tensor | None:
    return None if tensor is None else select(tensor, *selectors)


def unexpand(tensor: Tensor) -> Tensor:
    """Shrink axes that were only expanded back to size 1, so that a copy does not fill them in."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(0, 1) if stride == 0 else ALL for stride in tensor.stride())]


class Rule(NamedTuple):
    """A mask known only as a function of positions. It is evaluated a block of rows at a time."""

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    batches: Tensor
    rows: Tensor
    columns: Tensor

    @property
    def positions(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.batches, self.rows, self.columns

    def evaluate(self) -> Tensor:
        allowed = self.function(self.batches, self.rows, self.columns)
        return allowed[(None,) * (4 - allowed.dim())]


class Band(NamedTuple):
    """How many keys before and after its own a query sees, with the last query on the last key. None is all."""

    behind: int | None
    ahead: int | None


class Mask(NamedTuple):
    """Which keys each query sees. A key is visible if every part that is present says so."""

    start: Tensor | None = None  # int32 [B,1,Q,1], present together with `end`
    end: Tensor | None = None  # exclusive; either may lie outside the keys
    key_valid: Tensor | None = None  # bool [B,1,1,K]
    allowed: Tensor | None = None  # bool [B,H,Q,K]
    rule: Rule | None = None
    band: Band | None = None  # the same limits as `start` and `end`, for kernels that take no intervals

    @staticmethod
    def banded(queries: int, keys: int, causal: bool, window: int | None, device: torch.device) -> Mask:
        """A causal or windowed mask, with the last query on the last key. Without `causal`, a window is two-sided."""
        if window is None and (not causal or queries == 1):
            return Mask()
        position = torch.arange(keys - queries, keys, dtype=torch.int32, device=device).view(1, 1, queries, 1)
        reach = keys + queries if window is None else min(window, keys + queries)
        band = Band(None if window is None else reach - 1, 0 if causal else reach - 1)
        return Mask(position + (1 - reach), position + (1 if causal else reach), band=band)

    def narrowed(self, start: Tensor, end: Tensor) -> Mask:
        if self.start is not None and self.end is not None:
            start, end = torch.maximum(start, self.start), torch.minimum(end, self.end)
        return self._replace(start=start, end=end, band=None)

    def select(self, batches: slice, heads: slice, rows: Selector, columns: Selector) -> Mask:
        """The mask of some cells. `columns` must not decrease, so that an interval of keys stays an interval."""

        def bound(tensor: Tensor | None) -> Tensor | None:
            if tensor is None:
                return None
            tensor = select(tensor, batches, ALL, rows)
            if isinstance(columns, slice):
                return tensor - columns.start if columns.start else tensor
            return torch.searchsorted(columns.to(tensor.device), tensor.long().contiguous(), out_int32=True)

        def cells(tensor: Tensor) -> Tensor:
            return select(tensor, batches, heads, rows, columns)

        key_valid, allowed = (None if part is None else cells(part) for part in (self.key_valid, self.allowed))
        rule = self.rule and Rule(self.rule.function, *map(cells, self.rule.positions))
        return Mask(bound(self.start), bound(self.end), key_valid, allowed, rule)

    def without_rule(self, device: torch.device) -> Mask:
        """Evaluates the rule for every cell: select a block first."""
        if self.rule is None:
            return self
        allowed = self.rule.evaluate().to(device)
        return self._replace(allowed=allowed if self.allowed is None else allowed & self.allowed, rule=None)

    def visible(self, keys: int, device: torch.device) -> Tensor | None:
        """The mask as one boolean tensor, or None if it hides nothing."""
        mask = self.without_rule(device)
        visible = None
        if mask.start is not None and mask.end is not None:
            key = torch.arange(keys, device=device)
            visible = (key >= mask.start) & (key < mask.end)
        for part in (mask.key_valid, mask.allowed):
            if part is not None:
                visible = part if visible is None else visible & part
        return visible

    def tensors(self) -> dict[str, Any]:
        """Each part that is a tensor, by name, with None for one that is absent."""
        return {"start": self.start, "end": self.end, "key_valid": self.key_valid, "allowed": self.allowed}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Mask:
        parts: dict[str, Any] = {name: None if t is None else function(t) for name, t in self.tensors().items()}
        return Mask(**parts, rule=self.rule, band=self.band)


class Edits(NamedTuple):
    """A few changes to the logits, in linear memory. Each adds a number for each key to the rows that it marks."""

    rows: Tensor  # bool [B,H,Q,E]
    bias: Tensor  # fp32 [B,1,E,K]; -inf hides a key

    @property
    def number(self) -> int:
        return self.rows.shape[3]

    def select(self, batches: slice, heads: slice, rows: Selector, columns: Selector) -> Edits:
        return Edits(select(self.rows, batches, heads, rows), select(self.bias, batches, ALL, ALL, columns))

    def added_to(self, scores: Tensor) -> Tensor:
        for edit in range(self.rows.shape[3]):
            scores = scores + torch.where(self.rows[..., edit, None], self.bias[:, :, edit, None], 0)
        return scores


class Logits(NamedTuple):
    """The tensors and options that define the logits of a call.

    They are ``softcap * tanh(scale * q.k / softcap) + bias + edits`` where the mask lets a key be seen, and -inf
    elsewhere.
    """

    q: Tensor  # [B,H,Q,D]
    k: Tensor  # [B,Hkv,K,D]
    scale: float
    softcap: float | None = None
    mask: Mask = Mask()
    bias: Tensor | None = None  # [B,H,Q,K]; the lower half of its dtype's range hides a key, as -inf does
    edits: Edits | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return shape_of(self)

    @property
    def form(self) -> LogitForm:
        return form_of(self)

    def tensors(self) -> dict[str, Any]:
        """Each tensor that defines the logits, by name, with None for one that is absent."""
        edit_rows, edit_bias = self.edits or (None, None)
        added = {"bias": self.bias, "edit_rows": edit_rows, "edit_bias": edit_bias}
        return {"q": self.q, "k": self.k, **self.mask.tensors(), **added}

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> Logits:
        return self.form.map_tensors(function).of(function(self.q), function(self.k))

    def select(self, batches: slice = ALL, heads: slice = ALL, rows: Selector = ALL, columns: Selector = ALL) -> Logits:
        """The logits of some cells. `heads` covers whole groups that share a KV head, or lies within one group."""
        kv_heads = ALL
        if heads is not ALL:
            group = self.q.shape[1] // self.k.shape[1]
            kv_heads = slice(heads.start // group, -(-heads.stop // group))
        return Logits(
            self.q[batches, heads, rows],
            self.k[batches, kv_heads, columns],
            self.scale,
            self.softcap,
            self.mask.select(batches, heads, rows, columns),
            select_optional(self.bias, batches, heads, rows, columns),
            self.edits and self.edits.select(batches, heads, rows, columns),
        )

    def without_rule(self) -> Logits:
        return self if self.mask.rule is None else self._replace(mask=self.mask.without_rule(self.q.device))

    def row_blocks(self, cells_per_row: int | None = None) -> Iterator[tuple[slice, Logits]]:
        """Blocks of rows, at least one, small enough to be made dense. Any rule is evaluated."""
        batch, heads, queries, keys = self.shape
        step = max(1, block_cells(self.q.device) // max(1, cells_per_row or batch * heads * keys))
        for first in range(0, max(queries, 1), step):
            rows = slice(first, first + step)
            yield rows, self.select(rows=rows).without_rule()


class LogitForm(NamedTuple):
    """All of `Logits` but the queries and keys: what the layers of a forward pass have in common."""

    scale: float
    softcap: float | None
    mask: Mask
    bias: Tensor | None
    edits: Edits | None

    def of(self, q: Tensor, k: Tensor) -> Logits:
        return Logits(q, k, *self)

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> LogitForm:
        bias = None if self.bias is None else function(self.bias)
        edits = self.edits and Edits(*map(function, self.edits))
        return self._replace(mask=self.mask.map_tensors(function), bias=bias, edits=edits)


# Code that torch.compile traces calls these two directly: under torch 2.10 it cannot read a named tuple's properties.
def shape_of(logits: Logits) -> tuple[int, int, int, int]:
    batch, heads, queries, _ = logits.q.shape
    return batch, heads, queries, logits.k.shape[2]


def form_of(logits: Logits) -> LogitForm:
    return LogitForm(logits.scale, logits.softcap, logits.mask, logits.bias, logits.edits)


class Normalizer(NamedTuple):
    """What turns a row's logits into probabilities: ``p = exp(logit - lse - residual)``. Both are fp32 [B,H,Q,1].

    `lse` is each row's logsumexp, sink included, and -inf for a row with nothing to attend to. `residual` is what
    rounding it lost. Without that, a row of logits near -1e9 would read as 1 in every cell.
    """

    lse: Tensor
    residual: Tensor

    def select(self, batches: slice = ALL, heads: slice = ALL, rows: Selector = ALL) -> Normalizer:
        return Normalizer(self.lse[batches, heads, rows], self.residual[batches, heads, rows])

    def log_probability(self, logits: Tensor) -> Tensor:
        """`logits` are masked, so those of an empty row are -inf, and stay so."""
        return logits - self.lse.clamp(min=torch.finfo(self.lse.dtype).min) - self.residual


class Dropout(NamedTuple):
    probability: float
    seeds: Tensor  # int32 [B,H,Q,2]: a cell's fate depends on its row's seeds and its key alone

    def select(self, rows: slice) -> Dropout:
        return Dropout(self.probability, self.seeds[:, :, rows])


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, during which nothing may wait for a tensor's values."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')}"


def check_broadcasts(name: str, tensor: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if tensor.dim() > len(shape) or any(n != 1 and n != m for n, m in zip(tensor.shape[::-1], shape[::-1])):
        raise ValueError(f"`{name}` is {describe(tensor)}, which does not broadcast to {list(shape)}.")
    if tensor.device != device:
        raise ValueError(f"`{name}` is on {tensor.device} but `q` is on {device}. Move it with .to(q.device).")


def check_factors(q: Tensor, k: Tensor, v: Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if tensor.dim() != 4:
            raise ValueError(f"`{name}` must be [batch, heads, length, size], but it is {describe(tensor)}.")
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"`{name}` must be float32, bfloat16, float16 or float64, but it is {describe(tensor)}.")
        if tensor.dtype != q.dtype:
            raise TypeError(f"`{name}` is {tensor.dtype} but `q` is {q.dtype}. Cast them to one dtype.")
        if tensor.device != q.device:
            raise ValueError(f"`{name}` is on {tensor.device} but `q` is on {q.device}. Move them to one device.")
    (batch, heads, queries, size), (key_batch, kv_heads, keys, key_size) = q.shape, k.shape
    if key_batch != batch or key_size != size:
        raise ValueError(f"`k` is {describe(k)} but `q` is {describe(q)}: their batch and head sizes must agree.")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"`q` has {heads} heads, which is not a multiple of the {kv_heads} heads of `k`. "
            "The layout is [batch, heads, length, size]."
        )
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"`v` is {describe(v)} but `k` is {describe(k)}: all but their last sizes must agree.")
    if queries + keys > MAX_LENGTH:
        raise ValueError(f"`q` and `k` have {queries} and {keys} positions; the most is {MAX_LENGTH} together.")
