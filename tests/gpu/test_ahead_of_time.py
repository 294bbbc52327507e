"""Compiles what each launch would compile, for chips that are not here. Run it without TRITON_INTERPRET."""

import re
import subprocess

import pytest
import torch

from hf_attn_scores.spec import Dropout, Logits, Mask, Normalizer

pytestmark = pytest.mark.gpu
TARGETS = {
    "sm_80": ("cuda", 80, 32),
    "sm_86": ("cuda", 86, 32),
    "sm_90": ("cuda", 90, 32),
    "sm_100": ("cuda", 100, 32),
    "gfx942": ("hip", "gfx942", 64),
}
MATRIX_INSTRUCTIONS = {"sm_90": "wgmma", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}
# Dtype, head size, and which optional features are on.
CASES = [
    (torch.bfloat16, 128, "causal"),
    (torch.float16, 64, "causal"),
    (torch.bfloat16, 128, "sinks, padding and moments"),
    (torch.float16, 64, "everything"),
    (torch.bfloat16, 256, "causal"),
    (torch.float32, 64, "causal"),
    (torch.float32, 512, "causal"),
]


@pytest.fixture(params=TARGETS)
def compiled(request, monkeypatch):
    """Each kernel that is launched is compiled for the chip instead, and lands in this list."""
    import triton
    from triton.backends.compiler import GPUTarget

    from hf_attn_scores.backends.triton import tuning

    class Driver:
        def get_current_target(self):
            return GPUTarget(*TARGETS[request.param])

        def get_current_device(self):
            return request.param

        def get_current_stream(self, device):
            return None

    class Kernels(list):
        chip = tuning.CHIPS[request.param]

    kernels, run = Kernels(), triton.JITFunction.run

    def compile_instead(function, *arguments, warmup, **options):
        kernels.append((run(function, *arguments, warmup=True, **options), arguments[0]))

    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(triton.JITFunction, "run", compile_instead)
    monkeypatch.setattr(tuning, "chip_of", lambda device: kernels.chip)
    return kernels


def launch_everything(dtype, size, features, queries, keys):
    from hf_attn_scores.backends.triton import launch

    q, k = (torch.empty(1, heads, length, size, dtype=dtype) for heads, length in ((32, queries), (8, keys)))
    rows = torch.empty(1, 32, queries, 1)
    logits, sinks, dropout = Logits(q, k, 0.1, mask=Mask.banded(queries, keys, True, keys, q.device)), None, None
    if features != "causal":
        logits = logits._replace(mask=logits.mask._replace(key_valid=torch.ones(1, 1, 1, keys, dtype=torch.bool)))
        sinks = torch.empty(1, 32, 1, 1)
    if features == "everything":
        cells = torch.empty(1, 1, queries, keys, dtype=dtype)
        logits = logits._replace(softcap=30.0, bias=cells, mask=logits.mask._replace(allowed=cells.bool()))
        dropout = Dropout(0.1, torch.empty(1, 32, queries, 2, dtype=torch.int32))
    launch.forward(logits, k, sinks, dropout, with_moments=features != "causal")
    launch.block(logits, Normalizer(rows, rows))
    if queries > 1:
        launch.forward(logits, None, None, None, with_moments=True)
        launch.backward(logits, Normalizer(rows, rows), k, dropout, q, rows, with_logits=features == "everything")
        launch.top_k(logits, Normalizer(rows, rows), 8)
        launch.spans(
            logits, Normalizer(rows, rows), torch.zeros(3, 2, dtype=torch.int32), take_max=features != "causal"
        )
        launch.columns(logits, Normalizer(rows, rows), None if features == "causal" else rows, take_max=False)


def spilled_bytes(kernel, folder):
    import triton

    if "amdgcn" in kernel.asm:
        return int(re.search(r"; ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-res-usage", folder / "kernel.cubin"], text=True
    )
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.parametrize(("dtype", "size", "features"), CASES, ids=str)
def test_every_kernel_fits_uses_matrix_instructions_and_does_not_spill(compiled, tmp_path, dtype, size, features):
    size = min(size, compiled.chip.widest_fp32_head)
    for queries in (1280, 1):
        launch_everything(dtype, size, features, queries, 1280)
    assert len({kernel.name for kernel, _ in compiled}) == 8
    faults, architecture = [], compiled.chip.architecture
    for kernel, problem in compiled:
        name, code = (
            f"{kernel.name} {problem.ROWS.value}x{problem.KEYS.value}",
            kernel.asm.get("ptx") or kernel.asm["amdgcn"],
        )
        is_common = dtype != torch.float32 and size <= 128
        # The newest instructions need tiles of 64 rows, which decoding and very wide heads do not have.
        is_tall = is_common and (problem.ROWS.value > 16 or kernel.name == "key_gradients")
        instruction = MATRIX_INSTRUCTIONS.get(architecture, "mma") if is_tall or compiled.chip.is_amd else "mma"
        if kernel.metadata.shared > compiled.chip.shared_memory:
            faults.append(f"{name} needs {kernel.metadata.shared} bytes of shared memory")
        if kernel.name != "merge" and instruction not in code:
            faults.append(f"{name} has no {instruction}")
        if is_common and (spilled := spilled_bytes(kernel, tmp_path)):
            faults.append(f"{name} spills {spilled} bytes")
    assert not faults, "; ".join(faults)


@pytest.mark.parametrize("compiled", ["sm_90"], indirect=True)
def test_a_new_length_compiles_nothing(compiled):
    for queries, keys in ((1280, 1280), (1, 1280)):
        launch_everything(*CASES[2], queries, keys)
    known = {kernel.hash for kernel, _ in compiled}
    for queries, keys in ((1301, 1301), (1283, 1999), (1, 1281), (1, 4096)):
        launch_everything(*CASES[2], queries, keys)
    assert {kernel.hash for kernel, _ in compiled} == known
