"""`trace` on real questions, from a file in SQuAD's format, against hiding every sentence in turn."""

import collections
import functools
import json
import os
import random
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import Statement, citing
from hf_attn_scores.analysis.tracing.citing import verified
from hf_attn_scores.analysis.tracing.context import summed
from hf_attn_scores.analysis.tracing.ranking import substance_first
from hf_attn_scores.analysis.tracing.words import words_of

from .model import NAME
from .timing import table

MODELS = {"135M": NAME, "360M": "HuggingFaceTB/SmolLM2-360M-Instruct"}
SHORT, LONG, LONG_TOKENS, NEW_TOKENS = 100, 20, 4000, 24
FASTEST = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
_TUNED_ON = 50  # the first so many, in the shuffled order, are left out


class Question(NamedTuple):
    paragraphs: list[str]
    own: int  # the one that it was asked about
    text: str
    answer: str
    answer_start: int

    @property
    def context(self) -> str:
        return "\n\n".join(self.paragraphs)

    def place_of(self, offset: int) -> int:
        """Where a character of its own paragraph is in the context."""
        return sum(len(each) + 2 for each in self.paragraphs[: self.own]) + offset


def questions(first: int, count: int, tokens: int = 0) -> Iterator[Question]:
    """Each comes with another paragraph of its article, or with the whole article and others, to so many `tokens`."""
    if "SQUAD" not in os.environ:
        raise SystemExit("Set SQUAD to a file in SQuAD's format, such as XQuAD's xquad.en.json.")
    articles = [each["paragraphs"] for each in json.loads(Path(os.environ["SQUAD"]).read_bytes())["data"]]
    asked = [(own, each, qa) for own in articles for each in own for qa in each["qas"] if qa["answers"]]
    random.Random(0).shuffle(asked)
    tokenizer, everything = AutoTokenizer.from_pretrained(NAME), [each for own in articles for each in own]
    for article, paragraph, qa in asked[first : first + count]:
        generator = random.Random(qa["id"])
        others = generator.sample(article, len(article)) + generator.sample(everything, len(everything))
        texts = [paragraph["context"]]
        for text in (each["context"] for each in others):
            if len(texts) > 1 and sum(map(len, tokenizer(texts).input_ids)) >= tokens:
                break
            texts += [text] * (text not in texts)
        generator.shuffle(texts)
        answer = qa["answers"][0]
        yield Question(texts, texts.index(paragraph["context"]), qa["question"], answer["text"], answer["answer_start"])


@functools.cache
def load(size: str, dtype: torch.dtype = torch.float32) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(MODELS[size], attn_implementation="flash_scores", dtype=dtype)
    return model, AutoTokenizer.from_pretrained(MODELS[size])


@functools.cache
def heads_of(model: Any, tokenizer: Any) -> list[tuple[int, int]]:
    """Found beforehand, so that every pass of a trace is about its question."""
    return hfa.trace(model, tokenizer, "So that the heads", "are known.", max_new_tokens=1).heads


class Checked(NamedTuple):
    """Holds the leading statement of an answer before and after it was verified, and what that took."""

    answer: str
    plain: Statement
    verified: Statement
    tokens: list[int]
    ablations: Any
    passes: float  # the tokens that were read, over those of the prompt and the answer


def check(model: Any, tokenizer: Any, question: Question) -> Checked:
    """Runs `trace` with `verify`, which is put off until the leading statement is known, and is then done for it."""
    calls, read = [], []
    options = {"max_new_tokens": NEW_TOKENS, "verify": True, "heads": heads_of(model, tokenizer)}
    with mock.patch.object(citing, "verified", lambda *arguments: calls.append(arguments) or arguments[0]):
        result = hfa.trace(model, tokenizer, question.context, question.text, **options)
    leading = [*substance_first(result.statements, result.question), *result.statements][0]
    plain, claim, ablations, _ = arguments = calls[result.statements.index(leading)]
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: read.append(ids[0].numel())):
        statement = verified(*arguments)
    length = len(ablations.context.prompt.ids) + len(result.tokens)
    return Checked(result.answer, plain, statement, list(claim.own), ablations, sum(read) / length)


def compare(model: Any, tokenizer: Any, question: Question) -> tuple[Checked, list[float], dict[str, int | None]]:
    """Returns each sentence's effect on the answer's leading statement, and each method's choice of sentence."""
    with hfa.record(model, lambda a: a[0, :, -1:].float().mean((0, 1))) as every_head:
        checked = check(model, tokenizer, question)
    context = checked.ablations.context
    passages, length = range(len(context)), len(context.prompt.ids)
    starts = [context.source(each, 0).start for each in passages]
    rows = torch.stack([steps[token][:length] for steps in every_head.values() for token in checked.tokens])
    words = words_of(f"{question.text} {checked.plain.text}")

    def choice_of(statement: Statement) -> int | None:
        return starts.index(statement.sources[0].start) if statement.sources else None

    choices = {
        "word overlap": max(passages, key=lambda each: len(words & words_of(context.text_of(each)))),
        "all heads": int(summed(rows.mean(0), context.column_of, len(passages)).argmax()),
        "`trace`": choice_of(checked.plain),
        "`trace` with `verify`": choice_of(checked.verified),
        "labelled": max(each for each in passages if starts[each] <= question.place_of(question.answer_start)),
    }
    return checked, [float(checked.ablations.losses([each])[checked.tokens].sum()) for each in passages], choices


def _rows_for(size: str) -> Iterator[list[str]]:
    model, tokenizer = load(size)
    heads_of(model, tokenizer)
    figures: dict[str, list[tuple[float, ...]]] = collections.defaultdict(list)
    for question in questions(_TUNED_ON, SHORT):
        checked, effects, choices = compare(model, tokenizer, question)
        best, labelled = effects.index(max(effects)), choices.pop("labelled")
        passes = {"word overlap": 0, "`trace` with `verify`": checked.passes, "leave one out": len(effects)}
        for name, choice in {**choices, "leave one out": best}.items():
            share = 0 if choice is None else max(0, effects[choice] / effects[best]) if choice != best else 1
            figures[name].append((choice == best, share, choice == labelled, passes.get(name, 0)))
    for name, each in figures.items():
        *shares, cost = map(statistics.mean, zip(*each))
        yield [
            size,
            name,
            *(f"{share:.1%}" if n == 1 else f"{share:.0%}" for n, share in enumerate(shares)),
            f"{cost:.1f}",
        ]


def real_questions() -> None:
    header = ("picks leave-one-out's sentence", "share of its effect", "picks the labelled sentence", "added passes")
    table("real_questions", ("SmolLM2", "method", *header), (row for size in MODELS for row in _rows_for(size)))


def _long_row(size: str) -> list[str]:
    passes, correct, found = [], 0, 0
    for question in questions(_TUNED_ON + SHORT, LONG, LONG_TOKENS):
        checked = check(*load(size, FASTEST), question)
        passes.append(checked.passes)
        if question.answer.lower() in checked.answer.lower():
            first, end = (question.place_of(each) for each in (0, len(question.paragraphs[question.own])))
            correct, found = (
                correct + 1,
                found + any(first <= each.start < end for each in checked.verified.sources[:1]),
            )
    return [size, str(correct), str(found), f"{statistics.mean(passes):.1f}", f"{max(passes):.1f}"]


def long_questions() -> None:
    header = ("answered correctly", "of those, the right paragraph first", "added passes a statement", "at most")
    table("long_questions", ("SmolLM2", *header), map(_long_row, MODELS))
