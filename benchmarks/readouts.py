"""Readouts, in forward passes of the kernel, and against what one would write in torch."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function

import hf_attn_scores as hfa
from hf_attn_scores.hf.forward import flash_scores_attention
from hf_attn_scores.hf.layer_state import listening
from hf_attn_scores.hf.masks.builder import build_mask

from .kernel import SHAPES, factors, ours
from .timing import Contestant, race, table

TOKENS = 8192


def probabilities(q: Tensor, k: Tensor, first: int, last: int) -> Tensor:
    """Computes some rows of one batch item in plain torch, over the keys that they see, without copying KV heads."""
    rows = (q[0, :, first:last] * q.shape[3] ** -0.5).reshape(k.shape[1], -1, q.shape[3])
    logits = (rows @ k[0, :, :last].mT).view(q.shape[1], last - first, last)
    if last - first > 1:
        logits[:, :, first:] += torch.full((last - first, last - first), -torch.inf).triu(1)
    return logits.softmax(-1)


def chunked(q: Tensor, k: Tensor, reduce: Callable[[Tensor], object], rows: int) -> list[object]:
    return [reduce(probabilities(q, k, first, first + rows)) for first in range(0, TOKENS, rows)]


def best_loop(q: Tensor, k: Tensor, reduce: Callable[[Tensor], object]) -> Contestant:
    loops = {str(rows): functools.partial(chunked, q, k, reduce, rows) for rows in (16, 32, 64, 128)}
    times = race(loops, seconds=0, rounds=1)
    return loops[min(times, key=times.__getitem__)]


def torch_entropy(p: Tensor) -> Tensor:
    return -torch.linalg.vecdot(p, p.clamp(min=1e-30).log_())


def readouts() -> None:
    q, k, v = factors(SHAPES["SmolLM2"], TOKENS, TOKENS)
    a, layer = hfa.attention(q, k, v, causal=True)[1], torch.nn.Module()

    def recorded() -> None:
        with listening({layer: hfa.entropy}):
            flash_scores_attention(layer, q, k, v, causal_mask)

    def unread_entropy() -> Tensor:
        a._held.node.moments = None  # a map keeps them after its first read
        return hfa.entropy(a)

    causal_mask = build_mask(batch_size=1, q_length=TOKENS, kv_length=TOKENS, mask_function=causal_mask_function)
    times = race(
        {
            "forward": lambda: ours(q, k, v),
            "layer": lambda: flash_scores_attention(layer, q, k, v, causal_mask),
            "recorded": recorded,
            "entropy": unread_entropy,
            "column sums": lambda: a.sum(-2),
            "top 8": lambda: a.topk(8),
            "torch entropy": best_loop(q, k, torch_entropy),
            "torch column sums": best_loop(q, k, lambda p: p.sum(-2)),
            "torch top 8": best_loop(q, k, lambda p: p.topk(8)),
        },
        rounds=9,
    )
    rows = [["entropy under `record`, added", f"{(times['recorded'] - times['layer']) / times['forward']:.2f}", ""]]
    for name in ("entropy", "column sums", "top 8"):
        rows.append([name, f"{times[name] / times['forward']:.2f}", f"{times[f'torch {name}'] / times[name]:.2f}"])
    for count in (1, 8, 64):
        few = race(
            {
                "ours": lambda count=count: a[0, :, -count:].dense(),
                "torch": lambda count=count: probabilities(q, k, TOKENS - count, TOKENS),
            },
            seconds=1,
        )
        rows.append(
            [f"last {count} of the rows", f"{few['ours'] / times['forward']:.3f}", f"{few['torch'] / few['ours']:.2f}"]
        )
    header = ("readout", "time / a forward pass", "speed / torch's")
    table("readouts", header, rows)
