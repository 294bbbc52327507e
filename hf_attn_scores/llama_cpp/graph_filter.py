"""Loads the native callback that keeps most nodes of llama.cpp's graphs away from Python."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_bool, c_int64, c_void_p
from pathlib import Path

from .ggml import Node, Operations

_LIBRARY, _VERSION = Path(__file__).with_name("libgraph_filter.so"), 2
_Visit = CFUNCTYPE(None, c_void_p)
_Callback = CFUNCTYPE(c_bool, c_void_p, c_bool, c_void_p)
_FindOriginal = CFUNCTYPE(c_void_p, c_void_p, c_void_p)
_OFFSETS = {"sizes_offset": Node.ne, "op_offset": Node.op, "sources_offset": Node.src, "name_offset": Node.name}


@functools.cache
def _load(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
        if library.hfa_filter_version() == _VERSION:
            return library
        fault = "is from another version"
    except OSError as error:
        fault = f"did not load ({error})" if path.exists() else "was not built"
    raise RuntimeError(
        f"Attention from llama.cpp needs the native library {path}, which {fault}. Install a C++ compiler (g++ or "
        "clang++) and reinstall hf_attn_scores."
    )


class GraphFilter(ctypes.Structure):
    """Holds the state of the native `callback`, laid out as in csrc/llama_cpp/graph_filter.cpp."""

    _fields_ = (
        ("visit", _Visit),
        *((name, c_int64) for name in (*_OFFSETS, *Operations._fields[:5])),
        ("is_active", c_int64),
        ("unanswered", c_int64),
    )

    def __init__(self, visit: Callable[[int], None], operations: Operations) -> None:
        super().__init__(_Visit(visit), *(field.offset for field in _OFFSETS.values()), *operations[:5])
        self.callback = _Callback(("hfa_filter_node", _load(_LIBRARY)))
        self._find_original = _FindOriginal(("hfa_find_original", _load(_LIBRARY)))

    def find_original(self, address: int) -> int | None:
        """Finds the tensor that ggml's scheduler copied to this one from another device, or None if that is unknown.

        A tensor that is no such copy is its own original.
        """
        return self._find_original(address, ctypes.addressof(self))
