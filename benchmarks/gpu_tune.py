"""Times tile sizes on this GPU, and writes the fastest to the table that the kernels read.

Each kernel and kind of work is swept in a process of its own. They compile side by side, and take turns at the GPU.
"""

import argparse
import concurrent.futures
import itertools
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import filelock
import torch
from torch.utils._pytree import tree_leaves

from hf_attn_scores.backends.interface import KeptKeys
from hf_attn_scores.backends.triton import TritonBackend, tuning
from hf_attn_scores.backends.triton.tuning import Tiling, Work
from hf_attn_scores.spec import Logits, Mask

from .gpu_report import Report

# Rows, keys, warps and stages.
_MANY_ROWS = {
    "forward": [(128, 128, 8, 3), (128, 128, 8, 2), (128, 64, 8, 3), (128, 64, 4, 3), (128, 64, 8, 4), (128, 32, 4, 3),
                (64, 128, 4, 2), (64, 128, 4, 3), (64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 4, 3)],
    "columns": [(64, 128, 4, 3), (128, 128, 8, 3), (128, 128, 8, 2), (64, 128, 4, 2), (64, 64, 4, 3), (128, 64, 4, 3),
                (64, 256, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3), (64, 64, 4, 2)],
    "key_gradients": [(32, 64, 4, 2), (32, 64, 4, 3), (64, 64, 4, 2), (32, 128, 8, 2), (32, 128, 8, 3), (64, 128, 8, 2),
                      (64, 128, 8, 3), (64, 64, 4, 3), (16, 64, 4, 3)],
    "query_gradients": [(128, 64, 8, 2), (128, 64, 8, 3), (128, 32, 8, 3), (64, 64, 4, 2), (64, 64, 4, 3),
                        (64, 32, 4, 3), (128, 128, 8, 2), (128, 64, 8, 4)],
    "top_k": [(64, 32, 4, 2), (64, 32, 4, 3), (64, 64, 4, 2), (128, 64, 8, 2)],
    "spans": [(64, 32, 4, 2), (64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2), (64, 128, 4, 2)],
    "block": [(64, 64, 4, 2), (128, 64, 8, 2), (64, 128, 4, 2), (64, 128, 8, 2)],
}  # fmt: skip
_FEW_ROWS = [(16, *rest) for rest in [(32, 4, 3), (64, 4, 2), (64, 4, 4), (128, 4, 2), (128, 4, 3), (128, 8, 2)]]
_TOKENS = 8192
_WORTH_AN_ENTRY = 0.97  # of the rule's time


def cases() -> Iterator[tuple[str, Work]]:
    """The most used first, since a slow host may not get through them all."""
    for features, size in itertools.product(("plain", "extras"), (128, 64)):
        yield from ((kernel, Work(size, 2, True, features)) for kernel in ("forward", "keep"))
        yield from ((kernel, Work(size, 2, False, features)) for kernel in _MANY_ROWS)


def candidates(kernel: str, chip: tuning.Chip, work: Work) -> list[Tiling]:
    """The rule's comes first."""
    rule = tuning.by_rule(kernel, chip, work)
    sizes = _FEW_ROWS if work.has_few_rows else _MANY_ROWS[kernel]
    return list(dict.fromkeys([rule, *(Tiling(*each, tma) for each in sizes for tma in (rule.tma, False))]))


def workload(kernel: str, work: Work, device: torch.device, tokens: int) -> Callable[[], Any]:
    """Causal attention with Llama-3.1-8B's heads. Its extra is padding."""
    backend, has_extras = TritonBackend(), work.features == "extras"
    batch, queries, keys = (4, 1, 2 * tokens) if work.has_few_rows else (1, tokens, tokens)
    if kernel == "block":
        queries = tokens // 16
    shapes = (32, queries), (8, keys), (8, keys)
    q, k, v = (torch.randn(batch, *each, work.padded_size, device=device).bfloat16() for each in shapes)
    key_valid = (torch.arange(keys, device=device) > 9).view(1, 1, 1, keys) if has_extras else None
    logits = Logits(q, k, 0.1, mask=Mask.banded(queries, keys, True, None, device)._replace(key_valid=key_valid))
    if kernel == "forward":
        return lambda: backend.forward(logits, v, None, None, False)
    if kernel == "keep":
        kept, verdicts = KeptKeys(k.clone(), k.new_ones(k.shape[:3], dtype=torch.bool)), k.new_zeros(1).bool()
        return lambda: backend.keep(logits, kept, verdicts, 0, True)
    normalizer = backend.forward(logits, None, None, None, False).normalizer
    spans = torch.tensor([[0, keys // 2], [keys // 2, keys]], dtype=torch.int32, device=device)
    return {
        "columns": lambda: backend.columns(logits, normalizer, None, False),
        "top_k": lambda: backend.top_k(logits, normalizer, 8)[0],
        "spans": lambda: backend.spans(logits, normalizer, spans, False),
        "block": lambda: backend.block(logits, normalizer),
    }.get(kernel, lambda: backend.backward(logits, normalizer, v, None, q, normalizer.residual, False, False))


def seconds_on_gpu(run: Callable[[], Any]) -> float:
    """From a CUDA graph, which leaves Python out."""
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(3):
            run()
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 3e3)
    return statistics.median(times)


def agree(ours: Any, expected: Any) -> bool:
    pairs = ((a.float(), b.float()) for a, b in zip(tree_leaves(ours), tree_leaves(expected)) if a is not None)
    return all(
        torch.allclose(a, b, rtol=0, atol=0.02 * max(1, float(b.nan_to_num(0, 0, 0).abs().max()))) for a, b in pairs
    )


def sweep(kernel: str, work: Work, device: torch.device, lock_path: Path, deadline: float) -> dict[Tiling, float | str]:
    """Each candidate's seconds, or why it has none."""
    from hf_attn_scores.backends.triton import arguments

    results: dict[Tiling, float | str] = {}

    def trying(tiling: Tiling) -> Any:
        return mock.patch.object(
            tuning, "tiling_for", lambda name, *rest: tiling if name == kernel else tuning.by_rule(name, *rest)
        )

    def compile_only(launch: arguments.Launch, *given: Any) -> None:
        binary = launch.binary(given)
        binary[1, 1, 1]  # loading it tells whether it fits
        if binary.name == kernel and binary.n_spills and results:
            raise MemoryError("it spills registers")

    for tiling in candidates(kernel, tuning.chip_of(device), work):
        if results and time.time() > deadline:
            break
        try:
            with trying(tiling), mock.patch.object(arguments.Launch, "__call__", compile_only):
                workload(kernel, work, device, 512)()
            results[tiling] = "compiled"
        except Exception as error:
            results[tiling] = f"{type(error).__name__}: {str(error).strip().splitlines()[-1][:100]}"
    with filelock.FileLock(lock_path):
        run, expected = workload(kernel, work, device, _TOKENS), None
        for tiling in [each for each, outcome in results.items() if outcome == "compiled"]:
            with trying(tiling):
                expected = expected if expected is not None else run()
                results[tiling] = seconds_on_gpu(run) if agree(run(), expected) else "WRONG RESULTS"
    return results


def sweep_apart(kernel: str, work: Work, lock_path: Path, deadline: float) -> dict[Tiling, float | str] | None:
    if time.time() > deadline:
        return None
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(sweep, kernel, work, torch.device("cuda", 0), lock_path, deadline).result()


def write_table(path: Path, architecture: str, name: str, tiling: Tiling | None) -> None:
    table = json.loads(path.read_bytes())
    entries = table.setdefault(architecture, {})
    entries.pop(name, None)
    if tiling is not None:
        entries[name] = tiling
    text = (
        json.dumps(table, indent=2, sort_keys=True).replace("\n      ", " ").replace("[ ", "[").replace("\n    ]", "]")
    )
    path.with_suffix(".part").write_text(text + "\n")
    path.with_suffix(".part").replace(path)


def take_results(report: Report, architecture: str, name: str, results: dict[Tiling, float | str]) -> None:
    rule, times = next(iter(results)), {tiling: t for tiling, t in results.items() if isinstance(t, float)}
    for tiling, outcome in results.items():
        report.say(f"  {tuple(tiling)}: {f'{outcome * 1e3:.3f} ms' if tiling in times else outcome}")
    if rule not in times or "WRONG RESULTS" in results.values():
        report.failures.append(name)
        return
    best = min(times, key=times.__getitem__)
    is_better = times[best] < _WORTH_AN_ENTRY * times[rule]
    write_table(tuning.TABLE, architecture, name, best if is_better else None)
    report.say(
        f"  {tuple(best)} takes {times[best] / times[rule]:.2f} of the rule's time" if is_better else "  No change"
    )


def tune(report: Report, architecture: str, workers: int, seconds: float) -> None:
    deadline = time.time() + seconds
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(workers) as pool:
        sweeps = {w.name(k): pool.submit(sweep_apart, k, w, Path(folder, "gpu"), deadline) for k, w in cases()}
        for name, future in sweeps.items():
            report.say(f"\n{name}")
            if error := future.exception():
                report.failures.append(name)
                report.say(f"  FAILED: {error.__cause__ or repr(error)}")
            elif (results := future.result()) is None:
                report.say("  Not reached in time")
            else:
                take_results(report, architecture, name, results)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_tune", description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="after which nothing more is compiled")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.txt"), help="the file to add to")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU.")
    q = torch.empty(1, 1, 1, 64, dtype=torch.bfloat16, device="cuda")
    if reason := TritonBackend().declines(Logits(q, q, 1.0), 64):
        parser.error(f"there is nothing to tune, since Triton does not run here: {reason}")
    report = Report("gpu-tune", options.report)
    report.say("Tilings are (rows, keys, warps, stages, TMA). The first of each list is the rule's.")
    multiprocessing.set_forkserver_preload(["benchmarks.gpu_tune"])
    workers = min(os.cpu_count() or 1, 16, torch.cuda.mem_get_info()[0] >> 31)
    tune(report, tuning.chip_of(q.device).architecture, max(1, workers), 60 * options.minutes)
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
