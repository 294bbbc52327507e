"""What people write to read a map, against the same code on eager's tensor."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig

import hf_attn_scores as hfa
from tests.maps.expressions import WHOLE_MAP_READS, evaluate

from .kernel import SHAPES, factors, ours
from .model import load, text
from .timing import Contestant, race, table, times_over


def _layers(tokens: int) -> list[Tensor]:
    return [hfa.attention(*factors(SHAPES["SmolLM2"], tokens, tokens), causal=True)[1] for _ in range(2)]


def expressions() -> None:
    ratios: dict[str, list[float]] = {expression: [] for expression in WHOLE_MAP_READS}
    for tokens in (2048, 4096):
        lazy = _layers(tokens)
        plain = [each.dense() for each in lazy]
        for expression, row in ratios.items():
            ways = {"ours": lazy, "eager": plain}
            times = race(
                {name: functools.partial(evaluate, expression, att) for name, att in ways.items()}, 1, 2, False
            )
            row.append(times["ours"] / times["eager"])
    worst_first = sorted(ratios.items(), key=lambda each: -max(each[1]))
    rows = ([f"`{expression}`", *(f"{ratio:.2f}" for ratio in row)] for expression, row in worst_first)
    table("expressions", ("time / eager's, worst first", "2,048 tokens", "4,096 tokens"), rows)


def _cell_by_cell(implementation: str) -> Contestant:
    attentions = load(implementation)(text(16), output_attentions=True).attentions
    layers = iter(attentions * 1000)

    def run() -> object:
        a = next(layers)
        return [float(a[0][h][i][j]) for h in range(9) for i in range(16) for j in range(16)]

    return run


def _step_and_every_head(implementation: str, tokens: int) -> Contestant:
    model, prompt = load(implementation), text(tokens)
    cache = DynamicCache(config=model.config)
    model(prompt, None, None, cache, use_cache=True, logits_to_keep=1)

    def run() -> object:
        attentions = model(prompt[:, -1:], None, None, cache, use_cache=True, output_attentions=True).attentions
        return [a[0][h][-1].topk(1) for a in attentions for h in range(9)]

    return run


def _stitched_over_steps(prompt: int, new_tokens: int) -> float:
    heads, kv_heads, size = SHAPES["SmolLM2"]
    sizes = {"hidden_size": heads * size, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    config = LlamaConfig(vocab_size=64, intermediate_size=64, num_hidden_layers=1, **sizes)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="flash_scores")
    options = {"max_new_tokens": new_tokens, "min_new_tokens": new_tokens, "return_dict_in_generate": True}
    output = model.generate(torch.randint(64, (1, prompt)), output_attentions=True, **options)
    (stitched,) = hfa.stitch(output)
    ways = {"stitched": lambda: stitched.sum(-2), "steps": lambda: [step.sum(-2) for (step,) in output.attentions]}
    return times_over("steps", ways, 3)["stitched"]


def small_reads() -> None:
    def over_eager(make: Callable[..., Contestant], *arguments: int) -> float:
        return times_over("eager", {name: make(name, *arguments) for name in ("eager", "flash_scores")}, 6)[
            "flash_scores"
        ]

    loop = "a decoding step after {:,} tokens, then `a[0][h][-1].topk(1)` for all 270 heads / eager's"
    cases = {
        "`float(a[0][h][i][j])` for every cell at 16 tokens / eager's": lambda: over_eager(_cell_by_cell),
        loop.format(16): lambda: over_eager(_step_and_every_head, 16),
        loop.format(512): lambda: over_eager(_step_and_every_head, 512),
        "column sums of a stitched map, 16 + 256 tokens / those of its steps": lambda: _stitched_over_steps(16, 256),
        "the same, 4,096 + 64 tokens": lambda: _stitched_over_steps(4096, 64),
    }
    table("small_reads", ("time of", "ratio"), ([case, f"{measure():.2f}"] for case, measure in cases.items()))


def readout_gradients() -> None:
    plain = factors(SHAPES["SmolLM2"], 8192, 8192)
    q, k, v = (each.clone().requires_grad_() for each in plain)
    a = hfa.attention(q, k, v, causal=True)[1]
    losses = {"hfa.entropy(a).mean()": hfa.entropy(a).mean(), "a.sum(-2).square().mean()": a.sum(-2).square().mean()}
    ways = {
        name: functools.partial(torch.autograd.grad, loss, (q, k), retain_graph=True) for name, loss in losses.items()
    }
    times = race({"forward": lambda: ours(*plain), **ways}, 0, 2, False)
    rows = ([f"`{name}`", f"{times[name] / times['forward']:.2f}"] for name in losses)
    table("readout_gradients", ("the backward pass of", "time / a forward pass"), rows)
