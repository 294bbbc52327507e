"""Runs the kernel suite on the GPU, then the GPU benchmark. It needs no network."""

import argparse
import importlib.util
import os
import subprocess
import sys

import torch

SUITE = ["tests/backends/test_properties.py", "tests/test_attention.py", "tests/gpu/test_models.py"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="use Triton's interpreter and a tiny benchmark: no GPU")
    small = parser.parse_args().small
    if small:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. --small runs the same checks in Triton's interpreter.")
    if missing := [name for name in ("triton", "pytest", "xdist", "hypothesis") if not importlib.util.find_spec(name)]:
        parser.error(f"{', '.join(missing)} not found: pip install triton pytest pytest-xdist hypothesis")
    settings = {"HF_ATTN_SCORES_TEST_BACKENDS": "triton", "HF_ATTN_SCORES_TEST_SHARE": "1" if small else "0.15"}
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "-n", str(min(os.cpu_count() or 1, 12)), *SUITE]
    status = subprocess.run(command, env={"OMP_NUM_THREADS": "1"} | settings | os.environ).returncode

    from . import gpu

    gpu.run(small)
    sys.exit(status)


if __name__ == "__main__":
    main()
