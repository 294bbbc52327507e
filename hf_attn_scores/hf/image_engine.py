"""Runs a vision-language model as an Engine, on prompts that all hold the same pictures."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..engines.interface import EngineTask, Observation, Observer
from ..engines.overrides import replaced_in_this_thread
from ..maps.readouts import max_logit
from .engine import DecoderEngine
from .growing_cache import growing
from .layers import transformers_model
from .pixel_owners import on_model

_OF_THE_TEXT = ("input_ids", "attention_mask", "labels")


class ImageEngine(DecoderEngine):
    """Is a `DecoderEngine` until it is given pictures. Its vision tower then runs once, however often they are read.

    A reply is read in a pass of its own, as in `generate`, since a prompt's mask and positions may follow other rules.
    """

    _pictures: Mapping[str, Any] | None = None
    _features: Any = None
    _looks_ahead = False  # a picture's tokens see the question, so their keys do not serve another one

    def take_pictures(self, inputs: Mapping[str, Any]) -> None:
        """`inputs` is what the processor made of a prompt with the same pictures and template, and any text."""
        if self._virtual_tokens:
            raise ValueError("Pictures cannot be traced beside virtual tokens. Disable the prompt-tuning adapter.")
        self._inner: Any = transformers_model(self._model)
        ids, own = inputs["input_ids"], {name: value for name, value in inputs.items() if name not in _OF_THE_TEXT}
        by_token = [name for name in own if name.endswith("token_type_ids")]
        self._types = {name: dict(zip(ids[0].tolist(), own[name][0].tolist())) for name in by_token}
        self._type_of_text = {name: int(own[name][0, -1]) for name in by_token}
        self._pictures = {name: on_model(self._inner, value) for name, value in own.items() if name not in by_token}

    def run(self, request: EngineTask, observe: Observer) -> list[int]:
        if self._pictures is None:
            return super().run(request, observe)
        ids, reply = request.ids, []
        prompt = ids[: request.prompt_length]
        known, inputs = self._resumed_prompt(prompt, request.first_row)
        cache = {self._cache_keyword: inputs[self._cache_keyword]}
        self._kept_ids, self._kept = [], inputs[self._cache_keyword]
        first = request._replace(ids=prompt, progress=request.progress and not known)
        with self._observed(first, functools.partial(self._noting_the_mask, prompt, observe)), self._tower_run_once():
            if request.new_tokens is None:
                self._read(prompt[known:], use_cache=True, **inputs)
            else:
                with growing(self._kept):
                    reply = self._generate(ids, request.new_tokens, cache_implementation=None, **inputs)[len(ids) :]
        if len(ids) > len(prompt):
            with self._observed(request._replace(progress=False), observe):
                self._read(ids[len(prompt) :], use_cache=True, **cache)
        self._kept_ids = ids + reply[:-1]
        return reply

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        if self._pictures is None:
            return super().log_probabilities(prompt, reply, hidden)
        in_prompt = [stretch for stretch in hidden if stretch.start < len(prompt)]
        known, inputs = self._resumed_prompt(prompt, min([len(prompt) - 1, *(each.start for each in in_prompt)]))
        inputs |= {"logits_to_keep": 1} if "logits_to_keep" in self._parameters else {}
        with self._tower_run_once():
            first = self._scores_of(reply[:1], in_prompt, **self._inputs(prompt[known:]), use_cache=True, **inputs)
        if len(reply) == 1:
            return first
        cache = {self._cache_keyword: inputs[self._cache_keyword]}
        return torch.cat(
            [first, self._scores_of(reply[1:], hidden, **self._inputs(reply[:-1]), use_cache=True, **cache)]
        )

    def _resumed_prompt(self, prompt: list[int], most: int) -> tuple[int, dict[str, Any]]:
        """As `_resumed`, but a model takes all of its pictures or none. With none known, the inputs have them too."""
        is_usable = not self._looks_ahead and min(most, self._known_of(prompt)) > self._last_of_pictures(prompt)
        known, cache = self._resumed(prompt, most if is_usable else 0)
        if known:
            return known, cache
        types = {
            name: self._batch([by_id.get(token, self._type_of_text[name]) for token in prompt])
            for name, by_id in self._types.items()
        }
        cache = cache or {self._cache_keyword: DynamicCache(config=self._model.config)}
        return 0, {**cache, **types, **(self._pictures or {})}

    def _last_of_pictures(self, prompt: list[int]) -> int:
        return len(prompt) - 1 - prompt[::-1].index(self._inner.config.image_token_id)

    def _noting_the_mask(self, prompt: list[int], observe: Observer, seen: Observation) -> None:
        if self.reuses_prefixes and seen.positions == range(len(prompt)):
            last = self._last_of_pictures(prompt)
            self._looks_ahead |= bool(max_logit(seen.attention[0, 0, last : last + 1, -1:]).isfinite())
        observe(seen)

    @contextlib.contextmanager
    def _tower_run_once(self) -> Iterator[None]:
        owner = self._inner.base_model

        def features(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._features is None:
                self._features = original(*args, **kwargs)
            return self._features

        is_kept = self._rereads and hasattr(owner, "get_image_features")
        with replaced_in_this_thread(owner, "get_image_features", features) if is_kept else contextlib.nullcontext():
            yield
