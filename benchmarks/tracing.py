"""How often `trace` finds the planted sentence, what it costs, and what EntropySampler costs."""

import collections
import concurrent.futures
import copy
import multiprocessing
import re
from collections.abc import Iterator

import torch
from transformers import AutoTokenizer, DynamicCache

import hf_attn_scores as hfa
from hf_attn_scores.analysis import prompts, tracing
from hf_attn_scores.analysis.sentences import sentence_spans

from .model import NAME, load, own_peak, text
from .planted_facts import Case, cases
from .timing import Contestant, race, table, times_over

CASES, NEW_TOKENS = 40, 32
SEED = 2  # the method was tuned on seeds 0 and 1


def most_overlap(context: str, words: str) -> str:
    wanted = set(re.findall(r"\w+", words.lower()))
    sentences = (context[start:end] for start, end in sentence_spans(context))
    return max(sentences, key=lambda sentence: len(wanted & set(re.findall(r"\w+", sentence.lower()))))


def top_sentences(case: Case) -> tuple[str, dict[str, str]]:
    """The answer, and each method's best sentence."""
    model, tokenizer = load("flash_scores"), AutoTokenizer.from_pretrained(NAME)
    prompt, spans = prompts.build_prompt(tokenizer, case.context, case.question), sentence_spans(case.context)
    with hfa.record(model, lambda a: a[0, :, -1].mean(0)) as every_head:
        result = hfa.trace(model, tokenizer, case.context, case.question, max_new_tokens=NEW_TOKENS)
    rows = [row[: len(prompt.ids)] for layer in every_head.values() for row in layer if len(row) >= len(prompt.ids)]
    by_sentence = tracing.sum_by_sentence(torch.stack(rows).mean(0)[None], prompt.offsets, spans)
    return result.answer, {
        "trace": result.sources[0].text if result.sources else "",
        "all heads": case.context[slice(*spans[by_sentence.argmax()])],
        "word overlap": most_overlap(case.context, f"{case.question} {result.answer}"),
    }


def accuracy() -> None:
    counts: collections.Counter[tuple[bool, str]] = collections.Counter()
    for case in cases(AutoTokenizer.from_pretrained(NAME), CASES, SEED):
        answer, found = top_sentences(case)
        is_right = case.value.lower() in answer.lower()
        counts.update((case.has_distractor, name) for name in ["cases", *["answered correctly"] * is_right])
        counts.update((case.has_distractor, name) for name, best in found.items() if is_right and case.fact in best)
    columns = ("cases", "answered correctly", "trace", "all heads", "word overlap")
    rows = ([label, *(str(counts[kind, name]) for name in columns)] for kind, label in enumerate(("no", "yes")))
    table("accuracy", ("distractor", *columns), rows)


def answering(implementation: str) -> Contestant:
    model, tokenizer = load(implementation), AutoTokenizer.from_pretrained(NAME)
    (case,) = cases(tokenizer, 1, lengths=(8000, 8000))
    ids = torch.tensor([prompts.build_prompt(tokenizer, case.context, case.question).ids])
    if implementation == "sdpa":
        return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
    return lambda: hfa.trace(model, tokenizer, case.context, case.question, max_new_tokens=NEW_TOKENS)


def _peak_of_answering(implementation: str) -> int:
    answering(implementation)()
    return own_peak()


def sampling_step(with_sampler: bool, tokens: int) -> Contestant:
    model, prompt = copy.deepcopy(load("flash_scores")), text(tokens)  # a sampler watches its model while it lives
    sampler = hfa.EntropySampler(model) if with_sampler else None
    cache = DynamicCache(config=model.config)

    def step(ids: torch.Tensor = prompt[:, -1:]) -> None:
        scores = model(ids, None, None, cache, use_cache=True, logits_to_keep=1).logits[:, -1]
        torch.multinomial((sampler(ids, scores) if sampler else scores).softmax(-1), 1)

    step(prompt)
    return step


def cost_rows() -> Iterator[list[str]]:
    names = ("sdpa", "flash_scores")
    times, peaks = race({name: answering(name) for name in names}, rounds=2, warm_up=False), []
    yield ["`trace` on 8,000 tokens: time / that of SDPA's generate", f"{times['flash_scores'] / times['sdpa']:.2f}"]
    for name in names:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks.append(pool.submit(_peak_of_answering, name).result())
    yield ["Its peak memory - that of SDPA's generate", f"{(peaks[1] - peaks[0]) / 2**20:+.0f} MiB"]


def tracing_cost() -> None:
    table("tracing_cost", ("case", "result"), cost_rows())


def sampling() -> None:
    def row(tokens: int) -> list[str]:
        steps = {"sampler": sampling_step(True, tokens), "plain": sampling_step(False, tokens)}
        return [f"{tokens:,}", f"{times_over('plain', steps, 15)['sampler']:.2f}"]

    table("sampling", ("tokens so far", "time of a token / without it"), map(row, (64, 2048)))
