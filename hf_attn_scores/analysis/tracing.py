"""hf_attn_scores.trace: which sentences of a document an answer came from."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..hf.layers import AttentionLayers, evaluating
from ..terminal import printable
from ..viewer.page import Page, text_pieces
from . import copying, prompts
from .overview import LayerSummary, summarising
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
        model: A causal language model that was loaded with ``attn_implementation="flash_scores"``.
        tokenizer: Its tokenizer. The chat template is applied, if there is one.
        context: The document. Offsets in the result refer to this string.
        question: What to ask.
        answer: Trace this answer instead of generating one.
        heads: The ``(layer, head)`` pairs to read. By default the 8 that copy most, found by one short pass.
        max_new_tokens: The longest reply, thinking included.
        overview: Also summarise every head for the page. That costs half as much again as the prompt's attention.
        progress: Show a progress bar.
    """
    for name, text in (("context", context), ("question", question), ("answer", "none" if answer is None else answer)):
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"`{name}` must be a string with some text in it, not {text!r:.60}.")
    layers = decoder_layers(model)
    prompt = prompts.build_prompt(tokenizer, context, question)
    given = [] if answer is None else prompts.encode(tokenizer, answer)[0]
    bridge = [] if answer is None else prompts.encode(tokenizer, prompt.before_answer, is_only_text=False)[0]
    room = room_after(model, len(prompt.ids) + len(bridge) + len(given))
    with torch.no_grad(), evaluating(model), contextlib.ExitStack() as stack:
        chosen = (
            copying.copying_heads(model, layers, len(tokenizer))
            if heads is None
            else copying.checked_heads(heads, layers)
        )
        kept = stack.enter_context(copying.keeping(layers, chosen, slice(-max(1, len(given)), None)))
        summaries: dict[int, LayerSummary] = stack.enter_context(summarising(layers)) if overview else {}
        stack.enter_context(progress_bar(layers, len(prompt.ids), progress))
        ids = torch.tensor([prompt.ids + bridge + given[:-1]], device=model.device)
        reply = given or _generate(model, tokenizer, ids, min(max_new_tokens, room))
        if given:
            model.base_model(input_ids=ids, use_cache=False, output_attentions=False)

    marked = prompts.pieces_of(tokenizer, reply, skip_special_tokens=False)
    first = 0 if given else prompts.final_answer_begins(marked, prompt.is_thinking)
    if first == len(reply):
        raise RuntimeError(f"The model was still thinking after {len(reply)} tokens. Raise `max_new_tokens`.")
    pieces = prompts.pieces_of(tokenizer, reply[first:], skip_special_tokens=not given)
    shown = [number for number, piece in enumerate(pieces) if piece]
    rows = copying.mean_rows(kept, ids.shape[1])[first:][shown, : len(prompt.ids)]
    spans = sentence_spans(context)
    by_sentence = sum_by_sentence(rows, prompt.offsets, spans)
    tokens = [AnswerToken(pieces[number], _ranked(row, spans, context)) for number, row in zip(shown, by_sentence)]
    sources = _ranked(_importance([each.text for each in tokens]) @ by_sentence, spans, context)
    texts, owners = text_pieces(context, prompt.offsets)
    weights = rows.new_zeros(len(rows), len(texts) + 1).index_add_(1, owners, rows)[:, :-1]
    page = Page(question, _name_of(model), texts, [each.text for each in tokens], weights, chosen, sources, summaries)
    return Trace(
        question,
        "".join(pieces).strip(),
        sources,
        tokens,
        prompts.without_markup("".join(marked[:first])),
        chosen,
        page,
    )


def _name_of(model: Any) -> str:
    return model.name_or_path or type(model).__name__


def decoder_layers(model: Any) -> AttentionLayers:
    layers = AttentionLayers(model)
    layers.running_flash_scores(list(layers.numbered.values()))
    if model.config.is_encoder_decoder or not model.can_generate() or layers.head_shards > 1:
        raise TypeError(
            "`model` must be a causal language model (AutoModelForCausalLM) with all its heads in one process."
        )
    return layers


def room_after(model: Any, tokens: int) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 2**31
    if tokens >= limit:
        raise ValueError(
            f"The text comes to {tokens:,} tokens, and this model reads {limit:,}. Shorten it, or use another model."
        )
    return limit - tokens


@contextlib.contextmanager
def progress_bar(layers: AttentionLayers, tokens: int, shown: bool) -> Iterator[None]:
    """Counts layers while the prompt is read, which is where the time goes."""
    modules = [layers.modules[path] for path in layers.numbered.values()] if shown else []
    bar = tqdm(total=len(modules), desc=f"Reading {tokens:,} tokens", unit="layer", disable=not shown, leave=False)

    def advance(*_: Any) -> None:
        bar.update(int(bar.n < len(modules)))

    with bar, contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(advance))
        yield


def _generate(model: Any, tokenizer: Any, ids: Tensor, most: int) -> list[int]:
    one_row_a_step = {"do_sample": False, "num_beams": 1, "use_cache": True, "output_attentions": False}
    options = {"pad_token_id": tokenizer.pad_token_id or 0, "return_dict_in_generate": True, **one_row_a_step}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, **options)
    return output.sequences[0, ids.shape[1] :].tolist()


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
