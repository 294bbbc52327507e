"""Turns a chat into tokens, and finds where its documents lie among them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from ...documents.images.tokens import ImageTokens
from ...documents.passages import Span
from .conversations import Chat, Document
from .image_parts import ImagePart
from .processors import Processing
from .templates import parts_of_prompt, text_of

_CHARACTERS_AT_ONCE = 1 << 16
# What begins and what ends a model's thinking: in most models, and in GPT-OSS.
TAGS, CHANNELS = ("<think>", "</think>"), ("<|channel|>analysis", "<|channel|>final<|message|>")


class Shown(NamedTuple):
    part: ImagePart
    tokens: ImageTokens


class Prompt(NamedTuple):
    """Holds a prompt's tokens, and where they and the documents are in its text."""

    text: str
    ids: list[int]
    offsets: list[Span]  # of each token
    documents: list[Document]
    places: list[Span]  # of each document, less the space around it
    question_document: int | None  # the document that is the question, if there are other documents
    is_thinking: bool  # the template has opened the model's thinking
    has_channels: bool  # the reply must name one
    pictures: list[Shown]

    @property
    def before_answer(self) -> str:
        """What must come between the prompt and an answer that skips the thinking."""
        return f"{TAGS[1]}\n\n" if self.is_thinking else CHANNELS[1] if self.has_channels else ""


def build_prompt(tokenizer: Any, chat: Chat, has_encoder: bool = False, processing: Processing | None = None) -> Prompt:
    """Renders `chat` through the chat template of the processor or the tokenizer, if there is one."""
    parts = parts_of_prompt(tokenizer if processing is None else processing.processor, chat, has_encoder)
    opening: list[int] = []
    if processing is not None:
        parts[::2], opening = processing.expanded(list(map(text_of, parts[::2])))
    text, places, position = "".join(map(text_of, parts)), [], 0
    for part in parts:
        position += len(text_of(part))
        if isinstance(part, Document):
            places.append((position - len(text_of(part)), position))
    # A document that quotes a control token must not end the user's turn.
    own = [text_of(part) for part in parts[1::2]]
    quotes_one = any(encode(tokenizer, each)[0] != encode(tokenizer, each, is_only_text=False)[0] for each in own)
    ids, offsets, position = list(opening), [(0, 0)] * len(opening), 0
    for number, part in enumerate(map(text_of, parts) if quotes_one else [text]):
        encoded = encode(tokenizer, part, is_only_text=number % 2 == 1)
        ids += encoded[0]
        offsets += [(position + start, position + end) for start, end in encoded[1]]
        position += len(part)
    after = text_of(parts[-1])
    is_thinking, has_channels = after.rfind(TAGS[0]) > after.rfind(TAGS[1]), after.endswith("<|start|>assistant")
    documents = chat.documents
    asked = [number for number, each in enumerate(documents) if each.text == chat.question and len(documents) > 1]
    pictures = list(map(Shown, chat.images, processing.pictures_in(ids) if processing else ()))
    return Prompt(
        text, ids, offsets, documents, places, asked[-1] if asked else None, is_thinking, has_channels, pictures
    )


def encode(tokenizer: Any, text: str, is_only_text: bool = True) -> tuple[list[int], list[Span]]:
    """Returns the tokens of `text` and their offsets. With `is_only_text`, it reads no control token into it."""
    options = {"add_special_tokens": False, "split_special_tokens": is_only_text, "verbose": False}
    encoded = tokenizer(text, return_offsets_mapping=True, **options)
    if "offset_mapping" not in encoded:
        raise TypeError(f"{type(tokenizer).__name__} gives no character offsets. Use a fast tokenizer.")
    return encoded["input_ids"], encoded["offset_mapping"]


def refuse_far_too_long(tokenizer: Any, texts: Iterable[str], limit: int) -> None:
    """Counts a long text's tokens a part at a time, and raises as soon as they are surely more than `limit`."""
    count = 0
    for text in (each for each in texts if len(each) > _CHARACTERS_AT_ONCE):
        for start in range(0, len(text), _CHARACTERS_AT_ONCE):
            count += len(encode(tokenizer, text[start : start + _CHARACTERS_AT_ONCE])[0]) - 8  # a cut may add a few
            if count > limit:
                raise too_long(f"over {count:,}", limit)


def room_after(limit: int, tokens: int, has_pictures: bool = False) -> int:
    """Returns how many more tokens fit in a context of `limit`, and raises if none does."""
    if tokens >= limit:
        raise too_long(f"{tokens:,}", limit, has_pictures)
    return limit - tokens


def too_long(tokens: str, limit: int, has_pictures: bool = False) -> ValueError:
    if has_pictures:
        return ValueError(
            f"The pictures and the text come to {tokens} tokens, and this model reads {limit:,}. Give fewer pages, or "
            "use another model."
        )
    return ValueError(
        f"The text comes to {tokens} tokens, and this model reads {limit:,}. Shorten it, or use another model."
    )
