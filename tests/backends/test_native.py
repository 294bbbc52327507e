"""The native library as a library: loading, threads, pausing and what it refuses."""

import os
import pickle
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.backends.cpu import CpuBackend, abi, library
from hf_attn_scores.maps.tensor import in_fp32
from hf_attn_scores.spec import Logits, Mask

from ..support import oracle
from ..support.oracle import Problem, assert_close, converted

ROOT = Path(__file__).parents[2]


def everything(problem, dtype=torch.float32):
    inputs = converted(problem.inputs(dtype), requires_grad=True)
    out, a = hfa.attention(**inputs)
    a = a.detach()
    gradients = torch.autograd.grad(out.square().sum(), [inputs[name] for name in "qkv"])
    return out, a.dense(), a.sum(-2), hfa.entropy(a), *a.topk(4), *gradients


def test_the_widest_native_kernel_is_the_default():
    assert hfa.attention(**Problem().inputs())[1].backend == "cpu"
    widest = library.runnable_instruction_sets()[-1]
    allowed = (
        {os.environ["HF_ATTN_SCORES_ISA"]}
        if "HF_ATTN_SCORES_ISA" in os.environ
        else {widest, widest.removesuffix("bf16")}
    )
    assert CpuBackend().library.instruction_set in allowed


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("queries", [1, 700])
def test_the_same_thread_count_gives_the_same_bits(threads, queries):
    problem, before = Problem(batch=1, kv_heads=1, queries=queries, keys=3000), torch.get_num_threads()
    usual = everything(problem)
    torch.set_num_threads(threads)
    try:
        first, second = everything(problem), everything(problem)
    finally:
        torch.set_num_threads(before)
    for a, b, c in zip(first, second, usual):
        assert torch.equal(a, b)
        assert_close(a, c)


@pytest.mark.parametrize("queries", [1, 900])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_call_that_pauses_after_every_task_gives_the_same_bits(monkeypatch, queries, dtype):
    problem = Problem(queries=queries, keys=900)
    unpaused = everything(problem, dtype)
    monkeypatch.setattr(abi, "PAUSE_AFTER_NS", 0)
    assert all(map(torch.equal, everything(problem, dtype), unpaused))


def test_torch_s_own_bf16_kernels_still_work_between_ours():
    """Both shape the same AMX registers, on the same threads."""
    q = torch.randn(1, 4, 300, 72).bfloat16()

    def theirs():
        return torch.nn.functional.scaled_dot_product_attention(q, q, q), q @ q.mT

    before, ours = theirs(), hfa.attention(q, q, q, backend="cpu")[0]
    assert all(map(torch.equal, theirs(), before))
    assert torch.equal(hfa.attention(q, q, q, backend="cpu")[0], ours)


def test_a_kernel_with_amx_keeps_the_forward_pass_in_bf16():
    inputs = Problem(queries=200, keys=200).inputs(torch.bfloat16)
    if CpuBackend().library.instruction_set != "amx":
        pytest.skip("needs AMX")
    assert hfa.attention(**inputs)[1].backend == "cpu"


def test_ctrl_c_stops_a_call_that_would_take_hours():
    q = torch.randn(1, 1, 1, 64).expand(1, 1, 4_000_000, 64)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            hfa.attention(q, q, q[..., :1])
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, previous)


def test_offsets_past_2_to_the_31_elements():
    memory = torch.empty(2**31 + 4096, dtype=torch.bfloat16)  # pages that are never touched take no memory
    k = memory.as_strided((1, 1, 33, 16), (0, 0, 2**26, 1)).normal_()
    for q in (k, k[:, :, -1:]):
        assert_close(in_fp32(hfa.attention(q, k, k)[1]), oracle.attention(q.double(), k.double(), k.double())[1])


def test_a_missing_library_falls_back_with_one_warning_that_says_why(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_ATTN_SCORES_KERNEL_DIR", str(tmp_path))
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setitem(backends.BACKENDS, "cpu", CpuBackend())
    with pytest.warns(hfa.PerformanceWarning, match=r"was not built. Install a C\+\+ compiler") as caught:
        maps = [hfa.attention(**Problem().inputs())[1] for _ in range(2)]
    assert (len(caught), caught[0].filename, maps[1].backend) == (1, __file__, "reference")
    with pytest.raises(ValueError, match="was not built"):
        hfa.attention(**Problem().inputs(), backend="cpu")


def test_an_instruction_set_that_does_not_run_here_is_refused(monkeypatch):
    monkeypatch.setenv("HF_ATTN_SCORES_ISA", "sve9")
    with pytest.raises(ValueError, match=r"HF_ATTN_SCORES_ISA is 'sve9'.*baseline"):
        library.load.__wrapped__()


@pytest.mark.parametrize(
    "change",
    [
        {"k": torch.zeros(1, 1, 4, 7)},
        {"k": torch.zeros(1, 1, 4, 8, dtype=torch.float64)},
        {"bias": torch.zeros(1, 1, 4, 3)},
        {"mask": Mask(torch.zeros(1, 1, 4, 1, dtype=torch.int64), torch.zeros(1, 1, 4, 1, dtype=torch.int64))},
        {"mask": Mask(key_valid=torch.ones(1, 1, 1, 4, dtype=torch.bool, device="meta"))},
    ],
)
def test_no_pointer_crosses_unchecked(change):
    logits = Logits(torch.zeros(1, 1, 4, 8), torch.zeros(1, 1, 4, 8), 1.0)._replace(**change)
    with pytest.raises((TypeError, ValueError), match=r"`(k|bias|start|key_valid)`"):
        CpuBackend().block(logits, None)


@pytest.mark.slow
def test_the_property_suite_passes_under_address_sanitizer(tmp_path):
    build = runpy.run_path(str(ROOT / "setup.py"))
    # At -O3 the instrumented kernels take five times as long to compile.
    command = ["g++", *build["FLAGS"], "-O1", "-fsanitize=address", "-fno-omit-frame-pointer", "-shared", "-fPIC"]
    for name in library.runnable_instruction_sets():
        built = tmp_path / f"kernels_{name}.so"
        subprocess.run(
            [*command, *build["instruction_sets"]()[name], ROOT / "csrc/kernels.cpp", "-o", built], check=True
        )
        assert b"__asan_report_load" in built.read_bytes()
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "HF_ATTN_SCORES_KERNEL_DIR": tmp_path,
    }
    suite = ["tests/backends/test_properties.py", "tests/test_attention.py", "-k", "not reference and not compile"]
    subprocess.run([sys.executable, "-m", "pytest", "-qx", *suite], cwd=ROOT, env=os.environ | environment, check=True)


@pytest.mark.parametrize("size", [64, 24])
@pytest.mark.parametrize("options", [{}, {"softcap": 3.0, "window": 20}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_rows_have_the_same_bits_as_in_a_larger_read(size, options, dtype):
    q, k = torch.randn(2, 6, 150, size, dtype=dtype), torch.randn(2, 2, 150, size, dtype=dtype)
    a = in_fp32(hfa.attention(q, k, k, causal=True, backend="cpu", **options)[1])
    assert torch.equal(a[..., -1, :], a.dense()[..., -1, :]) and torch.equal(a[0, 1, 70:73], a.dense()[0, 1, 70:73])
    assert (a[..., -1, :] >= a.amax(-1, True)[..., -1, :]).any(-1).all()


@pytest.mark.parametrize("queries", [1, 70])
def test_one_row_of_huge_logits_sums_to_one(queries):
    q, k = (torch.randn(1, 2, length, 24) * 40 for length in (queries, 200))
    a = hfa.attention(q, k, k, scale=3e4, backend="cpu")[1]
    for rows in (a[:, :, -1], a.clone()[:, :, -1:].detach().dense(), pickle.loads(pickle.dumps(a[:, :, -1:]))):
        assert_close(rows.sum(-1).flatten(), torch.ones(2))
