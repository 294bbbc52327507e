"""SmolLM2-135M in fp32: flash_scores with every layer's attentions, against SDPA with none."""

import contextlib
import functools
import time
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, DynamicCache

from hf_attn_scores.hf.growing_cache import growing
from tests.support.memory import in_a_fresh_process, peak

from . import figures
from .timing import README, Contestant, table, times_over

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB, NEW_TOKENS, TIMED_STEPS = 1 << 30, 64, 32
_LABELS = {"sdpa": "SDPA", "flash_scores": "flash_scores", "eager": "eager"}
_weights: dict[tuple[str, torch.dtype], dict[str, Tensor]] = {}


@functools.cache
def load(
    implementation: str, name: str = NAME, kind: Any = AutoModelForCausalLM, dtype: torch.dtype = torch.float32
) -> transformers.PreTrainedModel:
    """Loads a contestant. All share their weights, so that none gains from where in memory its own happen to lie."""
    transformers.logging.disable_progress_bar()
    model = kind.from_pretrained(name, attn_implementation=implementation, dtype=dtype)
    model.load_state_dict(_weights.setdefault((name, dtype), model.state_dict()), assign=True)
    return model.requires_grad_(False)


def text(tokens: int) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return tokenizer("\n".join(topics.values()), truncation=True, max_length=tokens, return_tensors="pt").input_ids


def one_pass(implementation: str, ids: Tensor, **options: Any) -> Contestant:
    return lambda: load(implementation, **options)(ids, logits_to_keep=1, output_attentions=implementation != "sdpa")


def _peak_of_one_pass(implementation: str, tokens: int) -> int:
    one_pass(implementation, text(tokens))()
    return peak()


def peak_memory(implementation: str, tokens: int) -> float:
    """Measures the peak memory of one forward pass in a fresh process, in GiB."""
    return in_a_fresh_process(_peak_of_one_pass, implementation, tokens) / GIB


def prefill() -> None:
    config = load("sdpa").config
    ratios: dict[int, dict[str, float]] = {}
    peaks: dict[int, dict[str, float]] = {}

    def eager_maps(tokens: int) -> float:
        return config.num_hidden_layers * config.num_attention_heads * tokens**2 * 4 / GIB

    def row(tokens: int) -> list[str]:
        names = ["sdpa", "flash_scores", *["eager"] * (eager_maps(tokens) < 5)]
        times = times_over("sdpa", {name: one_pass(name, text(tokens)) for name in names}, 30, 3, tokens < 2048)
        ratio = ratios[tokens] = {_LABELS[name]: times[name] for name in names}
        own = peaks[tokens] = {_LABELS[name]: peak_memory(name, tokens) for name in names}
        cells = [f"{ratio[name]:.2f} | {own[name] - own['SDPA']:+.2f} GiB" for name in names[1:]]
        not_run = f"not run | its maps take {eager_maps(tokens):.0f} GiB"
        return [f"{tokens:,}", *cells, *[not_run] * ("eager" not in names)]

    def headline(tokens: int, name: str) -> str:
        if name not in ratios[tokens]:
            return f"would need {eager_maps(tokens):.0f} GiB"
        ratio, added = ratios[tokens][name], peaks[tokens][name] - peaks[tokens]["SDPA"]
        return f"{ratio:.2f} {'of' if ratio < 1 else 'times'} SDPA's time, {added:+.2f} GiB"

    header = ("tokens", "time / SDPA's", "peak memory - SDPA's", "eager: time / SDPA's", "eager: peak memory - SDPA's")
    table("prefill", header, map(row, (16, 256, 1024, 2048, 8192)))
    rows = ([f"{tokens:,}", headline(tokens, "flash_scores"), headline(tokens, "eager")] for tokens in (2048, 8192))
    table("prefill", ("tokens", "`flash_scores`, all attentions", "eager, all attentions"), rows, README)
    figures.draw("model", [figures.Panel("Time", "time / SDPA's", ratios), figures.Panel("Peak memory", "GiB", peaks)])


def generating(way: str, prompt: Tensor) -> Contestant:
    """A contestant that runs `generate`. "sdpa, then eager" is the usual way to get the new tokens' rows."""

    def run() -> None:
        options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "return_dict_in_generate": True}
        if way == "sdpa, then eager":
            options["past_key_values"] = load("sdpa")(prompt[:, :-1], use_cache=True, logits_to_keep=1).past_key_values
        model = load(way.removeprefix("sdpa, then "))
        model.generate(prompt, attention_mask=torch.ones_like(prompt), output_attentions=way != "sdpa", **options)

    return run


def generation() -> None:
    def row(tokens: int) -> list[str]:
        ways = ("flash_scores", "sdpa, then eager", "sdpa")
        times = times_over("sdpa", {way: generating(way, text(tokens)) for way in ways}, 90, 5, tokens < 4096)
        return [f"{tokens:,}", *(f"{times[way]:.2f}" for way in ways[:2])]

    table(
        "generation", ("prompt", "time / SDPA's", "SDPA prefill, eager decoding: time / SDPA's"), map(row, (16, 4096))
    )


def _times_of_steps(way: str, prompt: Tensor, prefix: DynamicCache) -> np.ndarray:
    """Times each step of `generate` after its first, and its return. The prompt's keys and values are `prefix`'s."""
    model, started = load("flash_scores" if way == "flash_scores" else "sdpa"), []

    def skip_prefix(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        hook.remove()
        cache = next(each for each in inputs.values() if isinstance(each, transformers.Cache))
        if way == "sdpa, growing":
            stack.enter_context(growing(cache))
        for number, layer in enumerate(prefix.layers):
            cache.update(layer.keys, layer.values, number)
        last = {name: inputs[name][:, -1:] for name in ("input_ids", "position_ids")}
        return args, inputs | last | {"attention_mask": torch.ones_like(prompt)}

    def note_start(_: Tensor, scores: Tensor) -> Tensor:
        started.append(time.perf_counter())
        return scores

    with contextlib.ExitStack() as stack:
        hook = model.register_forward_pre_hook(skip_prefix, with_kwargs=True)
        kept = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=TIMED_STEPS + 1,
            max_new_tokens=TIMED_STEPS + 1,
            logits_processor=[note_start],
            cache_implementation="static" if way == "sdpa, static" else None,
            output_attentions=way == "flash_scores",
            return_dict_in_generate=True,
        )
    started.append(time.perf_counter())
    assert kept.sequences.shape[1] == prompt.shape[1] + TIMED_STEPS + 1
    return np.diff(started)


def generation_steps() -> None:
    """A step of `generate`, with all that its cache costs: moving to more room, and giving up the spare at the end."""
    ways = ("sdpa", "flash_scores", "sdpa, growing", "sdpa, static")

    def row(tokens: int, rounds: int) -> list[str]:
        prompt, prefix = text(tokens), DynamicCache()
        load("flash_scores").model(prompt[:, :-1], None, None, prefix, use_cache=True)
        times = [[_times_of_steps(way, prompt, prefix) for way in ways] for _ in range(rounds)]
        sdpa, *others = np.min(times, axis=0).sum(1)  # each step's best, since load comes in bursts
        return [f"{tokens:,}", *(f"{each / sdpa:.2f}" for each in others)]

    header = ("prompt", "a step with every map / SDPA's", "SDPA with the same cache", "SDPA with a static cache")
    table("generation_steps", header, map(row, (16, 4096, 8000), (12, 5, 3)))


def decoding_steps(implementation: str, prompt: Tensor) -> Contestant:
    """A contestant that decodes one more token on each call, and keeps every step's attentions as `generate` does."""
    model, kept = load(implementation), []
    cache = DynamicCache(config=model.config)

    def step(ids: Tensor = prompt[:, -1:]) -> None:
        options = {"use_cache": True, "logits_to_keep": 1, "output_attentions": implementation != "sdpa"}
        kept.append(model(ids, None, None, cache, **options).attentions)

    step(prompt)
    return step


def encoding(implementation: str, tokens: int) -> Contestant:
    model = load(implementation, "google-bert/bert-base-uncased", AutoModel)
    ids = text(tokens) % model.config.vocab_size
    return lambda: model(ids, output_attentions=implementation != "sdpa")


def short() -> None:
    names = ("sdpa", "flash_scores")
    cases = {
        "BERT, a forward pass on 16 tokens": lambda name: encoding(name, 16),
        "BERT, a forward pass on 512 tokens": lambda name: encoding(name, 512),
        "A decoding step after 16 tokens": lambda name: decoding_steps(name, text(16)),
        "A decoding step after 512 tokens": lambda name: decoding_steps(name, text(512)),
        "A decoding step after 4,096 tokens": lambda name: decoding_steps(name, text(4096)),
    }
    races = ((case, times_over("sdpa", {name: make(name) for name in names}, 15)) for case, make in cases.items())
    table("short", ("case", "time / SDPA's"), ([case, f"{times['flash_scores']:.2f}"] for case, times in races))
