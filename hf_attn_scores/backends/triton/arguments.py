"""What the kernels are given, and how a launch finds its machine code.

Triton would compile again for each integer that is 1 or a multiple of 16, and for each pointer's alignment. Here it
compiles for stand-ins that keep only the kinds of the arguments. So a new length compiles nothing, and the first-use
check runs the very code that later calls run.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
import triton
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
    edit_rows: Operand | None  # [B,H,Q,EDITS]
    edit_bias: Operand | None  # [B,1,EDITS,K]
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
    EDITS: Any
    PADDED_EDITS: Any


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


def layout_of(rows: Tensor) -> tuple[Any, ...]:
    """All of an `Operand` but its pointer, for `readable` rows."""
    unit, (batch, head, row, _) = _unit(rows), _strides(rows)
    return batch // unit, head // unit, row // unit, constant(1), constant(unit)


def rows_operand(rows: Tensor | None) -> Any:
    """The `Operand` of queries, keys, values and their like."""
    return None if rows is None else Operand(rows := readable(rows), *layout_of(rows))


def cells_operand(cells: Tensor | None) -> Any:
    """The `Operand` of a mask, a bias or sinks, which may have any strides."""
    if cells is None:
        return None
    cells = cells.resolve_neg()
    batch, head, row, column = _strides(cells)
    return Operand(cells, batch, head, row, constant(1) if column == 1 else column, constant(1))


def packed_operand(tensor: Tensor, width: int) -> Operand:
    """The `Operand` of a small tensor, which is copied unless it has `width` adjacent columns."""
    tensor = tensor.expand(-1, -1, -1, width).contiguous()
    batch, head, row, _ = _strides(tensor)
    return Operand(tensor, batch, head, row, constant(1), constant(1))


def descriptor(operand: Operand | None, rows: int | None) -> TensorDescriptor | None:
    """Lets the copy engine (TMA) fetch `rows` rows of one head at a time, if they are aligned."""
    if operand is None or rows is None or operand.UNIT.value == 1:
        return None
    *sizes, width = operand.pointer.shape
    strides = operand[1:4]
    shape = [size if stride else 1 for size, stride in zip(sizes, strides)]
    in_elements = [stride * operand.UNIT.value or width for stride in strides]
    return TensorDescriptor(operand.pointer, [*shape, width], [*in_elements, 1], [1, 1, rows, padded(width)])


@dataclasses.dataclass
class _Pointer:
    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else self.dtype.itemsize


def _stand_in(value: Any) -> Any:
    """What Triton compiles for, in place of `value`."""
    if isinstance(value, Tensor):
        return _Pointer(value.dtype, False)
    if type(value) is Operand:
        pointer = _Pointer(value.pointer.dtype, value.UNIT.value > 1)
        return Operand(pointer, _ANY_INT64, _ANY_INT64, *map(_stand_in, value[3:]))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_stand_in, value))
    if type(value) is int:
        return _ANY_INT32 if value < 2**31 else _ANY_INT64
    return value


def _kinds(values: tuple[Any, ...]) -> Hashable:
    """A key that is equal for arguments whose stand-ins compile alike, and is quicker to make than they are.

    A descriptor's dtype and tile follow from the other arguments.
    """
    kinds: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is tl.constexpr:
            kinds.append(value.value)
        elif value is None or kind is bool:
            kinds.append(value)
        elif kind is int:
            kinds.append(int if value < 2**31 else "int64")
        elif kind is Operand:
            kinds.append(
                (value[0].dtype, value[3] < 2**31, type(value[4]) is int and (value[4] < 2**31,), value[5].value)
            )
        elif isinstance(value, tuple):
            kinds.append(_kinds(value))
        else:
            kinds.append(value.dtype if isinstance(value, Tensor) else kind)
    return tuple(kinds)


_binaries: dict[Hashable, Any] = {}


class Launch:
    """A kernel on a grid. Every call must pass arguments of the same kinds as the first."""

    def __init__(self, kernel: Any, grid: tuple[int, ...], device: torch.device, tiling: Tiling) -> None:
        self._kernel, self.grid, self._device, self.tiling = kernel, (*grid, 1, 1)[:3], device, tiling
        self._index, self._binary = device.index, None

    def on_grid(self, *grid: int) -> Launch:
        other = Launch(self._kernel, grid, self._device, self.tiling)
        other._binary = self._binary
        return other

    def binary(self, arguments: tuple[Any, ...]) -> Any:
        """The kernel, compiled for the current device."""
        tiling = self.tiling
        key = self._kernel.__name__, self._device, tiling, _kinds(arguments)
        if (binary := _binaries.get(key)) is None:
            options = {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": False}
            binary = _binaries[key] = self._kernel.warmup(*_stand_in(arguments), grid=(1,), **options)
        return binary

    def __call__(self, *arguments: Any) -> None:
        if INTERPRETED.value:
            return self._kernel[self.grid](*arguments)
        if self._index is not None and self._index != torch.cuda.current_device():
            with torch.cuda.device(self._index):
                return self(*arguments)
        binary = self._binary = self._binary or self.binary(arguments)
        stream = triton.runtime.driver.active.get_current_stream(self._index)
        # As torch.compile launches: Triton's own wrapper would describe each launch for a profiler's hooks.
        binary.run(*self.grid, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)
