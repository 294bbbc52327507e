import pytest
import torch
from hypothesis import HealthCheck, settings

from hf_attn_scores import backends, errors
from hf_attn_scores.backends.cpu import CpuBackend, library

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")

# This raises if the native library did not load, so that no run can pass on the reference alone.
INSTRUCTION_SETS = library.runnable_instruction_sets()


def pytest_report_header():
    return f"native kernels under test: {', '.join(INSTRUCTION_SETS)}"


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    errors._already_said.clear()


@pytest.fixture(params=[*INSTRUCTION_SETS, "reference"])
def backend(request, monkeypatch):
    """A value for `backend=`: once for each build that runs here, and once for the reference."""
    if request.param == "reference":
        return "reference"
    monkeypatch.setitem(backends.BACKENDS, "cpu", CpuBackend(request.param))
    return "cpu"


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes every blockwise loop take many turns on a small input."""
    for module in ("spec", "maps.cells", "maps.nodes", "maps.readouts", "maps.ops.indexing", "hf.intervals"):
        monkeypatch.setattr(f"hf_attn_scores.{module}.BLOCK_CELLS", 600)
