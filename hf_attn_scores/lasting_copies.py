"""Copies that outlive a forward pass, made so that the process does not keep the activations' memory too."""

from __future__ import annotations

import ctypes
import mmap
import sys

import torch
from torch import Tensor

from .settings import is_switched_on

_OWN_PAGES_BYTES = 4 << 20
_BYTES_BETWEEN_TRIMS = 64 << 20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_bytes_since_trim = 0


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
