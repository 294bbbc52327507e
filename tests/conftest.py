import ctypes
import gc
import os
import platform
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_attn_scores import backends, errors
from hf_attn_scores.backends.cpu import CpuBackend, library

# pytest explains a helper's failed assert only if it is told of the helper before the import.
pytest.register_assert_rewrite(*(f"tests.{each.parent.name}" for each in Path(__file__).parent.glob("*/__init__.py")))

from .gpu.device import TritonOnDevice  # noqa: E402
from .support.examples import run_example  # noqa: E402, F401
from .support.texts import SMOLLM  # noqa: E402

# Examples are seeds, which shrinking cannot make simpler.
settings.register_profile(
    "seeded", derandomize=True, phases=[Phase.generate], deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# The default raises if the native library did not load, so that no run can pass on the reference alone.
_NAMED = os.environ.get("HF_ATTN_SCORES_TEST_BACKENDS", "").split()
UNDER_TEST = _NAMED or [*library.runnable_instruction_sets(), "reference"]


def pytest_collectstart():
    settings.load_profile("seeded")  # torch's own test helpers load another when they are imported


def pytest_configure():
    """Keeps freed memory for the next tensor, which spares page faults. Memory is measured in other processes."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


@pytest.fixture(scope="module", autouse=True)
def _short_collections():
    """A full collection would otherwise walk all of torch and Transformers, for half a second each time."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton's bindings report a leak


def pytest_report_header():
    return f"backends under test: {', '.join(UNDER_TEST)}"


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    errors._already_said.clear()


@pytest.fixture(params=UNDER_TEST)
def backend(request, monkeypatch):
    """A value for `backend=`: by default once for each build that runs here, and once for the reference."""
    if request.param == "triton":
        monkeypatch.setitem(backends.BACKENDS, "triton", TritonOnDevice())
    elif request.param != "reference":
        monkeypatch.setitem(backends.BACKENDS, "cpu", CpuBackend(request.param))
        return "cpu"
    return request.param


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM, attn_implementation="flash_scores", dtype=torch.float32)


@pytest.fixture
def nothing_is_small(monkeypatch):
    """Makes a small map stay lazy wherever a large one would."""
    monkeypatch.setattr("hf_attn_scores.maps.reading.limits._LARGEST_PLAIN_RESULT", 0)


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes every blockwise loop take many turns on a small input."""
    for module in ("spec", "hf.masks.intervals"):
        monkeypatch.setattr(f"hf_attn_scores.{module}.BLOCK_CELLS", 600)
