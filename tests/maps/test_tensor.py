"""What a map does where it cannot stay lazy, and how it takes part in autograd."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.autograd import forward_ad

import hf_attn_scores as hfa

from ..support.sizes import huge
from ..support.twins import assert_same, twins


@pytest.mark.parametrize("read", [hfa.AttentionMap.dense, np.asarray, torch.rand_like, torch.fft.fft])
def test_a_dense_result_that_cannot_fit_is_refused_with_its_size_and_a_way_out(read):
    with pytest.raises(MemoryError, match=r"(?s)needs 1.3 TiB \(\[1, 9, 200000, 200000\] float32\).*Slice it first"):
        read(huge(200_000))


def test_going_dense_is_quiet_up_to_64_mib_and_warns_above_unless_it_was_asked_for():
    a = huge(1400)
    a[:, :8].numpy()
    a.dense()
    with pytest.warns(hfa.PerformanceWarning, match=r"`numpy` makes this attention map dense.* 67.3 MiB") as caught:
        a.numpy()
    assert [warning.filename for warning in caught] == [__file__]


def test_the_limit_is_a_setting(monkeypatch):
    a = huge(100)
    monkeypatch.setenv("HF_ATTN_SCORES_DENSE_LIMIT", "100 KiB")
    assert a[0, :2].dense().shape == (2, 100, 100)
    with pytest.raises(MemoryError, match="the limit is 100 KiB"):
        a.dense()
    with pytest.raises(MemoryError, match="`tolist`"):  # a Python float takes eight times as much
        a[0, :2].tolist()
    monkeypatch.setenv("HF_ATTN_SCORES_DENSE_LIMIT", "lots")
    with pytest.raises(ValueError, match="8GiB"):
        a.dense()


def test_printing_reads_only_a_small_map():
    assert repr(huge(200_000)) == "AttentionMap(shape=[1, 9, 200000, 200000], dtype=torch.float32, device='cpu')"
    assert "tensor([[1., 0.]])" in f"{huge(5)[0, 0, :1, :2]}"


def test_a_gradient_that_would_be_lost_raises():
    lazy, _, _ = twins(requires_grad=True)
    with pytest.raises(RuntimeError, match="cannot pass it on"):
        torch.as_tensor(lazy, dtype=torch.float64).sum().backward()


def test_history_follows_torch_s_rules():
    lazy, _, _ = twins(requires_grad=True)
    assert lazy.requires_grad and lazy[0].sum(-1).requires_grad and lazy.clone().dense().requires_grad
    with torch.no_grad():
        unrecorded = lazy[0]
    for result in (lazy.detach(), lazy > 0, unrecorded, copy.deepcopy(lazy)):
        assert not result.requires_grad and not result.sum().requires_grad


def test_a_map_passes_through_a_module_s_backward_hook():
    lazy, dense, inputs = twins(requires_grad=True)
    module = torch.nn.Identity()
    module.register_full_backward_hook(lambda *_: None)
    passed = module(lazy)
    assert isinstance(passed, hfa.AttentionMap)
    assert_same(*(torch.autograd.grad(a.square().sum(), inputs["q"]) for a in (passed, dense)))


def test_there_is_no_pointer_to_take():
    with pytest.raises(RuntimeError, match=r"a\.dense\(\)"):
        twins()[0].data_ptr()


def test_copies_and_pickles_stay_compact_and_outlive_the_inputs():
    lazy, dense, inputs = twins(queries=2000, keys=2000, batch=1)
    copied, pickled = copy.deepcopy(lazy), pickle.dumps(lazy)
    inputs["k"].zero_()
    assert len(pickled) < dense.nbytes / 50
    for other in (copied, pickle.loads(pickled)):
        assert isinstance(other, hfa.AttentionMap)
        assert_same(other[:, :, -5:], dense[:, :, -5:])


@pytest.mark.parametrize(
    "statement", ["t = torch.zeros(3); t.data = a; t + 0", "torch.from_dlpack(torch.utils.dlpack.to_dlpack(a)) + 0"]
)
def test_taking_its_memory_behind_its_back_raises_and_does_not_crash(statement):
    with pytest.raises(RuntimeError, match=r"no memory|data pointer"):
        exec(statement, {"a": twins()[0], "torch": torch})


def test_other_subclasses_may_still_swap_their_data():
    from torch.testing._internal.two_tensor import TwoTensor

    first, second = (TwoTensor(torch.ones(size), torch.ones(size)) for size in (2, 3))
    first.data = second
    assert first.shape == (3,)


def test_safetensors_saves_the_values_if_they_fit():
    lazy, dense, _ = twins(requires_grad=True)
    saved = safetensors.torch.save({"a": lazy, "twice": (lazy * 2).bfloat16(), "head": lazy[:, 1].contiguous()})
    loaded = safetensors.torch.load(saved)
    assert_same([loaded["a"], loaded["head"], loaded["twice"]], [dense, dense[:, 1], (lazy * 2).bfloat16().dense()])
    lazy += 1
    assert_same(safetensors.torch.load(safetensors.torch.save({"a": lazy}))["a"], dense + 1)
    with pytest.raises(MemoryError, match="`safetensors` needs dense values"):
        safetensors.torch.save({"a": huge(200_000)})


@pytest.mark.parametrize(
    "read",
    [
        lambda a, w: w @ a,
        lambda a, w: (a * w)[0, :, -1],
        lambda a, w: a.mean(1)[0, -1] * w,
        lambda a, w: hfa.entropy(a * w**2),
    ],
)
def test_a_map_from_outside_a_transform_can_be_read_inside_it(read):
    w, tangent = torch.randn(2, 37)

    def derivatives(a):
        with forward_ad.dual_level():
            dual = forward_ad.unpack_dual(read(a, forward_ad.make_dual(w, tangent))).tangent
        gradient = torch.func.grad(lambda w: read(a, w).square().sum())(w)
        return dual, gradient, torch.func.jvp(lambda w: read(a, w), (w,), (tangent,))

    assert_same(*map(derivatives, twins()[:2]), 1e-4)


def test_reading_across_a_running_sum_says_that_it_is_slow(small_blocks, nothing_is_small):
    lazy, dense, _ = twins(queries=80, keys=80, batch=1)
    with pytest.warns(hfa.PerformanceWarning, match="along the other"):
        assert_same(lazy.cumsum(-1).topk(2, dim=-2).values, dense.cumsum(-1).topk(2, dim=-2).values)
