"""Times the GPU path beside SDPA and other kernels. Under TRITON_INTERPRET=1 it only shows that the code runs."""

import argparse
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AutoConfig, AutoModelForCausalLM

import hf_attn_scores as hfa
from hf_attn_scores import backends

from .kernel import sdpa
from .timing import Contestant, table, times_over

ON_GPU = os.environ.get("TRITON_INTERPRET") != "1"
DEVICE = "cuda" if ON_GPU else "cpu"
GIB = 1 << 30
CALLS = 10 if ON_GPU else 1  # in a row, so that the GPU is not timed waiting for Python
# Heads, KV heads and head size.
LLAMA, GPT_OSS = ((32, 8, 128), (64, 8, 64)) if ON_GPU else ((2, 1, 32), (2, 1, 16))
LLAMA_SIZES = (
    {"intermediate_size": 14336, "num_key_value_heads": 8}
    if ON_GPU
    else {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
)


def scaled(tokens: int) -> int:
    """The length itself, or one that the interpreter gets through."""
    return tokens if ON_GPU else min(tokens, 16 + tokens // 512, 96)


def random_factors(
    shape: tuple[int, int, int], queries: int, keys: int, dtype: torch.dtype = torch.bfloat16, batch: int = 1
) -> list[Tensor]:
    """Queries, keys and values, laid out tokens first as a model has them."""
    heads, kv_heads, size = shape
    sizes = (scaled(queries), heads), (scaled(keys), kv_heads), (scaled(keys), kv_heads)
    return [torch.randn(batch, *each, size, dtype=dtype, device=DEVICE).transpose(1, 2) for each in sizes]


def relative_times(baseline: str, runs: dict[str, Contestant], calls: int = CALLS) -> dict[str, float]:
    """Each contestant's time over the baseline's, until the GPU has finished."""

    def waited_for(run: Contestant) -> None:
        for _ in range(calls):
            run()
        getattr(torch, DEVICE).synchronize()

    options = {"seconds": 1} if ON_GPU else {"seconds": 0, "rounds": 1, "warm_up": False}
    return times_over(baseline, {name: functools.partial(waited_for, run) for name, run in runs.items()}, **options)


def seconds_of(run: Contestant) -> float:
    if not ON_GPU:
        return torch.nan
    from triton.testing import do_bench

    return do_bench(run, warmup=100, rep=300, return_mode="median") / 1e3


def kernel_rows(contestants: Callable[..., dict[str, Contestant]]) -> Iterator[list[str]]:
    """A causal forward pass at Llama's shape. `contestants` takes the queries, keys and values."""
    for tokens in (4096, 16384) if ON_GPU else (16384,):
        q, k, v = random_factors(LLAMA, tokens, tokens)
        runs = {"SDPA": functools.partial(sdpa, q, k, v)} | contestants(q, k, v)
        flops = 2 * q.numel() * k.shape[2]
        for name, ratio in relative_times("SDPA", runs).items():
            yield [f"{q.shape[2]:,}", name, f"{ratio:.2f}", f"{flops / seconds_of(runs[name]) / 1e12:.0f}"]


def our_kernels(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Contestant]:
    ours = functools.partial(hfa.attention, q, k, v, causal=True)
    return {f"ours with its map, on `{ours()[1].backend}`": ours, "Triton alone": lambda: ours(backend="triton")}


def read_rows() -> Iterator[list[str]]:
    forward = functools.partial(hfa.attention, *random_factors(LLAMA, 16384, 16384), causal=True, backend="triton")
    a = forward()[1]
    reads = {
        "column sums": lambda: a.sum(-2),
        "entropy": lambda: hfa.entropy(a[:, :, 1:]),  # of a slice, which keeps no moments
        "top 8 of each row": lambda: a.topk(8),
        "pooled to 512 x 512": lambda: hfa.pool(a, (scaled(512), scaled(512))),
    }
    ratios = relative_times("forward", {"forward": forward} | reads, calls=min(CALLS, 3))
    return ([name, f"{ratios[name]:.2f}"] for name in reads)


class Call(NamedTuple):
    """A causal call that is not the plain forward pass."""

    name: str
    queries: int
    keys: int
    shape: tuple[int, int, int] = LLAMA
    batch: int = 1
    dtype: torch.dtype = torch.bfloat16
    is_padded: bool = False
    has_sinks: bool = False  # which SDPA lacks, and runs without
    with_backward: bool = False


CALLS_OF_OTHER_KINDS = [
    Call("forward and backward, 8,192 tokens", 8192, 8192, with_backward=True),
    Call("4 padded prompts of 4,096 tokens", 4096, 4096, batch=4, is_padded=True),
    Call("GPT-OSS's heads, with sinks, 8,192 tokens", 8192, 8192, GPT_OSS, has_sinks=True),
    Call("2,048 tokens after 14,336 in a cache", 2048, 16384),
    Call("1 token after 524,287 in a cache", 1, 524288),
    Call("float32, 4,096 tokens", 4096, 4096, dtype=torch.float32),
]


def call_row(call: Call) -> list[str]:
    factors = random_factors(call.shape, call.queries, call.keys, call.dtype, call.batch)
    q, k, v = (each.requires_grad_(call.with_backward) for each in factors)
    (_, heads, queries, _), keys = q.shape, k.shape[2]
    real, their_mask = None, causal_lower_right(queries, keys)
    if call.is_padded:  # on the left, by 0, 1/16, 2/16 and 3/16
        padding = torch.arange(call.batch, device=DEVICE).view(-1, 1, 1, 1) * keys // 16
        real = torch.arange(keys, device=DEVICE) >= padding
        their_mask = real & real.new_ones(queries, keys).tril()

    def theirs() -> Tensor:
        if call.dtype != torch.float32 and queries in (1, keys) and real is None:
            return sdpa(q, k, v)
        repeated = (each.repeat_interleave(heads // k.shape[1], 1) for each in (k, v))  # as Transformers does
        return F.scaled_dot_product_attention(q, *repeated, attn_mask=their_mask)

    def whole(forward: Callable[[], Tensor]) -> Contestant:
        return lambda: torch.autograd.grad(forward(), (q, k, v), q) if call.with_backward else forward()

    sinks = q.new_zeros(heads) if call.has_sinks else None
    ours = functools.partial(hfa.attention, q, k, v, causal=True, mask=real, sinks=sinks)
    runs = {"SDPA": theirs, "ours": lambda: ours()[0], "Triton": lambda: ours(backend="triton")[0]}
    with torch.enable_grad():
        ratios = relative_times("SDPA", {name: whole(run) for name, run in runs.items()})
    return [call.name, f"`{ours()[1].backend}`", f"{ratios['ours']:.2f}", f"{ratios['Triton']:.2f}"]


def speed() -> None:
    table("forward", ("tokens", "kernel", "time / SDPA's", "TFLOP/s"), kernel_rows(our_kernels))
    table("reads", ("read", "time / Triton's forward pass"), read_rows())
    header = "call", "forward pass on", "time / SDPA's", "Triton alone / SDPA's"
    table("other calls", header, map(call_row, CALLS_OF_OTHER_KINDS))


def eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return (q @ k.mT * q.shape[3] ** -0.5 + mask).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def rival_kernels(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Contestant]:
    tokens = q.shape[2]
    blocks = create_block_mask(lambda b, h, query, key: query >= key, None, None, tokens, tokens, device=q.device)
    flex = torch.compile(flex_attention, dynamic=False) if ON_GPU else flex_attention
    runs: dict[str, Contestant] = {"FlexAttention": lambda: flex(q, k, v, block_mask=blocks, enable_gqa=True)}
    flash_attn = functools.partial(hfa.attention, q, k, v, causal=True, backend="flash_attn")
    with contextlib.suppress(ValueError):  # `hf-attn-scores doctor` says why it does not run
        flash_attn()
        runs["flash-attn"] = flash_attn
    if tokens <= 4096:
        mask = torch.full((tokens, tokens), -torch.inf, dtype=q.dtype, device=q.device).triu(1)
        runs["eager"] = lambda: eager(q, k, v, mask)
    return runs


def rivals() -> None:
    table("rivals", ("tokens", "kernel", "time / SDPA's", "TFLOP/s"), kernel_rows(rival_kernels))


def random_ids(tokens: int) -> Tensor:
    return torch.randint(1024, (1, scaled(tokens)), device=DEVICE)


def generation_row(model: Any, prompt: int, new_tokens: int) -> list[str]:
    ids, new_tokens = random_ids(prompt), new_tokens if ON_GPU else min(new_tokens, 2)

    def generate(implementation: str, with_maps: bool) -> None:
        model.set_attn_implementation(implementation)
        model.generate(ids, max_new_tokens=new_tokens, output_attentions=with_maps, return_dict_in_generate=True)

    settings = {"SDPA": ("sdpa", False), "no maps": ("flash_scores", False), "maps": ("flash_scores", True)}
    ratios = relative_times("SDPA", {name: functools.partial(generate, *each) for name, each in settings.items()}, 1)
    return [f"{ids.shape[1]:,}", str(new_tokens), f"{ratios['no maps']:.2f}", f"{ratios['maps']:.2f}"]


def large_model() -> None:
    config = AutoConfig.for_model(
        "llama", vocab_size=1024, max_position_embeddings=1 << 17, eos_token_id=None, **LLAMA_SIZES
    )
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="flash_scores", dtype=torch.bfloat16)
    ids = random_ids(131072)
    with hfa.record(model, hfa.entropy) as results:
        model.model(ids, use_cache=False)
    peak = f", {torch.cuda.max_memory_allocated() / GIB:.1f} GiB at peak" if ON_GPU else ""
    entropy = results[-1][0].mean()
    print(f"`record` on {len(results)} layers at {ids.shape[1]:,} tokens: mean entropy {entropy:.2f}{peak}.")
    header = "prompt", "new tokens", "time / SDPA's", "with every layer's maps"
    table("generate", header, (generation_row(model, *each) for each in ((16384, 1), (128, 32), (8192, 32))))


SECTIONS = {"speed": speed, "large-model": large_model, "rivals": rivals}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("section", choices=SECTIONS)
    section = SECTIONS[parser.parse_args().section]
    if not ON_GPU:
        print("These times are the interpreter's, and mean nothing.")
        backends.BACKENDS["cpu"].load_failure = "it is switched off, so that Triton's interpreter runs."
    with torch.no_grad():
        section()


if __name__ == "__main__":
    main()
