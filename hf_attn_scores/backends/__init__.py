"""The choice between backends."""

from __future__ import annotations

from typing import Any

import torch

from ..errors import warn_once
from ..spec import Logits
from .checked import Checked
from .cpu import CpuBackend
from .efficient import EfficientBackend, needs_dense_mask
from .fused import FlashAttnBackend, TorchBackend
from .interface import Backend
from .matrix_units import runs_on_matrix_units
from .reference import REFERENCE
from .triton import TritonBackend

_FEW_QUERIES = 16  # with so few, our own kernel splits the keys among processors, and needs no set-up for each length


def choose(logits: Logits, value_size: int = 0) -> Backend:
    """The first backend with every primitive that takes these inputs."""
    reasons = ""
    for backend in BACKENDS.values():
        if backend is REFERENCE:
            break
        if (reason := backend.declines(logits, value_size)) is None:
            return backend
        if (backend.name == "cpu") == logits.q.is_cpu:
            reasons += f" The {backend.name} kernel declined: {reason}"
    warn_once(f"Attention is running in plain torch, which is exact and linear in memory, but slow.{reasons}")
    return REFERENCE


def choose_unless_empty(logits: Logits) -> Backend:
    """As `choose`, for logits that may have no cells, which only plain torch takes."""
    return REFERENCE if 0 in logits.shape else choose(logits)


def vendor_for(logits: Logits, value_size: int) -> Backend | None:
    """A forward kernel of torch or flash-attn, if it is likely to be faster than ours, or ours cannot run."""
    if not logits.q.is_cuda:
        fused = FORWARD_ONLY[TorchBackend.name]
        return fused if runs_on_matrix_units(logits) and fused.declines(logits, value_size) is None else None
    is_last_resort = BACKENDS["triton"].declines(logits, value_size) is not None
    if logits.shape[2] <= _FEW_QUERIES and not is_last_resort:
        return None
    suits_efficient = is_last_resort or (logits.q.dtype == torch.float32 and not needs_dense_mask(logits))
    for backend in sorted(FORWARD_ONLY.values(), key=lambda each: not each.is_faster_than_sdpa):
        if (suits_efficient or backend.name != EfficientBackend.name) and backend.declines(logits, value_size) is None:
            return backend
    return None


def choose_forward(logits: Logits, value_size: int, name: str | None = None, has_extras: bool = False) -> Backend:
    """The backend for a forward pass: the named one, or else the fastest. The arguments are a `BackendChoice`."""
    if name is None:
        return (None if has_extras else vendor_for(logits, value_size)) or choose(logits, value_size)
    named = BACKENDS | FORWARD_ONLY
    if not isinstance(name, str) or name not in named:
        raise ValueError(f"`backend` is {name!r}; the choices are {', '.join(map(repr, named))} and None.")
    reason = "it takes no dropout." if name in FORWARD_ONLY and has_extras else named[name].declines(logits, value_size)
    if reason:
        raise ValueError(f"`backend` {name!r} cannot run this: {reason} Pass backend=None to let one be chosen.")
    return named[name]


def choose_after(logits: Logits, value_size: int, ran: str | None) -> Backend:
    """The backend for the backward pass and for reading: the one that `ran` forward, if it takes these inputs."""
    backend = BACKENDS.get(ran or "")
    return backend if backend and backend.declines(logits, value_size) is None else choose(logits, value_size)


BACKENDS: dict[str, Any] = {"cpu": CpuBackend(), "triton": Checked(TritonBackend(), choose), "reference": REFERENCE}
_VENDORS = TorchBackend(), FlashAttnBackend(), EfficientBackend()
FORWARD_ONLY: dict[str, Any] = {each.name: Checked(each, choose_forward) for each in _VENDORS}
