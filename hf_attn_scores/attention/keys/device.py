"""Lets decoding steps on a GPU share one copy of the keys, with no layer waiting to learn whether they may.

Only the device can tell whether a cache still holds the keys that were kept. So a step's map starts with a private
copy, of its dense rows or of its keys, while a kernel compares. The verdicts of a whole forward pass travel to the
host together, and a later pass frees each private copy whose keys proved equal to the shared ones.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from ... import backends
from ...backends.interface import KeptKeys
from ...backends.plans import Totals
from ...backends.triton.plan import TritonPlan
from ...maps.expression.factors import Factors, KeyBuffer, room_for, with_room
from ...spec import LogitForm, Logits
from .holding import Holding, KeyStore, LatestKeys, factors_of, rows_are_smaller

_MOST_VERDICTS = 256


@dataclasses.dataclass(eq=False)
class DeviceKeys:
    """The keys that a layer's decoding steps share. This record lives for as long as some map holds their buffer."""

    buffer: weakref.ref[KeyBuffer]
    kind: Hashable  # the stream, sizes, dtype and mode that a step must have to share these keys
    end: Tensor | None  # the first map's intervals end here; later slots of a static cache were unused
    is_retry: bool  # these keys replaced stale ones, and no later step has matched them yet
    is_stale: bool = False  # a step's keys differed, so the next step starts a new buffer
    kept: KeptKeys | None = None
    room: int = 0

    def with_slots(self, buffer: KeyBuffer, slots: int) -> KeptKeys:
        if self.kept is not None and slots <= self.room:
            return self.kept
        keys, (batch, heads, room, _) = buffer.tensor, buffer.tensor.shape
        if self.kept is not None:
            is_written = self.kept.is_written
        elif self.end is None:
            is_written = keys.new_ones(batch, heads, room, dtype=torch.bool)
        else:
            is_written = (torch.arange(room, device=keys.device) < self.end.max()).repeat(batch, heads, 1)
        if slots > room:
            keys, is_written = with_room(keys, room_for(slots)), with_room(is_written, room_for(slots))
        buffer.tensor, self.kept, self.room = keys, KeptKeys(keys, is_written), keys.shape[2]
        return self.kept


_Claim = tuple[KeyBuffer, DeviceKeys]  # the shared keys that a step hopes to use, kept alive until its verdict


class _PendingHolding(Holding):
    """A private copy of a step's keys or rows, freed once the GPU confirms that the shared keys are equal."""

    __slots__ = ("__weakref__", "claim", "factors")

    def __init__(self, q: Tensor, form: LogitForm, count: int, keys: KeyBuffer | Tensor, claim: _Claim) -> None:
        self.q, self.form, self.count, self.keys = q, form, count, keys
        self.claim: _Claim | None = claim
        self.factors: weakref.ref[Factors] | None = None

    def _node(self, totals: Totals, dtype: torch.dtype) -> Factors:
        logits, keys = self.held()
        self.give_to(factors := factors_of(logits, totals, dtype, keys))
        return factors

    def give_to(self, factors: Factors) -> None:
        with _lock:
            factors.hold(*self.held())
            if self.claim is not None:
                self.factors, _awaiting[factors] = weakref.ref(factors), self

    def settle(self, differs: bool) -> None:
        assert self.claim is not None
        (buffer, shared), self.claim = self.claim, None
        if not differs:
            self.keys, shared.is_retry = buffer, False
        elif not (shared.is_retry and isinstance(self.keys, Tensor)):  # a full sliding window differs at every step
            shared.is_stale = True
        if self.factors is not None and (factors := self.factors()) is not None:
            factors.hold(*self.held())
            del _awaiting[factors]


class _Verdicts:
    """For each layer of one forward pass, in order, whether its keys differ from the shared keys."""

    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        self.differs = torch.zeros(_MOST_VERDICTS, dtype=torch.bool, device=device)
        self.holdings: dict[LatestKeys, weakref.ref[_PendingHolding]] = {}  # one for each layer
        self._arrival: Any = None

    def send(self) -> None:
        on_device = self.differs
        self.differs = on_device.to("cpu", non_blocking=on_device.is_cuda)
        if on_device.is_cuda:
            self._arrival = torch.cuda.current_stream(on_device.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def settle(self) -> None:
        for reference, differs in zip(self.holdings.values(), self.differs.tolist()):
            if (holding := reference()) is not None:
                holding.settle(differs)


# `_shared` and `_awaiting` are never read: each keeps a value alive for as long as its key lives.
_shared: weakref.WeakKeyDictionary[KeyBuffer, DeviceKeys] = weakref.WeakKeyDictionary()
_awaiting: weakref.WeakKeyDictionary[Factors, Holding] = weakref.WeakKeyDictionary()
_open: dict[Hashable, _Verdicts] = {}  # by stream
_sent: list[_Verdicts] = []
_lock = threading.Lock()


_copy = functools.partial(Tensor.clone, memory_format=torch.contiguous_format)


class DeviceKeeper:
    """The `Keeper` for tensors on an accelerator."""

    def __init__(self, logits: Logits, plan: TritonPlan | None) -> None:
        k, mask, (batch, heads, queries, self._slots) = logits.k, logits.mask, logits.shape
        self._form, self._device, self._gpu = logits.form, k.device, k.get_device() if k.is_cuda else None
        self._kind = batch, k.shape[1], k.shape[3], k.dtype
        self._follows_a_cache, self._end = 0 < queries < self._slots, mask.end if queries and not mask.band else None
        self._keeps_rows = rows_are_smaller(heads * queries, k.shape[1] * k.shape[3] * k.itemsize)
        self._keep = functools.partial(_keep, self._form) if plan is None else plan.keep

    def __call__(self, latest: KeyStore, q: Tensor, k: Tensor, totals: Totals) -> Holding:
        assert type(latest) is LatestKeys
        # Work on another stream could race with ours.
        stream = self._device if self._gpu is None else torch.accelerator.current_stream(self._gpu)
        kind, q_copy = (stream, self._kind, torch.is_inference_mode_enabled()), _copy(q)
        with _lock:
            verdicts = _verdicts_for(stream, self._device, latest)
            shared = latest.on_device() if self._follows_a_cache and latest.on_device else None
            buffer = shared.buffer() if shared and shared.kind == kind and not shared.is_stale else None
            if shared is None or buffer is None:
                buffer, is_retry = KeyBuffer(_copy(k)), shared is not None and shared.is_stale
                _shared[buffer] = shared = DeviceKeys(weakref.ref(buffer), kind, self._end, is_retry)
                latest.on_device = weakref.ref(shared)
                return Holding(q_copy, self._form, self._slots, buffer)
            kept = shared.with_slots(buffer, self._slots)
            rows = self._keep(q, k, kept, verdicts.differs, len(verdicts.holdings), self._keeps_rows)
            private = KeyBuffer(_copy(k)) if rows is None else rows
            holding = _PendingHolding(q_copy, self._form, self._slots, private, (buffer, shared))
            verdicts.holdings[latest] = weakref.ref(holding)
            return holding


def _keep(
    form: LogitForm, q: Tensor, k: Tensor, kept: KeptKeys, verdicts: Tensor, entry: int, with_logits: bool
) -> Tensor | None:
    """Does what `TritonPlan.keep` does, for a call that has no plan."""
    if with_logits:
        logits = form.of(q, k).without_rule()
    else:
        logits = Logits(q, k, form.scale, form.softcap, form.mask._replace(allowed=None, rule=None, band=None))
    backend: Any = backends.choose_unless_empty(logits)
    return backend.keep(logits, kept, verdicts, entry, with_logits)


def _verdicts_for(stream: Hashable, device: torch.device, layer: LatestKeys) -> _Verdicts:
    """The verdicts of the present pass. This also settles the earlier passes whose verdicts have reached the host."""
    verdicts = _open.get(stream)
    if verdicts is None or layer in verdicts.holdings or len(verdicts.holdings) == _MOST_VERDICTS:
        if verdicts is not None and any(reference() for reference in verdicts.holdings.values()):
            verdicts.send()
            _sent.append(verdicts)
        verdicts = _open[stream] = _Verdicts(device)
    while _sent and _sent[0].has_arrived():
        _sent.pop(0).settle()
    return verdicts
