"""Triton's real compiler and launcher, for an H100, on a driver that only records. Kernels write no results."""

import contextlib
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import triton
from triton.backends.nvidia import driver as nvidia

from hf_attn_scores import backends
from hf_attn_scores.backends import checked
from hf_attn_scores.backends.triton import TritonBackend, arguments, tuning

_CAPACITY = 4096
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def _library():
    path, headers = Path(_FOLDER.name, "libcuda.so.1"), Path(nvidia.__file__).with_name("include")
    options = ["-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{headers}"]
    subprocess.run(["cc", *options, Path(__file__).with_name("driver.c"), "-o", path], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = _FOLDER.name
    ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library = ctypes.CDLL(path.name)  # as Triton will find it
    assert hasattr(library, "rehearsal_launches"), "A real CUDA driver is loaded. Rehearse with torch's CPU build."
    return library


@functools.cache
def _driver():
    _library()
    driver = nvidia.CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 0
    driver.get_device_capability = lambda device: (9, 0)
    return driver


@contextlib.contextmanager
def launches():
    """Yields a list that, after the block, holds the compiled kernel of each launch that reached the driver."""
    count, kernels = ctypes.c_int.in_dll(_library(), "rehearsal_launch_count"), []
    first = count.value
    yield kernels
    functions = (ctypes.c_uint64 * _CAPACITY).in_dll(_library(), "rehearsal_launches")
    by_function = {binary.function: binary for binary in arguments._binaries.values()}
    kernels += [by_function[functions[number % _CAPACITY]] for number in range(first, count.value)]


@contextlib.contextmanager
def recording():
    """Tensors that pass for CUDA's go to a new Triton backend. Its first-use checks launch, and compare nothing."""
    with (
        mock.patch.object(triton.runtime.driver, "_active", _driver()),
        mock.patch.object(tuning, "chip_of", lambda device: tuning.CHIPS["sm_90"]),
        mock.patch.object(checked, "_compare", lambda *_: None),
        mock.patch.dict(backends.BACKENDS, triton=checked.Checked(TritonBackend(), backends.choose)),
        mock.patch.dict(backends.FORWARD_ONLY, clear=True),
    ):
        yield
