"""Models that do not call Transformers' AttentionInterface, and patches."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel, BloomConfig

import hf_attn_scores as hfa
from tests.support.memory import GIB, MIB, in_a_fresh_process, working_memory
from tests.support.networks import GPT, CausalAttention, tokens

from .model import load, text
from .timing import Contestant, table, times_over


class _WithStoredMask(CausalAttention):
    """Attention as nanoGPT writes it out, with a mask in a buffer."""

    def __init__(self, length: int) -> None:
        super().__init__(768, 12, False, 0.0)
        self.seen = nn.Buffer(torch.ones(length, length).tril().view(1, 1, length, length))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q @ k.mT * (1 / math.sqrt(64))).masked_fill(
            self.seen[:, :, : x.shape[1], : x.shape[1]] == 0, -math.inf
        )
        return self.out((F.softmax(scores, -1) @ v).transpose(1, 2).flatten(2))


def _running(model: nn.Module, *inputs: Tensor, within: Callable[[], Any] = contextlib.nullcontext) -> Contestant:
    def run() -> object:
        with within():
            return model(*inputs)

    return run


def _enabled(model: nn.Module) -> nn.Module:
    hfa.enable(model)
    return model.eval()


@torch.no_grad()
def memory_of_all_maps(kind: str, length: int = 32768) -> int:
    """How far a process grows beyond a small model's weights, in a pass that keeps every map."""
    ids = tokens(length, batch=1)
    if kind == "Bloom":
        config = BloomConfig(vocab_size=64, hidden_size=128, n_layer=2, n_head=4)
        bloom = AutoModel.from_config(config, attn_implementation="flash_scores").eval()
        return working_memory(lambda: bloom(ids, output_attentions=True))
    model = GPT(width=128).eval()
    return working_memory(_running(model, ids, within=lambda: hfa.record(model)))


@torch.no_grad()
def enabled() -> None:
    rows, x = [], torch.randn(1, 4096, 768)
    layers = {
        "made on the spot": lambda: CausalAttention(768, 12, False, 0.0),
        "in a buffer": lambda: _WithStoredMask(4096),
    }
    for mask, make in layers.items():
        ways = {"ours": _enabled(make()), "SDPA": CausalAttention(768, 12, True, 0.0), "itself": make()}
        times = times_over("ours", {name: _running(layer, x) for name, layer in ways.items()}, 15)
        against = f"{1 / times['itself']:.2f} of its own time, {1 / times['SDPA']:.2f} of SDPA's"
        rows.append([f"A written-out layer at 4,096 tokens, its mask {mask}", against])
    for length in (64, 2048):
        ways = {"ours": _enabled(GPT(True, 768, 12, 4)), "itself": GPT(True, 768, 12, 4).eval()}
        times = times_over("itself", {name: _running(model, tokens(length, 1)) for name, model in ways.items()}, 10)
        rows.append([f"A GPT that calls SDPA, at {length:,} tokens", f"{times['ours']:.2f} of its own time"])
    ways = {"ours": _enabled(GPT(False, 768, 12, 4)), "itself": GPT(False, 768, 12, 4).eval()}
    times = times_over("itself", {name: _running(model, tokens(64, 1)) for name, model in ways.items()}, 10)
    rows.append(["A written-out GPT, at 64 tokens", f"{times['ours']:.2f} of its own time"])
    for kind in ("Bloom", "A written-out GPT"):
        grown = in_a_fresh_process(memory_of_all_maps, kind)
        rows.append([f"{kind}, at 32,768 tokens with all maps", f"{grown / GIB:.2f} GiB beyond its weights"])
    table("enabled", ("case", "takes"), rows)


@torch.no_grad()
def memory_of_a_patch(length: int = 16384) -> int:
    model = GPT(width=256).eval()
    return working_memory(
        _running(model, tokens(length, 1), within=lambda: hfa.patch(model, lambda a: a.sqrt().tanh()))
    )


@torch.no_grad()
def patches() -> None:
    rows = []
    smol, gpt = load("flash_scores").model, _enabled(GPT(False, 768, 12, 4))
    for name, model, ids in (("SmolLM2", smol, text(4096)), ("a written-out GPT", gpt, tokens(4096, 1))):
        with hfa.record(model) as maps:
            model(ids.flip(1))

        def swapping(model: nn.Module = model, maps: Any = maps) -> Any:
            others = (each for (each,) in maps.values())
            return hfa.patch(model, lambda _: next(others))

        ways = {
            "plain": _running(model, ids),
            "Freezing": _running(model, ids, within=lambda model=model: hfa.patch(model, torch.detach)),
            "Swapping": _running(model, ids, within=swapping),
        }
        times = times_over("plain", ways, 40)
        rows += [
            [f"{way} every pattern of {name}, at 4,096 tokens", f"{times[way]:.2f} of the unpatched pass"]
            for way in list(ways)[1:]
        ]
    grown = in_a_fresh_process(memory_of_a_patch)
    table(
        "patches",
        ("case", "takes"),
        [*rows, ["`a.sqrt().tanh()` in a GPT, at 16,384 tokens", f"{grown / MIB:.0f} MiB"]],
    )
