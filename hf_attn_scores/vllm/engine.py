"""Runs a ``vllm.LLM`` as an Engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..engines.interface import EngineTask, Observer, by_deleting, show_captured
from .offline import generate_selection, model_of


class VllmEngine:
    """Implements `Engine` for a ``vllm.LLM`` with our worker extension, by default with its own tokenizer."""

    has_encoder = reuses_prefixes = False  # tokens from the prefix cache never reach the capture

    def __init__(self, llm: Any, tokenizer: Any) -> None:
        self._llm, model = llm, model_of(llm)
        self.heads = {layer: count for layer, count in model.heads.items() if layer not in model.refusals}
        self._mask_kinds = model.mask_kinds
        self.name, self.context_length = llm.model_config.model, llm.model_config.max_model_len
        self.longest_input = self.context_length - 1
        self.tokenizer = llm.get_tokenizer() if tokenizer is None else tokenizer

    def run(self, request: EngineTask, observe: Observer) -> list[int]:
        from vllm import SamplingParams

        selection, most = request.selection(self.heads), 1 if request.new_tokens is None else request.new_tokens
        prompt = {"prompt_token_ids": request.ids}
        params = SamplingParams(temperature=0, max_tokens=most, detokenize=False)
        (output,) = generate_selection(self._llm, prompt, params, selection, {"use_tqdm": False})
        show_captured(output.outputs[0].attentions, selection, self._mask_kinds, observe)
        return [] if request.new_tokens is None else list(output.outputs[0].token_ids)

    def log_probabilities(self, prompt: list[int], reply: list[int], hidden: Sequence[range] = ()) -> Tensor:
        return by_deleting(self._log_probabilities, prompt, reply, hidden)

    def _log_probabilities(self, prompt: list[int], reply: list[int]) -> Tensor:
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        (output,) = self._llm.generate({"prompt_token_ids": prompt + reply}, params, use_tqdm=False)
        return torch.tensor([each[token].logprob for each, token in zip(output.prompt_logprobs[-len(reply) :], reply)])
