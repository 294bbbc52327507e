"""Triton kernels for every primitive. Triton itself is imported on first use."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import shutil
from typing import Any

import torch

from ...spec import Logits
from ..interface import DEVICE_PRIMITIVES, kernel_declines
from .tuning import chip_of


class TritonBackend:
    name = "triton"

    @functools.cached_property
    def _is_installed(self) -> bool:
        return importlib.util.find_spec("triton") is not None

    @functools.cached_property
    def _has_a_c_compiler(self) -> bool:
        return any(map(shutil.which, filter(None, (os.environ.get("CC"), "gcc", "clang")))) or os.name == "nt"

    def declines(self, logits: Logits, value_size: int) -> str | None:
        q = logits.q
        if not q.is_cuda and not (q.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"it takes CUDA tensors, and these are on {q.device.type}."
        if not self._is_installed:
            return "triton is not installed (pip install triton)."
        if q.is_cuda and not torch.version.hip and _compute_capability(q.device) < (8, 0):
            return "it needs a GPU of the Ampere generation or later."
        if q.is_cuda and not self._has_a_c_compiler:
            return "Triton builds its launcher with a C compiler, and there is none. Install gcc, or set CC."
        if q.dtype == torch.float32 and max(q.shape[3], value_size) > (widest := chip_of(q.device).widest_fp32_head):
            return f"on this chip it takes float32 head sizes up to {widest}."
        return kernel_declines(logits, value_size)

    def __getattr__(self, name: str) -> Any:
        if name not in (*DEVICE_PRIMITIVES, "RepeatedForward", "RepeatedKeep", "readable"):
            raise AttributeError(name)
        return getattr(importlib.import_module(f"{__name__}.launch"), name)


@functools.cache
def _compute_capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)
