"""Compiles what each launch would compile, for chips that are not here. Run it without TRITON_INTERPRET."""

import re
import subprocess

import pytest
import torch

from hf_attn_scores.backends.interface import KeptKeys
from hf_attn_scores.spec import Dropout, Edits, Logits, Mask, Normalizer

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
    (torch.bfloat16, 128, "edits"),
    (torch.bfloat16, 256, "causal"),
    (torch.float32, 64, "causal"),
    (torch.float32, 512, "causal"),
]


@pytest.fixture(params=TARGETS)
def compiled(request, monkeypatch):
    """Each kernel that is launched is compiled for the chip instead, and lands in this list."""
    import triton
    from triton.backends.compiler import GPUTarget

    from hf_attn_scores.backends.triton import arguments, tuning

    class Driver:
        def get_current_target(self):
            return GPUTarget(*TARGETS[request.param])

        def get_current_device(self):
            return request.param

        def get_current_stream(self, device):
            return None

    class Kernels(list):
        chip = tuning.CHIPS[request.param]

    kernels = Kernels()

    def compile_instead(launch, *given):
        kernels.append((launch.binary(given), launch.tiling))

    monkeypatch.setattr(triton.runtime.driver, "_active", Driver())
    monkeypatch.setattr(arguments, "_binaries", {})
    monkeypatch.setattr(arguments.Launch, "__call__", compile_instead)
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
    if features == "edits":
        logits = logits._replace(edits=Edits(torch.empty(1, 32, queries, 2).bool(), torch.empty(1, 1, 2, keys)))
    if features == "everything":
        cells = torch.empty(1, 1, queries, keys, dtype=dtype)
        logits = logits._replace(softcap=30.0, bias=cells, mask=logits.mask._replace(allowed=cells.bool()))
        dropout = Dropout(0.1, torch.empty(1, 32, queries, 2, dtype=torch.int32))
    launch.forward(logits, k, sinks, dropout, with_moments=features != "causal")
    launch.block(logits, Normalizer(rows, rows))
    if queries == 1:
        kept = KeptKeys(k, torch.empty(k.shape[:3], dtype=torch.bool))
        launch.keep(logits, kept, torch.empty(4, dtype=torch.bool), 0, with_logits=True)
    else:
        launch.forward(logits, None, None, None, with_moments=True)
        launch.backward(
            logits, Normalizer(rows, rows), k, dropout, q, rows, features == "everything", features == "edits"
        )
        launch.top_k(logits, Normalizer(rows, rows), 8)
        launch.spans(
            logits, Normalizer(rows, rows), torch.zeros(3, 2, dtype=torch.int32), take_max=features != "causal"
        )
        launch.columns(logits, Normalizer(rows, rows), None if features == "causal" else rows, take_max=False)


def dump(kernel, folder, what):
    import triton

    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, folder / "kernel.cubin"], text=True)


def spilled_bytes(kernel, folder):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"; ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    return int(re.search(r"STACK:(\d+)", dump(kernel, folder, "-res-usage"))[1])


def loops_with_products(kernel, folder):
    """The instructions of each, in the order of the code. A loop ends in a branch to an earlier address."""
    lines = re.findall(r"^\s+/\*([0-9a-f]{4,})\*/\s+(.*?);", dump(kernel, folder, "-sass"), re.MULTILINE)
    code = {int(address, 16): instruction for address, instruction in lines}
    last = max(address for address, instruction in code.items() if "EXIT" in instruction)  # after it, waits retry
    branches = ((re.search(r"BRA.* 0x([0-9a-f]+)", text), end) for end, text in code.items() if end < last)
    loops = ([code[at] for at in range(int(to[1], 16), end + 1, 16)] for to, end in branches if to)
    return [loop for loop in loops if any("MMA" in instruction for instruction in loop)]


@pytest.mark.parametrize(("dtype", "size", "features"), CASES, ids=str)
def test_every_kernel_fits_uses_matrix_instructions_and_does_not_spill(compiled, tmp_path, dtype, size, features):
    size = min(size, compiled.chip.widest_fp32_head)
    for queries in (1280, 1):
        launch_everything(dtype, size, features, queries, 1280)
    assert len({kernel.name for kernel, _ in compiled}) == 9
    faults, architecture = [], compiled.chip.architecture
    for kernel, tiling in compiled:
        name, code = f"{kernel.name} {tiling.rows}x{tiling.keys}", kernel.asm.get("ptx") or kernel.asm["amdgcn"]
        is_common = dtype != torch.float32 and size <= 128
        # The newest instructions need tiles of 64 rows, which decoding and very wide heads do not have.
        is_tall = is_common and (tiling.rows > 16 or kernel.name == "key_gradients")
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


@pytest.mark.parametrize("compiled", ["sm_90"], indirect=True)
def test_the_inner_loop_on_hopper_takes_at_most_400_instructions_for_64_keys(compiled, tmp_path):
    from hf_attn_scores.backends.triton import launch

    q, k = (torch.empty(1, heads, 4096, 128, dtype=torch.bfloat16) for heads in (32, 8))
    launch.forward(Logits(q, k, 0.1, mask=Mask.banded(4096, 4096, True, None, q.device)), k, None, None, False)
    ((kernel, tiling),) = compiled
    inner, on_the_edge = loops_with_products(kernel, tmp_path)
    assert tiling.rows == 16 * tiling.warps  # or a thread's instructions would cover fewer cells
    assert len(inner) * 64 / tiling.keys <= 400 and len(inner) < len(on_the_edge)
    assert "cp.async.bulk.tensor" in kernel.asm["ptx"] and not spilled_bytes(kernel, tmp_path)
