"""Timing contestants in turn, and the machine's own limits."""

import concurrent.futures
import ctypes
import functools
import platform
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import transformers

from hf_attn_scores.backends.cpu import library

Contestant = Callable[[], object]


def race(
    contestants: dict[str, Contestant],
    seconds: float = 3.0,
    rounds: int = 3,
    summary: Callable[..., float] = min,
    warm_up: bool = True,
) -> dict[str, float]:
    """Each one's best time, in seconds. They take turns, so that a noisy neighbour slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for run in contestants.values() if warm_up else ():
        run()
    deadline, done = time.perf_counter() + seconds, 0
    while done < rounds or time.perf_counter() < deadline:
        for name, run in contestants.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
        done += 1
    return {name: summary(each) for name, each in times.items()}


@functools.cache
def peak_flops() -> float:
    """Multiply-adds that never leave the registers, on all of torch's threads at once."""
    function = library.load().functions.hfa_peak_flops
    function.argtypes, function.restype = [ctypes.c_int64], ctypes.c_double
    threads, rates = torch.get_num_threads(), []
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for _ in range(40):
            start = time.perf_counter()
            flops = sum(pool.map(function, [20_000_000] * threads))
            rates.append(flops / (time.perf_counter() - start))
    return max(rates)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads, "
        f"{library.load().instruction_set} kernel, SDPA on {torch.backends.cpu.get_cpu_capability()}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Prints Markdown, a row at a time."""
    header = list(header)
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
