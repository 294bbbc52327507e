"""Follows a Transformers model's generation for the entropy sampler."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..engines.interface import Figures, Reshape
from .layer_state import listening
from .layers import AttentionLayers


class TransformersWatcher:
    """Implements `Watcher` by noting each layer's figures during the forward pass, apart for each thread."""

    def __init__(self, model: Any, layers: Iterable[Any], figures: Figures, stack: contextlib.ExitStack) -> None:
        found = AttentionLayers(model)
        paths = found.running_flash_scores(list(dict.fromkeys(map(found.path_of, layers))))
        if not paths:
            raise ValueError("`layers` is empty. Name at least one, or leave it out for the last.")
        self._model, self._layer_count, latest = model, len(paths), threading.local()
        self._latest = latest

        def note(path: str, attention: Tensor) -> None:
            vars(latest)[path] = figures(attention)

        listeners = {found.modules[path]: functools.partial(note, path) for path in paths}
        stack.enter_context(listening(listeners, to_every_thread=True))

    def process(self, reshape: Reshape, input_ids: Any, scores: Tensor) -> Tensor:
        noted = vars(self._latest)
        if len(noted) < self._layer_count or any(len(each) != len(scores) for each in noted.values()):
            raise RuntimeError(
                "EntropySampler needs one forward pass of its own model before each token. It cannot serve another "
                "model, or assisted decoding."
            )
        return reshape(scores, [noted.pop(path) for path in list(noted)])

    def is_end(self, tokens: Tensor) -> Tensor:
        ends = self._model.generation_config.eos_token_id
        return torch.isin(tokens, torch.tensor([] if ends is None else ends, dtype=torch.int64, device=tokens.device))
