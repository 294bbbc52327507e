"""Copies of the tensors that maps share, made so that the copies are shared too."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from ...spec import unexpand

_made: weakref.WeakValueDictionary[Hashable, Tensor] = weakref.WeakValueDictionary()


def made_once(source: Tensor, derived: Tensor) -> Tensor:
    """`derived`, or an equal tensor made from `source` earlier. So layers go on sharing a mask, which may be N x N."""
    if derived is source:
        return source
    key = source.data_ptr(), derived.shape, derived.dtype, derived.device, _fills_storage(derived)
    if (earlier := _made.get(key)) is not None and torch.equal(earlier, derived):
        return earlier
    _made[key] = derived
    return derived


def alone_in_storage(tensor: Tensor) -> Tensor:
    """`tensor`, copied if its storage holds other values too, since a pickle writes the whole storage."""
    if tensor.is_meta or tensor.layout != torch.strided or _fills_storage(tensor):
        return tensor
    return made_once(tensor, unexpand(tensor).clone(memory_format=torch.contiguous_format).expand(tensor.shape))


def _fills_storage(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == unexpand(tensor).nbytes
