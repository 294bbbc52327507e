"""What the kernels are given, and how a launch finds its machine code.

Triton would compile again for each integer that is 1 or a multiple of 16, and for each pointer's alignment. Here it
compiles for stand-ins that keep only the kinds of the arguments. So a new length compiles nothing, and the first-use
check runs the very code that later calls run.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..interface import VECTOR_BYTES
from .tiles import INTERPRETED
from .tuning import Tiling

constant = functools.lru_cache(maxsize=None, typed=True)(tl.constexpr)

_ANY_INT32, _ANY_INT64 = 3, 2**32 + 1


class Operand(NamedTuple):
    """A 4-D tensor. Strides count `UNIT` elements, which tells the compiler that rows are aligned."""

    pointer: Any
    batch_stride: int
    head_stride: int
    row_stride: int
    column_stride: Any
    UNIT: Any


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
    FOLDS_SCALE: Any


def padded(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


def _strides(tensor: Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride())]


def _unit(rows: Tensor) -> int:
    row_bytes = rows.shape[3] * rows.itemsize
    return VECTOR_BYTES // rows.itemsize if row_bytes and row_bytes % VECTOR_BYTES == 0 else 1


def readable(rows: Tensor) -> Tensor:
    """`rows` itself if it can be read in whole vectors, or else a copy that can."""
    unit, (batch, head, row, column) = _unit(rows), _strides(rows)
    is_aligned = unit == 1 or (rows.data_ptr() % VECTOR_BYTES == 0 and (batch | head | row) % unit == 0)
    has_own_cells = (column == 1 or rows.shape[3] <= 1) and (row != 0 or rows.shape[2] <= 1)
    if is_aligned and has_own_cells and not rows.is_neg():
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def rows_operand(rows: Tensor | None) -> Any:
    """For queries, keys, values and their like."""
    if rows is None:
        return None
    rows = readable(rows)
    unit, (batch, head, row, _) = _unit(rows), _strides(rows)
    return Operand(rows, batch // unit, head // unit, row // unit, constant(1), constant(unit))


def cells_operand(cells: Tensor | None) -> Any:
    """For masks, biases and sinks, which may have any strides."""
    if cells is None:
        return None
    cells = cells.resolve_neg()
    batch, head, row, column = _strides(cells)
    return Operand(cells, batch, head, row, constant(1) if column == 1 else column, constant(1))


def descriptor(operand: Operand | None, rows: int) -> TensorDescriptor | None:
    """For the copy engine (TMA) to fetch `rows` rows of one head at a time, if they are aligned."""
    if operand is None or operand.UNIT.value == 1:
        return None
    *sizes, width = operand.pointer.shape
    strides = operand[1:4]
    shape = [size if stride else 1 for size, stride in zip(sizes, strides)]
    in_elements = [stride * operand.UNIT.value or width for stride in strides]
    return TensorDescriptor(operand.pointer, [*shape, width], [*in_elements, 1], [1, 1, rows, padded(width)])


@dataclasses.dataclass(frozen=True)
class _Pointer:
    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else self.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class _Tiles:
    dtype: torch.dtype
    shape: tuple[int, ...]


_pointer = functools.cache(_Pointer)


def _kind(value: Any) -> Any:
    """A hashable stand-in for all values that run the same machine code."""
    if isinstance(value, Tensor):
        return _pointer(value.dtype, False)
    if type(value) is Operand:
        pointer = _pointer(value.pointer.dtype, value.UNIT.value > 1)
        return Operand(pointer, _ANY_INT64, _ANY_INT64, _kind(value.row_stride), _kind(value.column_stride), value.UNIT)
    if type(value) is int:
        return _ANY_INT32 if -(2**31) <= value < 2**31 else _ANY_INT64
    if type(value) is float:
        return 0.5
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_kind, value))
    if type(value) is TensorDescriptor:
        return _Tiles(value.base.dtype, tuple(value.block_shape))
    return value


def _stand_in(kind: Any) -> Any:
    if type(kind) is not _Tiles:
        return kind
    width = kind.shape[3]
    return TensorDescriptor(_pointer(kind.dtype, True), list(kind.shape), [width, width, width, 1], list(kind.shape))


_binaries: dict[Hashable, Any] = {}


class Launch:
    """A kernel on a grid. Every call must pass arguments of the same kinds as the first."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], device: torch.device, tiling: Tiling) -> None:
        self._kernel, self._grid, self._device, self._tiling = kernel, (*grid, 1, 1)[:3], device, tiling
        self._run: Callable[..., Any] | None = kernel[grid] if INTERPRETED else None

    def binary(self, arguments: tuple[Any, ...]) -> Any:
        """The kernel, compiled for the current device."""
        kinds, tiling = _kind(arguments), self._tiling
        key = self._kernel.__name__, self._device, tiling, kinds
        if (binary := _binaries.get(key)) is None:
            options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}
            binary = _binaries[key] = self._kernel.warmup(*map(_stand_in, kinds), grid=(1,), **options)
        return binary

    def __call__(self, *arguments: Any) -> None:
        if self._device.index is not None and self._device.index != torch.cuda.current_device():
            with torch.cuda.device(self._device):
                return self(*arguments)
        if self._run is None:
            self._run = self.binary(arguments)[self._grid]
        self._run(*arguments)
