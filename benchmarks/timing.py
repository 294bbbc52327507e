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
README = PAGE.parents[1] / "README.md"
writes_docs = False
_BURST_FLOPS = 1.5e10
_GENERATIONS = {  # by family and model
    ("25", "1"): "Zen 3",
    ("25", "17"): "Zen 4",
    ("26", "2"): "Zen 5",
    ("6", "85"): "Skylake",
    ("6", "106"): "Ice Lake",
    ("6", "207"): "Emerald Rapids",
}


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


def processor() -> str:
    """Names the processor as the docs do. A virtual machine's own name for it often leaves out the generation."""
    cpuinfo = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE))
    name = fields.get("model name") or platform.processor() or platform.machine()
    return _GENERATIONS.get((fields.get("cpu family"), fields.get("model")), re.sub(r"\(.*?\)", "", name))


def machine() -> str:
    return (
        f"{processor()}, {torch.get_num_threads()} threads, "
        f"{library.load().instruction_set} kernel, SDPA on {torch.backends.cpu.get_cpu_capability()}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )


def table(name: str, header: Iterable[str], rows: Iterable[Iterable[str]], page: Path = PAGE) -> None:
    """Prints Markdown, a row at a time.

    With --write, if the page has a table under ``<!-- name -->``, it replaces that table and the processor in its
    caption. Figures that the page only quotes are left to be changed by hand.
    """
    header, lines = list(header), []
    print(f"\n### {name}\n", flush=True)
    for line in itertools.chain(
        [f"| {' | '.join(header)} |", f"|{'---|' * len(header)}"], (f"| {' | '.join(row)} |" for row in rows)
    ):
        print(line, flush=True)
        lines.append(f"{line}\n")
    if not writes_docs:
        return
    text = page.read_text("utf-8")
    text, count = re.subn(rf"(<!-- {name} -->\n\n)(?:\|.*\n)*", lambda old: old[1] + "".join(lines), text)
    if count:
        page.write_text(re.sub(rf"\(`{name}`, [^)]+\)", f"(`{name}`, {processor()})", text), "utf-8")
    else:
        print(f"\n{page.name} does not hold this table. Update by hand any figure that it quotes from it.")
