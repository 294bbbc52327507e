"""Checks what a user gives `trace`, and makes chats of it in which the documents are marked."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ...documents.passages import sentence_spans
from .image_parts import DocumentName, ImagePart, image_in, is_image, parts_of

_IMAGE_TYPES = ("image", "image_url")


class Document(NamedTuple):
    name: DocumentName
    text: str
    offset: int = 0  # in its message's text, of which a picture may leave some before it

    @property
    def unread(self) -> list[str]:
        """A sentence on what its file had and its text lacks, if anything."""
        notes = "; ".join(getattr(self.text, "unread", ()))
        where = "" if self.name is None else f" in {self.name}" if isinstance(self.name, str) else f" in [{self.name}]"
        return [f"Not read{where}: {notes}."] if notes else []


class Chat(NamedTuple):
    """Holds messages whose content is a list of parts: the user's plain text, a document or a picture."""

    messages: list[dict[str, Any]]
    question: str
    answer: str | None

    @property
    def documents(self) -> list[Document]:
        return [part for message in self.messages for part in message["content"] or () if isinstance(part, Document)]

    @property
    def images(self) -> list[ImagePart]:
        return [part for message in self.messages for part in message["content"] or () if isinstance(part, ImagePart)]


def _text(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        raise ValueError(
            f"`{name}` is a file's path, where its text should be. Pass hf_attn_scores.read_document(path), or "
            "for a picture or a scan, read_images(path)."
        )
    if not isinstance(value, str) or not value or value.isspace():
        raise ValueError(f"`{name}` must be a string with some text in it, not {value!r:.60}.")
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes) and len(value) > 0


def chats_about(context: Any, question: Any, system: Any, answer: Any) -> list[Chat]:
    """Makes a chat for each question. The documents come first, so that all the chats begin alike."""
    parts: list[Any] = []
    if isinstance(context, Mapping) and context:
        for name, value in context.items():
            parts += [f"{name}:\n", *_marked(name, f"context[{name!r}]", value), "\n\n"]
    elif _is_list(context) and not is_image(context):
        for number, value in enumerate(context):
            parts += [f"Document {number + 1}:\n", *_marked(number, f"context[{number}]", value), "\n\n"]
    else:
        parts = _marked(None, "context", context) + ["\n\n"] * (not is_image(context))
    questions = [_text("question", each) for each in (question if _is_list(question) else [question])]
    answers = answer if _is_list(answer) else [answer] * (len(questions) if answer is None else 1)
    if len(answers) != len(questions):
        raise ValueError(f"There are {len(questions)} questions and {len(answers)} answers. Give one for each.")
    opening = [] if system is None else [{"role": "system", "content": [_text("system", system)]}]
    return [
        Chat([*opening, {"role": "user", "content": [*parts, asked.strip()]}], asked, _optional_answer(given))
        for asked, given in zip(questions, answers)
    ]


def _marked(name: DocumentName, called: str, value: Any) -> list[Any]:
    if hasattr(value, "ndim"):
        raise ValueError(f"`{called}` is an array. A picture must be a PIL image: pass PIL.Image.fromarray(array).")
    if _is_list(value) and not is_image(value):
        raise ValueError(f"`{called}` is a list, where one text or picture should be. Give each as a document.")
    return parts_of(name, value) if is_image(value) else [Document(name, _text(called, value))]


def _optional_answer(answer: Any) -> str | None:
    return None if answer is None else _text("answer", answer)


def chat_of(messages: Any, answer: Any) -> Chat:
    """Makes each message a document. A last one from the assistant is the answer to trace."""
    if not _is_list(messages) or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise TypeError(f'`messages` must be a list of {{"role": ..., "content": ...}}, not {messages!r:.60}.')
    contents = [_content_of(number, message) for number, message in enumerate(messages)]
    texts = [_joined([part for part in content if isinstance(part, str)]) for content in contents]
    if messages[-1]["role"] == "assistant":
        if answer is not None:
            raise ValueError("The last of `messages` is the assistant's, and so is the answer. Leave out `answer`.")
        thinking = next(filter(None, map(messages[-1].get, ("reasoning_content", "reasoning", "thinking"))), None)
        answer = f"<think>\n{thinking}\n</think>\n\n{texts[-1]}" if thinking else texts[-1]
        messages, contents, texts = messages[:-1], contents[:-1], texts[:-1]
    has_images = any(isinstance(part, ImagePart) for content in contents for part in content)
    if not has_images and not any(text.strip() for text in texts):
        raise ValueError("`messages` has no text before the answer, so there is nothing to trace it to.")
    asking = max((number for number, each in enumerate(messages) if each["role"] == "user"), default=None)
    question = "" if asking is None else texts[asking]
    # Beside pictures, one sentence is a question about them, and no source.
    only_asks = asking if has_images and len(sentence_spans(question)) < 2 else None
    marked = []
    for number, (message, content) in enumerate(zip(messages, contents)):
        parts = content if number == only_asks else list(_as_documents(number, content))
        marked.append({**message, "content": None if message.get("content") is None else parts})
    return Chat(marked, question, _optional_answer(answer))


def _as_documents(number: int, content: list[str | ImagePart]) -> Iterator[str | Document | ImagePart]:
    offset = 0
    for part in content:
        if isinstance(part, str) and part.strip():
            before, _, after = part.partition(part.strip())
            yield from (before, Document(number, part, offset), after)
        else:
            yield part
        offset += len(part) if isinstance(part, str) else 0


def _joined(texts: list[str]) -> str:
    return texts[0] if len(texts) == 1 else "".join(texts)  # itself, since a file's text also has its rows and boxes


def _content_of(number: int, message: Mapping[str, Any]) -> list[str | ImagePart]:
    """A message's pictures, and the stretches of text between them."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return [content]
    found: list[Any] = []
    for part in content if _is_list(content) else [content]:
        if isinstance(part, Mapping) and part.get("type") in _IMAGE_TYPES:
            found += parts_of(number, image_in(part))
        elif isinstance(part, Mapping) and isinstance(part.get("text"), str):
            found.append(_joined([found.pop(), part["text"]]) if found and isinstance(found[-1], str) else part["text"])
        else:
            raise TypeError(
                f"`messages[{number}]` holds something other than text and pictures, which cannot be traced."
            )
    images = [part for part in found if isinstance(part, ImagePart)]
    if len({part.page for part in images}) == len(images):
        return found
    return [dataclasses.replace(x, place=f"picture {images.index(x) + 1}") if x in images else x for x in found]
