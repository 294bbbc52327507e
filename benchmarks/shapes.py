"""One layer of four models, from 16 to 32,768 tokens, against each way that torch has to compute attention."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention, noop_mask

import hf_attn_scores as hfa

from . import figures
from .kernel import eager, factors
from .timing import Contestant, shares_of_peak, table

LENGTHS = (16, 256, 2048, 8192, 32768)
_MOST_FLOPS = 2e11  # past this, fewer KV heads run: each does the same work
_MOST_EAGER_BYTES = 3 << 30


class Model(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    is_causal: bool = True
    has_sinks: bool = False


MODELS = {
    "SmolLM2": Model(9, 3, 64),
    "Llama-3.1-8B": Model(32, 8, 128),
    "GPT-OSS-20B": Model(64, 8, 64, has_sinks=True),
    "BERT": Model(12, 12, 64, is_causal=False),
}


def compiled_flex(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Contestant:
    torch.compiler.reset()  # each shape gets a kernel of its own
    make = torch.compile(create_block_mask) if q.shape[2] > 8192 else create_block_mask  # or it takes N x N
    sees = (lambda _, __, query, key: key <= query) if is_causal else noop_mask  # with no mask, one block is N x N
    blocks = make(sees, None, None, q.shape[2], k.shape[2], device="cpu")
    run = functools.partial(torch.compile(flex_attention, dynamic=False), q, k, v, block_mask=blocks, enable_gqa=True)
    run()
    return run


def shares_at(model: Model, tokens: int) -> dict[str, float]:
    """Each contestant's share of the FMA peak. SDPA and FlexAttention have no sinks on a CPU, and run without."""
    group = model.heads // model.kv_heads
    flops_a_group = 2 * group * model.size * tokens * (tokens + 1 if model.is_causal else 2 * tokens)
    groups = max(1, min(model.kv_heads, int(_MOST_FLOPS / flops_a_group)))
    q, k, v = factors((groups * group, groups, model.size), tokens, tokens)
    sinks = torch.randn(groups * group) if model.has_sinks else None
    contestants = {
        "flash_scores": lambda: hfa.attention(q, k, v, causal=model.is_causal, sinks=sinks),
        "SDPA": lambda: F.scaled_dot_product_attention(q, k, v, is_causal=model.is_causal, enable_gqa=True),
        "FlexAttention": compiled_flex(q, k, v, model.is_causal),
    }
    if 4 * groups * group * tokens**2 < _MOST_EAGER_BYTES:
        mask = torch.full((tokens, tokens), -torch.inf).triu(1) if model.is_causal else None
        contestants["eager"] = lambda: eager(q, k, v, mask, sinks)
    rounds = 1 if tokens > 8192 else 2
    return shares_of_peak(contestants, groups * flops_a_group, seconds=2, rounds=rounds, warm_up=tokens < 8192)


def shapes() -> None:
    shares: dict[str, dict[int, dict[str, float]]] = {name: {} for name in MODELS}
    rivals = ("SDPA", "FlexAttention", "eager")

    def rows() -> Iterator[list[str]]:
        for name, model in MODELS.items():
            for tokens in LENGTHS:
                share = shares[name][tokens] = shares_at(model, tokens)
                ratios = (
                    f"{share['flash_scores'] / share[each]:.2f}" if each in share else "not run" for each in rivals
                )
                yield [name, f"{tokens:,}", *ratios, f"{share['flash_scores']:.0%}"]

    header = ("heads of", "tokens", *(f"speed / {each}'s" for each in rivals), "share of FMA peak")
    table("shapes, against every rival", header, rows())
    over_sdpa = (
        [name, *(f"{share['flash_scores'] / share['SDPA']:.2f}" for share in by_length.values())]
        for name, by_length in shares.items()
    )
    table("shapes", ("speed / SDPA's, for the heads of", *(f"{tokens:,} tokens" for tokens in LENGTHS)), over_sdpa)
    figures.draw("kernel", [figures.Panel(name, "share of FMA peak", points, top=1) for name, points in shares.items()])
