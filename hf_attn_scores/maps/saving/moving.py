"""Moving a map to another device, with no more of its pass and of a shared key cache than the map needs.

Decoding steps share their keys, but they move one by one, and each may be gone before the next is made. So the keys
that have arrived on a device are known by a checksum, and a step whose earlier keys are there sends only its own.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ...spec import LogitForm, is_capturing
from ...torch_compat import is_transforming
from ..expression import trees
from ..expression.cells import COLUMNS, ROWS
from ..expression.factors import Factors, KeyBuffer, by_keys, keys_in_use, room_for, with_room
from ..expression.nodes import Node
from .shown import Roots
from .trimming import trimmed

Send = Callable[[Tensor], Tensor]

_WORDS_AT_ONCE = 1 << 22  # of keys, while their checksums are taken


@dataclasses.dataclass(eq=False)
class _Arrivals:
    """One sequence's decoding steps on the target device. They hold dense rows until shared keys take less memory."""

    buffer: weakref.ref[KeyBuffer] | None = None
    row_bytes: int = 0
    holding_rows: list[tuple[weakref.ref[Factors], Tensor, LogitForm]] = dataclasses.field(default_factory=list)


_by_checksum: weakref.WeakValueDictionary[Hashable, _Arrivals] = weakref.WeakValueDictionary()
_kept_alive: weakref.WeakKeyDictionary[KeyBuffer, _Arrivals] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def moved(root: Node, device: torch.device) -> Node:
    """The same expression on `device`."""
    send = functools.cache(lambda tensor: tensor.to(device))  # so that what is shared stays shared
    # A layer's own map shows all its factors, and is moved often enough that finding so would cost.
    if not (isinstance(root, Factors) or root.requires_grad) and all(map(_can_be_read, trees.tensors_of(root))):
        (root,) = trimmed(Roots([root])).children
    replacements: dict[Node, Node] = {}
    for keys, sharers in by_keys(trees.walk(root)):
        first, *others = sharers
        if any(each.requires_grad for each in sharers):
            continue
        if not others and _can_be_recognised(first):
            replacements[first] = _moved_step(first, device, send)
        elif all(map(_follows_a_cache, sharers)) and sum(each.row_bytes for each in sharers) < keys.tensor.nbytes:
            replacements.update({each: each.as_rows() for each in sharers})
    return trees.map_tensors(trees.replaced(root, replacements), send)


def _can_be_read(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not (tensor.is_meta or is_capturing(tensor) or is_transforming())


def _can_be_recognised(factors: Factors) -> bool:
    k = factors.logits.k
    return _can_be_read(k) and k.numel() > 0 and k.stride(3) == 1 and not factors.is_borrowed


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
        elif not _follows_a_cache(step) or arrivals.row_bytes + step.row_bytes >= k.nbytes:
            buffer = KeyBuffer(k.to(device))
            _share(buffer, arrivals)
        result = (step.as_rows() if buffer is None else step.holding(logits, buffer)).rebuilt((), send)
        if buffer is None:
            if arrivals.row_bytes:  # under a full sliding window no step has a successor, so the first keeps nothing
                arrivals.holding_rows.append((weakref.ref(result), send(logits.q), logits.form.map_tensors(send)))
            arrivals.row_bytes += step.row_bytes
        _by_checksum[kind, after] = _kept_alive[result.held()[1]] = arrivals
    return result


def _share(buffer: KeyBuffer, arrivals: _Arrivals) -> None:
    """Gives `buffer` to the steps that have arrived, in place of their rows."""
    for reference, q, form in arrivals.holding_rows:
        if (step := reference()) is not None and step.shape[COLUMNS] <= buffer.tensor.shape[2]:
            step.hold(form.of(q, buffer.tensor[:, :, : step.shape[COLUMNS]]), buffer)
    arrivals.buffer, arrivals.holding_rows = weakref.ref(buffer), []


def _checksums(k: Tensor, counts: Sequence[int]) -> list[bytes]:
    """A checksum of ``k[:, :, :count]`` for each count. Eight bytes for each key travel to the host."""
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
