"""The first-use check, on a CPU kernel that has been broken on purpose."""

import pytest
import torch
from hypothesis import given
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.backends import checked, samples
from hf_attn_scores.backends.cpu import CpuBackend
from hf_attn_scores.backends.interface import PRIMITIVES

from ..support.oracle import Problem, assert_close, converted, problems
from ..support.shares import examples


class DeviceKernel(CpuBackend):
    """As on a GPU, it gives moments only when they are asked for."""

    def forward(self, logits, v, sinks, dropout, with_moments):
        result = super().forward(logits, v, sinks, dropout, with_moments)
        return result if with_moments else result._replace(moments=None)


def put_first(monkeypatch, backend):
    backend.name = "triton"
    monkeypatch.setattr(backends, "BACKENDS", {"triton": None, "cpu": CpuBackend(), "reference": backends.REFERENCE})
    backends.BACKENDS["triton"] = checked.Checked(backend, backends.choose)


def every_primitive(problem, dtype=torch.float32, dropout=0.0):
    torch.manual_seed(0)
    inputs = converted(problem.inputs(dtype), requires_grad=True)
    out, a = hfa.attention(**inputs, dropout=dropout)
    a = a.detach()
    readouts = a.dense(), a.topk(1).values, hfa.pool(a, 2), a.sum(-2), hfa.entropy(a)
    return out, *readouts, *torch.autograd.grad(out.sum(), inputs["k"]), torch.rand(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@examples(25)
@given(problem=problems)
def test_a_sound_backend_is_kept_and_the_check_leaves_no_trace(dtype, problem):
    dropout = problem.seed % 2 / 4
    unchecked = every_primitive(problem, dtype, dropout)
    with pytest.MonkeyPatch.context() as monkeypatch:
        put_first(monkeypatch, DeviceKernel())
        monkeypatch.setattr(samples, "lengths_like", lambda logits: [(min(logits.shape[2], 20), 30)])  # for speed
        assert all(map(torch.equal, every_primitive(problem, dtype, dropout), unchecked))
        assert hfa.attention(**problem.inputs(dtype))[1].backend == "triton"


@pytest.mark.parametrize("primitive", PRIMITIVES)
@pytest.mark.parametrize(
    ("fault", "reason"), [(lambda t: t * 1.01, "disagrees"), (lambda t: 1 / 0, "ZeroDivisionError")]
)
def test_a_faulty_backend_is_dropped_with_one_warning_and_the_next_serves(monkeypatch, primitive, fault, reason):
    expected, broken = every_primitive(Problem()), DeviceKernel()
    sound = getattr(broken, primitive)
    setattr(broken, primitive, lambda *arguments: tree_map_only(torch.Tensor, fault, sound(*arguments)))
    put_first(monkeypatch, broken)
    with pytest.warns(
        hfa.PerformanceWarning, match=f"no longer used for float32 .* on cpu: its {primitive} kernel.*{reason}"
    ) as caught:
        results = every_primitive(Problem())
    assert len(caught) == 1 and hfa.attention(**Problem().inputs())[1].backend == "cpu"
    for actual, wanted in zip(results, expected):
        assert_close(actual, wanted)


def test_a_fault_in_one_dtype_drops_no_other(monkeypatch):
    broken = DeviceKernel()
    sound = broken.forward
    broken.forward = lambda logits, *rest: 1 / 0 if logits.q.dtype == torch.float32 else sound(logits, *rest)
    put_first(monkeypatch, broken)
    with pytest.warns(hfa.PerformanceWarning, match="no longer used for float32"):
        assert hfa.attention(**Problem().inputs())[1].backend == "cpu"
    assert hfa.attention(**Problem().inputs(torch.bfloat16))[1].backend == "triton"


class RoundingAsTf32(TorchDispatchMode):
    """Products of float32 matrices keep 10 bits of each factor, as under `TrainingArguments(tf32=True)`."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.bmm.default, torch.ops.aten.mm.default) and args[0].dtype == torch.float32:
            args = [factor.half().float() for factor in args]
        return function(*args, **kwargs or {})


def test_tf32_does_not_make_a_sound_backend_look_faulty(monkeypatch):
    put_first(monkeypatch, DeviceKernel())
    with RoundingAsTf32():
        every_primitive(Problem())
    assert hfa.attention(**Problem().inputs())[1].backend == "triton"


def test_the_check_comes_before_a_graph_capture_and_never_during_one(monkeypatch):
    put_first(monkeypatch, DeviceKernel())
    warmed_up = hfa.attention(**Problem().inputs())[0]
    monkeypatch.setattr(checked, "is_capturing", lambda tensor: True)
    assert torch.equal(hfa.attention(**Problem().inputs())[0], warmed_up)
    with pytest.raises(RuntimeError, match="Run the model once"):
        hfa.attention(**Problem(sinks=True).inputs())


def test_running_out_of_memory_is_not_held_against_a_backend(monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError

    backend = DeviceKernel()
    put_first(monkeypatch, backend)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(backend, "forward", exhausted)
        hfa.attention(**Problem().inputs())
    assert hfa.attention(**Problem().inputs())[1].backend == "triton"
