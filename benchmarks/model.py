"""SmolLM2-135M in fp32: flash_scores with every layer's attentions, against SDPA with none."""

import concurrent.futures
import functools
import multiprocessing
import re
import statistics
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import hf_attn_scores  # noqa: F401

from .timing import Contestant, race, table

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
GIB = 1 << 30


@functools.cache
def load(implementation: str) -> transformers.PreTrainedModel:
    transformers.logging.disable_progress_bar()
    model = AutoModelForCausalLM.from_pretrained(NAME, attn_implementation=implementation, dtype=torch.float32)
    return model.requires_grad_(False)


def text(tokens: int) -> Tensor:
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return tokenizer("\n".join(topics.values()), truncation=True, max_length=tokens, return_tensors="pt").input_ids


def one_pass(implementation: str, ids: Tensor) -> Contestant:
    return lambda: load(implementation)(ids, logits_to_keep=1, output_attentions=implementation != "sdpa")


def _peak_of_one_pass(implementation: str, tokens: int) -> int:
    one_pass(implementation, text(tokens))()
    return own_peak()


def own_peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def peak_memory(implementation: str, tokens: int) -> float:
    """Of a fresh process, in GiB."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_peak_of_one_pass, implementation, tokens).result() / GIB


def prefill_row(tokens: int) -> list[str]:
    ids, config = text(tokens), load("sdpa").config
    eager_maps = config.num_hidden_layers * config.num_attention_heads * tokens**2 * 4 / GIB
    names = ["sdpa", "flash_scores", *["eager"] * (eager_maps < 5)]
    times = race({name: one_pass(name, ids) for name in names})
    peaks = {name: peak_memory(name, tokens) for name in names}
    cells = [f"{times[name] / times['sdpa']:.2f} | {peaks[name] - peaks['sdpa']:+.2f} GiB" for name in names[1:]]
    return [f"{tokens:,}", *cells, *[f"not run | its maps take {eager_maps:.0f} GiB"] * ("eager" not in names)]


def prefill() -> None:
    header = ("tokens", "time / SDPA's", "peak memory - SDPA's", "eager: time / SDPA's", "eager: peak memory - SDPA's")
    table("SmolLM2-135M, one forward pass with all attentions", header, map(prefill_row, (2048, 8192)))


def decoding_steps(implementation: str, prompt: Tensor) -> Contestant:
    """One more step on each call. Every step's attentions are kept, as `generate` keeps them."""
    model, kept = load(implementation), []
    cache = DynamicCache(config=model.config)

    def step(ids: Tensor = prompt[:, -1:]) -> None:
        options = {"use_cache": True, "logits_to_keep": 1, "output_attentions": implementation != "sdpa"}
        kept.append(model(ids, None, None, cache, **options).attentions)

    step(prompt)
    return step


def short() -> None:
    names = ("sdpa", "flash_scores")
    cases = {
        "A forward pass on 16 tokens": lambda name: one_pass(name, text(16)),
        "A forward pass on 256 tokens": lambda name: one_pass(name, text(256)),
        "A decoding step after 16 tokens": lambda name: decoding_steps(name, text(16)),
        "A decoding step after 4,096 tokens": lambda name: decoding_steps(name, text(4096)),
    }
    races = (
        (case, race({name: make(name) for name in names}, seconds=6, summary=statistics.median))
        for case, make in cases.items()
    )
    rows = ([case, f"{times['flash_scores'] / times['sdpa']:.2f}"] for case, times in races)
    table("SmolLM2-135M, short calls with all attentions", ("case", "time / SDPA's"), rows)
