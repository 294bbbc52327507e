"""Gives a model's map tensors of its own, so that it never changes, with as few copies as that allows."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from .. import backends
from ..attention import factors_of
from ..autograd import Attended
from ..maps.factors import Factors, KeyBuffer
from ..spec import Logits, is_capturing
from .pages import compact_copy

_SPARE_KEYS = 32  # a growing cache copies its keys at every step; this copies them at every 32nd, or less often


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
    q, k, scale, softcap, mask, bias = logits
    can_share = _can_compare(k) and not factors.requires_grad
    keys = shared_keys(module, k, logits.shape, keys_in_use(logits)) if can_share else KeyBuffer(compact_copy(k))
    if keys is None:
        factors.hold(as_dense_rows(logits, factors.backend))
        return
    with _lock:
        # A mask's intervals and padding were made for this forward pass, but the rest may be the caller's.
        key_valid, allowed, bias = (None if t is None else _copy_once(t) for t in (mask.key_valid, mask.allowed, bias))
    mask = mask._replace(key_valid=key_valid, allowed=allowed)
    factors.hold(Logits(compact_copy(q), k, scale, softcap, mask, bias), keys)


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
            if heads * queries * 4 < k.shape[1] * k.shape[3] * k.itemsize:
                return None
        buffer = KeyBuffer(compact_copy(k))
        _latest_keys[module] = _LatestKeys(weakref.ref(buffer), count)
        return buffer


def _with_room(keys: Tensor, slots: int) -> Tensor:
    roomy = keys.new_empty(*keys.shape[:2], slots, keys.shape[3])
    roomy[:, :, : keys.shape[2]] = keys
    roomy[:, :, keys.shape[2] :] = 0
    return roomy


def _extend(buffer: KeyBuffer, k: Tensor, held: int, count: int, slots: int) -> bool:
    """Adds k's keys from `held` to `count`, if it starts as the buffer does."""
    kept, same = buffer.tensor, min(held, count)
    batch, heads, room, size = kept.shape
    if k.shape != (batch, heads, slots, size) or k.dtype != kept.dtype or k.device != kept.device:
        return False
    if kept.is_inference() != torch.is_inference_mode_enabled():
        return False
    if slots > room:
        if not _copy_if_alike(kept, k, same, same):
            return False
        buffer.tensor = _with_room(kept[:, :, :held], slots + max(_SPARE_KEYS, slots // 32))
        buffer.tensor[:, :, same:count] = k[:, :, same:count]
        return True
    return _copy_if_alike(kept, k, same, count)


def _copy_if_alike(kept: Tensor, k: Tensor, same: int, count: int) -> bool:
    cpu = backends.BACKENDS["cpu"]
    if type(k) is Tensor and k.is_cpu and k.stride(3) == 1 and k.numel() and cpu.load_failure is None:
        return cpu.extend(kept, k, same, count)
    old, new = kept[:, :, :same], k[:, :, :same]
    with contextlib.suppress(RuntimeError):  # whole words compare several times as fast, where the strides allow them
        old, new = old.view(torch.int64), new.view(torch.int64)
    if is_alike := torch.equal(old, new):
        kept[:, :, same:count] = k[:, :, same:count]
    return is_alike


def as_dense_rows(logits: Logits, backend: str) -> Logits:
    """The same logits, held as a bias on queries and keys that have no width."""
    rows = backends.choose_after(logits, 0, backend).block(logits.without_rule(), None)
    q, k = (factor.new_empty(*factor.shape[:3], 0) for factor in (logits.q, logits.k))
    return Logits(q, k, 1.0, bias=rows)
