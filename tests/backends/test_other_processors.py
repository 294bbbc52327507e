"""The property suite on builds that this machine may not run: NEON under qemu, and emulated AVX-512 and AMX."""

import ctypes
import runpy
import subprocess
from array import array
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.backends.cpu import CpuBackend, abi, library
from hf_attn_scores.backends.interface import PRIMITIVES

from ..support import oracle
from ..support.oracle import Problem, assert_close, converted, problems
from . import properties

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
FLAGS = [*runpy.run_path(str(HERE / "../../setup.py"))["FLAGS"], "-Wall", "-Werror"]


def cost(problem):
    return (
        problem.batch
        * problem.kv_heads
        * problem.group
        * problem.queries
        * problem.keys
        * (problem.size + problem.value_size + 30)
    )


@pytest.fixture(scope="module")
def neon(tmp_path_factory):
    program = tmp_path_factory.mktemp("neon") / "emulator"
    subprocess.run(["aarch64-linux-gnu-g++", *FLAGS, "-static", HERE / "emulator.cpp", "-o", program], check=True)
    process = subprocess.Popen(["qemu-aarch64", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    entry_points = set()

    def send(count, content):
        process.stdin.write(array("q", [count]).tobytes() + content)

    def run(call, _, entry_point):
        storages = {
            tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes()
            for _, tensor in call._operands.values()
        }
        places = []
        for place, tensor in call._operands.values():
            base = tensor.untyped_storage().data_ptr()
            places += [place, list(storages).index(base), tensor.data_ptr() - base]
        for words in ([PRIMITIVES.index(entry_point.removeprefix("hfa_")), len(storages)], call._words, places):
            send(len(words), array("q", words).tobytes())
        for base, size in storages.items():
            send(size, ctypes.string_at(base, size))
        process.stdin.flush()
        assert process.stdout.read(1) == b"\0"
        for base, size in storages.items():
            ctypes.memmove(base, process.stdout.read(size), size)
        entry_points.add(entry_point)

    with process, pytest.MonkeyPatch.context() as patch:
        patch.setattr(abi.Call, "run", run)
        yield entry_points


@settings(max_examples=60)
@given(problem=problems.filter(lambda problem: cost(problem) < 8e6))
def check_everything(problem):
    properties.check_output_and_probabilities("cpu", problem)
    properties.check_readouts("cpu", problem, 3)
    properties.check_gradients("cpu", problem, False)
    for dtype in (torch.bfloat16, torch.float16):
        properties.check_half_precision_errs_at_most_twice_as_much_as_torch("cpu", dtype, problem)


class TestEmulatedAvx512:
    @pytest.fixture(scope="class", autouse=True, params=[[], ["-DHFA_AMX"]], ids=["vectors", "amx"])
    @staticmethod
    def emulated(tmp_path_factory, request):
        folder = tmp_path_factory.mktemp("avx512")
        flags = [*FLAGS, "-O1", "-Wno-psabi", "-Wno-maybe-uninitialized", "-DHFA_EMULATE_AVX512", "-shared", "-fPIC"]
        subprocess.run(
            ["g++", *flags, *request.param, HERE / "../../csrc/kernels.cpp", "-o", folder / "kernels_baseline.so"],
            check=True,
        )
        backend = CpuBackend()
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("HF_ATTN_SCORES_KERNEL_DIR", str(folder))
            backend.library = library.load.__wrapped__("baseline")
            patch.delenv("HF_ATTN_SCORES_KERNEL_DIR")
            patch.setitem(backends.BACKENDS, "cpu", backend)
            yield

    def test_sixteen_lanes(self):
        check_everything()

    @settings(max_examples=200)
    @given(problem=problems)
    def test_bf16_dot_products(self, problem):
        properties.check_half_precision_errs_at_most_twice_as_much_as_torch("cpu", torch.bfloat16, problem)

    @settings(max_examples=60)
    @given(problem=problems.filter(lambda problem: cost(problem) < 3e7))
    def test_their_gradients_and_readouts(self, problem):
        check = properties.check_bf16_products_differ_from_fp32_ones_only_by_rounding_the_weights
        check("cpu", problem, problem.seed % 2 / 4)

    def test_their_gradients(self):
        properties.check_nan_under_padding_changes_no_gradient("cpu", torch.bfloat16)
        properties.check_half_precision_gradients_err_at_most_twice_as_much_as_torch("cpu", torch.bfloat16)

    def test_weights_are_rounded_for_the_output_alone(self):
        inputs = Problem(queries=70, keys=201, window=50, mask="holes").inputs(torch.bfloat16)
        (out, a), widened = hfa.attention(**inputs), hfa.attention(**converted(inputs, torch.float32))[0]
        assert not torch.equal(out, widened.bfloat16())
        assert_close(hfa.entropy(a), oracle.entropy(oracle.attention(**converted(inputs, torch.float64))[1]))
        for name in "kv":
            inputs[name] = inputs[name].masked_fill(~inputs["mask"].mT, torch.nan)
        assert torch.equal(hfa.attention(**inputs)[0], out)


def test_neon(neon):
    check_everything()
    for queries in (1, 70):
        properties.check_a_bad_query_stays_in_its_own_row("cpu", queries, torch.nan)
        properties.check_nan_under_padding_is_never_read("cpu", queries)
        properties.check_dropout_drops_the_same_cells_forwards_and_backwards("cpu", Problem(queries=queries))
    assert neon == {f"hfa_{name}" for name in PRIMITIVES}
