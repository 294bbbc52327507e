"""Finds and loads the build of csrc/ that suits this processor."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path
from typing import NamedTuple

import torch

ABI_VERSION = 2
INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_REINSTALL = "Install a C++ compiler (g++ or clang++) and reinstall hf_attn_scores."


class UnavailableError(RuntimeError):
    pass


class Library(NamedTuple):
    instruction_set: str
    functions: ctypes.CDLL
    parallel_for: int  # address of torch's own


def _open(instruction_set: str) -> ctypes.CDLL:
    folder = Path(os.environ.get("HF_ATTN_SCORES_KERNEL_DIR") or Path(__file__).parent)
    path = folder / f"kernels_{instruction_set}.so"
    if not path.exists():
        raise UnavailableError(f"the native library {path} was not built. {_REINSTALL}")
    try:
        functions = ctypes.CDLL(str(path))
    except OSError as error:
        raise UnavailableError(f"the native library did not load ({error}). {_REINSTALL}") from error
    if functions.hfa_abi_version() != ABI_VERSION:
        raise UnavailableError(f"the native library {path} is from another version. {_REINSTALL}")
    return functions


def _torch_parallel_for() -> int:
    try:
        # A look-up through torch's extension module also searches the libraries that it links.
        function = ctypes.CDLL(torch._C.__file__).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise UnavailableError(f"torch {torch.__version__} has no torch_parallel_for. Use torch 2.10+.") from error
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def runnable_instruction_sets() -> tuple[str, ...]:
    return INSTRUCTION_SETS[: _open("baseline").hfa_instruction_level() + 1]


@functools.cache
def load(instruction_set: str | None = None) -> Library:
    """The named build, or the one in HF_ATTN_SCORES_ISA, or the widest that runs here."""
    runnable = runnable_instruction_sets()
    chosen = instruction_set or os.environ.get("HF_ATTN_SCORES_ISA") or runnable[-1]
    if chosen not in runnable:
        raise ValueError(f"HF_ATTN_SCORES_ISA is {chosen!r}, but this processor runs only {', '.join(runnable)}.")
    return Library(chosen, _open(chosen), _torch_parallel_for())
