"""Tests and times the GPU path, the most telling step first. It goes on after a failure, and needs no network."""

import argparse
import importlib.util
import os
import signal
import sys
from pathlib import Path
from typing import NamedTuple

from .gpu_report import Report

_SLOWDOWN_OF_THE_INTERPRETER = 20
_SHARE_OF_EXAMPLES = "0.05"  # nearly every example of the property suite compiles kernels of its own


class Step(NamedTuple):
    purpose: str
    budget: int  # seconds, compiling included
    arguments: tuple[str, ...]  # Python's


def pytest_arguments(*selection: str, workers: int) -> tuple[str, ...]:
    output = "-q", "--tb=short", "--no-summary", "-p", "benchmarks.gpu_progress", "-o", "console_output_style=classic"
    in_parallel = ("-n", "logical", f"--maxprocesses={workers}") if importlib.util.find_spec("xdist") else ()
    return "-m", "pytest", "-m", "not slow", "--continue-on-collection-errors", *output, *in_parallel, *selection


def _timing(section: str) -> tuple[str, ...]:
    return "-m", "benchmarks.gpu", section


_ON_THE_DEVICE = [f"tests/gpu/test_{name}.py" for name in ("on_cuda", "several_devices", "kernels")]
_PROPERTIES = "tests/backends/test_properties.py", "tests/test_attention.py", "-k", "triton"
STEPS = {
    "models": Step(
        "a small GPT-OSS and a Llama against eager", 120, pytest_arguments("tests/gpu/test_models.py", workers=6)
    ),
    "speed": Step("the kernels' time beside SDPA's", 120, _timing("speed")),
    "device": Step("CUDA graphs, TF32, Trainer and moving maps", 120, pytest_arguments(*_ON_THE_DEVICE, workers=14)),
    "properties": Step("the kernels against float64", 120, pytest_arguments(*_PROPERTIES, workers=14)),
    "large-model": Step("time and memory at Llama-3.1-8B's shape", 80, _timing("large-model")),
    "rivals": Step("the time of FlexAttention, flash-attn and eager", 40, _timing("rivals")),
}


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<12} {step.budget:>3} s  {step.purpose}" for name, step in STEPS.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu_check",
        description=__doc__,
        epilog=f"steps, and their budgets:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("steps", nargs="*", metavar="step", help="by default, all")
    parser.add_argument("--small", action="store_true", help="use Triton's interpreter and tiny inputs: no GPU")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each budget, for a host with few cores")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), help="the file to add to")
    return parser


def _sees_a_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.steps if name not in STEPS]:
        parser.error(f"there is no step {unknown[0]!r}. The steps are {', '.join(STEPS)}.")
    if not 0 < options.patience <= 1000:
        parser.error(f"--patience must be above 0 and at most 1000, not {options.patience}.")
    needed = ("torch", "triton", "transformers", "pytest", "hypothesis")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        parser.error(f"{', '.join(missing)} not found: pip install {' '.join(missing)}")
    if not (options.small or _sees_a_gpu()):
        parser.error("torch sees no GPU. --small runs the same steps in Triton's interpreter.")
    os.environ["TRITON_INTERPRET"] = str(int(options.small))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the step stops too, and frees the GPU
    report = Report("gpu-check", options.report)
    patience = options.patience * (_SLOWDOWN_OF_THE_INTERPRETER if options.small else 1)
    for name in options.steps or STEPS:
        purpose, budget, arguments = STEPS[name]
        report.step(
            f"{name} ({purpose})",
            arguments,
            budget * patience,
            OMP_NUM_THREADS="1",
            HF_ATTN_SCORES_TEST_BACKENDS="triton",
            HF_ATTN_SCORES_TEST_SHARE=_SHARE_OF_EXAMPLES,
        )
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
