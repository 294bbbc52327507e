"""Runs a ``llama_cpp.Llama`` as an Engine, and loads one for the command."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..engines.interface import EngineTask, Observer, by_deleting, show_captured
from .attentions import capture_selection
from .tap import tap_of
from .tokenizer import GgufTokenizer

_ROOM_FOR_A_TEMPLATE = 1024
_MOST_CHARACTERS_A_TOKEN = 16  # on average, over a text


def load_gguf(path: Path, text: str, new_tokens: int) -> Any:
    """Loads a model with a context just long enough for `text`, since its full one can take many GiB."""
    try:
        from llama_cpp import Llama
    except ImportError:
        raise ImportError('A GGUF model needs llama-cpp-python: pip install "hf-attn-scores[llama-cpp]".') from None
    vocabulary = Llama(str(path), vocab_only=True, verbose=False)
    trained = vocabulary.metadata.get(f"{vocabulary.metadata.get('general.architecture')}.context_length")
    text = text[: int(trained) * _MOST_CHARACTERS_A_TOKEN] if trained else text
    needed = len(vocabulary.tokenize(text.encode())) + new_tokens + _ROOM_FOR_A_TEMPLATE
    vocabulary.close()
    return Llama(str(path), n_ctx=min(needed, int(trained or needed)), n_gpu_layers=-1, verbose=False)


class LlamaEngine:
    """Implements `Engine` for a ``llama_cpp.Llama``, by default with the GGUF's own tokenizer."""

    has_encoder = reuses_prefixes = False  # a capture needs to have seen every key

    def __init__(self, llama: Any, tokenizer: Any) -> None:
        self._llama, tap = llama, tap_of(llama)
        self.heads, self._mask_kinds = tap.heads, tap.mask_kinds
        self.name, self.context_length = Path(llama.model_path).name, llama.n_ctx()
        self.longest_input = self.context_length - 1
        self.tokenizer = GgufTokenizer(llama) if tokenizer is None else tokenizer

    def run(self, request: EngineTask, observe: Observer) -> list[int]:
        import llama_cpp

        reply: list[int] = []
        selection, most = request.selection(self.heads), request.new_tokens or 1
        self._llama.reset()
        with capture_selection(self._llama, selection) as attentions:
            for token in self._llama.generate(request.ids, temp=0, repeat_penalty=1):
                reply.append(token)
                if len(reply) >= most or llama_cpp.llama_vocab_is_eog(self._llama._model.vocab, token):
                    break
        show_captured(attentions, selection, self._mask_kinds, observe)
        return [] if request.new_tokens is None else reply

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        return by_deleting(self._log_probabilities, prompt, reply, hidden)

    def _log_probabilities(self, prompt: list[int], reply: list[int]) -> Tensor:
        import llama_cpp

        llama, results = self._llama, []
        # `generate` reuses what the context holds of the prompt, and yields with the last token's logits in place.
        next(llama.generate(prompt, temp=0))
        for token in reply:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
            results.append(float(torch.from_numpy(logits).log_softmax(0)[token]))
            if len(results) < len(reply):
                llama.eval([token])
        return torch.tensor(results)
