"""Copies that outlive a forward pass, made so that the process does not keep the activations' memory too."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from .settings import is_switched_on
from .spec import Logits, is_capturing

_OWN_PAGES_BYTES = 4 << 20
_BYTES_BETWEEN_TRIMS = 64 << 20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_bytes_since_trim = 0
_mask_copies: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()  # shared among layers
_lock = threading.Lock()


def compact_copy(tensor: Tensor) -> Tensor:
    """A contiguous copy. A large one on the CPU gets pages of its own."""
    if not tensor.is_cpu or tensor.requires_grad or tensor.nbytes < _OWN_PAGES_BYTES or type(tensor) is not Tensor:
        return tensor.clone(memory_format=torch.contiguous_format)
    _trim_now_and_then(tensor.nbytes)
    # In malloc's heap a long-lived copy pins the freed activations around it, which can double the peak.
    pages = mmap.mmap(-1, tensor.nbytes, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)


def _trim_now_and_then(kept_bytes: int) -> None:
    """Returns glibc's free blocks to the system. A map's small objects strand about twice the bytes that it keeps."""
    global _bytes_since_trim
    _bytes_since_trim += kept_bytes
    if _malloc_trim is not None and _bytes_since_trim >= _BYTES_BETWEEN_TRIMS:
        _bytes_since_trim = 0
        if is_switched_on("HF_ATTN_SCORES_MALLOC_TRIM"):
            _malloc_trim(ctypes.c_size_t(0))


def with_own_mask(logits: Logits) -> Logits:
    """Copies the padding, dense mask and bias, which the caller may change. The intervals are already ours."""
    mask = logits.mask
    if mask.key_valid is mask.allowed is logits.bias is None:
        return logits
    with _lock:
        parts = mask.key_valid, mask.allowed, logits.bias
        key_valid, allowed, bias = (None if part is None else copy_once(part) for part in parts)
    return logits._replace(mask=mask._replace(key_valid=key_valid, allowed=allowed), bias=bias)


def can_compare(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_capturing(tensor))


def copy_once(tensor: Tensor) -> Tensor:
    """Copies a dense mask or bias, or reuses the copy that an earlier layer made of an equal tensor."""
    if not can_compare(tensor) or (not tensor.is_cpu and tensor.shape[-2] == 1):  # one row is not worth a wait
        return compact_copy(tensor)
    source = tensor.grad_fn if torch.is_grad_enabled() else None
    key = (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
    copy = _mask_copies.get(key)
    if copy is not None and copy.is_inference() == torch.is_inference_mode_enabled():
        copied_from = copy.grad_fn and copy.grad_fn.next_functions[0][0]
        is_tracked = tensor.requires_grad and torch.is_grad_enabled()
        if copied_from is source and copy.requires_grad == is_tracked and torch.equal(copy, tensor):
            return copy
    copy = _mask_copies[key] = compact_copy(tensor)
    return copy
