"""Stand-in GPUs for llama.cpp, so that its real scheduler splits a graph between devices and copies what crosses.

Each computes with ggml's CPU kernels, but its memory does not count as the host's, and it takes over the host's
operations from 32 tokens, as CUDA's backend does. ggml's structs of callbacks are written here as arrays of words.
"""

import ctypes
import functools
from ctypes import CFUNCTYPE, c_bool, c_char_p, c_int, c_size_t, c_void_p
from typing import NamedTuple

import llama_cpp

from hf_attn_scores.llama_cpp.ggml import Node

_CPU, _GPU = 0, 1
_OFFLOAD_FROM = 32
_kept_alive = []


class _Layout(NamedTuple):
    get_alignment: int  # words into a buffer type
    device: int
    capabilities: int  # bytes into a device's properties


_LAYOUTS = {1: _Layout(2, 6, 36), 3: _Layout(3, 8, 48)}  # by GGML_BACKEND_API_VERSION


def call(name, result, *arguments):
    """Calls a function of ggml whose arguments are all pointers or integers."""
    return CFUNCTYPE(result, *[c_void_p] * len(arguments))((name, llama_cpp.llama_cpp._lib))(*arguments)


def _callback(result, arity, function):
    _kept_alive.append(CFUNCTYPE(result, *[c_void_p] * arity)(function))
    return ctypes.cast(_kept_alive[-1], c_void_p).value


def _words(address, count=32):
    return (c_void_p * count).from_address(address)


def _with_owner(address, old, new):
    """Points a backend or a buffer at another device or buffer type."""
    words = _words(address)
    words[next(index for index in range(len(words)) if words[index] == old)] = new
    return address


def _batch_size(address):
    sizes = Node.from_address(address).ne
    sizes_by_operation = {b"GET_ROWS": 0, b"MUL_MAT": sizes[1], b"MUL_MAT_ID": sizes[2], b"ROPE": sizes[2]}
    return sizes_by_operation.get(call("ggml_op_desc", c_char_p, address), sizes[1] * sizes[2] * sizes[3])


@functools.cache
def gpu(name, lacks=None):
    """Returns the address of a device, which cannot run the operation that it `lacks`."""
    llama_cpp.llama_backend_init()
    cpu = call("ggml_backend_dev_by_type", c_void_p, _CPU)
    host_memory = call("ggml_backend_dev_buffer_type", c_void_p, cpu)
    layout = _LAYOUTS[c_int.from_address(call("ggml_backend_dev_backend_reg", c_void_p, cpu)).value]
    label, memory, device = ctypes.create_string_buffer(name.encode()), (c_void_p * 16)(), (c_void_p * 17)()
    _kept_alive.extend([label, memory, device])
    get_name = _callback(c_void_p, 1, lambda _: ctypes.addressof(label))

    def allocate(own, size):
        return _with_owner(call("ggml_backend_buft_alloc_buffer", c_void_p, host_memory, size), host_memory, own)

    def start(own, _):
        backend = _with_owner(call("ggml_backend_dev_init", c_void_p, cpu, None), cpu, own)
        _words(backend)[1] = get_name
        return backend

    def describe(_, properties):
        call("ggml_backend_dev_get_props", None, cpu, properties)
        c_int.from_address(properties + 32).value = _GPU
        # Asynchronous and with events, which turns on pipeline parallelism, and unable to map the model's file.
        (c_bool * 4).from_address(properties + layout.capabilities)[:] = True, False, False, True

    memory[:2] = get_name, _callback(c_void_p, 2, allocate)
    memory[layout.get_alignment] = _callback(c_size_t, 1, lambda _: 64)
    memory[layout.device] = ctypes.addressof(device)
    device[:] = _words(cpu, len(device))[:]
    device[0] = get_name
    device[3:12] = (
        _callback(c_int, 1, lambda _: _GPU),
        _callback(None, 2, describe),
        _callback(c_void_p, 2, start),
        _callback(c_void_p, 1, lambda _: ctypes.addressof(memory)),
        None,  # no pinned memory
        None,  # no buffer over the host's memory
        _callback(c_bool, 2, lambda _, node: call("ggml_op_desc", c_char_p, node).decode() != lacks),
        _callback(c_bool, 2, lambda _, kind: kind == ctypes.addressof(memory)),
        _callback(c_bool, 2, lambda _, node: _batch_size(node) >= _OFFLOAD_FROM),
    )
    return ctypes.addressof(device)


def plug_in(monkeypatch, devices):
    """Gives these devices to each Llama that a test loads. Registering them with ggml could not be undone."""
    listed, defaults = (c_void_p * (len(devices) + 1))(*devices), llama_cpp.llama_cpp.llama_model_default_params
    _kept_alive.append(listed)

    def with_devices():
        params = defaults()
        params.devices = ctypes.addressof(listed)
        return params

    monkeypatch.setattr(llama_cpp.llama_cpp, "llama_model_default_params", with_devices)
    # A GPU build has no BLAS device, which would take the large products before a GPU could.
    if blas := call("ggml_backend_dev_by_name", c_void_p, b"BLAS"):
        supports_op = c_void_p.from_address(blas + 9 * ctypes.sizeof(c_void_p))
        monkeypatch.setattr(supports_op, "value", _callback(c_bool, 2, lambda *_: False))
