import contextlib
import functools
import string
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from torch.utils._device import _device_constructors
from transformers import PreTrainedTokenizerFast

from . import device
from .device import DEVICE


def _h100():
    return SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=9,
        minor=0,
        total_memory=81_559 << 20,
        multi_processor_count=132,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=227 << 10,
        shared_memory_per_multiprocessor=228 << 10,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65_536,
        L2_cache_size=50 << 20,
        warp_size=32,
    )


class _Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        device.note_wait("Event.synchronize")


class _Stream:
    cuda_stream = 0
    device = DEVICE

    def record_event(self, event=None):
        return event or _Event()

    def wait_event(self, event):
        pass

    def synchronize(self):
        device.note_wait("Stream.synchronize")


def _able_to_pin(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return device.pin(tensor) if pin_memory else tensor

    return make


@pytest.fixture
def as_cuda(monkeypatch):
    """Makes `DEVICE` pass for an H100. Change the result's `properties` for another card, or set its `is_capturing`.

    `DEVICE.type` is still not "cuda", and `torch.cuda.is_available()` is still false.
    """
    gpu = SimpleNamespace(properties=_h100(), is_capturing=False)
    stream = _Stream()
    stand_ins = {
        "get_device_properties": lambda device=None: gpu.properties,
        "get_device_capability": lambda device=None: (gpu.properties.major, gpu.properties.minor),
        "get_device_name": lambda device=None: gpu.properties.name,
        "is_current_stream_capturing": lambda: gpu.is_capturing,
        "device": lambda device: contextlib.nullcontext(),
        "current_device": lambda: 0,
        "current_stream": lambda device=None: stream,
        "synchronize": lambda _=None: device.note_wait("synchronize"),
        "Event": _Event,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(device.MODULE, name, stand_in, raising=False)
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda index=None: stream)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.device.type == DEVICE.type))
    monkeypatch.setattr(torch.Tensor, "is_pinned", device.is_pinned)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda t: t if device.is_pinned(t) else device.pin(t.clone()))
    _device_constructors()  # `with torch.device(...)` lists them once, and must not list our wrappers
    for name in ("empty", "empty_like", "zeros", "tensor"):
        monkeypatch.setattr(torch, name, _able_to_pin(getattr(torch, name)))
    return gpu


@pytest.fixture
def as_mps():
    with device.like_mps():
        yield


@pytest.fixture(scope="session")
def letters():
    """A tokenizer with a token for each character, to suit the small random models."""
    characters = ["<unk>", *string.ascii_letters, *" .,?:\n"]
    tokenizer = Tokenizer(models.BPE({each: number for number, each in enumerate(characters)}, [], unk_token="<unk>"))
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)
