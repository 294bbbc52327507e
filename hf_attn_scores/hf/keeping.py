"""Gives a model's map tensors of its own, so that it never changes, with as few copies as that allows."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from .. import backends
from ..attention import factors_of
from ..autograd import Attended
from ..backends.interface import KeptKeys
from ..maps.factors import Factors, KeyBuffer
from ..spec import Logits, Mask, is_capturing
from .device_keys import Sharer
from .key_buffers import held_as_rows, room_for, rows_are_smaller, with_room
from .pages import compact_copy


@dataclasses.dataclass
class _LatestKeys:
    buffer: weakref.ref[KeyBuffer]  # it lives for as long as some map does
    count: int


_latest_keys: weakref.WeakKeyDictionary[nn.Module, _LatestKeys] = weakref.WeakKeyDictionary()
_mask_copies: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def kept_factors(module: nn.Module, logits: Logits, attended: Attended, dtype: torch.dtype) -> Factors:
    factors = factors_of(logits, attended, dtype, None)
    take_ownership(module, factors)
    return factors


def take_ownership(module: nn.Module, factors: Factors) -> None:
    logits = factors.logits
    k = logits.k
    if not _can_compare(k) or factors.requires_grad:
        keys = KeyBuffer(compact_copy(k))
    elif not k.is_cpu:
        logits = _with_own_mask(logits)
        Sharer(logits)(module, logits.q, k, functools.partial(_keep, logits[2:])).give_to(factors)
        return None
    elif (shared := shared_keys(module, k, logits.shape, keys_in_use(logits))) is not None:
        keys = shared
    else:
        return factors.hold(as_dense_rows(logits, factors.backend))
    factors.hold(_with_own_mask(logits)._replace(q=compact_copy(logits.q)), keys)


def _with_own_mask(logits: Logits) -> Logits:
    """A mask's intervals and padding were made for this forward pass, but the rest may be the caller's."""
    mask = logits.mask
    with _lock:
        parts = mask.key_valid, mask.allowed, logits.bias
        key_valid, allowed, bias = (None if part is None else _copy_once(part) for part in parts)
    return logits._replace(mask=mask._replace(key_valid=key_valid, allowed=allowed), bias=bias)


def _keep(
    options: tuple[Any, ...], q: Tensor, k: Tensor, kept: KeptKeys, verdicts: Tensor, entry: int, with_logits: bool
) -> Tensor | None:
    logits = Logits(q, k, *options)
    logits = logits.without_rule() if with_logits else logits._replace(mask=Mask(*logits.mask[:3]), bias=None)
    backend: Any = backends.choose(logits) if 0 not in logits.shape else backends.REFERENCE
    return backend.keep(logits, kept, verdicts, entry, with_logits)


def _can_compare(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_capturing(tensor))


def _copy_once(tensor: Tensor) -> Tensor:
    """Layers that are given the same dense mask or bias share one copy."""
    if not _can_compare(tensor) or (not tensor.is_cpu and tensor.shape[2] == 1):  # one row is not worth a wait
        return compact_copy(tensor)
    source = tensor.grad_fn if torch.is_grad_enabled() else None
    key = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    copy = _mask_copies.get(key)
    if copy is not None and copy.is_inference() == torch.is_inference_mode_enabled():
        copied_from = copy.grad_fn and copy.grad_fn.next_functions[0][0]
        same_history = copied_from is source and copy.requires_grad == (
            tensor.requires_grad and torch.is_grad_enabled()
        )
        if same_history and torch.equal(copy, tensor):
            return copy
    copy = _mask_copies[key] = compact_copy(tensor)
    return copy


def keys_in_use(logits: Logits) -> int:
    """No query sees a static cache's unused slots."""
    _, _, queries, slots = logits.shape
    if logits.mask.end is None or logits.mask.band is not None or not 0 < queries < slots:
        return slots
    return max(0, min(slots, int(logits.mask.end.max())))


def shared_keys(module: nn.Module, k: Tensor, shape: tuple[int, ...], count: int) -> KeyBuffer | None:
    """The keys of the layer's previous map, extended if need be, or else a new copy. None if dense rows are smaller."""
    _, heads, queries, slots = shape
    with _lock:
        latest = _latest_keys.get(module) if queries < count else None
        if latest and (buffer := latest.buffer()):
            if _extend(buffer, k, latest.count, count, slots):
                latest.count = max(latest.count, count)
                return buffer
            if rows_are_smaller(heads * queries, k.shape[1] * k.shape[3] * k.itemsize):
                return None
        buffer = KeyBuffer(compact_copy(k))
        _latest_keys[module] = _LatestKeys(weakref.ref(buffer), count)
        return buffer


def _extend(buffer: KeyBuffer, k: Tensor, held: int, count: int, slots: int) -> bool:
    """Adds k's keys from `held` to `count`, if it starts as the buffer does."""
    kept, same = buffer.tensor, min(held, count)
    batch, heads, room, size = kept.shape
    if k.shape != (batch, heads, slots, size) or k.dtype != kept.dtype:
        return False
    if kept.is_inference() != torch.is_inference_mode_enabled():
        return False
    if slots > room:
        if not _copy_if_alike(kept, k, same, same):
            return False
        buffer.tensor = with_room(kept[:, :, :held], room_for(slots))
        buffer.tensor[:, :, same:count] = k[:, :, same:count]
        return True
    return _copy_if_alike(kept, k, same, count)


def _copy_if_alike(kept: Tensor, k: Tensor, same: int, count: int) -> bool:
    cpu = backends.BACKENDS["cpu"]
    if type(k) is Tensor and k.stride(3) == 1 and k.numel() and cpu.load_failure is None:
        return cpu.extend(kept, k, same, count)
    old, new = kept[:, :, :same], k[:, :, :same]
    with contextlib.suppress(RuntimeError):  # whole words compare several times as fast, where the strides allow them
        old, new = old.view(torch.int64), new.view(torch.int64)
    if is_alike := torch.equal(old, new):
        kept[:, :, same:count] = k[:, :, same:count]
    return is_alike


def as_dense_rows(logits: Logits, backend: str) -> Logits:
    rows = backends.choose_after(logits, 0, backend).block(logits.without_rule(), None)
    return held_as_rows(rows, logits.q, logits.k.shape[1])
