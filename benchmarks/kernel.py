"""The kernel alone, against SDPA."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import hf_attn_scores as hfa

from . import onnx_rival
from .timing import bandwidth, race, shares_of_peak, table

SHAPES = {"SmolLM2": (9, 3, 64), "Llama": (8, 2, 128)}  # heads, KV heads, head size: a quarter of Llama-3.1-8B's


def factors(shape: tuple[int, int, int], queries: int, keys: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    heads, kv_heads, size = shape
    return [torch.randn(1, *each, size).to(dtype) for each in ((heads, queries), (kv_heads, keys), (kv_heads, keys))]


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return hfa.attention(q, k, v, causal=True)[0]


def half_precision_row(name: str, dtype: torch.dtype) -> list[str]:
    half, single = (factors(SHAPES[name], 4096, 4096, each) for each in (dtype, torch.float32))
    times = race({"ours": lambda: ours(*half), "sdpa": lambda: sdpa(*half), "fp32": lambda: ours(*single)}, seconds=6)
    return [
        name,
        str(dtype).removeprefix("torch."),
        *(f"{times[each] / times['ours']:.2f}" for each in ("sdpa", "fp32")),
    ]


def half_precision() -> None:
    rows = (half_precision_row(name, dtype) for name in SHAPES for dtype in (torch.bfloat16, torch.float16))
    table("half_precision", ("heads of", "dtype", "speed / SDPA's", "speed / ours in fp32"), rows)


def backward_row(name: str, tokens: int) -> list[str]:
    inputs = [tensor.requires_grad_() for tensor in factors(SHAPES[name], tokens, tokens)]
    heads, _, size = SHAPES[name]
    flops = 7 * heads * tokens * (tokens + 1) * size  # seven products, each over half the square
    contestants = {
        "ours": lambda: torch.autograd.grad(ours(*inputs), inputs, inputs[0]),
        "sdpa": lambda: torch.autograd.grad(sdpa(*inputs), inputs, inputs[0]),
    }
    our_share, their_share = shares_of_peak(contestants, flops, seconds=10).values()
    return [name, f"{tokens:,}", "float32", f"{our_share / their_share:.2f}", f"{our_share:.0%}", f"{their_share:.0%}"]


def backward() -> None:
    header = ("heads of", "tokens", "dtype", "speed / SDPA's", "share of FMA peak", "SDPA's share")
    table("backward", header, (backward_row(name, 4096) for name in SHAPES))


def decoding_row(keys: int, dtype: torch.dtype) -> list[str]:
    q, k, v = factors((32, 8, 128), 1, keys, dtype)
    words = [tensor.view(torch.float32) for tensor in (k, v)]
    times = race(
        {"ours": lambda: ours(q, k, v), "sdpa": lambda: sdpa(q, k, v), "read": lambda: [w.sum() for w in words]}
    )
    ratios = times["sdpa"] / times["ours"], times["ours"] / times["read"]
    share = (k.nbytes + v.nbytes) / times["ours"] / bandwidth()
    return [f"{keys:,}", str(dtype).removeprefix("torch."), *(f"{ratio:.2f}" for ratio in ratios), f"{share:.0%}"]


def decoding() -> None:
    rows = (decoding_row(keys, dtype) for dtype in (torch.float32, torch.bfloat16) for keys in (8192, 32768))
    header = ("keys", "dtype", "speed / SDPA's", "time / reading K and V once", "share of bandwidth")
    table("decoding", header, rows)


def one_step() -> None:
    def row(name: str) -> list[str]:
        q, k, v = factors(SHAPES[name], 1, 4096)
        ways = {"ours": lambda: ours(q, k, v), "sdpa": lambda: sdpa(q, k, v), "onnx": onnx_rival.decoding_step(q, k, v)}
        torch.testing.assert_close(ways["onnx"]().flatten(), ways["ours"]().flatten())
        # Each runs many times in its turn, since torch's threads spin for a while after a call.
        times = race({name: lambda run=run: [run() for _ in range(100)] for name, run in ways.items()})
        return [name, *(f"{times[rival] / times['ours']:.2f}" for rival in ("sdpa", "onnx"))]

    table("one_step", ("heads of", "speed / SDPA's", "speed / onnxruntime's"), map(row, SHAPES))


def eager(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor | None) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    logits = q @ k.mT * q.shape[3] ** -0.5
    logits = logits if mask is None else logits + mask
    if sinks is None:
        return logits.softmax(-1) @ v
    return torch.cat([logits, sinks.view(1, -1, 1, 1).expand(1, -1, q.shape[2], 1)], -1).softmax(-1)[..., :-1] @ v


def skipping_rows() -> Iterator[list[str]]:
    short, long, sinks = factors((2, 1, 64), 8192, 8192), factors((2, 1, 64), 32768, 32768), torch.randn(2)
    distance = torch.arange(8192)[:, None] - torch.arange(8192)
    mask = torch.where((distance >= 0) & (distance < 128), 0, -torch.inf)
    times = race(
        {
            "8k": lambda: hfa.attention(*short, causal=True, window=128, sinks=sinks),
            "32k": lambda: hfa.attention(*long, causal=True, window=128, sinks=sinks),
            "eager": lambda: eager(*short, mask, sinks),
        }
    )
    yield ["Window of 128 with sinks at 8,192 tokens: speed / eager's", f"{times['eager'] / times['8k']:.0f}"]
    yield ["The same at 32,768 tokens: time / that at 8,192", f"{times['32k'] / times['8k']:.2f}"]

    pair = [tensor.expand(2, -1, -1, -1) for tensor in factors(SHAPES["SmolLM2"], 4096, 4096)]
    padding = torch.arange(4096) >= torch.tensor([2048, 0]).view(2, 1, 1, 1)
    times = race({"full": lambda: ours(*pair), "padded": lambda: hfa.attention(*pair, causal=True, mask=padding)})
    yield ["A batch of two, one half padding: time / a full batch's", f"{times['padded'] / times['full']:.2f}"]

    head, threads = factors((1, 1, 64), 8192, 8192), torch.get_num_threads()

    def on_threads(count: int) -> None:
        torch.set_num_threads(count)
        ours(*head)

    times = race({"one": lambda: on_threads(1), "all": lambda: on_threads(threads)})
    yield [f"A single head: speed on {threads} threads / on one", f"{times['one'] / times['all']:.2f}"]


def skipping() -> None:
    table("skipping", ("case", "ratio"), skipping_rows())
