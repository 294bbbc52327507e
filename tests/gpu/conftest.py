import warnings

import pytest

from hf_attn_scores import backends

from .device import DEVICE, LACKS_THE_CPU_KERNEL, speed_up_the_interpreter


@pytest.fixture(autouse=True)
def _host_reads_may_be_slow():
    """In a bare working tree, plain torch reads the maps that have moved to the host."""
    if LACKS_THE_CPU_KERNEL and DEVICE == "cuda":
        warnings.filterwarnings("ignore", "Attention is running in plain torch.*The cpu kernel declined")


@pytest.fixture
def on_the_gpu_backends(monkeypatch):
    """The interpreter's tensors are on the CPU, whose own kernel would come first."""
    if DEVICE == "cpu":
        speed_up_the_interpreter()
        monkeypatch.setattr(backends.BACKENDS["cpu"], "load_failure", "it is switched off for this test.")
