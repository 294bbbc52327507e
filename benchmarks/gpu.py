"""The GPU kernels against SDPA, FlexAttention, flash-attn and eager: causal, at Llama-3.1-8B's shape."""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import hf_attn_scores as hfa

from .kernel import factors, sdpa
from .timing import Contestant, race, table, times_over

GIB = 1 << 30
CALLS = 10
SHAPE = (32, 8, 128)
SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8}


def waited_for(run: Contestant, device: str) -> Contestant:
    """Several calls in a row, so that the GPU is not timed waiting for Python."""
    return run if device == "cpu" else lambda: ([run() is None for _ in range(CALLS)], torch.cuda.synchronize())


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
        "Triton entropy": lambda: hfa.entropy(a[:, :, 1:]),  # of a slice, which keeps no moments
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
        # The interpreter's times mean nothing, so there each runs once.
        options = {"seconds": 0, "rounds": 1, "warm_up": False} if device == "cpu" else {"seconds": 2}
        times = race({name: waited_for(run, device) for name, run in runs.items()}, **options)
        flops = 2 * shape[0] * shape[2] * tokens**2 * (1 if device == "cpu" else CALLS)
        for name, seconds in times.items():
            ratios = (f"{seconds / times[other]:.2f}" for other in ("SDPA", "Triton alone"))
            yield [
                f"{tokens:,}",
                name,
                *ratios,
                "" if name.startswith("Triton") and name != "Triton alone" else f"{flops / seconds / 1e12:.0f}",
            ]


def recorded(tokens: int, device: str, **sizes: int) -> None:
    config = AutoConfig.for_model("llama", vocab_size=1024, max_position_embeddings=tokens, use_cache=False, **sizes)
    with torch.device(device):
        model = AutoModel.from_config(config, attn_implementation="flash_scores", dtype=torch.bfloat16)
    with hfa.record(model, hfa.entropy) as results:
        model(torch.randint(1024, (1, tokens), device=device))
    peak = f", {torch.cuda.max_memory_allocated() / GIB:.1f} GiB at peak" if device == "cuda" else ""
    print(f"\n`record` on {len(results)} layers at {tokens:,} tokens: mean entropy {results[-1][0].mean():.2f}{peak}.")


def kernels(small: bool = False) -> None:
    header = ("tokens", "kernel", "time / SDPA's", "time / Triton's forward", "TFLOP/s")
    table("kernels", header, rows((2, 1, 16), (128,), "cpu") if small else rows(SHAPE, (4096, 16384), "cuda"))


def other_call(name: str, queries: int, keys: int, dtype: torch.dtype, with_backward: bool = False) -> list[str]:
    q, k, v = inputs = [each.cuda().requires_grad_(with_backward) for each in factors(SHAPE, queries, keys, dtype)]
    group = SHAPE[0] // SHAPE[1]

    def theirs() -> Tensor:
        if dtype != torch.float32 and queries in (1, keys):
            return sdpa(q, k, v)
        repeated = (each.repeat_interleave(group, 1) for each in (k, v))  # or SDPA falls back on N x N memory
        return F.scaled_dot_product_attention(q, *repeated, attn_mask=causal_lower_right(queries, keys))

    def whole(forward: Callable[[], Tensor]) -> Contestant:
        return waited_for(lambda: torch.autograd.grad(forward(), inputs, q) if with_backward else forward(), "cuda")

    ours = functools.partial(hfa.attention, q, k, v, causal=True)
    runs = {"SDPA": theirs, "ours": lambda: ours()[0], "Triton": lambda: ours(backend="triton")[0]}
    with torch.enable_grad():
        times = race({name: whole(run) for name, run in runs.items()}, seconds=1)
    return [name, ours()[1].backend, *(f"{times[name] / times['SDPA']:.2f}" for name in ("ours", "Triton"))]


def other_calls() -> None:
    cases = [
        ("forward and backward, 8,192 tokens", 8192, 8192, torch.bfloat16, True),
        ("2,048 tokens after 14,336 in a cache", 2048, 16384, torch.bfloat16),
        ("1 token after 524,287 in a cache", 1, 524288, torch.bfloat16),
        ("float32, 4,096 tokens", 4096, 4096, torch.float32),
    ]
    header = ("call", "forward pass on", "time / SDPA's", "Triton alone / SDPA's")
    table("other calls", header, (other_call(*case) for case in cases))


def decoding_row(model: torch.nn.Module, tokens: int) -> list[str]:
    ids = torch.randint(1024, (1, tokens), device="cuda")

    def generating(implementation: str, with_maps: bool) -> Contestant:
        def run() -> None:
            model.set_attn_implementation(implementation)
            model.generate(ids, max_new_tokens=32, output_attentions=with_maps, return_dict_in_generate=True)
            torch.cuda.synchronize()

        return run

    runs = {"SDPA": generating("sdpa", False)} | {str(maps): generating("flash_scores", maps) for maps in (False, True)}
    ratios = times_over("SDPA", runs, seconds=1)
    return [f"{tokens:,}", f"{ratios['False']:.2f}", f"{ratios['True']:.2f}"]


def decoding() -> None:
    config = AutoConfig.for_model("llama", vocab_size=1024, max_position_embeddings=1 << 17, eos_token_id=None, **SIZES)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    header = ("prompt", "32 new tokens: time / SDPA's", "with every layer's maps")
    table("generate", header, (decoding_row(model, tokens) for tokens in (128, 8192)))


def long_record(small: bool = False) -> None:
    if small:
        recorded(128, "cpu", hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    else:
        recorded(131072, "cuda", **SIZES)


SECTIONS = {"kernels": kernels, "other-calls": other_calls, "generate": decoding, "record": long_record}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("section", choices=[*SECTIONS, "small"], help="small is for Triton's interpreter")
    section = parser.parse_args().section
    with torch.no_grad():
        if section == "small":
            kernels(small=True)
            long_record(small=True)
        else:
            SECTIONS[section]()


if __name__ == "__main__":
    main()
