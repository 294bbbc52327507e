"""Which calls go to torch's CUDA kernels, and what we make of their results. Written-out formulas stand in for them."""

import dataclasses
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from torch.nn.attention import SDPBackend, sdpa_kernel

import hf_attn_scores as hfa
from hf_attn_scores import backends, torch_compat
from hf_attn_scores.backends import efficient, fused
from hf_attn_scores.backends.checked import Checked
from hf_attn_scores.backends.triton import TritonBackend
from hf_attn_scores.maps.tensor import in_fp32

from ..support import oracle
from ..support.models import batch, small
from ..support.oracle import Problem, assert_close, converted, problems
from ..support.shares import examples
from .device import DEVICE, on_device, on_host

pytestmark = pytest.mark.filterwarnings("ignore:Attention is running in plain torch")


def written_out(q, k, v, **options):
    """Both kernels put the last query on the last key."""
    dtype, (q, k, v) = q.dtype, (on_host(each).double() for each in (q, k, v))
    out, lse = oracle.attention(q, k, v, **options)[0], oracle.logits_of(q, k, **options).logsumexp(3)
    assert lse.isfinite().all(), "what a kernel makes of a row that sees nothing depends on the release"
    return out.to(dtype), lse.float()


def flash_kernel(q, k, v, is_causal, scale):
    return tuple(map(on_device, written_out(q, k, v, causal=is_causal, scale=scale)))


def efficient_kernel(q, k, v, bias, *rest, scale):
    mask_type = rest[5]
    assert q.shape[2] == k.shape[2] and mask_type in (0, 2)
    assert q.dtype != torch.bfloat16 or torch.cuda.get_device_capability() >= (8, 0)
    for each in (q, k, v) if bias is None else (q, k, v, bias):
        assert each.stride(3) == 1 and not any(stride % 8 for stride in each.stride()[:3]) and each.dtype == q.dtype
    mask = None if bias is None else on_host(bias)
    out, lse = written_out(*(each.transpose(1, 2) for each in (q, k, v)), causal=mask_type == 2, scale=scale, mask=mask)
    return on_device(out.transpose(1, 2)), on_device(F.pad(lse, (0, -q.shape[1] % 32), value=torch.inf))


class ReferenceAsTriton(TritonBackend):
    def forward(self, *arguments):
        return backends.REFERENCE.forward(*arguments)._replace(backend=self.name)

    def __getattr__(self, name):
        return getattr(backends.REFERENCE, name)


@pytest.fixture(autouse=True)
def gpu(as_cuda, monkeypatch):
    def has_flash(*_):
        return as_cuda.properties.major >= 8 and torch.backends.cuda.flash_sdp_enabled()

    def choice(*_, **__):
        if not (has_flash() or torch.backends.cuda.math_sdp_enabled()):
            raise RuntimeError("No available kernel. Aborting execution.")
        return SDPBackend.FLASH_ATTENTION if has_flash() else SDPBackend.MATH

    monkeypatch.setattr(torch_compat, "flash_attention", flash_kernel)
    monkeypatch.setattr(torch_compat, "efficient_attention_forward", efficient_kernel)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", has_flash)
    monkeypatch.setattr(torch_compat, "fused_sdp_choice", choice)
    monkeypatch.setattr("hf_attn_scores.backends.triton._compute_capability", torch.cuda.get_device_capability)
    monkeypatch.setitem(backends.BACKENDS, "triton", ReferenceAsTriton())
    vendors = fused.TorchBackend(), efficient.EfficientBackend()
    monkeypatch.setattr(backends, "FORWARD_ONLY", {v.name: Checked(v, backends.choose_forward) for v in vendors})
    return as_cuda


def backend_that_ran(problem, dtype):
    inputs = problem.inputs(dtype)
    out, a = hfa.attention(**{name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()})
    expected_out, p = oracle.attention(**converted(inputs, torch.float64))
    assert out.dtype == dtype
    assert_close(out.cpu(), expected_out, 1e-5 if dtype == torch.float32 else 2e-2)
    assert_close(in_fp32(a).dense().cpu(), p)
    return a.backend


@pytest.mark.parametrize(
    ("problem", "dtype", "expected"),
    [
        (Problem(sinks=True), torch.bfloat16, "torch"),
        (Problem(window=4096), torch.bfloat16, "torch"),
        (Problem(queries=20, sinks=True), torch.float16, "torch"),
        (Problem(), torch.float32, "torch_efficient"),
        (Problem(queries=20), torch.float32, "torch_efficient"),
        (Problem(window=36), torch.bfloat16, "triton"),
        (Problem(mask="holes"), torch.float32, "triton"),
        (Problem(queries=1), torch.bfloat16, "triton"),
    ],
)
def test_on_an_h100(problem, dtype, expected):
    assert backend_that_ran(problem, dtype) == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("problem", [Problem(), Problem(queries=1), Problem(window=9, mask="left padding", sinks=True)])
def test_a_t4_takes_the_efficient_kernel(gpu, problem, dtype):
    gpu.properties.major, gpu.properties.minor = 7, 5
    assert backend_that_ran(problem, dtype) == "torch_efficient"


def test_so_does_a_machine_with_no_c_compiler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    assert backend_that_ran(Problem(mask="left padding"), torch.bfloat16) == "torch_efficient"


def test_missing_python_headers_are_named_and_the_next_backend_serves(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert backend_that_ran(Problem(mask="left padding"), torch.bfloat16) == "torch_efficient"
    with pytest.raises(ValueError, match=r"no Python\.h\. Install python3\.\d+-dev"):
        hfa.attention(*[on_device(torch.ones(1, 1, 4, 16))] * 3, backend="triton")


def test_with_sdpa_s_kernels_turned_off_the_next_backend_serves():
    assert backend_that_ran(Problem(), torch.bfloat16) == "torch"
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert backend_that_ran(Problem(), torch.bfloat16) == "triton"


def flash_attn_2(q, k, v, softmax_scale, causal, softcap, window_size, return_attn_probs):
    window = None if window_size[0] < 0 else window_size[0] + 1
    factors = (each.transpose(1, 2) for each in (q, k, v))
    out, lse = written_out(*factors, causal=causal, scale=softmax_scale, window=window, softcap=softcap or None)
    return on_device(out.transpose(1, 2)), on_device(lse), None


def preview_of_flash_attn_4(q, k, v, softmax_scale, causal, window_size, learnable_sink=None, softcap=0.0):
    """flash-attn 2.8.3 ships this as `flash_attn.cute`. It cannot be asked for the logsumexp."""


class BrokenByItsCompiler:
    def __getattr__(self, name):
        raise (AttributeError if name.startswith("__") else RuntimeError)("this release of the CuTe DSL is too new")


@pytest.mark.parametrize("is_broken", [False, True])
def test_flash_attn_2_is_used_whatever_its_cute_folder_holds(monkeypatch, is_broken):
    cute = BrokenByItsCompiler() if is_broken else SimpleNamespace(flash_attn_func=preview_of_flash_attn_4)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=flash_attn_2))
    monkeypatch.setitem(sys.modules, "flash_attn.cute", cute)
    backends.FORWARD_ONLY["flash_attn"] = Checked(fused.FlashAttnBackend(), backends.choose_forward)
    assert backend_that_ran(Problem(window=9, sinks=True), torch.bfloat16) == "flash_attn"


@examples(60)
@given(problem=problems.filter(lambda each: "bias" not in str(each.mask) and each.mask != "additive"))
def test_the_efficient_kernel_is_right_under_any_mask(gpu, small_blocks, problem):
    gpu.properties.major, gpu.properties.minor = 7, 0
    lengths = {"queries": min(problem.queries, 70), "keys": min(problem.keys, 70)}
    problem = dataclasses.replace(problem, **lengths, size=16, value_size=8, group=2, softcap=None)
    assert backend_that_ran(problem, torch.float32) == "torch_efficient"


@torch.no_grad()
def test_record_runs_on_a_vendor_s_kernel():
    model, ids = small(head_dim=16).to(DEVICE, torch.float16), batch(40, padding=0)["input_ids"].to(DEVICE)
    with hfa.record(model, lambda a: (a.backend, hfa.entropy(a), in_fp32(a).dense())) as results:
        model(ids)
    ((backend, entropy, p),) = results[1]
    assert backend == "torch"
    assert_close(entropy.cpu(), oracle.entropy(p.cpu().double()))
