"""bf16 on Intel's AMX, against SDPA, which uses it too, and against our own kernel on vectors alone."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import hf_attn_scores as hfa
from hf_attn_scores import backends
from hf_attn_scores.backends.cpu import CpuBackend, library
from hf_attn_scores.spec import Edits

from .kernel import SHAPES, factors, ours
from .model import one_pass, text
from .timing import Contestant, race, table, times_over

TOKENS = 4096


def _on(backend: CpuBackend, run: Contestant) -> Contestant:
    def run_there() -> None:
        usual, backends.BACKENDS["cpu"] = backends.BACKENDS["cpu"], backend
        try:
            run()
        finally:
            backends.BACKENDS["cpu"] = usual

    return run_there


def _edited(q: Tensor, k: Tensor, v: Tensor) -> Contestant:
    """The kernel with an edit that steers every row to every key."""
    logits = hfa.attention(q, k, v, causal=True)[1]._held.node.logits
    logits = logits._replace(edits=Edits(torch.ones(1, 1, 1, 1, dtype=torch.bool), torch.randn(1, 1, 1, k.shape[2])))
    return lambda: backends.BACKENDS["cpu"].forward(logits, v, None, None, False)


def _speeds(
    name: str, queries: int = TOKENS, keys: int = TOKENS, backward: bool = False, edit: bool = False, **options: Any
) -> dict[str, float]:
    """Gives our speed over SDPA's, and over the vector kernel's.

    SDPA runs its fastest call, the plain causal one, in place of a window, softcap or an edit.
    """
    inputs = [each.requires_grad_(backward) for each in factors(SHAPES[name], queries, keys, torch.bfloat16)]
    visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries) & options.get("mask", True)
    mask = visible if "mask" in options or queries != keys else None  # as Transformers gives it
    ways: dict[str, Any] = {
        "ours": _edited(*inputs) if edit else lambda: hfa.attention(*inputs, causal=True, backend="cpu", **options)[0],
        "sdpa": lambda: F.scaled_dot_product_attention(*inputs, mask, is_causal=mask is None, enable_gqa=True),
    }
    if backward:
        ways = {way: lambda run=run: torch.autograd.grad(run(), inputs, inputs[0]) for way, run in ways.items()}
    times = times_over("ours", ways | {"vector": _on(CpuBackend("avx512"), ways["ours"])}, seconds=5, rounds=9)
    return {way: times[way] for way in ("sdpa", "vector")}


def _speed_rows() -> Iterator[list[str]]:
    cases: dict[str, Callable[[str], dict[str, float]]] = {
        "256 tokens": functools.partial(_speeds, queries=256, keys=256),
        "4,096 tokens": _speeds,
        "the same, an eighth of them padding": functools.partial(_speeds, mask=torch.arange(TOKENS) >= TOKENS // 8),
        "with a window of 1,024": functools.partial(_speeds, window=1024),
        "with softcap": functools.partial(_speeds, softcap=50.0),
        "with an edit of every cell": functools.partial(_speeds, edit=True),
        "the last 1,024, after a cache": functools.partial(_speeds, queries=1024),
        "forward and backward": functools.partial(_speeds, backward=True),
    }
    for label, measure in cases.items():
        speeds = [measure(name) for name in SHAPES]
        yield [label, *(", ".join(f"{each[way]:.2f}" for each in speeds) for way in ("sdpa", "vector"))]
    passes = {way: one_pass(way, text(TOKENS), dtype=torch.bfloat16) for way in ("sdpa", "flash_scores")}
    speed = 1 / times_over("sdpa", passes, 30)["flash_scores"]
    yield ["all of SmolLM2-135M on 4,096 tokens, with attentions", f"{speed:.2f}", ""]


def _readout_times(name: str) -> dict[str, float]:
    """Gives each readout's time over a forward pass's."""
    inputs = factors(SHAPES[name], TOKENS, TOKENS, torch.bfloat16)
    a = hfa.attention(*inputs, causal=True)[1]
    spans = [(at, at + TOKENS // 8) for at in range(0, TOKENS, TOKENS // 8)]

    def unread_entropy() -> Tensor:
        a._held.node.moments = None  # a map keeps them after its first read
        return hfa.entropy(a)

    ways = {
        "entropy": unread_entropy,
        "column sums": lambda: a.sum(-2),
        "top 8": lambda: a.topk(8),
        "the mass of 8 spans": lambda: hfa.span_mass(a, spans),
    }
    times = race(ways | {"forward": lambda: ours(*inputs)}, seconds=15)
    return {way: times[way] / times["forward"] for way in ways}


def matrix_units() -> None:
    if library.load().instruction_set != "amx":
        print("\nmatrix_units is left out: this processor has no AMX.")
        return
    table("matrix_units", ("causal attention", "speed / SDPA's", "speed / ours on vectors"), _speed_rows())
    times = [_readout_times(name) for name in SHAPES]
    rows = ([way, ", ".join(f"{each[way]:.2f}" for each in times)] for way in times[0])
    table("matrix_unit_readouts", ("readout", "time / a forward pass"), rows)
