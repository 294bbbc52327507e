"""How often `trace` finds a planted sentence or a field's line, what it costs, and what EntropySampler costs."""

import collections
import copy
import functools
import time
from collections.abc import Iterator

import torch
from transformers import AutoTokenizer, DynamicCache

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import conversations, prompts
from hf_attn_scores.analysis.tracing.words import words_of
from hf_attn_scores.documents.passages import sentence_spans
from tests.support.memory import in_a_fresh_process, peak

from .extractions import extractions
from .model import NAME, load, text
from .planted_facts import cases
from .timing import Contestant, race, table, times_over

CASES, NEW_TOKENS, RAMBLING_TOKENS = 36, 32, 96
SEED = 2  # the method was tuned on other facts in another text, and on extractions of seeds 0 and 1
tokenizer = functools.cache(lambda: AutoTokenizer.from_pretrained(NAME))


def most_overlap(context: str, words: str) -> str:
    sentences = (context[start:end] for start, end in sentence_spans(context))
    return max(sentences, key=lambda sentence: len(words_of(words) & words_of(sentence)))


def accuracy() -> None:
    counts: collections.Counter[tuple[bool, str]] = collections.Counter()
    for case in cases(tokenizer(), CASES, SEED, (1000, 4000)):
        result = hfa.trace(load("flash_scores"), tokenizer(), *case[:2], max_new_tokens=RAMBLING_TOKENS)
        is_right = case.value.lower() in result.answer.lower()
        outcomes = {
            "cases": True,
            "answered correctly": is_right,
            "of those, in several statements": is_right and len(result.statements) > 1,
            "trace": is_right and any(case.fact in each.text for each in result.sources[:1]),
            "word overlap": is_right and case.fact in most_overlap(case.context, f"{case.question} {result.answer}"),
        }
        counts.update((case.has_distractor, name) for name, outcome in outcomes.items() if outcome)
    rows = ([label, *(str(counts[kind, name]) for name in outcomes)] for kind, label in enumerate(("no", "yes")))
    table("accuracy", ("distractor", *outcomes), rows)


def fields_found(kind: str, count: int = 20, seed: int = SEED) -> list[bool]:
    found = []
    for case in extractions(kind, count, seed):
        result = hfa.trace(load("flash_scores"), tokenizer(), case.context, case.question, answer=case.answer)
        found += [[s.text for s in own.sources[:1]] == [case.lines[path][1]] for path, own in result.fields.items()]
    return found


def extraction() -> None:
    found = ((kind, fields_found(kind)) for kind in ("forms", "tables", "prose"))
    rows = ([kind, str(len(each)), f"{sum(each) / len(each):.1%}"] for kind, each in found)
    table("extraction", ("from", "fields", "point at their own line"), rows)


def answering(implementation: str, questions: int = 1) -> Contestant:
    model, made = load(implementation), cases(tokenizer(), 2 * questions, lengths=(7900, 7900))[::2]
    context, asked = " ".join([made[0].context, *(each.fact for each in made[1:])]), [each.question for each in made]
    if implementation != "sdpa":
        return lambda: hfa.trace(model, tokenizer(), context, asked, max_new_tokens=NEW_TOKENS)
    (chat,) = conversations.chats_about(context, asked, None, None)
    ids = torch.tensor([prompts.build_prompt(tokenizer(), chat).ids])
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)


def _peak_of_answering(implementation: str) -> int:
    answering(implementation)()
    return peak()


def _cost_of_an_answer(tokens: int) -> tuple[float, int]:
    """The seconds and the bytes that a supplied answer adds to one of a single token."""
    (case,) = cases(tokenizer(), 1, lengths=(2000, 2000))
    costs = []
    for answer in ("So", "So", tokenizer().decode(text(tokens)[0])):
        start = time.perf_counter()
        hfa.trace(load("flash_scores"), tokenizer(), *case[:2], answer=answer)
        costs.append((time.perf_counter() - start, peak()))
    return costs[2][0] - costs[1][0], costs[2][1] - costs[1][1]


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
    ways = {"sdpa": answering("sdpa"), "one": answering("flash_scores"), "five": answering("flash_scores", 5)}
    times = race(ways, 0, rounds=1, warm_up=False)
    yield ["`trace` on 8,000 tokens: time / that of SDPA's generate", f"{times['one'] / times['sdpa']:.2f}"]
    peaks = [in_a_fresh_process(_peak_of_answering, name) for name in ("sdpa", "flash_scores")]
    yield ["Its peak memory - that of SDPA's generate", f"{(peaks[1] - peaks[0]) / 2**20:+.0f} MiB"]
    yield ["Five questions on that document: time / that of one", f"{times['five'] / times['one']:.2f}"]
    costs = [in_a_fresh_process(_cost_of_an_answer, tokens) for tokens in (1000, 2000, 4000)]
    lengths = "a supplied answer of 1,000, 2,000 and 4,000 tokens adds"
    yield [f"The time that {lengths}, over the first", ", ".join(f"{each[0] / costs[0][0]:.1f}" for each in costs)]
    yield [f"The peak memory that {lengths}", ", ".join(f"{each[1] / 2**20:.0f}" for each in costs) + " MiB"]


def tracing_cost() -> None:
    table("tracing_cost", ("case", "result"), cost_rows())


def sampling() -> None:
    def row(tokens: int) -> list[str]:
        steps = {"sampler": sampling_step(True, tokens), "plain": sampling_step(False, tokens)}
        return [f"{tokens:,}", f"{times_over('plain', steps, 15)['sampler']:.2f}"]

    table("sampling", ("tokens so far", "time of a token / without it"), map(row, (64, 2048)))
