"""Puts a chat through a model's template, and tells the template's own text from the user's."""

from __future__ import annotations

import itertools
import re
import uuid
from collections.abc import Callable
from typing import Any

from ...documents.images.processing import placeholder_of
from .conversations import Chat, Document
from .image_parts import ImagePart
from .processors import is_processor


def text_of(part: str | Document) -> str:
    return part.text.strip() if isinstance(part, Document) else part


def parts_of_prompt(tokenizer: Any, chat: Chat, has_encoder: bool) -> list[str | Document]:
    """Splits the prompt into template text and user text, alternately. Markers show where the template puts each."""
    mark, own = uuid.uuid4().hex, []

    def stand_in(part: str | Document) -> str:
        text = text_of(part)
        if not text.strip():
            return text
        before, core, after = text.partition(text.strip())  # some templates trim the space around it
        own.append(part if isinstance(part, Document) else core)
        return f"{before}{mark}{len(own) - 1}{mark}{after}"

    def rendered(spell: Callable[[str | Document], str]) -> str:
        filled = [{**each, "content": _content_of(each["content"] or [], spell)} for each in chat.messages]
        return (
            _render_with(tokenizer, filled)
            if is_processor(tokenizer)
            else _render(tokenizer, _as_text(filled), has_encoder)
        )

    pieces = re.split(rf"{mark}(\d+){mark}", rendered(stand_in))
    parts = [own[int(piece)] if number % 2 else piece for number, piece in enumerate(pieces)]
    is_faithful = "".join(map(text_of, parts)) == rendered(text_of)
    if not is_faithful or [part for part in parts if isinstance(part, Document)] != chat.documents:
        raise ValueError(
            "This tokenizer's chat template rewrites or drops some of the user's text, so no offset into it would be "
            "right. Take any thinking out of earlier replies, and pass a tool's output as the user's."
        )
    return parts


def _content_of(parts: list[Any], spell: Callable[[str | Document], str]) -> list[dict[str, str]]:
    """A message's content in the form that processors take."""
    content = []
    for are_images, group in itertools.groupby(parts, lambda part: isinstance(part, ImagePart)):
        some = list(group)
        content += (
            [{"type": "image"}] * len(some) if are_images else [{"type": "text", "text": "".join(map(spell, some))}]
        )
    return content or [{"type": "text", "text": ""}]


def _as_text(messages: list[dict[str, Any]], picture: str = "") -> list[dict[str, Any]]:
    return [{**each, "content": "".join(part.get("text", picture) for part in each["content"])} for each in messages]


def _render_with(processor: Any, messages: list[dict[str, Any]]) -> str:
    """A processor with no template, as PaliGemma's, adds its own start and end."""
    if processor.chat_template:
        return _templated(processor, messages)
    return "\n".join(each["content"] for each in _as_text(messages, placeholder_of(processor) or ""))


def _templated(owner: Any, messages: list[dict[str, Any]]) -> str:
    import jinja2

    try:
        return owner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except jinja2.TemplateError as error:
        raise ValueError(f"This model's chat template refuses these messages: {error}") from None


def _render(tokenizer: Any, messages: list[dict[str, Any]], has_encoder: bool) -> str:
    if tokenizer.chat_template:
        return _templated(tokenizer, messages)
    is_dialogue = any(each["role"] == "assistant" for each in messages)
    turns = (f"{each['role'].title()}: " * is_dialogue + each["content"] for each in messages)
    ending = tokenizer.eos_token or "" if has_encoder else "\n\nAssistant:" if is_dialogue else "\nAnswer:"
    return (tokenizer.bos_token or "") + "\n\n".join(turns) + ending
