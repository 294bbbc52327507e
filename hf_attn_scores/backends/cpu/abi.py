"""The only place where a pointer crosses to C++. Mirrors csrc/abi.h, and checks all that the kernels take on trust."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from ...spec import MAX_LENGTH, Dropout, Logits, Normalizer, describe
from .library import Library

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
FLOAT32, BOOL, INT32, INT64 = (torch.float32,), (torch.bool,), (torch.int32,), (torch.int64,)
PAUSE_AFTER_NS = 1_000_000_000

_DTYPE_CODES = {dtype: code for code, dtype in enumerate((*FLOATS, *BOOL, *INT32, *INT64))}
_ABSENT = array("q", (0,) * 6)
_DONE, _PAUSED, _OUT_OF_MEMORY, _THREADS_FAILED = range(4)
_DOUBLE, _WORD = struct.Struct("d"), struct.Struct("q")

Shape = tuple[int, int, int, int]


class Call:
    """A kernel's argument struct, filled in the order of its fields. Every such struct begins with the logits."""

    def __init__(self, logits: Logits) -> None:
        self._words = array("q")
        self._operands: dict[str, tuple[int, Tensor]] = {}  # by name: the index of its address in `_words`, and itself
        batch, heads, queries, size = logits.q.shape
        _, kv_heads, keys, _ = logits.k.shape
        if min(batch, heads, kv_heads, queries, keys) < 1 or heads % kv_heads or queries + keys > MAX_LENGTH:
            raise ValueError(f"The CPU kernel cannot take q {describe(logits.q)} with k {describe(logits.k)}.")
        mask = logits.mask
        if mask.rule is not None or (mask.start is None) != (mask.end is None):
            raise ValueError("The CPU kernel needs a mask with no rule, and with both or neither of start and end.")
        self._rows, self._keys = (batch, heads, queries), (batch, kv_heads, keys)
        self._words.extend((batch, heads, kv_heads, queries, keys, size))
        self.real(logits.scale).real(logits.softcap or 0.0)
        self.per_row("q", logits.q, size, FLOATS).per_key("k", logits.k, size)
        self.per_row("start", mask.start, 1, INT32).per_row("end", mask.end, 1, INT32)
        self.input("key_valid", mask.key_valid, (batch, 1, 1, keys), BOOL)
        self.per_row("mask", mask.allowed, keys, BOOL).per_row("bias", logits.bias, keys, FLOATS)
        (edit_rows, edit_bias), edits = logits.edits or (None, None), logits.edits.number if logits.edits else 0
        self.integer(edits).per_row("edit_rows", edit_rows, edits, BOOL)
        self.input("edit_bias", edit_bias, (batch, 1, edits, keys), FLOAT32)

    def integer(self, value: int) -> Call:
        self._words.append(value)
        return self

    def real(self, value: float) -> Call:
        self._words.extend(_WORD.unpack(_DOUBLE.pack(value)))
        return self

    def input(self, name: str, tensor: Tensor | None, shape: Shape, dtypes: tuple[torch.dtype, ...]) -> Call:
        if tensor is None:
            self._words += _ABSENT
            return self
        sizes, dtype = tensor.shape, tensor.dtype
        if dtype not in dtypes or not tensor.is_cpu or len(sizes) != 4:
            raise TypeError(f"The CPU kernel cannot take `{name}` as {describe(tensor)} on {tensor.device}.")
        if tensor.is_neg():
            tensor = tensor.resolve_neg()
        strides, item = tensor.stride(), dtype.itemsize
        if sizes != shape:
            if any(size != 1 and size != wanted for size, wanted in zip(sizes, shape)):
                raise ValueError(f"`{name}` is {describe(tensor)}, which does not broadcast to {list(shape)}.")
            strides = tuple(stride if size == wanted else 0 for stride, size, wanted in zip(strides, sizes, shape))
        address = tensor.data_ptr()
        if not address and 0 not in shape:
            raise ValueError(f"`{name}` has no memory behind it ({type(tensor).__name__}). Pass a plain tensor.")
        self._operands[name] = len(self._words), tensor
        a, b, c, d = strides
        self._words.extend((address, _DTYPE_CODES[dtype], a * item, b * item, c * item, d * item))
        return self

    def per_row(self, name: str, tensor: Tensor | None, width: int, dtypes: tuple[torch.dtype, ...] = FLOAT32) -> Call:
        return self.input(name, tensor, (*self._rows, width), dtypes)

    def per_key(self, name: str, tensor: Tensor | None, width: int) -> Call:
        return self.input(name, tensor, (*self._keys, width), FLOATS)

    def output(self, name: str, tensor: Tensor | None, shape: Shape, dtypes: tuple[torch.dtype, ...] = FLOAT32) -> Call:
        if tensor is not None and (tensor.shape != shape or (shape[3] > 1 and tensor.stride(3) != 1)):
            raise ValueError(f"`{name}` must be {list(shape)} with adjacent columns, not {describe(tensor)}.")
        return self.input(name, tensor, shape, dtypes)

    def row_output(
        self, name: str, tensor: Tensor | None, width: int, dtypes: tuple[torch.dtype, ...] = FLOAT32
    ) -> Call:
        return self.output(name, tensor, (*self._rows, width), dtypes)

    def normalizer(self, normalizer: Normalizer | None) -> Call:
        lse, residual = normalizer or (None, None)
        return self.per_row("lse", lse, 1).per_row("residual", residual, 1)

    def dropout(self, dropout: Dropout | None) -> Call:
        probability, seeds = dropout or (0.0, None)
        return self.per_row("seeds", seeds, 2, INT32).real(probability)

    def run(self, library: Library, entry_point: str) -> None:
        _run(library, entry_point, self._words)


class RepeatedCall:
    """A checked call in which the operands in `names` can be swapped for tensors that are laid out alike."""

    def __init__(self, call: Call, names: Sequence[str]) -> None:
        self._words, self._places = call._words, [call._operands[name][0] for name in names]
        self._alive = [tensor for name, (_, tensor) in call._operands.items() if name not in names]

    def ask_for_checksums(self, earlier_keys: int, checked_keys: int) -> None:
        """Fills in the two numbers before the last operand of `ForwardArgs`. The kernel keeps them within the keys."""
        self._words[-8], self._words[-7] = earlier_keys, checked_keys

    def run(self, library: Library, entry_point: str, addresses: Sequence[int]) -> None:
        if not all(addresses):
            raise ValueError("A tensor has no memory behind it. Pass plain tensors.")
        words = self._words[:]
        for place, address in zip(self._places, addresses):
            words[place] = address
        _run(library, entry_point, words)


def extend(library: Library, kept: Tensor, k: Tensor, first: int, known: int, held: int, count: int) -> int:
    """Appends k's keys `held` to `count` to `kept`, which starts at key `first`, if keys `known` to `held` match.

    Returns the first key whose bits differ, or else `count`.
    """
    (batch, heads, room, size), shape, item = kept.shape, k.shape, k.itemsize
    (a, b, c, d), (e, f, g, h), to, source = kept.stride(), k.stride(), kept.data_ptr(), k.data_ptr()
    keys = shape[2]
    fits = shape == (batch, heads, keys, size) and 0 <= first <= known <= held <= count <= min(first + room, keys)
    if not (fits and size and d == h == 1 and kept.dtype is k.dtype and kept.is_cpu and k.is_cpu and to and source):
        raise ValueError(f"Cannot extend keys {describe(kept)} to {count} of {describe(k)}.")
    ours = to, 0, a * item, b * item, c * item, item
    theirs = source + first * g * item, 0, e * item, f * item, g * item, item
    rows = known - first, held - first, count - first
    _run(library, "hfa_extend", words := array("q", (batch, heads, size * item, *rows, *ours, *theirs, rows[2])))
    return first + words[-1]


def _run(library: Library, entry_point: str, words: array[int]) -> None:
    job = array("q", (library.parallel_for, torch.get_num_threads(), PAUSE_AFTER_NS, 0))
    function = library.entry_points[entry_point]
    while (status := function(job.buffer_info()[0], words.buffer_info()[0])) == _PAUSED:
        pass  # back in the interpreter for a moment, where Ctrl-C is delivered
    if status == _OUT_OF_MEMORY:
        raise MemoryError("The CPU attention kernel could not allocate its scratch memory (a few MiB a thread).")
    if status == _THREADS_FAILED:
        raise RuntimeError("torch could not start its threads. Try torch.set_num_threads(1).")
