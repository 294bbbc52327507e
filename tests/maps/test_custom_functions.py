"""A map that a custom autograd.Function passes on gives the dense tensor's gradient, or the backward pass raises."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hf_attn_scores as hfa

from ..support.sizes import LargestTensor
from ..support.twins import assert_same, twins


def function_of(forward, backward=lambda *grads: grads):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            return forward(ctx, *inputs)

        @staticmethod
        def backward(ctx, *grads):
            return backward(*grads)

    return Custom.apply


WAYS_TO_PASS_ON = {
    "itself": lambda ctx, x: x,
    "detach": lambda ctx, x: x.detach(),
    "data": lambda ctx, x: x.data,
    "clone": lambda ctx, x: x.clone(),
    "view_as": lambda ctx, x: x.view_as(x),
    "view": lambda ctx, x: x.view(x.shape),
    "slice": lambda ctx, x: x[:],
    "detach and clone": lambda ctx, x: x.detach().clone().contiguous(),
}
LOSSES = [
    lambda a: hfa.entropy(a).sum(),
    lambda a: a.square().sum(),
    lambda a: a[0][1][3].square().sum(),
    lambda a: a.sum(-2).square().sum(),
]
each_way = pytest.mark.parametrize("forward", WAYS_TO_PASS_ON.values(), ids=WAYS_TO_PASS_ON)


def assert_same_gradients(program, wrt="qk"):
    lazy, dense, inputs = twins(requires_grad=True)
    leaves = [inputs[name] for name in wrt]
    assert_same(*(torch.autograd.grad(program(a), leaves, retain_graph=True) for a in (lazy, dense.clone())), 1e-4)


@each_way
@pytest.mark.parametrize("loss", LOSSES)
def test_a_map_that_is_passed_on_keeps_its_gradient(forward, loss):
    passed_on = function_of(forward)
    assert_same_gradients(lambda a: loss(passed_on(passed_on(a))))


@each_way
def test_the_function_s_backward_runs_once_in_each_pass_and_nothing_goes_dense(forward):
    (lazy, _, inputs), seen = twins(requires_grad=True, queries=600, keys=600), []
    passed = function_of(forward, lambda grad: seen.append(grad.shape) or grad)(lazy)
    with LargestTensor() as largest:
        loss = hfa.entropy(passed).sum() + passed[0, 0, -1].square().sum()
        loss.backward(retain_graph=True)
        loss.backward()
    assert seen == [lazy.shape] * 2 and inputs["k"].grad.any() and largest.cells < 600 * 600


@each_way
@pytest.mark.parametrize(
    "backward",
    [torch.neg, lambda grad: grad * 0.5, lambda grad: grad.clamp(-1, 1), lambda grad: None, torch.ones_like],
    ids=["reversed", "scaled", "clipped", "stopped", "replaced"],
)
@pytest.mark.parametrize("wrt", "qk")
def test_a_function_that_changes_the_gradient_raises(forward, backward, wrt):
    lazy, _, inputs = twins(requires_grad=True)
    loss = hfa.entropy(function_of(forward, backward)(lazy)).sum()
    with pytest.raises(RuntimeError, match=r"CustomBackward.*a\.dense\(\)"):
        torch.autograd.grad(loss, inputs[wrt])


def test_a_function_that_marks_a_map_dirty_is_refused():
    with pytest.raises((RuntimeError, SystemError)) as caught:  # torch wraps the error in one of its own
        passed = function_of(lambda ctx, x: ctx.mark_dirty(x) or x, torch.neg)(twins(requires_grad=True)[0])
        passed.square().sum().backward()
    assert "a.dense()" in str(caught.value.__cause__ or caught.value)


def test_a_function_that_reads_the_gradient_raises():
    passed = function_of(lambda ctx, x: x, lambda grad: grad / grad.norm())(twins(requires_grad=True)[0])
    with pytest.raises(RuntimeError, match=r"a\.dense\(\)"):
        passed.square().sum().backward()


@pytest.mark.parametrize(
    "compute",
    [
        function_of(lambda ctx, x: x * 2, lambda grad: grad * 2),
        function_of(lambda ctx, x: (x > 0.1).float()),
        function_of(lambda ctx, x: x.clone().transpose_(2, 3)),
        function_of(lambda ctx, x: x.mT),
        lambda a: checkpoint(torch.square, a, use_reentrant=True),
    ],
)
def test_a_map_that_a_function_computes_can_be_read_but_not_differentiated(compute):
    lazy, dense, _ = twins(requires_grad=True)
    assert_same(computed := compute(lazy), compute(dense))
    with pytest.raises(RuntimeError, match=r"a\.dense\(\)"):
        computed[0][0].square().sum().backward()


def test_a_map_that_leaves_a_reentrant_checkpoint_raises_and_names_the_other_kind():
    q = torch.randn(1, 2, 9, 8, requires_grad=True)
    a = checkpoint(lambda q: hfa.attention(q, q, q)[1], q, use_reentrant=True)
    assert_same(hfa.max_logit(a), hfa.max_logit(hfa.attention(q, q, q)[1]))
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        hfa.entropy(a).sum().backward()


def test_several_maps_keep_their_own_gradients():
    def both(a, backward=lambda *grads: grads):
        first, second = function_of(lambda ctx, x, y: (x.detach(), y), backward)(a, a.square())
        return (first * second).sum() + second[0, 0, -1, 0]

    assert_same_gradients(both)
    with pytest.raises(RuntimeError, match="CustomBackward"):
        both(twins(requires_grad=True)[0], lambda *grads: grads[::-1]).backward()


def test_a_backward_pass_that_would_leave_the_function_out_raises():
    weight = torch.ones(37, requires_grad=True)
    reversed_ = function_of(lambda ctx, x: x, torch.neg)(twins(requires_grad=True)[0] * weight)
    with pytest.raises(RuntimeError, match="CustomBackward"):
        torch.autograd.grad(reversed_.square().sum(), weight)


@pytest.mark.parametrize("way", ["detach", "clone", "detach and clone"])
def test_writes_before_inside_and_after_the_function(way):
    def forward(ctx, x):
        passed = WAYS_TO_PASS_ON[way](ctx, x)
        passed[..., 1] = 0.5
        return passed

    def program(a):
        a = a * 1
        a[..., 0] *= 3
        passed = function_of(forward)(a)
        passed[..., 2] *= 2
        return passed.square().sum()

    assert_same_gradients(program)


def test_a_map_that_the_loss_does_not_read_gets_zeros_and_many_of_them_warn(monkeypatch):
    def program(a):
        return function_of(lambda ctx, *inputs: inputs)(a, a.sum(-2))[1].square().sum()

    def read_elsewhere(a):
        passed = function_of(WAYS_TO_PASS_ON["detach"])(a)
        return program(passed) + passed.square().sum()

    assert_same_gradients(program)
    assert_same_gradients(read_elsewhere)
    monkeypatch.setattr("hf_attn_scores.maps.reading.limits.QUIET_BYTES", 10_000)
    with pytest.warns(hfa.PerformanceWarning, match=r"set_materialize_grads\(False\)"):
        program(twins(requires_grad=True)[0]).backward()


def test_anomaly_detection_finds_nothing():
    with torch.autograd.set_detect_anomaly(True):
        assert_same_gradients(lambda a: function_of(WAYS_TO_PASS_ON["detach"])(a).square().sum())


def test_outside_a_function_a_copy_under_no_grad_lets_the_history_go():
    q = torch.randn(1, 2, 9, 8, requires_grad=True)
    a = hfa.attention(*[q * 2] * 3)[1]
    with torch.no_grad():
        kept = a.clone()
    leaf = weakref.ref(q)
    del a, q
    gc.collect()
    assert leaf() is None and not kept.requires_grad
