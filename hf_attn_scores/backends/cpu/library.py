"""Finds and loads the build of csrc/ that suits this processor."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ... import torch_compat
from ..interface import PRIMITIVES

ABI_VERSION = 6
INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512bf16", "amx")
_ENTRY_POINTS = [f"hfa_{name}" for name in (*PRIMITIVES, "extend")]
_REINSTALL = "Install a C++ compiler (g++ or clang++) and reinstall hf_attn_scores."


class UnavailableError(RuntimeError):
    pass


class Library(NamedTuple):
    instruction_set: str
    functions: ctypes.CDLL
    entry_points: dict[str, Callable[[int, int], int]]  # each takes the addresses of a job and of its arguments
    parallel_for: int  # address of torch's own


def _path(instruction_set: str) -> Path:
    return Path(os.environ.get("HF_ATTN_SCORES_KERNEL_DIR") or Path(__file__).parent) / f"kernels_{instruction_set}.so"


def _open(instruction_set: str) -> ctypes.CDLL:
    path = _path(instruction_set)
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
        function = ctypes.CDLL(torch_compat.EXTENSION_FILE).torch_parallel_for
    except (OSError, AttributeError) as error:
        raise UnavailableError(f"torch {torch.__version__} has no torch_parallel_for. Use torch 2.10+.") from error
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def runnable_instruction_sets() -> tuple[str, ...]:
    runnable = INSTRUCTION_SETS[: _open("baseline").hfa_instruction_level() + 1]
    # A compiler from before 2021 may not build the last two.
    return tuple(name for name in runnable if name not in INSTRUCTION_SETS[-2:] or _path(name).exists())


def fastest_instruction_set() -> str:
    widest = runnable_instruction_sets()[-1]
    return "avx512" if widest == "avx512bf16" and not _open("baseline").hfa_prefers_pairs() else widest


@functools.cache
def load(instruction_set: str | None = None) -> Library:
    """The named build, or the one in HF_ATTN_SCORES_ISA, or the fastest that runs here."""
    runnable = runnable_instruction_sets()
    chosen = instruction_set or os.environ.get("HF_ATTN_SCORES_ISA") or fastest_instruction_set()
    if chosen not in runnable:
        raise ValueError(f"HF_ATTN_SCORES_ISA is {chosen!r}, but this processor runs only {', '.join(runnable)}.")
    functions, signature = _open(chosen), ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    entry_points: dict[str, Any] = {name: signature((name, functions)) for name in _ENTRY_POINTS}
    return Library(chosen, functions, entry_points, _torch_parallel_for())
