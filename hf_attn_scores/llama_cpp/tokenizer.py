"""Gives a GGUF's own tokenizer as much of Transformers' interface as `trace` uses."""

from __future__ import annotations

import ctypes
import itertools
from typing import Any


class GgufTokenizer:
    def __init__(self, llama: Any) -> None:
        self._llama = llama
        self.chat_template: str | None = llama.metadata.get("tokenizer.chat_template")
        self._bos, self._eos = (self.decode([each] * (each >= 0)) for each in (llama.token_bos(), llama.token_eos()))
        self.bos_token = self._bos if llama._model.add_bos_token() else None

    def __len__(self) -> int:
        return self._llama.n_vocab()

    def apply_chat_template(self, chat: list[dict[str, str]], **_: Any) -> str:
        from llama_cpp.llama_chat_format import Jinja2ChatFormatter

        return Jinja2ChatFormatter(self.chat_template, self._eos, self._bos)(messages=chat).prompt

    def decode(self, ids: list[int], skip_special_tokens: bool = False, **_: Any) -> str:
        return b"".join(self._bytes(token, not skip_special_tokens) for token in ids).decode(errors="replace")

    def _bytes(self, token: int, with_special: bool) -> bytes:
        import llama_cpp

        piece = ctypes.create_string_buffer(1024)  # Llama.detokenize has room for 32 bytes, and some tokens are longer
        size = llama_cpp.llama_token_to_piece(self._llama._model.vocab, token, piece, len(piece), 0, with_special)
        return piece.raw[: max(size, 0)]

    def __call__(self, text: str, split_special_tokens: bool = False, **_: Any) -> dict[str, Any]:
        """Tokenises `text`, with offsets. llama.cpp gives none, so each token's bytes are found in the text."""
        data = text.encode()
        ids = self._llama.tokenize(data, add_bos=False, special=not split_special_tokens)
        characters = [0, *itertools.accumulate(byte & 0xC0 != 0x80 for byte in data)]  # begun before each byte
        offsets, done = [], 0
        for token in ids:
            start, done = _find(data, done, self._bytes(token, True))
            is_within_a_character = start < len(data) and data[start] & 0xC0 == 0x80
            offsets.append((characters[start] - is_within_a_character, characters[done]))
        return {"input_ids": ids, "offset_mapping": offsets}


def _find(data: bytes, start: int, piece: bytes) -> tuple[int, int]:
    """Finds the bytes of the token that comes next after `start`.

    SentencePiece adds a space where a text begins, and some control tokens swallow the spaces around them.
    """
    while True:
        for candidate in (piece, piece.removeprefix(b" ")):
            if data.startswith(candidate, start):
                return start, start + len(candidate)
        if not data[start : start + 1].isspace():
            raise ValueError(
                f"This GGUF's tokenizer rewrites the text near {data[start : start + 20]!r}, so no offset into it "
                "would be right. Pass the model's Transformers tokenizer to hf_attn_scores.trace."
            )
        start += 1
