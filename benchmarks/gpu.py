"""The GPU kernels against SDPA, FlexAttention, flash-attn and eager: causal, at Llama-3.1-8B's shape."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AutoConfig, AutoModel

import hf_attn_scores as hfa

from .kernel import factors, sdpa
from .timing import Contestant, race, table

GIB = 1 << 30


def waited_for(run: Contestant, device: str) -> Contestant:
    """Several calls in a row, so that the GPU is not timed waiting for Python."""
    return run if device == "cpu" else lambda: ([run() is None for _ in range(5)], torch.cuda.synchronize())


def eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return (q @ k.mT * q.shape[3] ** -0.5 + mask).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def contestants(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Contestant]:
    tokens, on_gpu = q.shape[2], q.is_cuda
    ours: Callable[..., tuple[Tensor, Tensor]] = functools.partial(hfa.attention, q, k, v, causal=True)
    a, chosen = ours(backend="triton")[1], ours()[1].backend
    blocks = create_block_mask(lambda b, h, query, key: query >= key, None, None, tokens, tokens, device=q.device)
    flex = torch.compile(flex_attention, dynamic=False) if on_gpu else flex_attention
    runs: dict[str, Contestant] = {
        "SDPA": lambda: sdpa(q, k, v),
        f"flash_scores with maps, on {chosen}": ours,
        "Triton alone": lambda: ours(backend="triton"),
        "Triton column sums": lambda: a.sum(-2),
        "Triton top 8": lambda: a.topk(8),
        "FlexAttention": lambda: flex(q, k, v, block_mask=blocks, enable_gqa=True),
    }
    with contextlib.suppress(ValueError):  # `hf-attn-scores doctor` says why it does not run
        ours(backend="flash_attn")
        runs["flash-attn"] = lambda: ours(backend="flash_attn")
    if tokens <= 4096:
        mask = torch.full((tokens, tokens), -torch.inf, dtype=q.dtype, device=q.device).triu(1)
        runs["eager"] = lambda: eager(q, k, v, mask)
    return runs


def rows(shape: tuple[int, int, int], lengths: tuple[int, ...], device: str) -> Iterator[list[str]]:
    for tokens in lengths:
        runs = contestants(*(each.to(device) for each in factors(shape, tokens, tokens, torch.bfloat16)))
        times = race({name: waited_for(run, device) for name, run in runs.items()}, seconds=2)
        flops = 2 * shape[0] * shape[2] * tokens**2 * (1 if device == "cpu" else 5)
        for name, seconds in times.items():
            ratios = (f"{seconds / times[other]:.2f}" for other in ("SDPA", "Triton alone"))
            yield [
                f"{tokens:,}",
                name,
                *ratios,
                "" if "sums" in name or "top" in name else f"{flops / seconds / 1e12:.0f}",
            ]


def recorded(tokens: int, device: str, **sizes: int) -> None:
    config = AutoConfig.for_model("llama", vocab_size=1024, max_position_embeddings=tokens, use_cache=False, **sizes)
    with torch.device(device):
        model = AutoModel.from_config(config, attn_implementation="flash_scores", dtype=torch.bfloat16)
    with hfa.record(model, hfa.entropy) as results:
        model(torch.randint(1024, (1, tokens), device=device))
    peak = f", {torch.cuda.max_memory_allocated() / GIB:.1f} GiB at peak" if device == "cuda" else ""
    print(f"\n`record` on {len(results)} layers at {tokens:,} tokens: mean entropy {results[-1][0].mean():.2f}{peak}.")


@torch.no_grad()
def run(small: bool) -> None:
    """The small run is for the interpreter, whose timings mean nothing."""
    header = ("tokens", "kernel", "time / SDPA's", "time / Triton's forward", "TFLOP/s")
    if small:
        table("In the interpreter", header, rows((2, 1, 16), (128,), "cpu"))
        recorded(128, "cpu", hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
        return
    table(f"{torch.cuda.get_device_name()}, bf16", header, rows((32, 8, 128), (4096, 16384), "cuda"))
    torch.cuda.reset_peak_memory_stats()
    recorded(131072, "cuda", intermediate_size=14336, num_key_value_heads=8)
