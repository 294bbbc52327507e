"""Checks what a user gives `trace`, and makes chats of it in which the documents are marked."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

DocumentName = int | str | None


class Document(NamedTuple):
    name: DocumentName
    text: str

    @property
    def unread(self) -> list[str]:
        """A sentence on what its file had and its text lacks, if anything."""
        notes = "; ".join(getattr(self.text, "unread", ()))
        where = "" if self.name is None else f" in {self.name}" if isinstance(self.name, str) else f" in [{self.name}]"
        return [f"Not read{where}: {notes}."] if notes else []


class Chat(NamedTuple):
    """Holds messages whose content is a list of parts: the user's plain text, or a document."""

    messages: list[dict[str, Any]]
    question: str
    answer: str | None

    @property
    def documents(self) -> list[Document]:
        return [part for message in self.messages for part in message["content"] or () if isinstance(part, Document)]


def _text(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        raise ValueError(
            f"`{name}` is a file's path, where its text should be. Pass hf_attn_scores.read_document(path)."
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
        for name, text in context.items():
            parts += [f"{name}:\n", Document(name, _text(f"context[{name!r}]", text)), "\n\n"]
    elif _is_list(context):
        for number, text in enumerate(context):
            parts += [f"Document {number + 1}:\n", Document(number, _text(f"context[{number}]", text)), "\n\n"]
    else:
        parts = [Document(None, _text("context", context)), "\n\n"]
    questions = [_text("question", each) for each in (question if _is_list(question) else [question])]
    answers = answer if _is_list(answer) else [answer] * (len(questions) if answer is None else 1)
    if len(answers) != len(questions):
        raise ValueError(f"There are {len(questions)} questions and {len(answers)} answers. Give one for each.")
    opening = [] if system is None else [{"role": "system", "content": [_text("system", system)]}]
    return [
        Chat([*opening, {"role": "user", "content": [*parts, asked.strip()]}], asked, _optional_answer(given))
        for asked, given in zip(questions, answers)
    ]


def _optional_answer(answer: Any) -> str | None:
    return None if answer is None else _text("answer", answer)


def chat_of(messages: Any, answer: Any) -> Chat:
    """Makes each message a document. A last one from the assistant is the answer to trace."""
    if not _is_list(messages) or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise TypeError(f'`messages` must be a list of {{"role": ..., "content": ...}}, not {messages!r:.60}.')
    texts = [_content_of(number, message) for number, message in enumerate(messages)]
    if messages[-1]["role"] == "assistant":
        if answer is not None:
            raise ValueError("The last of `messages` is the assistant's, and so is the answer. Leave out `answer`.")
        thinking = next(filter(None, map(messages[-1].get, ("reasoning_content", "reasoning", "thinking"))), None)
        answer, texts = f"<think>\n{thinking}\n</think>\n\n{texts[-1]}" if thinking else texts[-1], texts[:-1]
    if not any(text.strip() for text in texts):
        raise ValueError("`messages` has no text before the answer, so there is nothing to trace it to.")
    marked = []
    for number, (message, text) in enumerate(zip(messages, texts)):
        before, found, after = text.partition(text.strip() or "\0")
        parts = [before, Document(number, text), after] if found else None if message.get("content") is None else [text]
        marked.append({**message, "content": parts})
    question = next((text for each, text in zip(marked[::-1], texts[::-1]) if each["role"] == "user"), "")
    return Chat(marked, question, _optional_answer(answer))


def _content_of(number: int, message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content  # itself, since a file's text also has its rows and boxes
    parts: Any = content if _is_list(content) else [content]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise TypeError(f"`messages[{number}]` holds something other than text, which cannot be traced.")
    return "".join(part["text"] for part in parts)
