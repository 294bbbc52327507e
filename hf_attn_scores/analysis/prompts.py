"""Between characters and tokens: where a context lies in a prompt, and where the final answer lies in a reply."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from .sentences import Span

_THINKING_BEGINS, _THINKING_ENDS = ("<think>", "<|channel|>analysis"), ("</think>", "<|channel|>final<|message|>")


class Prompt(NamedTuple):
    ids: list[int]
    offsets: list[Span]  # of each token, in characters from the start of the context: some lie outside it
    is_thinking: bool  # the template has opened the model's thinking
    before_answer: str  # what must come between the prompt and an answer that skips the thinking


def build_prompt(tokenizer: Any, context: str, question: str) -> Prompt:
    content = f"{context.strip()}\n\n{question.strip()}"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": content}]
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    else:
        text = f"{tokenizer.bos_token or ''}{content}\nAnswer:"
    before, found, after = text.partition(content)
    if not found:
        raise ValueError(
            "This tokenizer's chat template rewrites the user's text, so no offset into it would be right."
        )
    # A document that quotes a control token must not end the user's turn.
    quotes_one = encode(tokenizer, content)[0] != encode(tokenizer, content, is_only_text=False)[0]
    parts = [(before, False), (content, True), (after, False)] if quotes_one else [(text, False)]
    ids: list[int] = []
    offsets: list[Span] = []
    position = len(context) - len(context.lstrip()) - len(before)
    for part, is_only_text in parts:
        encoded = encode(tokenizer, part, is_only_text)
        ids += encoded[0]
        offsets += [(position + start, position + end) for start, end in encoded[1]]
        position += len(part)
    is_thinking = after.rfind("<think>") > after.rfind("</think>")
    has_channels = after.endswith("<|start|>assistant")
    return Prompt(
        ids, offsets, is_thinking, "</think>\n\n" if is_thinking else _THINKING_ENDS[1] if has_channels else ""
    )


def encode(tokenizer: Any, text: str, is_only_text: bool = True) -> tuple[list[int], list[Span]]:
    options = {"add_special_tokens": False, "split_special_tokens": is_only_text, "verbose": False}
    encoded = tokenizer(text, return_offsets_mapping=True, **options)
    if "offset_mapping" not in encoded:
        raise TypeError(f"{type(tokenizer).__name__} gives no character offsets. Use a fast tokenizer.")
    return encoded["input_ids"], encoded["offset_mapping"]


def pieces_of(tokenizer: Any, ids: list[int], skip_special_tokens: bool) -> list[str]:
    """The text of each token. A character that takes several tokens belongs to the last of them."""
    options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
    whole = tokenizer.decode(ids, **options)
    pieces, done = [], 0
    for count in range(1, len(ids) + 1):
        so_far = tokenizer.decode(ids[:count], **options)
        end = max(done, next((i for i, (a, b) in enumerate(zip(so_far, whole)) if a != b), len(so_far)))
        pieces.append(whole[done:end])
        done = end
    return pieces


def final_answer_begins(pieces: list[str], is_thinking: bool) -> int:
    """The first token after the model's thinking. That is past the last one if it never stopped thinking."""
    text = "".join(pieces)
    end = max((text.rfind(mark) + len(mark) for mark in _THINKING_ENDS if mark in text), default=0)
    if not end:
        return len(pieces) if is_thinking or any(mark in text for mark in _THINKING_BEGINS) else 0
    return next(count for count in range(len(pieces) + 1) if len("".join(pieces[:count])) >= end)


def without_markup(thinking: str) -> str:
    return re.sub(r"</?think>|<\|channel\|>\w*|<\|start\|>assistant|<\|\w+\|>", "", thinking).strip()
