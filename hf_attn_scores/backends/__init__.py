"""The choice between backends."""

from __future__ import annotations

from ..errors import warn_once
from ..spec import Logits
from .cpu import CpuBackend
from .interface import Backend
from .reference import ReferenceBackend

REFERENCE = ReferenceBackend()
BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "reference": REFERENCE}  # in order of preference


def choose(logits: Logits, value_size: int = 0, name: str | None = None) -> Backend:
    """The named backend, or else the first that takes these inputs."""
    if name is not None:
        if not isinstance(name, str) or name not in BACKENDS:
            raise ValueError(f"`backend` is {name!r}; the choices are {', '.join(map(repr, BACKENDS))} and None.")
        if reason := BACKENDS[name].declines(logits, value_size):
            raise ValueError(f"`backend` {name!r} cannot run this: {reason} Pass backend=None to let one be chosen.")
        return BACKENDS[name]
    reasons = ""
    for backend in BACKENDS.values():
        if backend is REFERENCE:
            break
        if (reason := backend.declines(logits, value_size)) is None:
            return backend
        reasons += f" The {backend.name} kernel declined: {reason}"
    warn_once(f"Attention is running in plain torch, which is exact and linear in memory, but slow.{reasons}")
    return REFERENCE


def choose_for_reading(logits: Logits, ran: str) -> Backend:
    """The backend that ran the forward pass, unless the map has since moved out of its reach."""
    backend = BACKENDS.get(ran)
    return backend if backend is not None and backend.declines(logits, 0) is None else choose(logits)
