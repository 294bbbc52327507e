"""Has a vision-language model's processor put a chat's pictures into its prompt, and finds their tokens there."""

from __future__ import annotations

import copy
import dataclasses
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...documents.images.processing import placeholder_of, processed
from ...documents.images.tokens import ImageTokens, located
from ...hf.pixel_owners import owners_of_pixels, refusal

_COUNTED_FROM = 4  # pictures. So few are processed quickly, whether or not they fit


def is_processor(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "image_processor") and hasattr(tokenizer, "tokenizer")


class Expanded(NamedTuple):
    """Holds a chat template's text once the processor has been over it."""

    template: list[str]  # the stretches between the user's texts
    opening: list[int]  # the tokens that the tokenizer puts before all text


class _Overheard:
    """Stands in for a tokenizer, to learn what text a processor gives it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.heard = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: str | list[str], *args: Any, **kwargs: Any) -> Any:
        self.heard = text if isinstance(text, str) else text[0]
        return self._tokenizer(text, *args, **kwargs)


class Processing:
    """Processes the pictures of one call of `trace`, once for all its questions.

    The processor never sees the user's text, which may quote a placeholder. A mark stands in each place of it.
    """

    def __init__(self, model: Any, processor: Any, images: Sequence[Any]) -> None:
        self.processor, self._model, self._images = processor, model, list(images)
        self.inputs: Any = None
        self._expanded: dict[tuple[str, ...], Expanded] = {}
        self._found: list[ImageTokens] = []

    def tokens_beyond(self, limit: int) -> int | None:
        """Counts ever more of the pictures' tokens, and stops as soon as they are more than `limit`."""
        count = _COUNTED_FROM
        while 2 * count <= len(self._images):
            if (tokens := processed(self.processor, [self._images[:count]], {})["input_ids"].shape[1]) > limit:
                return tokens
            count *= 2
        return None

    def expanded(self, template: list[str]) -> Expanded:
        if tuple(template) not in self._expanded:
            self._expanded[tuple(template)] = self._expand(template)
        return self._expanded[tuple(template)]

    def _expand(self, template: list[str]) -> Expanded:
        mark, tokenizer, listening = uuid.uuid4().hex, self.processor.tokenizer, copy.copy(self.processor)
        text, listening.tokenizer = mark.join(template), _Overheard(tokenizer)
        if self._images and text.count(placeholder_of(self.processor) or mark) != len(self._images):
            raise ValueError("This model's chat template drops some of the pictures. Put them in the user's messages.")
        options = {"add_special_tokens": False} if text.startswith(tokenizer.bos_token or mark) else {}
        images = [self._images] if self._images else None
        self.inputs = listening(text=[text], images=images, return_tensors="pt", **options)
        ids, heard = self.inputs["input_ids"][0].tolist(), listening.tokenizer.heard
        own = tokenizer(heard, add_special_tokens=False, verbose=False)["input_ids"]
        if not own or ids[-len(own) :] != own or heard.count(mark) != len(template) - 1:
            raise TypeError(
                f"{type(self.processor).__name__} makes tokens that are not its text's, so it cannot trace."
            )
        return Expanded(heard.split(mark), ids[: -len(own)])

    def pictures_in(self, ids: list[int]) -> list[ImageTokens]:
        """The pictures' tokens in a prompt that has the user's text in place of the marks."""
        if not self._images:
            return []
        self._found = self._found or located(
            self._model, self.processor, owners_of_pixels(self._model, self.inputs), [self._images], {}
        )
        marked, token = self.inputs["input_ids"][0], self._model.config.image_token_id
        (before,), (after,) = (torch.nonzero(each == token, as_tuple=True) for each in (marked, marked.new_tensor(ids)))
        if len(before) != len(after):
            raise ValueError(f"The text holds {placeholder_of(self.processor)}, which stands for a picture. Remove it.")
        if not all(torch.isin(each.positions, before).all() for each in self._found):
            raise refusal(self._model, "they do not take the places that its processor keeps for them")
        moved = (after[torch.searchsorted(before, each.positions)] for each in self._found)
        return [dataclasses.replace(each, positions=positions) for each, positions in zip(self._found, moved)]
