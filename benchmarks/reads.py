"""What people write to read a map, against the same code on eager's tensor."""

import functools
import warnings
from collections.abc import Callable

import torch
from matplotlib import pyplot as plt
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig
from transformers.masking_utils import causal_mask_function
from transformers.models.llama.modeling_llama import eager_attention_forward

import hf_attn_scores as hfa
from hf_attn_scores.backends import cpu
from hf_attn_scores.hf.forward import flash_scores_attention
from hf_attn_scores.hf.masks.builder import build_mask
from hf_attn_scores.spec import Logits, Mask
from tests.support.expressions import SMALL_RESULTS, SQUARE_RESULTS, WHOLE_MAP_READS, evaluate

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
    rows = [[f"`{expression}`", *(f"{ratio:.2f}" for ratio in row)] for expression, row in worst_first]
    header = ("time / eager's, worst first", "2,048 tokens", "4,096 tokens")
    table("expressions, all of them", header, rows)
    table("expressions", header, rows[:3])


def _cost_of_keeping_totals(q: Tensor, k: Tensor, v: Tensor) -> float:
    logits = Logits(q, k, q.shape[3] ** -0.5, mask=Mask.banded(q.shape[2], k.shape[2], True, None, q.device))
    backend = cpu.CpuBackend()
    out, normalizer, moments, _ = backend.forward(logits, v, None, None, False)
    calls = {"with": moments, "without": None}
    ways = {
        name: functools.partial(
            cpu.forward_call(logits, v, None, None, out, normalizer, each).run, backend.library, "hfa_forward"
        )
        for name, each in calls.items()
    }
    return times_over("without", ways, 15)["with"]


def row_totals() -> None:
    reads = ("a.max()", "a.amax(-1)", "a.sum(-1)", "(a / a.sum(-1, keepdim=True)).sum(-2)")
    inputs = factors(SHAPES["SmolLM2"], 3000, 3000)
    plain = hfa.attention(*inputs, causal=True)[1].dense()

    def over_eager(expression: str, rounds: int = 7) -> str:
        unread = [hfa.attention(*inputs, causal=True)[1] for _ in range(rounds)]  # a map may keep what a read found
        ways = {"ours": lambda: evaluate(expression, [unread.pop()]), "eager": lambda: evaluate(expression, [plain])}
        return f"{times_over('eager', ways, 0, rounds, False)['ours']:.3f}"

    rows = [[f"`{each}` / eager's", over_eager(each)] for each in reads]
    rows.append(["the forward kernel / one that keeps no peaks and sums", f"{_cost_of_keeping_totals(*inputs):.3f}"])
    table("row_totals", ("at 3,000 tokens, time of", "ratio"), rows)


def _forward_passes(tokens: int) -> dict[str, Callable[[], Tensor]]:
    """A SmolLM2 layer's attention as Transformers calls it, ours and eager's. Each gives the weights."""
    (heads, kv_heads, size), layer = SHAPES["SmolLM2"], torch.nn.Module().eval()
    layer.num_key_value_groups = heads // kv_heads
    inputs = layer, *factors(SHAPES["SmolLM2"], tokens, tokens)
    compact = build_mask(batch_size=1, q_length=tokens, kv_length=tokens, mask_function=causal_mask_function)
    dense = compact + 0
    return {
        "ours": lambda: flash_scores_attention(*inputs, compact, scaling=size**-0.5, output_attentions=True)[1],
        "eager": lambda: eager_attention_forward(*inputs, dense, scaling=size**-0.5)[1],
    }


def _speed_with_forward(expression: str, tokens: int, rounds: int) -> float:
    layers = 2 if "att" in expression else 1

    def run(forward: Callable[[], Tensor]) -> None:
        evaluate(expression, [forward() for _ in range(layers)], plt=plt)
        plt.close()

    ways = {name: functools.partial(run, forward) for name, forward in _forward_passes(tokens).items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", hfa.PerformanceWarning)
        times = race(ways, 0, rounds, False)
    return times["eager"] / times["ours"]


def forward_and_read() -> None:
    def row(expression: str) -> list[str]:
        if "tolist" in expression:  # it takes many seconds, and at 4,096 tokens 12 GB
            return [f"`{expression}`", f"{_speed_with_forward(expression, 2048, 1):.1f}", ""]
        speeds = _speed_with_forward(expression, 2048, 3), _speed_with_forward(expression, 4096, 1)
        return [f"`{expression}`", *(f"{speed:.1f}" for speed in speeds)]

    rows = sorted(map(row, SMALL_RESULTS + SQUARE_RESULTS), key=lambda each: float(each[1]))
    table("forward_and_read", ("speed / eager's, worst first", "2,048 tokens", "4,096 tokens"), rows)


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
