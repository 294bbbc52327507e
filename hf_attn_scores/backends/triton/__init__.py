"""Triton kernels for every primitive. Triton itself is imported on first use."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path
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
    def _missing_build_tool(self) -> str | None:
        """What Triton lacks to build its launcher, a Python extension. Its own error is a compiler's command line."""
        if os.name == "nt":  # that port brings its own
            return None
        named = os.environ.get("CC")
        if not any(map(shutil.which, [named] if named else ["gcc", "clang"])):
            found = f"CC names {named!r}, which is no program" if named else "there is none"
            return f"Triton builds its launcher with a C compiler, and {found}. Install gcc, or set CC."
        headers = sysconfig.get_path("include", "posix_prefix")
        searched = [headers, *os.environ.get("CPATH", "").split(":"), *os.environ.get("C_INCLUDE_PATH", "").split(":")]
        if not any(Path(folder, "Python.h").exists() for folder in searched):
            package = f"python{sysconfig.get_python_version()}-dev"
            return (
                f"Triton builds its launcher with Python's headers, and {headers} has no Python.h. Install {package}."
            )
        return None

    def declines(self, logits: Logits, value_size: int) -> str | None:
        q = logits.q
        if not q.is_cuda and not (q.is_cpu and os.environ.get("TRITON_INTERPRET") == "1"):
            return f"it takes CUDA tensors, and these are on {q.device.type}."
        if not self._is_installed:
            return "triton is not installed (pip install triton)."
        if q.is_cuda and not torch.version.hip and _compute_capability(q.device) < (8, 0):
            return "it needs a GPU of the Ampere generation or later."
        if q.is_cuda and self._missing_build_tool:
            return self._missing_build_tool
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
