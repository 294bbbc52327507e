import functools
import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

from hf_attn_scores.backends.interface import kernel_declines
from hf_attn_scores.backends.triton import TritonBackend

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
needs_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="the interpreter has no such thing")


def on_device(inputs):
    return {name: value.to(DEVICE) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


@functools.cache
def _speed_up_the_interpreter():
    """It patches triton.language again for every call of a helper, which takes over half of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or launch(*args, **kwargs)


class TritonOnDevice:
    """Lets a suite that is written for CPU tensors run the kernels wherever they run, with no fallback behind them."""

    name = "triton"

    def __init__(self):
        if DEVICE == "cpu":
            _speed_up_the_interpreter()

    def declines(self, logits, value_size):
        return kernel_declines(logits, value_size)

    def __getattr__(self, primitive):
        function = getattr(TritonBackend(), primitive)

        def run(*arguments):
            results = function(*tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(DEVICE), arguments))
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)

        return run
