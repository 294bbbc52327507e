"""A lazy map beside the plain tensor that it stands for."""

import numpy as np
import torch

import hf_attn_scores as hfa
from hf_attn_scores.maps.memory.synced import SyncedTensor

from . import oracle
from .oracle import Problem


def twins(dtype=torch.float32, requires_grad=False, **sizes):
    """The map, its dense twin, and the inputs of both."""
    inputs = oracle.converted(Problem(**sizes).inputs(dtype), requires_grad=requires_grad)
    lazy = hfa.attention(**inputs, backend="reference" if dtype == torch.float64 else None)[1]
    return lazy, oracle.attention(**inputs)[1].contiguous(), inputs


def assert_same(actual, expected, tolerance=1e-5):
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for each in zip(actual, expected):
            assert_same(*each, tolerance)
        return
    if isinstance(expected, torch.Tensor):
        actual = actual.dense() if isinstance(actual, hfa.AttentionMap) else actual
    assert (torch.Tensor if type(actual) is SyncedTensor else type(actual)) is type(expected)
    if isinstance(expected, torch.Tensor | np.ndarray | float):
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    else:
        assert actual == expected
