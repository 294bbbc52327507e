"""Finds the devices that a command can run on."""

from __future__ import annotations

import torch

_ACCELERATORS = ("cuda", "mps")  # best first


def _devices_of(kind: str) -> list[torch.device]:
    module = getattr(torch, kind, None)
    if module is None or not hasattr(module, "is_available") or not module.is_available():
        return []
    return [torch.device(kind, index) for index in range(module.device_count())]


def accelerators() -> list[torch.device]:
    return [device for kind in _ACCELERATORS for device in _devices_of(kind)]


def chosen_device(name: str | None) -> torch.device:
    """Returns the device that --device names, or else the best one here."""
    if name is None:
        return next(iter(accelerators()), torch.device("cpu"))
    kind, colon, index = name.partition(":")
    try:
        present = _devices_of(torch.device(kind).type)
    except RuntimeError:  # not a kind of device at all
        present = []
    # Compared as text, since torch wraps a large index around.
    if (f"{kind}:{index}" if colon else f"{kind}:0") not in map(str, present):
        choices = ", ".join(map(str, ["cpu", *accelerators()]))
        raise ValueError(f"--device is {name!r}, and torch sees no such device here. It sees: {choices}.")
    return torch.device(kind if kind == "cpu" else name)
