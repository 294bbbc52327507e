"""A second torch device, as strict as CUDA, that computes with the CPU's kernels and notes what a GPU would wait for.

Its tensors are plain `torch.Tensor`s, and their `data_ptr()` points into host memory. It shows nothing of a GPU's
rounding or speed, and everything on it happens at once: a result that is read too early is still right.
Unlike CUDA, it unties the weights of a model that is moved to it: call `tie_weights()` afterwards.
"""

import contextlib
import dataclasses
import functools
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten


class _Module(_DummyBackendModule):
    """What torch finds as `torch.strict`. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def device(self, device):
        return contextlib.nullcontext()


MODULE = _Module()
_setup_privateuseone_for_python_backend("strict", MODULE)
DEVICE = torch.device("strict", 0)
_HOST = torch.device("cpu")
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_NOT_CALLERS = (str(Path(torch.__file__).parent), __file__, str(Path(__file__).with_name("conftest.py")))


class Transfer(NamedTuple):
    to_host: bool
    bytes: int
    blocking: bool
    where: str


@dataclasses.dataclass
class Record:
    waits: list[str] = dataclasses.field(default_factory=list)  # "equal at path/file.py:12"
    transfers: list[Transfer] = dataclasses.field(default_factory=list)
    operations: list[str] = dataclasses.field(default_factory=list)  # "add.Tensor"; no views, and no allocations
    pinned: list[int] = dataclasses.field(default_factory=list)  # bytes of each allocation of pinned host memory
    live_bytes: int = 0  # device memory allocated while watching, and not yet freed
    peak_bytes: int = 0


_records: list[Record] = []
_is_like_mps = False


@contextlib.contextmanager
def watching():
    """Yields a `Record` of what the block does on the device, in any thread. Blocks may nest."""
    _records.append(Record())
    try:
        yield _records[-1]
    finally:
        _records.pop()


@contextlib.contextmanager
def like_mps():
    """Refuses what Apple's MPS does: float64, and adaptive pooling to a size that does not divide the input's."""
    global _is_like_mps
    before, _is_like_mps = _is_like_mps, True
    try:
        yield
    finally:
        _is_like_mps = before


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def note_wait(what):
    for record in _records:
        record.waits.append(f"{what} at {_caller()}")


def _note_transfer(tensor, to_host, blocking):
    if tensor.numel():
        for record in _records:
            record.transfers.append(Transfer(to_host, tensor.nbytes, blocking, _caller()))
        if blocking:
            note_wait("copy to the host" if to_host else "copy to the device")


def pin(tensor):
    """Marks a new CPU tensor as pinned, and notes the allocation."""
    tensor.untyped_storage().is_pinned_in_rehearsal = True
    for record in _records:
        record.pinned.append(tensor.untyped_storage().nbytes())
    return tensor


def is_pinned(tensor):
    return hasattr(tensor.untyped_storage(), "is_pinned_in_rehearsal")


class _Allocation:
    """Keeps alive the host memory that a storage on the device points to."""

    def __init__(self, host):
        self.host, self.bytes, self.records = host, host.nbytes(), tuple(_records)
        for record in self.records:
            record.live_bytes += self.bytes
            record.peak_bytes = max(record.peak_bytes, record.live_bytes)

    def __del__(self):
        for record in self.records:
            record.live_bytes -= self.bytes


def _device_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    storage.allocation = _Allocation(host)
    return storage


def _point(tensor, host):
    place = host.storage_offset(), host.shape, host.stride()
    storage = _device_storage(host.untyped_storage())
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *place)
    return tensor


def on_device(tensor):
    """The memory of a CPU tensor as a tensor on the device. It is not counted as a transfer."""
    if _is_like_mps and tensor.dtype == torch.float64:
        raise TypeError("Cannot make a float64 tensor: MPS does not support float64.")
    return _point(torch._C._acc.create_empty_tensor((0,), tensor.dtype), tensor)


def on_host(tensor):
    """The memory of a tensor on the device as a CPU tensor, with no history. It is not counted as a transfer."""
    if tensor.is_cpu:
        return tensor
    host, storage = torch.empty(0, dtype=tensor.dtype, device=_HOST), tensor.untyped_storage()
    if not storage.nbytes():
        return host.new_empty_strided(tensor.shape, tensor.stride())
    if hasattr(storage, "allocation"):
        storage = storage.allocation.host
    else:  # pickling wraps the bare pointer
        storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _HOST, storage.nbytes())
    return host.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


_INDEXING = {"index", "_index_put_impl_"}
_DATA_DEPENDENT = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _check_indices(name, tensor, indices, values=None, *_):
    """CUDA takes indices from the host, and copies them. It counts a mask's cells, unless it only fills them."""
    indices = [index for index in indices if index is not None]
    if tensor.is_cpu:
        raise RuntimeError(f"indices should be either on cpu or on the same device as the indexed tensor, in {name}")
    only_fills = len(indices) == 1 and isinstance(values, Tensor) and values.numel() == 1
    for index in indices:
        if index.is_cpu:
            _note_transfer(index, to_host=False, blocking=True)
        elif index.dtype in (torch.bool, torch.uint8) and not only_fills:
            note_wait("boolean indexing")


def _check_pooling(tensor, size):
    if _is_like_mps and any(have % want for have, want in zip(tensor.shape[-2:], size)):
        raise RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes.")


@functools.cache
def _tensor_places(op):
    return {place for place, each in enumerate(op._schema.arguments) if isinstance(each.type, torch.TensorType)}


def _compute(op, *args, **kwargs):
    """Runs the CPU's kernel on the same memory."""
    name, twins = op._opname, {}

    def lower(value, takes_host=False):
        if isinstance(value, (list, tuple)):
            return [lower(each, name in _INDEXING) for each in value]
        if not isinstance(value, Tensor):
            return _HOST if isinstance(value, torch.device) else value
        if value.is_cpu:
            if value.dim() and not takes_host:
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {DEVICE} and cpu.")
            return value
        twin = on_host(value)
        twins[id(twin)] = value, twin
        return twin

    def lift(value):
        if isinstance(value, (list, tuple)):
            return type(value)(map(lift, value))
        if not isinstance(value, Tensor):
            return value
        if id(value) not in twins:
            if any(value is each for each in args):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {op} writes to the cpu.")
            return on_device(value)
        tensor = twins[id(value)][0]
        is_resized = tensor.shape != value.shape or tensor.data_ptr() != value.data_ptr()
        return _point(tensor, value) if is_resized else tensor

    if name in _INDEXING:
        _check_indices(name, *args)
    elif name in ("_adaptive_avg_pool2d", "adaptive_max_pool2d"):
        _check_pooling(*args)
    elif _DATA_DEPENDENT.intersection(op.tags) and kwargs.get("output_size") is None:
        note_wait("item" if name == "_local_scalar_dense" else name)
    if name not in ("empty", "empty_strided", "resize_"):
        for record in _records:
            record.operations.append(op.__name__.removesuffix(".default"))
    # A number that torch wrapped as a tensor arrives unwrapped, and then only another overload takes it.
    if any(isinstance(each, int | float) and place in _tensor_places(op) for place, each in enumerate(args)):
        op = op.overloadpacket
    try:
        return lift(op(*map(lower, args), **{key: lower(value) for key, value in kwargs.items()}))
    finally:
        lower = lift = None  # each refers to itself, which would keep the tensors until the next garbage collection


def _copy(target, source, non_blocking=False):
    if not isinstance(source, Tensor):  # a Python number
        return target.fill_(source)
    if target.is_cpu == source.is_cpu:
        for record in _records:
            record.operations.append("copy_")
    else:
        # The driver cannot write to pageable memory behind the host's back.
        _note_transfer(target, target.is_cpu, not non_blocking or (target.is_cpu and not is_pinned(target)))
    on_host(target).copy_(on_host(source))
    return target


def _to_copy(source, *, device=None, non_blocking=False, pin_memory=None, **options):
    target = torch.empty_like(on_host(source), **options)
    if (device or source.device).type != "cpu":
        target = on_device(target)
    elif non_blocking:
        pin(target)
    return _copy(target, source, non_blocking)


def _histogram(tensor, *args):
    """CUDA takes integers too, and Transformers counts each expert's tokens that way."""
    return _compute(aten.histc.default, tensor if tensor.is_floating_point() else tensor.float(), *args).to(
        tensor.dtype
    )


def _autocast(op, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE.type)
    args = [each.to(dtype) if isinstance(each, Tensor) and each.dtype == torch.float32 else each for each in args]
    with torch.autocast(DEVICE.type, enabled=False):
        return op(*args, **kwargs)


def _register():
    library = torch.library.Library("aten", "IMPL")
    # These touch only a tensor's description, so the CPU's kernels serve as they are.
    descriptive = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
    kernels = {"copy_": _copy, "_to_copy": _to_copy, "histc": _histogram, "record_stream": lambda tensor, stream: None}
    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU")]
    for name in [*names, "convolution", "convolution_backward"]:
        base, _, overload = name.partition(".")
        if "::" in name or "_for_cpu" in name or name in kernels:
            continue
        op = getattr(getattr(aten, base), overload or "default")
        if base in descriptive or base == "set_":
            kernels[name] = functools.partial(op.redispatch, _CPU_KERNEL)
        else:
            kernels[name] = functools.partial(_compute, op)
    for name, kernel in kernels.items():
        library.impl(name, kernel, "PrivateUse1")
    for name in ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"):
        library.impl(name, functools.partial(_autocast, getattr(aten, name).default), "AutocastPrivateUse1")
    fallbacks = torch.library.Library("_", "IMPL")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    return library, fallbacks


_LIBRARIES = _register()  # their kernels last as long as they do

# torch has no allocator for this device, so it cannot make a storage here by itself, to load or to deep-copy one.
torch.serialization.register_package(
    0, lambda storage: None, lambda host, where: _device_storage(host) if where.startswith(DEVICE.type) else None
)
_clone_storage = torch.UntypedStorage.clone
torch.UntypedStorage.clone = lambda self: (
    _device_storage(self.cpu()) if self.device.type == DEVICE.type else _clone_storage(self)
)
