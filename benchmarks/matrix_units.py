"""bf16 on Intel's AMX, where the forward pass comes from torch, against SDPA and our own vector kernel."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import hf_attn_scores as hfa

from .kernel import SHAPES, factors, sdpa
from .model import one_pass, text
from .timing import race, table, times_over


def _speeds(name: str, tokens: int, causal: bool = True, padding: int = 0, backward: bool = False) -> dict[str, float]:
    """Gives our speed over SDPA's, and over the vector kernel's."""
    inputs = [each.requires_grad_(backward) for each in factors(SHAPES[name], tokens, tokens, torch.bfloat16)]
    valid = (torch.arange(tokens) >= padding).view(1, 1, 1, tokens) if padding else None
    # As in Transformers, SDPA gets a causal mask with padding as a whole square.
    mask = valid.expand(1, 1, tokens, tokens).tril() if valid is not None and causal else valid

    def theirs() -> Tensor:
        return sdpa(*inputs) if mask is None else F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)

    def ours(backend: str | None = None) -> Tensor:
        return hfa.attention(*inputs, causal=causal, mask=valid, backend=backend)[0]

    ways = {"ours": ours, "sdpa": theirs, "vector": functools.partial(ours, "cpu")}
    if backward:
        ways = {way: lambda run=run: torch.autograd.grad(run(), inputs, inputs[0]) for way, run in ways.items()}
    times = race(ways)
    return {way: times[way] / times["ours"] for way in ("sdpa", "vector")}


def _rows() -> Iterator[list[str]]:
    cases = {
        "256 tokens, causal": functools.partial(_speeds, tokens=256),
        "4,096 tokens, causal": functools.partial(_speeds, tokens=4096),
        "the same, an eighth of them padding": functools.partial(_speeds, tokens=4096, padding=512),
        "with that padding, not causal": functools.partial(_speeds, tokens=4096, causal=False, padding=512),
        "4,096 tokens, causal, forward and backward": functools.partial(_speeds, tokens=4096, backward=True),
    }
    for label, measure in cases.items():
        speeds = [measure(name) for name in SHAPES]
        yield [label, *(", ".join(f"{each[way]:.2f}" for each in speeds) for way in ("sdpa", "vector"))]
    passes = {way: one_pass(way, text(4096), dtype=torch.bfloat16) for way in ("sdpa", "flash_scores")}
    speed = 1 / times_over("sdpa", passes, 30)["flash_scores"]
    yield ["all of SmolLM2-135M on 4,096 tokens, with attentions", f"{speed:.2f}", ""]


def matrix_units() -> None:
    if hfa.attention(*factors(SHAPES["Llama"], 256, 256, torch.bfloat16))[1].backend != "torch":
        print("\nmatrix_units is left out: this processor has none for bf16.")
        return
    table("matrix_units", ("case", "speed / SDPA's", "speed / our vector kernel's"), _rows())
