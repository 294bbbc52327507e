"""The other tests here mean something only if the strict device is as strict, and counts as much, as it says."""

import copy
import ctypes
import pickle

import pytest
import torch
import torch.nn.functional as F

from hf_attn_scores.maps.reading.lazy import Lazy
from hf_attn_scores.maps.tensor import deferred

from .device import DEVICE, on_host, watching


@pytest.fixture
def x():
    return torch.arange(12.0, device=DEVICE).view(3, 4)


def test_tensors_are_plain_and_point_into_host_memory(x):
    assert type(x) is torch.Tensor and x.device == DEVICE and not x.is_cpu and not x.is_cuda
    assert ctypes.c_float.from_address(x[1, 2:].data_ptr()).value == 6
    with watching() as record:
        on_host(x.T[1]).fill_(-1)
    assert not (record.waits or record.transfers or record.operations)
    assert x[:, 1].tolist() == [-1] * 3


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.ones(4) * x[0, 0],
        lambda x: torch.zeros(()).add_(x[0, 0]),
        lambda x: torch.cat([x, torch.ones(1, 4)]),
        lambda x: x @ torch.ones(4, 2),
        lambda x: x.index_select(0, torch.tensor([0])),
        lambda x: torch.ones(20)[x.long()],
    ],
)
def test_mixing_devices_raises(x, mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(x)


def test_numpy_is_refused(x):
    with pytest.raises(TypeError, match="cpu"):
        x.numpy()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum().item(),
        lambda x: bool(x.any()),
        lambda x: torch.equal(x, x),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x.unique(),
        lambda x: x[x > 3],
        lambda x: x[torch.tensor([0, 2])],
        lambda x: x.cpu(),
        lambda x: torch.empty(3, 4).copy_(x, non_blocking=True),
        lambda x: x.copy_(torch.ones(4)),
        lambda x: torch.tensor([1, 2], device=DEVICE),
        lambda x: torch.cuda.Event().synchronize(),
    ],
)
def test_a_wait_is_counted_once_with_its_line(x, call, as_cuda):
    with watching() as record:
        call(x)
    assert len(record.waits) == 1 and "test_device.py" in record.waits[0]


def test_work_that_is_only_queued_is_no_wait(x, as_cuda):
    with watching() as record:
        y = (x * torch.tensor(2.0)).T[1:].softmax(-1)
        pinned = torch.empty(3, 3, pin_memory=True).copy_(y, non_blocking=True)
        pinned.to(DEVICE, non_blocking=True).to("cpu", non_blocking=True)
        torch.cuda.Event().query()
    assert record.waits == [] and record.operations == ["mul.Tensor", "_softmax"] and record.pinned == [36, 36]
    assert [each[:3] for each in record.transfers] == [(True, 36, False), (False, 36, False), (True, 36, False)]
    assert x.is_cuda and not pinned.is_cuda and pinned[1:].is_pinned()


def test_peak_memory_counts_what_is_alive_at_once():
    with watching() as record:
        for _ in range(3):
            torch.ones(100, device=DEVICE).exp()
    assert (record.peak_bytes, record.live_bytes) == (800, 0)


def test_gradients_match_the_cpu():
    here = torch.randn(1, 2, 5, 8, requires_grad=True)
    there = here.detach().to(DEVICE).requires_grad_()
    for q in (here, there):
        F.layer_norm(F.scaled_dot_product_attention(q, q, q, is_causal=True), (8,))[..., 1:].square().sum().backward()
    torch.testing.assert_close(there.grad.cpu(), here.grad)


def test_integers_work_as_on_cuda(x):
    for call in (lambda n: n & 5, lambda n: n.take_along_dim(n % 2, 1), lambda n: n * 2, lambda n: n + 0.5):
        torch.testing.assert_close(call(x.long()).cpu(), call(x.long().cpu()))
    assert x.int().histc(2, 0, 11).tolist() == [6, 6]


def test_autocast_narrows_products(x):
    with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
        assert (x @ x.T).dtype == torch.bfloat16 and (x + x).dtype == torch.float32


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_stays_on_the_device(x, duplicate):
    other = duplicate(x[1:])
    assert other.device == DEVICE and other.data_ptr() != x[1:].data_ptr() and torch.equal(other, x[1:])


def test_as_mps_refuses_float64_and_uneven_pooling(x, as_mps):
    with pytest.raises(TypeError, match="float64"):
        x.double()
    for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d):
        assert pool(x[None], (3, 2)).shape == (1, 3, 2)
        with pytest.raises(RuntimeError, match="divisible"):
            pool(x[None], (2, 2))


def test_a_deferred_map_is_on_the_device_that_it_is_told(x):
    attention = deferred(lambda: Lazy.of_tensor(x, (0, 1), copy=False), (3, 4), x.dtype, DEVICE)
    assert attention.device == DEVICE and torch.equal(attention.sum(-1), x.sum(-1))
