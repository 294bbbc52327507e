"""Lets decoding steps on a GPU share one copy of the keys, with no layer waiting to learn whether they may.

Only the device can tell whether a cache still holds the keys that were kept. So a step's map starts with a stopgap of
its own, its dense rows or a copy of its keys, while a kernel compares. The verdicts of a whole forward pass travel to
the host together, and a later pass swaps each stopgap that proved needless for the shared keys.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..backends.interface import KeptKeys
from ..maps.factors import Factors, KeyBuffer
from ..spec import Logits
from .key_buffers import can_hold, held_as_rows, room_for, rows_are_smaller, with_room

Keep = Callable[[Logits, KeptKeys, Tensor, int, bool], Tensor | None]

_MOST_VERDICTS = 256


@dataclasses.dataclass
class _State:
    """Of a buffer that later steps may extend."""

    queue: Hashable  # work on another stream could race with ours
    end: Tensor | None  # the first map's intervals end here; later slots of a static cache were unused
    is_retry: bool  # it replaced a stale buffer, and has served no other step yet
    is_stale: bool = False
    is_written: Tensor | None = None


class _Claim(NamedTuple):
    """What a map will hold if the verdict allows."""

    entry: int
    logits: Logits
    buffer: KeyBuffer
    holds_rows: bool


class _Ledger:
    """The verdicts of one forward pass."""

    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        self.differs = torch.zeros(_MOST_VERDICTS, dtype=torch.bool, device=device)
        self.layers: set[int] = set()
        self.claims: weakref.WeakKeyDictionary[Factors, _Claim] = weakref.WeakKeyDictionary()
        self._arrival: Any = None

    def send(self) -> None:
        on_device = self.differs
        self.differs = on_device.to("cpu", non_blocking=on_device.is_cuda)
        if on_device.is_cuda:
            self._arrival = torch.cuda.current_stream(on_device.device).record_event()

    def has_arrived(self) -> bool:
        return self._arrival is None or self._arrival.query()

    def settle(self) -> None:
        differs = self.differs.tolist()
        for factors, claim in list(self.claims.items()):
            state = _states[claim.buffer]
            if not differs[claim.entry]:
                factors.hold(claim.logits, claim.buffer)
                state.is_retry = False
            elif not (state.is_retry and claim.holds_rows):  # a full sliding window differs at every step
                state.is_stale = True


_latest: weakref.WeakKeyDictionary[nn.Module, weakref.ref[KeyBuffer]] = weakref.WeakKeyDictionary()
_states: weakref.WeakKeyDictionary[KeyBuffer, _State] = weakref.WeakKeyDictionary()
_open: dict[Hashable, _Ledger] = {}  # by queue
_sent: list[_Ledger] = []
_lock = threading.Lock()


def share_keys(module: nn.Module, factors: Factors, logits: Logits, keep: Keep) -> None:
    """Gives `factors` keys of its own. All else in `logits` is its own already, except the queries."""
    k, (_, _, queries, slots) = logits.k, logits.shape
    queue = k.device, k.is_cuda and torch.cuda.current_stream(k.device).cuda_stream
    own = logits._replace(q=logits.q.clone(memory_format=torch.contiguous_format))
    with _lock:
        _collect_verdicts(queue, module)
        buffer = latest() if (latest := _latest.get(module)) and 0 < queries < slots else None
        state = _states[buffer] if buffer else None
        if not (buffer and state and state.queue == queue and can_hold(buffer, k)) or state.is_stale:
            buffer = KeyBuffer(k.clone(memory_format=torch.contiguous_format))
            end = logits.mask.end if logits.mask.band is None and queries else None
            _states[buffer] = _State(queue, end, is_retry=state is not None and state.is_stale)
            _latest[module] = weakref.ref(buffer)
            return factors.hold(own, buffer)
        ledger = _open.get(queue) or _open.setdefault(queue, _Ledger(k.device))
        entry, holds_rows = len(ledger.layers), rows_are_smaller(logits.shape, k)
        ledger.layers.add(id(module))
        rows = keep(logits, _with_slots(buffer, state, slots), ledger.differs, entry, holds_rows)
        if rows is None:
            factors.hold(own, KeyBuffer(k.clone(memory_format=torch.contiguous_format)))
        else:
            factors.hold(held_as_rows(logits, rows))
        ledger.claims[factors] = _Claim(entry, own._replace(k=own.q), buffer, holds_rows)


def _collect_verdicts(queue: Hashable, module: nn.Module) -> None:
    ledger = _open.get(queue)
    if ledger and (id(module) in ledger.layers or len(ledger.layers) == _MOST_VERDICTS):  # a new pass has begun
        del _open[queue]
        if ledger.claims:
            ledger.send()
            _sent.append(ledger)
    while _sent and _sent[0].has_arrived():
        _sent.pop(0).settle()


def _with_slots(buffer: KeyBuffer, state: _State, slots: int) -> KeptKeys:
    batch, heads, room, _ = buffer.tensor.shape
    if state.is_written is None:
        used = room if state.end is None else state.end.max()
        state.is_written = (torch.arange(room, device=buffer.tensor.device) < used).repeat(batch, heads, 1)
    if slots > room:
        buffer.tensor, state.is_written = (with_room(t, room_for(slots)) for t in (buffer.tensor, state.is_written))
    return KeptKeys(buffer.tensor, state.is_written)
