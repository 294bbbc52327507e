"""Moving a map to another device, with no more of a shared key cache than the map needs.

Decoding steps share their keys, but they move one by one, and each may be gone before the next is made. So the keys
that have arrived on a device are known by a checksum, and a step whose earlier keys are there sends only its own.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ..spec import LogitForm, Logits, is_capturing
from ..torch_compat import is_transforming
from . import nodes
from .cells import COLUMNS, ROWS, Cells
from .evaluation import evaluate
from .factors import Factors, KeyBuffer, keys_in_use, logits_of_rows, room_for, with_room
from .nodes import Node

Send = Callable[[Tensor], Tensor]

_WORDS_AT_ONCE = 1 << 22  # of keys, while their checksums are taken


@dataclasses.dataclass(eq=False)
class _Arrivals:
    """The steps of one sequence that have moved. They hold dense rows until the keys are smaller than those."""

    buffer: weakref.ref[KeyBuffer] | None = None
    row_bytes: int = 0
    holding_rows: list[tuple[weakref.ref[Factors], Tensor, LogitForm]] = dataclasses.field(default_factory=list)


_by_checksum: weakref.WeakValueDictionary[Hashable, _Arrivals] = weakref.WeakValueDictionary()
_kept_alive: weakref.WeakKeyDictionary[KeyBuffer, _Arrivals] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def moved(root: Node, device: torch.device) -> Node:
    """The same expression on `device`."""
    send = functools.cache(lambda tensor: tensor.to(device))  # so that what is shared stays shared
    sharers: dict[KeyBuffer, list[Factors]] = collections.defaultdict(list)
    for node in nodes.walk(root):
        if isinstance(node, Factors):
            sharers[node.held()[1]].append(node)
    replacements: dict[Node, Node] = {}
    for keys, factors in sharers.items():
        if any(each.requires_grad for each in factors):
            continue
        if len(factors) == 1 and _can_be_recognised(factors[0]):
            replacements[factors[0]] = _moved_step(factors[0], device, send)
        else:
            replacements.update(zip(factors, _in_fewer_bytes(keys, factors)))
    return nodes.map_tensors(nodes.replaced(root, replacements), send)


def _in_fewer_bytes(keys: KeyBuffer, sharers: Sequence[Factors]) -> Sequence[Factors]:
    """Factors that share `keys`, with their dense logits if those are smaller, or else with only the keys in use."""
    in_use = KeyBuffer(keys.tensor[:, :, : max(each.shape[COLUMNS] for each in sharers)])
    if all(map(_follows_a_cache, sharers)) and sum(map(_row_bytes, sharers)) < in_use.tensor.nbytes:
        return [_as_rows(each) for each in sharers]
    if in_use.tensor.shape == keys.tensor.shape:
        return sharers
    return [_holding(each, each.logits, in_use) for each in sharers]


def _can_be_recognised(factors: Factors) -> bool:
    k = factors.logits.k
    can_be_read = type(k) is Tensor and not (k.is_meta or is_capturing(k) or is_transforming())
    return can_be_read and k.numel() > 0 and k.stride(3) == 1 and not factors.is_borrowed


def _moved_step(step: Factors, device: torch.device, send: Send) -> Factors:
    """`step` on `device`, where it shares the keys of the steps before it, if they went there too."""
    logits = step.logits
    k, count = logits.k, keys_in_use(logits)
    earlier = max(0, count - step.shape[ROWS])
    before, after = _checksums(k, (earlier, count))
    # Work on another stream could race with ours.
    place = torch.accelerator.current_stream(device) if device.type == "cuda" else device
    kind = place, len(k), k.shape[1], k.shape[3], k.dtype, torch.is_inference_mode_enabled()
    with _lock:
        arrivals = _by_checksum.pop((kind, before), None)  # only one step may continue a sequence
        if arrivals is None:  # all its keys may be there, as in cross-attention
            arrivals, earlier = _by_checksum.get((kind, after)) or _Arrivals(), count
        buffer = arrivals.buffer() if arrivals.buffer else None
        if buffer is not None:
            if k.shape[2] > buffer.tensor.shape[2]:
                buffer.tensor = with_room(buffer.tensor, room_for(k.shape[2]))
            # Through `data`, since autograd may have saved the buffer for the earlier steps, which see none of this.
            buffer.tensor.data[:, :, earlier:count] = k[:, :, earlier:count].to(device)
        elif not _follows_a_cache(step) or arrivals.row_bytes + _row_bytes(step) >= k.nbytes:
            buffer = KeyBuffer(k.to(device), is_open=True)
            _share(buffer, arrivals)
        result = (_as_rows(step) if buffer is None else _holding(step, logits, buffer)).rebuilt((), send)
        assert isinstance(result, Factors)
        if buffer is None:
            if arrivals.row_bytes:  # under a full sliding window no step has a successor, so the first keeps nothing
                arrivals.holding_rows.append((weakref.ref(result), send(logits.q), logits.form.map_tensors(send)))
            arrivals.row_bytes += _row_bytes(step)
        _by_checksum[kind, after] = _kept_alive[result.held()[1]] = arrivals
    return result


def _share(buffer: KeyBuffer, arrivals: _Arrivals) -> None:
    """Gives `buffer` to the steps that have arrived, in place of their rows."""
    for reference, q, form in arrivals.holding_rows:
        if (step := reference()) is not None and step.shape[COLUMNS] <= buffer.tensor.shape[2]:
            step.hold(form.of(q, buffer.tensor[:, :, : step.shape[COLUMNS]]), buffer)
    arrivals.buffer, arrivals.holding_rows = weakref.ref(buffer), []


def _checksums(k: Tensor, counts: Sequence[int]) -> list[bytes]:
    """For each count, a checksum of so many of the first keys. Eight bytes for each key travel to the host."""
    words = k.view(torch.int16)
    multipliers = _multipliers((len(k), k.shape[1], 1, words.shape[3]), k.device)
    parts = words[:, :, : max(counts)].split(max(1, _WORDS_AT_ONCE // multipliers.numel()), 2)
    of_each_key = torch.cat([(part * multipliers).sum((0, 1, 3)) for part in parts]).numpy(force=True)
    return [hashlib.blake2b(of_each_key[:count].tobytes(), digest_size=16).digest() for count in counts]


@functools.lru_cache(maxsize=8)
def _multipliers(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Random 64-bit numbers: two different keys then have the same sum of products once in 2**48, at worst."""
    noise = hashlib.shake_128().digest(8 * math.prod(shape))
    return torch.frombuffer(bytearray(noise), dtype=torch.int64).view(shape).to(device)


def _follows_a_cache(factors: Factors) -> bool:
    return 0 < factors.shape[ROWS] < factors.shape[COLUMNS]


def _row_bytes(factors: Factors) -> int:
    return math.prod(factors.shape) * factors.normalizer.lse.itemsize


def _as_rows(factors: Factors) -> Factors:
    rows = evaluate(factors.as_logits(), Cells.all(factors.shape)).view(factors.logits.shape)
    return _holding(factors, logits_of_rows(rows), None)


def _holding(like: Factors, logits: Logits, keys: KeyBuffer | None) -> Factors:
    return Factors(logits, like.normalizer, like.dtype, like.backend, like.moments, keys, like.gives_logits)
