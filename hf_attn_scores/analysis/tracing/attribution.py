"""Implements `trace`, which turns the attention behind an answer into sources for each of its statements."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, overload

from ...engines.interface import Engine
from ...engines.selection import Head, head_pairs, numbered_heads
from ...errors import warn
from ...hf.image_engine import ImageEngine
from ..adapters import engine_for, lock_for
from . import prompts, ranking, replies
from .citing import citations_for
from .context import Context
from .conversations import Chat, Document, chat_of, chats_about
from .evidence import evidence_of
from .exhibits import Exhibits
from .image_parts import ImagePart
from .induction_heads import COUNT, induction_heads
from .processors import Processing, is_processor
from .reader import Job, Reading
from .results import Trace
from .verification import Ablations

Documents = Any  # a text or a picture, a list of them, or a dict from a name to each


@overload
def trace(
    model: Any, tokenizer: Any, context: Documents | None = None, question: str | None = None, **options: Any
) -> Trace: ...


@overload
def trace(
    model: Any, tokenizer: Any, context: Documents, question: list[str] | tuple[str, ...], **options: Any
) -> list[Trace]: ...


def trace(  # type: ignore[misc]
    model: Any,
    tokenizer: Any,
    context: Documents | None = None,
    question: str | Sequence[str] | None = None,
    *,
    system: str | None = None,
    messages: Sequence[Mapping[str, Any]] | None = None,
    verify: bool = False,
    answer: str | Sequence[str] | None = None,
    heads: Sequence[tuple[int, int]] | None = None,
    max_new_tokens: int = 128,
    overview: bool = False,
    progress: bool = False,
) -> Trace | list[Trace]:
    """Answer `question` about `context`, greedily, and find where each statement of the answer was read from.

    Threads that trace with one model take turns. Of the generation config, only the start and end tokens count.

    Args:
        model: A causal or an encoder-decoder language model that was loaded with
            ``attn_implementation="flash_scores"``, a ``vllm.LLM`` with our worker extension, or a ``llama_cpp.Llama``.
            Pictures need a vision-language model of the first kind.
        tokenizer: Its tokenizer or its processor, or None for an engine's own. Any chat template is applied.
        context: A document, a list of them, or a dict from a name to each. A document is a string, to which offsets
            refer, or a PIL image. `read_document` and `read_images` make one of a file.
        question: What to ask, or a list of questions, for which the context is read once.
        system: A system message.
        messages: Your own chat, in place of the three above. Every message and picture can be a source, and a last
            message from the assistant is the answer.
        verify: Hide each leading source in turn, and rank them by what the statement loses. That takes at most eight
            forward passes for a statement.
        answer: Trace this answer instead of generating one. It may begin with thinking, in ``<think>`` tags.
            For several questions, a list.
        heads: The ``(layer, head)`` pairs to read. By default the 8 that copy most, found again if the weights change.
        max_new_tokens: The longest reply, thinking included.
        overview: Also keep every other head's rows of the answer, for the page.
        progress: Show a progress bar, for a Transformers model.

    Returns:
        A `Trace`, with the answer, its statements and their sources. For a list of questions, a list of them.

    Raises:
        TypeError: `model` is not a language model, `tokenizer` is missing or gives no character offsets, or
            `messages` or `heads` has the wrong form.
        ValueError: A text is blank or too long for the model, the chat template refuses or rewrites the messages, the
            model does not run flash_scores or cannot see pictures, a picture is damaged or too large, or `heads` names
            a head or a layer that the model lacks. The error for a layer is also a KeyError.
        RuntimeError: The model was still thinking after `max_new_tokens`.

    Example:
        >>> context = "The museum opens at nine. The spare key is kept in the greenhouse."
        >>> result = hfa.trace(model, tokenizer, context, "Where is the spare key kept?", max_new_tokens=12)
        >>> result.sources[0].text
        'The spare key is kept in the greenhouse.'
    """
    if messages is not None and any(each is not None for each in (context, question, system)):
        raise ValueError("`messages` is the whole prompt. Leave out `context`, `question` and `system`.")
    if not hasattr(max_new_tokens, "__index__") or max_new_tokens < 1:
        raise ValueError(f"`max_new_tokens` must be a whole number of 1 or more, not {max_new_tokens!r}.")
    chats = chats_about(context, question, system, answer) if messages is None else [chat_of(messages, answer)]
    with lock_for(model):
        own_tokenizer = tokenizer.tokenizer if is_processor(tokenizer) else tokenizer
        engine = engine_for(model, own_tokenizer, rereads=verify or len(chats) > 1)
        processing = _processing_for(model, tokenizer, engine, chats[0], verify)
        prompts.refuse_far_too_long(engine.tokenizer, (each.text for each in chats[0].documents), engine.context_length)
        jobs = [_job_for(engine, chat, processing, operator.index(max_new_tokens)) for chat in chats]
        if len(jobs) > 1 and not engine.reuses_prefixes:
            cause = f"{engine.name} cannot go back to the end of the context here"
            warn(f"{cause}, so it reads it again for each question.")
        named = None if heads is None else head_pairs(heads)
        own = None if named is None else list(dict.fromkeys(numbered_heads(engine.heads, named)))
        found = induction_heads(model, engine) if overview or own is None else None
        choice = _Heads(named, own or (found.best if found else []), found.scores if found and overview else {})
        if isinstance(engine, ImageEngine) and processing and chats[0].images:
            engine.take_pictures(processing.inputs)
        exhibits = Exhibits()
        results = [_traced(engine, job, choice, verify, progress, exhibits) for job in jobs]
    return results[0] if question is None or isinstance(question, str) else results


class _Heads(NamedTuple):
    named: list[Head] | None  # as the user wrote them
    candidates: list[Head]
    induction: dict[Head, float]  # every head's induction score, or nothing without an overview


def _processing_for(model: Any, processor: Any, engine: Engine, chat: Chat, verify: bool) -> Processing | None:
    """Checks that the model can take the chat's pictures, if it has any."""
    images = [part.image for part in chat.images]
    if images and not isinstance(engine, ImageEngine):
        raise ValueError(
            f"{engine.name} cannot be given pictures here. Use a Transformers vision-language model that reads them as "
            "tokens, such as HuggingFaceTB/SmolVLM-256M-Instruct, loaded with AutoModelForImageTextToText."
        )
    if images and not is_processor(processor):
        raise TypeError("Pictures need the model's processor, and not its tokenizer. Pass AutoProcessor's.")
    if images and verify and not engine.reuses_prefixes:
        raise ValueError(f"No token of a picture can be hidden from {engine.name}'s layers. Leave out `verify`.")
    if not is_processor(processor) or not (images or processor.chat_template):
        return None
    processing = Processing(model, processor, images)
    if tokens := processing.tokens_beyond(engine.context_length):
        raise prompts.too_long(f"over {tokens:,}", engine.context_length, has_pictures=True)
    return processing


def _job_for(engine: Engine, chat: Chat, processing: Processing | None, max_new_tokens: int) -> Job:
    """Tokenises a chat and checks its length, so that no question fails after another has been answered."""
    tokenizer = engine.tokenizer
    prompt = prompts.build_prompt(tokenizer, chat, engine.has_encoder, processing)
    opening, given = ([], []) if chat.answer is None else replies.supplied_tokens(tokenizer, prompt, chat.answer)
    ids = prompt.ids + opening
    if engine.has_encoder:
        prompts.room_after(engine.context_length + 1, len(ids))
    room = prompts.room_after(
        engine.context_length, len(given) + (1 if engine.has_encoder else len(ids)), bool(chat.images)
    )
    return Job(chat.question, Context(prompt), ids, given or min(max_new_tokens, room))


def _traced(engine: Engine, job: Job, heads: _Heads, verify: bool, progress: bool, exhibits: Exhibits) -> Trace:
    context, is_given = job.context, isinstance(job.reply, list)
    reading = Reading(engine, job, heads.candidates, len(heads.induction), progress)
    reply, chosen = reading.reply, heads.candidates
    if heads.named is None:
        chosen = sorted(chosen, key=lambda head: reading.is_windowed[head[0]])[:COUNT]

    thinking, answer = replies.sections_of(engine.tokenizer, reply, context.prompt, is_given)
    # Nothing after the last statement can change it.
    ablations = (
        Ablations(engine, context, job.prompt, reply[: max(answer.pieces) + 1]) if verify and answer.text else None
    )
    cited = citations_for(reading, chosen, thinking, answer, ablations)
    given: list[Document | ImagePart] = [*context.prompt.documents, *(each.part for each in context.prompt.pictures)]
    return Trace(
        job.question,
        answer.text,
        ranking.of_whole_answer(cited.statements, job.question),
        cited.tokens,
        thinking.text,
        heads.named or chosen,
        evidence_of(reading, answer, chosen, cited.statements, heads.induction, exhibits),
        cited.statements,
        truncated=isinstance(job.reply, int) and replies.is_cut_off(engine.tokenizer, reply, job.reply),
        unread=tuple(note for each in given for note in each.unread),
        _followed=cited.followed,
    )
