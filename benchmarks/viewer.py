"""The explorer: the size of SmolLM2's page, and a served page of 100,000 tokens in Chromium. And heads' examples."""

import random
import time
from collections.abc import Iterator

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.viewer.tiles import SIDE
from tests.support.memory import in_a_fresh_process, peak
from tests.support.models import VOCABULARY, small
from tests.support.texts import manual
from tests.viewer.browser import chromium, serving, settled

from .model import NAME, load, text
from .timing import race, table

LONG, PANS = 100_000, 2000


def _offline_rows() -> Iterator[list[str]]:
    for length in (30, 8192):
        ids = text(length)
        attentions = load("flash_scores")(ids, output_attentions=True, logits_to_keep=1).attentions
        page = hfa.show(attentions, AutoTokenizer.from_pretrained(NAME).convert_ids_to_tokens(ids[0])).to_html()
        exact = page.count('"kind":"cells"') + page.count('"kind":"factors"')
        yield [f"SmolLM2-135M's page at {length:,} tokens", f"{len(page) / 1e6:.1f} MB, exact heads: {exact}"]


@torch.no_grad()
def _served_rows() -> Iterator[list[str]]:
    model, ids = small(hidden_size=256, head_dim=64), torch.randint(VOCABULARY, (1, LONG))
    start = time.perf_counter()
    attentions = model(ids, output_attentions=True, logits_to_keep=1, use_cache=False).attentions
    a_layer = (time.perf_counter() - start) / len(attentions)
    explorer = hfa.show(attentions, [f"t{each}" for each in ids[0].tolist()])
    with chromium() as browser, serving(explorer) as server:
        page, start = browser.new_page(), time.perf_counter()
        page.goto(server.url)
        page.wait_for_selector("#progress:not([hidden])[value^='0.']")
        first = time.perf_counter() - start
        settled(page)
        sharp = time.perf_counter() - start
    for name, seconds in (("first picture, with a progress mark", first), ("exact picture", sharp)):
        yield [f"Served, {LONG:,} tokens: time to the {name} / a layer's forward pass", f"{seconds / a_layer:.2f}"]

    def pan(step: int = 1) -> None:
        row = random.randrange(LONG // 2, LONG - SIDE * step)
        corner = {"layer": random.randrange(2), "head": random.randrange(4), "row": row, "key": random.randrange(row)}
        bins = {"rows": SIDE, "keys": SIDE, "row_step": step, "key_step": step, "first": 0, "last": min(step, 4)}
        explorer._answer({"item": 0, **corner, **bins})

    ratio = race({"tiles": lambda: [pan() for _ in range(100)]})["tiles"] / 100 / a_layer
    yield [f"A tile of {SIDE} x {SIDE} exact cells / a layer's forward pass", f"1 / {round(1 / ratio, -2):,.0f}"]
    memory = [psutil.Process().memory_info().rss]
    for _ in range(3):
        for _ in range(PANS):
            pan(2 ** random.randrange(9))
        memory.append(psutil.Process().memory_info().rss)
    grown = ", ".join(f"{(each - memory[0]) / 2**20:+.0f}" for each in memory[1:])
    yield [f"The server's memory after {PANS:,}, {2 * PANS:,} and {3 * PANS:,} tiles at any zoom", f"{grown} MiB"]


def _peak_of_profiling(texts: int) -> int:
    name, words = "openai-community/gpt2", manual().split()
    model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="flash_scores")
    rows = (" ".join(words[20 * number : 20 * number + 40]) for number in range(texts))
    hfa.profile_heads(model, AutoTokenizer.from_pretrained(name), rows, max_length=48, examples=5, progress=False)
    return peak()


def head_examples() -> None:
    rows = ([f"{n:,}", f"{in_a_fresh_process(_peak_of_profiling, n) / 2**20:,.0f} MiB"] for n in (200, 2000))
    table("head_examples", ("texts", "the process's peak"), rows)


def explorer() -> None:
    table("explorer", ("case", "result"), (row for rows in (_offline_rows, _served_rows) for row in rows()))
