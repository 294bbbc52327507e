"""The native filter for llama.cpp's graphs, on nodes that are made here."""

import ctypes

import pytest

from hf_attn_scores.llama_cpp import graph_filter
from hf_attn_scores.llama_cpp.ggml import Node, Operations

OPERATIONS = Operations(*range(1, 8))


def test_python_hears_only_of_nodes_that_may_be_attention():
    visited = []
    state = graph_filter.GraphFilter(visited.append, OPERATIONS)
    scale, softmax, flash = (Node(op=op) for op in (OPERATIONS.scale, OPERATIONS.soft_max, OPERATIONS.flash_attn_ext))

    def stops():
        return [
            state.callback(ctypes.addressof(each), True, ctypes.addressof(state)) for each in (scale, softmax, flash)
        ]

    assert stops() == [False, False, False] and not visited
    state.is_active = True
    assert stops() == [False, False, True] and visited == [ctypes.addressof(softmax)]


def test_a_missing_library_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(graph_filter, "_LIBRARY", tmp_path / "missing.so")
    with pytest.raises(RuntimeError, match=r"missing\.so, which was not built\. Install a C\+\+ compiler"):
        graph_filter.GraphFilter(print, OPERATIONS)
