"""Gives a map its own copy of a dense mask or bias, which the layers of one forward pass share."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from ...lasting_copies import compact_copy
from ...spec import Logits, is_capturing

_mask_copies: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()
_lock = threading.Lock()


def with_own_mask(logits: Logits) -> Logits:
    """Copies the padding, dense mask and bias, which the caller may change. The intervals are already ours."""
    mask = logits.mask
    if mask.key_valid is mask.allowed is logits.bias is None:
        return logits
    with _lock:
        parts = mask.key_valid, mask.allowed, logits.bias
        key_valid, allowed, bias = (None if part is None else _copy_once(part) for part in parts)
    return logits._replace(mask=mask._replace(key_valid=key_valid, allowed=allowed), bias=bias)


def can_compare(tensor: Tensor) -> bool:
    return not (tensor.is_meta or is_capturing(tensor))


def _copy_once(tensor: Tensor) -> Tensor:
    """Copies a dense mask or bias, or reuses the copy that an earlier layer made of an equal tensor."""
    if not can_compare(tensor) or (not tensor.is_cpu and tensor.shape[2] == 1):  # one row is not worth a wait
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
