"""How often `trace` follows an answer back through reasoning, beside the flashtrace package, and finds stand-ins."""

import collections
import contextlib
import io
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

import hf_attn_scores as hfa
from hf_attn_scores.analysis.tracing import Statement, citing, conversations, prompts
from hf_attn_scores.analysis.tracing.context import Context, summed
from hf_attn_scores.hf.engine import DecoderEngine

from .questions import FASTEST, MODELS, load
from .restated_facts import Restated, restated
from .timing import table
from .tracing import most_overlap

CASES, CASES_GIVEN_THRICE = 72, 48


def conclusion_of(size: str, case: Restated, verify: bool) -> Statement:
    """Traces a case. Of its statements only the last is verified, since no other is scored."""
    verified, end = citing.verified, len(case.conclusion if case.is_tagged else case.answer)

    def if_last(statement: Statement, *rest: Any) -> Statement:
        return verified(statement, *rest) if statement.end == end else statement

    with mock.patch.object(citing, "verified", if_last):
        return hfa.trace(
            *load(size, FASTEST), case.context, case.question, answer=case.answer, verify=verify
        ).statements[-1]


def _flashtrace(size: str) -> Callable[[Restated], str]:
    """It gets the same prompt, the spans of the reasoning and of the conclusion, and its default of one hop."""
    from flashtrace import FlashTrace

    eager = AutoModelForCausalLM.from_pretrained(MODELS[size], attn_implementation="eager", dtype=FASTEST)
    tokenizer = load(size, FASTEST)[1]
    tracer = FlashTrace(eager, tokenizer)

    def top_source(case: Restated) -> str:
        (chat,) = conversations.chats_about(case.context, case.question, None, None)
        context = Context(prompts.build_prompt(tokenizer, chat))
        offsets = prompts.encode(tokenizer, case.answer)[1]
        first = next(n for n, (_, end) in enumerate(offsets) if end > len(case.answer) - len(case.conclusion))
        spans = {"output_span": (first, len(offsets) - 1), "reasoning_span": (0, first - 1)}
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            scores = tracer.trace(prompt=context.prompt.text, target=case.answer, **spans).scores
        return context.text_of(int(summed(torch.tensor(scores), context.column_of, len(context)).argmax()))

    return top_source


def _rows_for(size: str) -> Iterator[list[str]]:
    def traced(verify: bool) -> Callable[[Restated], str]:
        return lambda case: next((each.text for each in conclusion_of(size, case, verify).sources), "")

    methods = {
        "word overlap": lambda case: most_overlap(case.context, case.conclusion),
        "flashtrace": _flashtrace(size),
        "`trace`": traced(verify=False),
        "`trace` with `verify`": traced(verify=True),
    }
    cases, seconds = list(restated(CASES)), dict.fromkeys(methods, 0.0)
    right: collections.Counter[tuple[str, int]] = collections.Counter()
    for method in methods.values():
        method(cases[0])
    for case in cases:
        for name, method in methods.items():
            start = time.perf_counter()
            right[name, case.hops] += method(case) in case.facts
            seconds[name] += time.perf_counter() - start
    for name in methods:
        shares = [3 * right[name, hops] / CASES for hops in (1, 2, 3)]
        figures = [f"{share:.0%}" for share in (*shares, sum(shares) / 3)]
        yield [size, name, *figures, f"{seconds[name] / seconds['`trace`']:.1f}"]


def through_reasoning() -> None:
    header = ("SmolLM2", "method", "1 hop", "2 hops", "3 hops", "all", "time / that of `trace`")
    table("through_reasoning", header, (row for size in MODELS for row in _rows_for(size)))


def _stand_ins_row(size: str) -> list[str]:
    found, passes, run = 0, [], DecoderEngine.log_probabilities
    for case in restated(CASES_GIVEN_THRICE, hops=(0, 1, 2), times=3):
        with mock.patch.object(DecoderEngine, "log_probabilities", autospec=True, side_effect=run) as counted:
            found += {each.text for each in conclusion_of(size, case, verify=True).stand_ins} == set(case.facts)
        passes.append(counted.call_count - 1)  # any trace checks first, on 12 tokens, that the model is unchanged
    return [size, f"{found / CASES_GIVEN_THRICE:.0%}", str(max(passes))]


def stand_ins() -> None:
    table("stand_ins", ("SmolLM2", "names all three, and no other", "most passes"), map(_stand_ins_row, MODELS))
