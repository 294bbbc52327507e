"""hf_attn_scores.EntropySampler: sampling that knows how the model is attending."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..engines.interface import is_instance
from ..hf.watching import ModelWatcher
from ..llama_cpp.watching import LlamaWatcher


class StepStatistics(NamedTuple):
    """Of the token that is about to be chosen. Each is [batch], and entropies are in nats."""

    logit_entropy: Tensor
    logit_varentropy: Tensor
    attention_entropy: Tensor  # the mean over heads
    attention_varentropy: Tensor
    head_agreement: Tensor  # 1 - the mean total-variation distance of a head from its layer's mean


Policy = Callable[[Tensor, StepStatistics], Tensor]


def default_policy(scores: Tensor, statistics: StepStatistics) -> Tensor:
    """A temperature from 0.5, when the heads agree and the logits are sure, to 1.5 when neither is so."""
    doubt = torch.tanh(statistics.logit_entropy / 2) + (1 - statistics.head_agreement)
    return scores / (0.5 + doubt / 2)[:, None].to(scores.dtype)


class EntropySampler(LogitsProcessor):
    """Lets a policy reshape each step's logits from the model's attention and the logits' own entropy.

    Pass it to ``model.generate(..., do_sample=True, logits_processor=[sampler])``, or to a Llama's methods as
    ``logits_processor=[sampler]``. It watches the model for as long as it exists. Where the likeliest token is one of
    the model's end tokens, the policy is overruled.

    Args:
        model: A model that was loaded with ``attn_implementation="flash_scores"``, or a ``llama_cpp.Llama``.
        policy: ``policy(scores, statistics)`` returns new scores [batch, vocabulary]. By default it sets a temperature.
        layers: Layer numbers or module paths. By default the last layer.
    """

    def __init__(self, model: Any, policy: Policy | None = None, *, layers: Iterable[int | str] = (-1,)) -> None:
        self._watching = contextlib.ExitStack()
        if policy is not None and not callable(policy):
            raise TypeError(f"`policy` must be a function of (scores, statistics), not {policy!r}.")
        self._policy = policy or default_policy
        watcher = LlamaWatcher if is_instance(model, "llama_cpp", "Llama") else ModelWatcher
        self._watcher = watcher(model, layers, _figures, self._watching)

    # Not weakref.finalize, which would keep a Llama alive: that holds on to its last logits processor.
    def __del__(self) -> None:
        if watching := vars(self).get("_watching"):
            watching.close()

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self._watcher.process(self._reshape, input_ids, scores)

    def _reshape(self, scores: Tensor, figures: list[Tensor]) -> Tensor:
        attention = torch.stack([each.to(scores.device) for each in figures]).mean(0)
        statistics = StepStatistics(*_entropies(scores.float().softmax(-1)), *attention.unbind(1))
        changed = self._policy(scores.clone(), statistics)
        if not isinstance(changed, Tensor) or changed.shape != scores.shape:
            raise ValueError(f"`policy` must return scores of shape {list(scores.shape)}, not {changed!r:.80}.")
        return torch.where(self._watcher.is_end(scores.argmax(-1, keepdim=True)), scores, changed)


def _entropies(p: Tensor) -> tuple[Tensor, Tensor]:
    """Entropy and varentropy from one logarithm. On a single row the general readouts are mostly overhead."""
    log_p = p.clamp(min=1e-37).log()
    entropy = -(p * log_p).sum(-1)
    return entropy, (p * (log_p + entropy[..., None]).square()).sum(-1)


@torch.no_grad()
def _figures(attention: Tensor) -> Tensor:
    """[batch, 3], of one layer's last row."""
    rows = attention[:, :, -1] if attention.dtype == torch.float32 else attention.float()[:, :, -1]
    distance = (rows - rows.mean(1, keepdim=True)).abs().sum(-1) / 2
    return torch.stack((*_entropies(rows), 1 - distance), dim=1).mean(2)
