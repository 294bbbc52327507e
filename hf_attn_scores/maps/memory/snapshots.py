"""Tells whether a plain tensor has changed. A write through NumPy or `.data` leaves no trace but the values."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from ...transforms import outside_inference_mode
from .layouts import Strided, extent, offsets_of

SMALL_BYTES = 1 << 18
_CHUNK_WORDS = 4096
_CHUNKS_FOR_A_THREAD = 512  # fewer do not repay starting one
# A checksum is the sum of 32-bit words times these weights. It misses a change about once in 2^32 at worst.
_WEIGHTS = np.random.default_rng(0).integers(1 << 64, size=_CHUNK_WORDS, dtype=np.uint64)


def differing(values: Tensor, before: Tensor) -> Tensor:
    """Marks the cells that are no longer the same. NaN equals NaN here."""
    return (values != before) & ~(values.isnan() & before.isnan())


class Duplicate:
    """A snapshot that keeps the values themselves, so it also knows what each cell was."""

    _is_laid_out = False

    def __init__(self, values: Tensor, before: Tensor) -> None:
        self._values, self.before = values.detach(), before

    def has_changed(self, part: Strided | None) -> bool:
        now, before = self._at(part)
        return not (now.is_meta or torch.equal(now, before)) and bool(differing(now, before).any())

    def renew(self, part: Strided | None) -> None:
        with outside_inference_mode():
            self._own_before()
            now, before = self._at(part)
            before.copy_(now)

    def _own_before(self) -> None:
        """Lays the earlier values out as the present ones. Most snapshots are only ever compared whole."""
        if not self._is_laid_out:
            self.before = self._values.new_empty_strided(self._values.shape, self._values.stride()).copy_(self.before)
            self._is_laid_out = True

    def _at(self, part: Strided | None) -> tuple[Tensor, Tensor]:
        if part is None:
            return self._values, self.before
        with outside_inference_mode():
            self._own_before()
        return self._values.as_strided(*part), self.before.as_strided(*part)


class Checksums:
    """A snapshot of a large tensor on the CPU that takes almost no memory: one checksum for each 16 KiB."""

    before = None

    def __init__(self, values: Tensor) -> None:
        self._values = values.detach()
        self._bytes = self._values.as_strided((len(extent(values)),), (1,)).view(torch.uint8).numpy()
        self._sums = np.empty(-(-len(self._bytes) // (4 * _CHUNK_WORDS)), dtype=np.uint64)
        self.renew(None)

    def has_changed(self, part: Strided | None) -> bool:
        return any((self._sums[run] != self._sums_of(run)).any() for run in self._runs(part))

    def renew(self, part: Strided | None) -> None:
        for run in self._runs(part):
            self._sums[run] = self._sums_of(run)

    def _runs(self, part: Strided | None) -> list[slice]:
        """The runs of chunks that `part` touches."""
        if part is None:
            return [slice(0, len(self._sums))]
        view, cells = self._values.as_strided(*part), 4 * _CHUNK_WORDS // self._values.itemsize
        reach = extent(view)
        if 64 * view.numel() > len(reach):
            return [slice(reach.start // cells, (reach.stop - 1) // cells + 1)]
        chunks = np.unique(offsets_of(view) // cells)
        return [slice(run[0], run[-1] + 1) for run in np.split(chunks, np.flatnonzero(np.diff(chunks) > 1) + 1)]

    def _sums_of(self, run: slice) -> np.ndarray:
        size = 4 * _CHUNK_WORDS
        data = self._bytes[run.start * size : run.stop * size]
        whole, rest = np.split(data, [len(data) // size * size])
        parts = (whole, np.concatenate([rest, np.zeros(size - len(rest), np.uint8)])) if len(rest) else (whole,)
        words = (part.view(np.uint32).reshape(-1, _CHUNK_WORDS) for part in parts)
        return np.concatenate([_checksums(each) for each in words])


def _checksums(chunks: np.ndarray) -> np.ndarray:
    """A checksum for each row of words, on torch's number of threads: it costs as much as computing the values."""

    def weigh(some: np.ndarray) -> np.ndarray:
        return np.einsum("cw,w->c", some, _WEIGHTS)

    if (threads := min(torch.get_num_threads(), len(chunks) // _CHUNKS_FOR_A_THREAD)) > 1:
        with contextlib.suppress(RuntimeError), ThreadPoolExecutor(threads) as pool:  # none start while Python exits
            return np.concatenate(list(pool.map(weigh, np.array_split(chunks, threads))))
    return weigh(chunks)


def is_checksummed(values: Tensor) -> bool:
    return values.is_cpu and values.nbytes > SMALL_BYTES
