"""Timing contestants in turn, and the machine's own limits."""

import concurrent.futures
import ctypes
import functools
import itertools
import operator
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from hf_attn_scores.backends.cpu import library

Contestant = Callable[[], object]

PAGE = Path(__file__).parents[1] / "docs/performance.md"
writes_docs = False
_BURST_FLOPS = 1.5e10


def _take_turns(
    contestants: dict[str, Contestant], seconds: float, rounds: int, warm_up: bool
) -> dict[str, list[float]]:
    """Times the contestants in rounds, one call each, so that other load slows all alike."""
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
    return times


def race(
    contestants: dict[str, Contestant], seconds: float = 3.0, rounds: int = 3, warm_up: bool = True
) -> dict[str, float]:
    """Times the contestants in turn, and gives each one's best time in seconds."""
    return {name: min(each) for name, each in _take_turns(contestants, seconds, rounds, warm_up).items()}


def times_over(
    baseline: str, contestants: dict[str, Contestant], seconds: float, rounds: int = 3, warm_up: bool = True
) -> dict[str, float]:
    """Gives each contestant's median time over the baseline's in the same round, which resolves a few hundredths."""
    times = _take_turns(contestants, seconds, rounds, warm_up)
    return {name: statistics.median(map(operator.truediv, each, times[baseline])) for name, each in times.items()}


def _multiply_adds(flops: float) -> None:
    """Runs so many FLOPs of multiply-adds that never leave the registers, on as many threads as torch has."""
    function = library.load().functions.hfa_peak_flops
    function.argtypes, function.restype = [ctypes.c_int64], ctypes.c_double
    threads = torch.get_num_threads()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        list(pool.map(function, [round(flops / threads / function(1))] * threads))


def peak_flops() -> float:
    return _BURST_FLOPS / race({"peak": lambda: _multiply_adds(_BURST_FLOPS)}, seconds=2)["peak"]


def shares_of_peak(contestants: dict[str, Contestant], flops: float, **options: Any) -> dict[str, float]:
    """Gives each contestant's share of the FMA peak.

    The peak drifts, so as many bare multiply-adds run in each round, or just after a short race.
    """
    if flops < _BURST_FLOPS:
        times = race(contestants, **options)
        at_peak = flops / peak_flops()
    else:
        rest = functools.partial(time.sleep, 0.05)  # until torch's threads have stopped spinning
        times = race({**contestants, "rest": rest, "peak": lambda: _multiply_adds(flops)}, **options)
        at_peak = times["peak"]
    return {name: at_peak / times[name] for name in contestants}


@functools.cache
def bandwidth() -> float:
    """Measures memory bandwidth in bytes a second, by reading far more than any cache holds."""
    memory = torch.ones(1 << 28)
    return memory.nbytes / race({"read": memory.sum}, seconds=1)["read"]


def limits() -> None:
    row = [machine(), f"{peak_flops() / 1e9:.0f} GFLOP/s", f"{bandwidth() / 1e9:.0f} GB/s"]
    table("limits", ("machine", "FMA peak", "memory bandwidth"), [row])


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{name[1] if name else platform.processor()}, {torch.get_num_threads()} threads, "
        f"{library.load().instruction_set} kernel, SDPA on {torch.backends.cpu.get_cpu_capability()}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def table(name: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    """Prints Markdown, a row at a time. With --write it also replaces the table under ``<!-- name -->`` in the docs."""
    header, lines = list(header), []
    print(f"\n### {name}\n", flush=True)
    for line in itertools.chain(
        [f"| {' | '.join(header)} |", f"|{'---|' * len(header)}"], (f"| {' | '.join(row)} |" for row in rows)
    ):
        print(line, flush=True)
        lines.append(f"{line}\n")
    if writes_docs:
        page, count = re.subn(
            rf"(<!-- {name} -->\n\n)(?:\|.*\n)*", lambda old: old[1] + "".join(lines), PAGE.read_text()
        )
        assert count == 1, f"{PAGE} has no place for {name}"
        PAGE.write_text(page)
