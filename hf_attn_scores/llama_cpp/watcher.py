"""Follows a Llama's generation for the entropy sampler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engines.interface import Figures, Reshape
from ..engines.selection import Selection
from .attentions import capture_selection
from .tap import tap_of


class LlamaWatcher:
    """Implements `Watcher` by capturing the latest row of each chosen layer."""

    def __init__(self, llama: Any, layers: Iterable[Any], figures: Figures, stack: contextlib.ExitStack) -> None:
        if llama.draft_model is not None:
            raise ValueError("EntropySampler needs one forward pass before each token, so it takes no `draft_model`.")
        self._llama, self._tap, self._figures = llama, tap_of(llama), figures
        selection = Selection.of(self._tap.heads, layers, rows=slice(-1, None))
        self._attentions = stack.enter_context(capture_selection(llama, selection))

    def is_end(self, tokens: Tensor) -> Tensor:
        import llama_cpp

        return torch.tensor([[llama_cpp.llama_vocab_is_eog(self._llama._model.vocab, int(tokens))]])

    def process(self, reshape: Reshape, input_ids: Any, scores: Any) -> Any:
        """Reshapes the scores. llama.cpp calls this through ctypes, so an error waits until `sample` has returned."""
        try:
            if not np.array_equal(input_ids, self._llama.input_ids[: self._llama.n_tokens]):
                raise RuntimeError("EntropySampler cannot serve another model than its own.")
            figures = [self._figures(attention) for attention in self._attentions.values()]
            return reshape(torch.from_numpy(np.array(scores))[None], figures)[0].numpy()
        except BaseException as error:
            if not self._tap.is_sampling:
                raise
            self._tap.pending_error = error
            return scores
