"""Reads ggml's tensors. It has no accessors for shapes and sources, so its struct is mirrored here, and checked."""

from __future__ import annotations

import ctypes
import functools
import itertools
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

F32, F16, I32, I64 = 0, 1, 26, 27
_NUMPY_TYPES = {F32: np.float32, F16: np.float16, I32: np.int32, I64: np.int64}
_LAST_OP = b"CROSS_ENTROPY_LOSS"  # every operation that matters here comes before it


class Node(ctypes.Structure):
    """Mirrors ``struct ggml_tensor``."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),  # sizes, innermost first
        ("nb", c_size_t * 4),  # strides in bytes
        ("op", c_int),
        ("op_params", c_float * 16),
        ("flags", c_int),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", c_void_p),
        ("padding", ctypes.c_char * 8),
    )

    def source(self, index: int) -> Node:
        if not (address := self.src[index]):
            raise unknown_graph(f"{self.name!r} has no source {index}")
        return Node.from_address(address)

    def optional_source(self, index: int) -> Node | None:
        return self.source(index) if self.src[index] else None


class Header(ctypes.Structure):
    """Mirrors ``struct ggml_object``, which comes before each tensor, and by which the graph filter walks a context."""

    _fields_ = (("offset", c_size_t), ("size", c_size_t), ("next", c_void_p), ("kind", c_int))


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class Operations(NamedTuple):
    """Holds ggml's numbers for the operations that matter here, which differ between releases."""

    soft_max: int
    flash_attn_ext: int
    set_rows: int
    mul_mat: int
    permute: int
    scale: int
    cpy: int


def unknown_graph(detail: str) -> RuntimeError:
    return RuntimeError(
        f"llama.cpp computes this model's attention in a way that hf_attn_scores does not know ({detail}). "
        'Use the model in Transformers, with attn_implementation="flash_scores".'
    )


class Ggml:
    """Calls the ggml that llama-cpp-python has loaded, having checked its layout."""

    def __init__(self, loaded: ctypes.CDLL) -> None:
        self._library = loaded  # a look-up in llama's library also searches those that it links
        try:
            name_of = self._function("ggml_op_name", c_char_p, c_int)
            names = list(itertools.takewhile(lambda name: name != _LAST_OP, map(name_of, itertools.count())))
            self.operations = Operations._make(names.index(name.upper().encode()) for name in Operations._fields)
            self.describe = self._function("ggml_op_desc", c_char_p, c_void_p)
            self._get = self._function("ggml_backend_tensor_get", None, c_void_p, c_void_p, c_size_t, c_size_t)
            self._nbytes = self._function("ggml_nbytes", c_size_t, c_void_p)
            self._row_size = self._function("ggml_row_size", c_size_t, c_int, c_int64)
            self._traits = self._function("ggml_get_type_traits", ctypes.POINTER(_TypeTraits), c_int)
            is_known = self._has_known_layout()
        except (AttributeError, ValueError):
            is_known = False
        if not is_known:
            raise RuntimeError(
                "This build of llama.cpp lays out its tensors in a way that hf_attn_scores does not know, so it cannot "
                "read them safely. Install llama-cpp-python from 0.3.16 to 0.3.38, or upgrade hf_attn_scores."
            )

    def _function(self, name: str, result: Any, *arguments: Any) -> Any:
        return CFUNCTYPE(result, *arguments)((name, self._library))

    def _has_known_layout(self) -> bool:
        """Has ggml build a few nodes, and reads them back. No pointer is followed."""
        header_size, node_size = ctypes.sizeof(Header), ctypes.sizeof(Node)
        if self._function("ggml_tensor_overhead", c_size_t)() != header_size + node_size:
            return False
        context = self._function("ggml_init", c_void_p, _InitParams)(_InitParams(1 << 16, None, True))
        try:
            new = self._function("ggml_new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
            logits, mask = new(context, F32, 64, 64, 5, 7), new(context, F16, 64, 64, 1, 1)
            soft_max = self._function("ggml_soft_max_ext", *[c_void_p] * 4, c_float, c_float)
            node = Node.from_address(soft_max(context, logits, mask, 0.5, 8.0))
            view = Node.from_address(self._function("ggml_transpose", *[c_void_p] * 3)(context, mask))
            name = self._function("ggml_get_name", c_void_p, c_void_p)(logits)
            header = Header.from_address(logits - header_size)
            return (
                (header.offset, header.size, header.next, header.kind)
                == (header_size, node_size, mask - header_size, 0)
                and (name - logits, node.op, node.src[:3])
                == (Node.name.offset, self.operations.soft_max, [logits, mask, None])
                and (node.ne[:], node.nb[:2], node.op_params[:2]) == ([64, 64, 5, 7], [4, 256], [0.5, 8.0])
                and (view.type, view.view_src, self._traits(F16).contents.type_size) == (F16, mask, 2)
            )
        finally:
            self._function("ggml_free", None, c_void_p)(context)

    def _copy(self, address: int, offset: int, size: int) -> Any:
        memory = (ctypes.c_char * size)()
        self._get(address, memory, offset, size)
        return memory

    def values(self, node: Node) -> np.ndarray:
        """Copies a tensor's values, with the outermost axis first."""
        if node.type not in _NUMPY_TYPES:
            raise unknown_graph(f"{node.name!r} has type {node.type}")
        address = ctypes.addressof(node)
        memory = self._copy(address, 0, self._nbytes(address))
        return np.ndarray(node.ne[::-1], _NUMPY_TYPES[node.type], memory, 0, node.nb[::-1])

    def cached_keys(self, k: Node, first: int, count: int) -> np.ndarray:
        """Copies a run of cells of the cache `k`, which may be quantised, as fp32 [count, heads, size]."""
        size, _, heads, _ = k.ne
        _, cell_stride, head_stride, _ = k.nb
        if cell_stride != heads * head_stride or head_stride != self._row_size(k.type, size):
            raise unknown_graph("the heads of a cached key are not adjacent")
        memory = self._copy(ctypes.addressof(k), first * cell_stride, count * cell_stride)
        if k.type != F32:
            if not (to_float := self._traits(k.type).contents.to_float):
                raise unknown_graph(f"its cache has type {k.type}")
            stored, memory = memory, (c_float * (count * heads * size))()
            to_float(stored, memory, count * heads * size)
        return np.ndarray((count, heads, size), np.float32, memory)


@functools.cache
def load() -> Ggml:
    import llama_cpp

    return Ggml(llama_cpp.llama_cpp._lib)
