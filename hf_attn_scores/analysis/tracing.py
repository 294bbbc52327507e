"""hf_attn_scores.trace: which sentences of a document an answer came from."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engines.interface import is_instance
from ..llama_cpp.engine import LlamaEngine
from ..terminal import printable
from ..viewer.page import Page, text_pieces
from ..vllm.offline import VllmEngine
from . import copying, prompts
from .engine_reading import EngineReader
from .reading import ModelReader, Task, room_after
from .sentences import Span, sentence_spans

CLEAR_SHARE = 0.05  # where the fact is absent, the best sentence mostly gets less
_MOST_SOURCES = 5


class Source(NamedTuple):
    text: str  # context[start:end]
    start: int
    end: int
    score: float  # its share of the copying heads' attention


class AnswerToken(NamedTuple):
    text: str
    sources: list[Source]


@dataclasses.dataclass(frozen=True, repr=False)
class Trace:
    """An answer and where it came from. `sources` is best first, and empty if there is no clear source."""

    question: str
    answer: str
    sources: list[Source]
    tokens: list[AnswerToken]
    thinking: str  # what a reasoning model wrote before its answer, which is not traced
    heads: list[tuple[int, int]]
    _page: Page

    def to_html(self) -> str:
        """One self-contained page: select answer tokens, and the context lights up."""
        return self._page.html()

    def _repr_html_(self) -> str:
        return self._page.in_a_frame()

    def __repr__(self) -> str:
        lines = [
            f"  {each.score:4.0%}  [{each.start}:{each.end}]  {' '.join(each.text.split())}" for each in self.sources
        ]
        return printable("\n".join([self.answer, "", *(lines or ["  no clear source"])]))


def trace(
    model: Any,
    tokenizer: Any,
    context: str,
    question: str,
    *,
    answer: str | None = None,
    heads: Sequence[tuple[int, int]] | None = None,
    max_new_tokens: int = 128,
    overview: bool = False,
    progress: bool = False,
) -> Trace:
    """Answer `question` about `context`, greedily, and find the sentences that the answer was read from.

    Args:
        model: A causal language model that was loaded with ``attn_implementation="flash_scores"``, a ``vllm.LLM`` with
            our worker extension, or a ``llama_cpp.Llama``.
        tokenizer: Its tokenizer, or None for an engine's own. The chat template is applied, if there is one.
        context: The document. Offsets in the result refer to this string.
        question: What to ask.
        answer: Trace this answer instead of generating one.
        heads: The ``(layer, head)`` pairs to read. By default the 8 that copy most, found by one short pass.
        max_new_tokens: The longest reply, thinking included.
        overview: Also summarise every head for the page. That costs half as much again as the prompt's attention.
        progress: Show a progress bar, for a Transformers model.
    """
    for name, text in (("context", context), ("question", question), ("answer", "none" if answer is None else answer)):
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"`{name}` must be a string with some text in it, not {text!r:.60}.")
    reader = _reader_for(model)
    tokenizer = reader.own_tokenizer() if tokenizer is None else tokenizer
    prompt = prompts.build_prompt(tokenizer, context, question)
    given = [] if answer is None else prompts.encode(tokenizer, answer)[0]
    bridge = [] if answer is None else prompts.encode(tokenizer, prompt.before_answer, is_only_text=False)[0]
    room = room_after(reader.context_length, len(prompt.ids) + len(bridge) + len(given))
    named = None if heads is None else copying.checked_heads(heads)
    task = Task(prompt.ids + bridge + given[:-1], given, min(max_new_tokens, room), named, overview, progress)
    reply, chosen, all_rows, summaries = reader.read(task, tokenizer)

    marked = prompts.pieces_of(tokenizer, reply, skip_special_tokens=False)
    first = 0 if given else prompts.final_answer_begins(marked, prompt.is_thinking)
    if first == len(reply):
        raise RuntimeError(f"The model was still thinking after {len(reply)} tokens. Raise `max_new_tokens`.")
    pieces = prompts.pieces_of(tokenizer, reply[first:], skip_special_tokens=not given)
    shown = [number for number, piece in enumerate(pieces) if piece]
    rows = all_rows[first:][shown, : len(prompt.ids)]
    spans = sentence_spans(context)
    by_sentence = sum_by_sentence(rows, prompt.offsets, spans)
    tokens = [AnswerToken(pieces[number], _ranked(row, spans, context)) for number, row in zip(shown, by_sentence)]
    sources = _ranked(_importance([each.text for each in tokens]) @ by_sentence, spans, context)
    texts, owners = text_pieces(context, prompt.offsets)
    weights = rows.new_zeros(len(rows), len(texts) + 1).index_add_(1, owners, rows)[:, :-1]
    page = Page(question, reader.name, texts, [each.text for each in tokens], weights, chosen, sources, summaries)
    return Trace(
        question,
        "".join(pieces).strip(),
        sources,
        tokens,
        prompts.without_markup("".join(marked[:first])),
        chosen,
        page,
    )


def _reader_for(model: Any) -> ModelReader | EngineReader:
    if is_instance(model, "vllm", "LLM"):
        return EngineReader(VllmEngine(model))
    return EngineReader(LlamaEngine(model)) if is_instance(model, "llama_cpp", "Llama") else ModelReader(model)


def sum_by_sentence(rows: Tensor, offsets: list[Span], spans: list[Span]) -> Tensor:
    """[rows, sentences]. A token belongs to the sentence that holds its last visible character."""
    owner_of = {position: number for number, span in enumerate(spans) for position in range(*span)}

    def owner(start: int, end: int) -> int:
        return next((owner_of[each] for each in reversed(range(start, end)) if each in owner_of), len(spans))

    owners = torch.tensor([owner(*offset) for offset in offsets])
    return rows.new_zeros(len(rows), len(spans) + 1).index_add_(1, owners, rows)[:, :-1]


def _importance(pieces: list[str]) -> Tensor:
    """Weights that sum to 1. Models answer first and ramble after, so each sentence counts half as much as the last."""
    starts = [start for start, _ in sentence_spans("".join(pieces))[1:]]
    weights = torch.tensor([0.5 ** bisect.bisect_left(starts, end) for end in itertools.accumulate(map(len, pieces))])
    return weights / weights.sum()


def _ranked(shares: Tensor, spans: list[Span], context: str) -> list[Source]:
    values, order = (each.tolist() for each in shares.topk(min(_MOST_SOURCES, len(spans))))
    if values[0] < CLEAR_SHARE:
        return []
    notable = ((*spans[number], share) for share, number in zip(values, order) if share >= values[0] / 10)
    return [Source(context[start:end], start, end, share) for start, end, share in notable]
