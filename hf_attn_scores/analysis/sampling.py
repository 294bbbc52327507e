"""Implements `EntropySampler`, which lets sampling depend on how the model is attending."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import LogitsProcessor

from ..maps.tensor import in_fp32
from .adapters import watcher_for


class StepStatistics(NamedTuple):
    """Tells a policy how sure the model is of the token that is about to be chosen. Each tensor is [batch].

    Attributes:
        logit_entropy: The entropy of the next token's distribution, in nats.
        logit_varentropy: The variance of its surprisal.
        attention_entropy: The entropy of the latest row of attention, in nats, as a mean over the watched heads.
        attention_varentropy: The variance of that row's surprisal, as a mean over the same heads.
        head_agreement: 1 minus the mean total-variation distance of a head from its layer's mean.

    Example:
        >>> seen = []
        >>> sampler = hfa.EntropySampler(model, lambda scores, statistics: seen.append(statistics) or scores)
        >>> prompt = tokenizer("Once upon", return_tensors="pt")
        >>> _ = model.generate(**prompt, max_new_tokens=1, logits_processor=[sampler])
        >>> seen[0].head_agreement.shape
        torch.Size([1])
        >>> del sampler
    """

    logit_entropy: Tensor
    logit_varentropy: Tensor
    attention_entropy: Tensor
    attention_varentropy: Tensor
    head_agreement: Tensor


Policy = Callable[[Tensor, StepStatistics], Tensor]


def default_policy(scores: Tensor, statistics: StepStatistics) -> Tensor:
    """Sets a temperature from 0.5, when the heads agree and the logits are sure, to 1.5 when neither is so."""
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

    Raises:
        TypeError: `policy` is not a function, or `model` is not a model.
        ValueError: The model does not run flash_scores or has a draft model, or `layers` is empty or names a layer that
            the model lacks. The error for such a layer is also a KeyError.

    Example:
        >>> def greedy_when_focused(scores, statistics):
        ...     return torch.where(statistics.attention_entropy[:, None] < 1.0, scores * 100, scores)
        >>> sampler = hfa.EntropySampler(model, greedy_when_focused)
        >>> prompt = tokenizer("Once upon", return_tensors="pt")
        >>> model.generate(**prompt, do_sample=True, max_new_tokens=1, logits_processor=[sampler]).shape
        torch.Size([1, 3])
        >>> del sampler  # it stops watching
    """

    def __init__(self, model: Any, policy: Policy | None = None, *, layers: Iterable[int | str] = (-1,)) -> None:
        self._watching = contextlib.ExitStack()
        if policy is not None and not callable(policy):
            raise TypeError(f"`policy` must be a function of (scores, statistics), not {policy!r}.")
        self._policy = policy or default_policy
        self._watcher = watcher_for(model, layers, _figures, self._watching)

    # Not weakref.finalize, which would keep a Llama alive: that holds on to its last logits processor.
    def __del__(self) -> None:
        if watching := vars(self).get("_watching"):
            watching.close()

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Apply the policy to the scores of the forward pass that has just run, as generation does at each step.

        Args:
            input_ids: The tokens so far.
            scores: The next token's logits: a tensor [batch, vocabulary], or from a Llama an array [vocabulary].

        Returns:
            The new scores, in the form of `scores`.

        Raises:
            RuntimeError: The sampler's own model has not just run, as with another model or with assisted decoding.
            ValueError: The policy did not return a tensor of the scores' shape.

        Example:
            >>> sampler = hfa.EntropySampler(model, lambda scores, statistics: scores / 2)
            >>> ids = tokenizer("Once upon", return_tensors="pt").input_ids
            >>> scores = model(ids).logits[:, -1]
            >>> torch.equal(sampler(ids, scores), scores / 2)
            True
            >>> del sampler
        """
        return self._watcher.process(self._reshape, input_ids, scores)

    def _reshape(self, scores: Tensor, figures: list[Tensor]) -> Tensor:
        attention = torch.stack([each.to(scores.device) for each in figures]).mean(0)
        statistics = StepStatistics(*_entropies(scores.float().softmax(-1)), *attention.unbind(1))
        changed = self._policy(scores.clone(), statistics)
        if not isinstance(changed, Tensor) or changed.shape != scores.shape:
            raise ValueError(f"`policy` must return scores of shape {list(scores.shape)}, not {changed!r:.80}.")
        return torch.where(self._watcher.is_end(scores.argmax(-1, keepdim=True)), scores, changed)


def _entropies(p: Tensor) -> tuple[Tensor, Tensor]:
    """Computes entropy and varentropy from one logarithm. On one row the general readouts are mostly overhead."""
    log_p = p.clamp(min=1e-37).log()
    entropy = -(p * log_p).sum(-1)
    return entropy, (p * (log_p + entropy[..., None]).square()).sum(-1)


@torch.no_grad()
def _figures(attention: Tensor) -> Tensor:
    """Reduces a layer's last row to its heads' mean entropy, varentropy and agreement, as [batch, 3]."""
    rows = attention[:, :, -1] if attention.dtype == torch.float32 else in_fp32(attention)[:, :, -1]
    distance = (rows - rows.mean(1, keepdim=True)).abs().sum(-1) / 2
    return torch.stack((*_entropies(rows), 1 - distance), dim=1).mean(2)
