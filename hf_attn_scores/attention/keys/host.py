"""Lets decoding steps on the CPU share one copy of the keys, for as long as the cache still starts with them.

A sequence that leaves those keys, as a second sample from one prefix does, shares their start and keeps its own end.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any

import torch
from torch import Tensor

from ... import backends
from ...backends.cpu.plan import CpuPlan, PackedTotals
from ...backends.plans import Totals
from ...lasting_copies import compact_copy
from ...maps.expression import nodes
from ...maps.expression.cells import COLUMNS
from ...maps.expression.factors import Factors, KeyBuffer, keys_in_use, logits_of_rows, room_for, with_room
from ...spec import LogitForm, Logits
from .holding import Holding, KeyStore, LatestKeys, Queries, rows_are_smaller

_LEAST_BYTES_FOR_A_CHECKSUM = 1 << 16  # comparing fewer bytes directly costs less
_lock = threading.Lock()


@dataclasses.dataclass(slots=True)
class _Run:
    """Consecutive keys of a sequence."""

    buffer: weakref.ref[KeyBuffer]  # the maps keep the buffer alive
    first: int
    end: int


@dataclasses.dataclass(slots=True)
class HostKeys:
    """The keys that a layer's decoding steps share."""

    kind: tuple[Any, ...]  # the sizes, dtype and mode that a step must have to share these keys
    trunk: _Run  # from the first key on
    tip: _Run  # the run that the latest step ended in: the trunk, or a branch off it
    checked: tuple[int, int] | None = None  # how many keys that step had, and their checksum


class HostKeeper:
    """The `Keeper` for CPU tensors."""

    def __init__(self, logits: Logits, plan: CpuPlan | None) -> None:
        (_, heads, queries, self._slots), k = logits.shape, logits.k
        self._form, self._count = logits.form, keys_in_use(logits)
        self._earlier = max(0, self._count - queries)
        self._kind = len(k), k.shape[1], k.shape[3], k.dtype
        self._copy_queries = compact_copy if plan is None else plan.copy_queries
        self._rows, self._key_bytes = heads * queries, k.shape[1] * k.shape[3] * k.itemsize
        cpu = backends.BACKENDS["cpu"]
        is_native = type(k) is Tensor and k.stride(3) == 1 and k.numel() and cpu.load_failure is None
        self._extend = cpu.extend if is_native else _extend_by_torch
        if plan is not None and len(k) * self._key_bytes * self._earlier >= _LEAST_BYTES_FOR_A_CHECKSUM:
            plan.ask_for_checksums(self._earlier, self._count)

    def __call__(self, latest: KeyStore, q: Tensor, k: Tensor, totals: Totals) -> Holding:
        assert type(latest) is LatestKeys
        # The kernel's checksums of the keys that the last step had and of the new ones, or 0 if it took none.
        before, added = (totals.words[0], totals.words[1]) if type(totals) is PackedTotals else (0, 0)
        with _lock:
            found = self._shared_keys(latest, k, before)
            shared = latest.on_host
            assert shared is not None
            shared.checked = (self._count, (before + added) % 2**64) if before and found else None
            split = shared.tip.first
        if found is None:
            return Holding(None, self._form, self._slots, _dense_logits(self._form.of(q, k)))
        if split:
            return _BranchHolding(self._copy_queries(q), self._form, self._slots, *found, split)
        return Holding(self._copy_queries(q), self._form, self._slots, found[0])

    def _shared_keys(self, latest: LatestKeys, k: Tensor, checksum: int) -> tuple[KeyBuffer, KeyBuffer] | None:
        """The buffers of the trunk and the tip, once they hold `k`. None if dense rows would be smaller."""
        shared, count, kind = latest.on_host, self._count, (self._kind, torch.is_inference_mode_enabled())
        trunk = shared.trunk.buffer() if shared and self._earlier and shared.kind == kind else None
        split = 0
        if shared and trunk:
            tip = shared.tip.buffer()
            is_unchanged = shared.checked == (self._earlier, checksum % 2**64)
            if tip and is_unchanged and self._follow(shared.tip, tip, k, self._earlier) == count:
                return trunk, tip
            if (split := self._follow(shared.trunk, trunk, k, 0)) == count:
                shared.tip = shared.trunk
                return trunk, trunk
            if tip and 0 < shared.tip.first <= split and self._follow(shared.tip, tip, k, shared.tip.first) == count:
                return trunk, tip
            if rows_are_smaller(self._rows * self._slots, self._key_bytes * (self._slots - split)):
                return None
        tip = KeyBuffer(compact_copy(k[:, :, split:] if split else k))
        run = _Run(weakref.ref(tip), split, count)
        latest.on_host = HostKeys(kind, shared.trunk if shared and split else run, run)
        return trunk if split and trunk else tip, tip

    def _follow(self, run: _Run, buffer: KeyBuffer, k: Tensor, known: int) -> int:
        """Appends k's new keys to the run. Returns the first key from `known` on that differs, or else their count."""
        first, held, count = run.first, min(run.end, self._count), self._count
        if self._slots - first > buffer.tensor.shape[2]:
            if (alike := self._extend(buffer.tensor, k, first, known, held, held)) < held:
                return alike
            buffer.tensor = with_room(buffer.tensor[:, :, : run.end - first], room_for(self._slots - first))
            known = held
        if (alike := self._extend(buffer.tensor, k, first, known, held, count)) == count > run.end:
            run.end = count
        return alike


class _BranchHolding(Holding):
    """Keys in two buffers: a shared prefix, and the sequence's own end. The map joins a `Factors` for each."""

    __slots__ = ("split", "trunk")

    def __init__(self, q: Queries, form: LogitForm, count: int, trunk: KeyBuffer, tip: KeyBuffer, split: int) -> None:
        super().__init__(q, form, count, tip)
        self.trunk, self.split = trunk, split

    def _parts(self) -> list[tuple[Logits, KeyBuffer]]:
        assert self.q is not None and isinstance(self.keys, KeyBuffer)
        q, split = self.q if isinstance(self.q, Tensor) else self.q(), self.split
        whole = self.form.of(q, self.trunk.tensor[:, :, :1].expand(-1, -1, self.count, -1))  # its keys are not read
        parts = (0, split, self.trunk), (split, self.count, self.keys)
        return [
            (whole.select(columns=slice(first, end))._replace(k=buffer.tensor[:, :, : end - first]), buffer)
            for first, end, buffer in parts
        ]

    def _node(self, totals: Totals, dtype: torch.dtype) -> nodes.Node:
        normalizer = totals.normalizer
        parts = [Factors(logits, normalizer, dtype, totals.backend, None, keys) for logits, keys in self._parts()]
        return nodes.concat(parts, COLUMNS)

    def held(self) -> tuple[Logits, KeyBuffer | None]:
        """Joins the two buffers, or makes dense rows, since a `Factors` that already exists cannot be split."""
        (start, _), (end, _) = self._parts()
        logits = self.form.of(start.q, k := torch.cat([start.k, end.k], 2))
        if rows_are_smaller(logits.shape[1] * logits.shape[2], k[0, :, 0].nbytes):
            return logits_of_rows(_dense_logits(logits)), None
        return logits, None


def _dense_logits(logits: Logits) -> Tensor:
    logits = logits.without_rule()
    return backends.choose(logits).block(logits, None)


def _extend_by_torch(kept: Tensor, k: Tensor, first: int, known: int, held: int, count: int) -> int:
    """Does what `CpuBackend.extend` does, for keys that the native kernel cannot read."""
    differs = (kept[:, :, known - first : held - first] != k[:, :, known:held]).any((0, 1, 3)).nonzero()
    if len(differs):
        return known + int(differs[0])
    kept[:, :, held - first : count - first] = k[:, :, held:count]
    return count
