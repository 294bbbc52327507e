"""Runs the tests on the GPU, then the GPU benchmark. It goes on after a failure, and needs no network."""

import argparse
import importlib.util
import os
import sys
from pathlib import Path

import torch

from hf_attn_scores import backends

from . import gpu
from .gpu_report import Report

SUITE = [
    "tests/gpu/test_on_cuda.py",
    "tests/gpu/test_models.py",
    "tests/gpu/test_keep.py",
    "tests/backends/test_properties.py",
    "tests/test_attention.py",
]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--small", action="store_true", help="use Triton's interpreter and a tiny benchmark: no GPU")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), help="the file to add to")
    options = parser.parse_args()
    if options.small:
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU. --small runs the same checks in Triton's interpreter.")
    needed = ("triton", "accelerate", "pytest", "xdist", "hypothesis")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(f"{', '.join(missing)} not found: pip install triton accelerate pytest pytest-xdist hypothesis")
    report = Report("gpu-check", options.report)
    if backends.BACKENDS["cpu"].load_failure:
        report.step("The CPU kernel, which reads maps on the host", "setup.py", "-q", "build_ext", "--inplace")
    report.step(
        "Tests",
        *("-m", "pytest", "-q", "-m", "not slow", "--tb=short", "-n", "logical", "--maxprocesses=14", *SUITE),
        OMP_NUM_THREADS="1",
        HF_ATTN_SCORES_TEST_BACKENDS="triton",
        HF_ATTN_SCORES_TEST_SHARE="1" if options.small else "0.15",
    )
    for section in ["small"] if options.small else gpu.SECTIONS:
        report.step(f"Benchmark: {section}", "-m", "benchmarks.gpu", section)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
