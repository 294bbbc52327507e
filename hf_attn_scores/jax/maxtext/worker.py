"""Captures attention inside vLLM's TPU worker. An exception would kill the engine, so it fails sequences instead."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from ...engines.overrides import intercept, replaced
from ...vllm import startup, worker
from ...vllm.ledger import Ledger
from ...vllm.sequence import CapturedSequence
from . import seam, tap


class Worker(worker.Worker):
    """Extends vLLM's TPU worker so that `hf_attn_scores.vllm.generate` and the server capture a MaxText model.

    vLLM makes the instances. Pass ``worker_extension_cls="hf_attn_scores.jax.maxtext.Worker"`` to ``LLM``, or the flag
    of that name to ``vllm serve``. It has never run on a TPU, or inside vLLM's own TPU worker.

    Args:
        vllm_config: The engine's configuration, which vLLM passes by name.

    Raises:
        ValueError: vLLM or MaxText is starting in a mode that cannot be captured. The message names the setting.
        RuntimeError: This release of MaxText or tpu-inference is not laid out as we know it.

    Example:
        >>> issubclass(hfa.jax.maxtext.Worker, hfa.vllm.Worker)  # so all that works with one works with the other
        True
    """

    def _hfa_start(self, config: Any) -> Ledger[Any]:
        startup.check_modes(config)
        settings = {
            "pipeline_parallel_size": config.parallel_config.pipeline_parallel_size > 1,
            "enable_continue_decode": config.additional_config.get("enable_continue_decode"),
            "VLLM_XLA_CHECK_RECOMPILATION": os.environ.get("VLLM_XLA_CHECK_RECOMPILATION", "").lower() in ("1", "true"),
        }
        for setting in (name for name, is_set in settings.items() if is_set):
            startup.refuse(f"`{setting}` set", "Leave it out.")
        return _Capturer(self)


class _Capturer(Ledger[seam.MaxTextLayer]):
    """Follows the worker's steps, and taps the layers that the running sequences want."""

    def __init__(self, worker: Any) -> None:
        super().__init__(workers=1)
        self._worker = worker
        intercept(worker, "load_model", self._load_model)
        intercept(worker, "execute_model", self._execute_model)

    def _load_model(self, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        self.layers = seam.layers_of(self._worker.model_runner.model)
        if not hasattr(self._worker.model_runner, "model_fn"):
            raise seam.moved("the runner has no model_fn")

    def _execute_model(self, execute_model: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
        if not (running := [each for each in self.running_in(step, torch.device("cpu")) if each.parts]):
            return execute_model(step, *args, **kwargs)
        # The runner's bookkeeping cannot be done twice, so only its call of the compiled model is tapped.
        with replaced(self._worker.model_runner, "model_fn", functools.partial(self._run_tapped, step, running)):
            return execute_model(step, *args, **kwargs)

    def _run_tapped(
        self, step: Any, running: list[CapturedSequence], model_fn: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        """Runs the tapped program, or the usual one if that cannot be traced or compiled."""
        numbers, output = {number for sequence in running for number in sequence.parts}, None
        try:
            with tap.tapped(self._worker.model_runner.model, numbers) as arrivals:
                output = model_fn(*args, **kwargs)
            self._keep(step, numbers, arrivals)
        except Exception as error:
            for sequence in running:
                sequence.fail(str(error).rstrip(".") or repr(error))
        return model_fn(*args, **kwargs) if output is None else output

    def _keep(self, step: Any, numbers: set[int], arrivals: list[tap.Arrival]) -> None:
        batch = self._worker.model_runner.input_batch
        names = batch.req_ids[: batch.num_reqs]
        places = tap.places_in(arrivals, numbers, len(names))
        if [len(tokens) for tokens, _ in places] != [step.num_scheduled_tokens[name] for name in names]:
            raise seam.moved("the batch is not in the order of the runner's requests")
        sequences = [self._sequences.get(name) for name in names]
        self.make_room((each, length) for each, (_, length) in zip(sequences, places) if each and each.parts)
        tap.deliver(arrivals, self.layers, sequences)
