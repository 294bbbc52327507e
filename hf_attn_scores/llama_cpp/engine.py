"""A Llama as `trace` and the command see it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from ..engines.selection import Selection
from .capturing import capturing
from .tap import tap_of
from .tokenizer import GgufTokenizer

_ROOM_FOR_A_TEMPLATE = 1024


def load(path: Path, text: str, new_tokens: int) -> Any:
    """With a context that is just long enough, since a model's full one can take many GiB."""
    try:
        from llama_cpp import Llama
    except ImportError:
        raise ImportError('A GGUF model needs llama-cpp-python: pip install "hf-attn-scores[llama-cpp]".') from None
    vocabulary = Llama(str(path), vocab_only=True, verbose=False)
    needed = len(vocabulary.tokenize(text.encode())) + new_tokens + _ROOM_FOR_A_TEMPLATE
    trained = vocabulary.metadata.get(f"{vocabulary.metadata.get('general.architecture')}.context_length")
    vocabulary.close()
    return Llama(str(path), n_ctx=min(needed, int(trained or needed)), n_gpu_layers=-1, verbose=False)


class LlamaEngine:
    def __init__(self, llama: Any) -> None:
        self._llama, tap = llama, tap_of(llama)
        self.heads, self.mask_kinds = tap.heads, tap.mask_kinds
        self.name, self.context_length = Path(llama.model_path).name, llama.n_ctx()

    def own_tokenizer(self) -> GgufTokenizer:
        return GgufTokenizer(self._llama)

    def generate(self, ids: list[int], most: int, selection: Selection) -> tuple[list[int], Mapping[int, Tensor]]:
        import llama_cpp

        reply: list[int] = []
        self._llama.reset()
        with capturing(self._llama, selection) as attentions:
            for token in self._llama.generate(ids, temp=0, repeat_penalty=1):
                reply.append(token)
                if len(reply) >= most or llama_cpp.llama_vocab_is_eog(self._llama._model.vocab, token):
                    break
        return reply, attentions
