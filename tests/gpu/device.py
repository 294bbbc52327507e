import dataclasses
import functools
import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

from hf_attn_scores import backends
from hf_attn_scores.backends.interface import kernel_declines
from hf_attn_scores.backends.triton import TritonBackend

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
LACKS_THE_CPU_KERNEL = bool(backends.BACKENDS["cpu"].load_failure)
needs_a_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="the interpreter has no such thing")


def on_device(inputs):
    return {name: value.to(DEVICE) if isinstance(value, torch.Tensor) else value for name, value in inputs.items()}


@functools.cache
def speed_up_the_interpreter():
    """Spares it work that changes no result, which is most of its time."""
    from triton.runtime import interpreter

    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        """It would patch triton.language again for every call of a helper."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or launch(*args, **kwargs)
    builder = interpreter.interpreter_builder
    if not builder.options.debug:  # it tests each integer sum and product for overflow, and then drops the answer
        builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    look_up, dtypes = interpreter._get_np_dtype, {}

    def look_up_once(dtype):
        if (name := dtype.scalar.name) not in dtypes:
            dtypes[name] = look_up(dtype)
        return dtypes[name]

    interpreter._get_np_dtype = look_up_once


class TritonOnDevice:
    """Lets a suite that is written for CPU tensors run the kernels wherever they run, with no fallback behind them."""

    name = "triton"

    def __init__(self):
        if DEVICE == "cpu":
            speed_up_the_interpreter()

    def declines(self, logits, value_size):
        return kernel_declines(logits, value_size)

    def __getattr__(self, primitive):
        function = getattr(TritonBackend(), primitive)

        def run(*arguments):
            results = function(*tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(DEVICE), arguments))
            return tree_map_only(torch.Tensor, torch.Tensor.cpu, results)

        return run
