"""Captures attention inside a vLLM worker. An exception would kill the engine, so it fails one sequence instead."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

from ..engines.overrides import intercept, replaced
from . import protocol, startup
from .ledger import Ledger
from .sequence import CapturedSequence
from .transfer import BatchEntry, Staging, StepTransfer


class Worker:
    """Extends vLLM's workers so that they capture the attention of the requests that ask for it.

    vLLM makes the instances. Pass ``worker_extension_cls="hf_attn_scores.vllm.Worker"`` to ``LLM``, or the flag of that
    name to ``vllm serve``. An extension of your own can inherit from it. It turns off full CUDA graphs and the fusions
    of RoPE with the cache, which would hide queries and keys.

    Args:
        vllm_config: The engine's configuration, which vLLM passes by name.

    Raises:
        ValueError: vLLM is starting in a mode that cannot be captured, such as with a quantised KV cache, latent
            attention or speculative decoding. The message names the setting to change.

    Example:
        >>> # Given `hfa`, and `llm = LLM(name, worker_extension_cls="hf_attn_scores.vllm.Worker")` for SmolLM2-135M.
        >>> from vllm import SamplingParams
        >>> (output,) = hfa.vllm.generate(llm, "Paris is in", SamplingParams(max_tokens=1), readout="entropy")
        >>> len(output.outputs[0].attentions)  # the workers have reduced every layer
        30
    """

    _hfa_capturer: Ledger[Any]  # the hfa_ methods are for this package, and are not public

    # vLLM mixes this class in behind its own, so `__new__` is our only method that runs before the model loads.
    def __new__(cls, *args: Any, **kwargs: Any) -> Worker:
        worker, config = super().__new__(cls), kwargs["vllm_config"]
        if config.parallel_config.worker_extension_cls:  # the mix-in outlives an engine that ran in this process
            worker._hfa_capturer = worker._hfa_start(config)
        return worker

    def _hfa_start(self, config: Any) -> Ledger[Any]:
        startup.adapt(config)
        return _Capturer(self, config)

    def hfa_describe(self) -> list[list[Any]]:
        return protocol.describe(self._hfa_capturer.layers)

    def hfa_collect(self, ticket: str, pattern: str, generated: int) -> bytes | str:
        return self._hfa_capturer.collect(ticket, pattern, generated)

    def hfa_discard(self, ticket: str) -> None:
        self._hfa_capturer.drop(lambda sequence: sequence.ticket == ticket)


class _Capturer(Ledger[startup.VllmLayer]):
    """Follows one worker's steps, and keeps the queries and keys of the sequences that have an `Order`."""

    def __init__(self, worker: Any, config: Any) -> None:
        super().__init__(config.parallel_config.world_size)
        self._worker, self._config, self._staging = worker, config, Staging()
        intercept(worker, "load_model", self._load_model)
        intercept(worker, "execute_model", self._execute_model)
        for name in ("determine_available_memory", "compile_or_warm_up_model"):  # each may run the model
            intercept(worker, name, self._warm_up)

    def _load_model(self, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        self.layers = startup.decoder_layers(self._config)

    def _warm_up(self, warm_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return startup.check_keys_during(self.layers, functools.partial(warm_up, *args, **kwargs))

    def _execute_model(self, execute_model: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
        running = self.running_in(step, self._worker.device)
        if not self._sequences:
            return execute_model(step, *args, **kwargs)
        with contextlib.ExitStack() as hooks:
            hooks.callback(self._staging.end_step)
            try:
                begin = functools.cache(functools.partial(self._begin, self._entries(step, hooks)))
                for number in {number for sequence in running for number in sequence.parts}:
                    attend = functools.partial(self._attend, number, running, begin)
                    hooks.enter_context(replaced(self.layers[number].module.impl, "forward", attend))
            except Exception as error:
                for sequence in running:
                    sequence.fail(repr(error))
            return execute_model(step, *args, **kwargs)

    def _entries(self, step: Any, hooks: contextlib.ExitStack) -> Callable[[], list[BatchEntry]]:
        """Returns a way to find each sequence in the batch, whose order is decided only once the step is under way."""
        runner, batches = self._worker.model_runner, []

        def prepare_inputs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            batches.append(original(*args, **kwargs))
            return batches[-1]

        if is_v2 := hasattr(runner, "prepare_inputs"):
            hooks.enter_context(replaced(runner, "prepare_inputs", prepare_inputs))

        def entries() -> list[BatchEntry]:
            batch = batches[-1] if is_v2 else runner.input_batch
            positions = batch.num_computed_tokens_np if is_v2 else batch.num_computed_tokens_cpu
            edges = itertools.accumulate((step.num_scheduled_tokens[name] for name in batch.req_ids), initial=0)
            return [
                BatchEntry(self._sequences[name], range(*tokens), int(position))
                for name, tokens, position in zip(batch.req_ids, itertools.pairwise(edges), positions)
                if name in self._sequences
            ]

        return entries

    def _begin(self, entries: Callable[[], list[BatchEntry]]) -> StepTransfer | None:
        """Plans the step's transfers."""
        found = [entry for entry in entries() if entry.sequence.parts]
        self.make_room((sequence, position + len(tokens)) for sequence, tokens, position in found)
        if not (kept := [entry for entry in found if entry.sequence.parts]):
            return None
        transfer = StepTransfer(kept, self.layers)
        self._staging.begin(transfer, self._worker.device)
        return transfer

    def _attend(
        self,
        number: int,
        running: list[CapturedSequence],
        begin: Callable[[], StepTransfer | None],
        forward: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        failure = None
        try:
            if args[2] is None:  # vLLM may start without running the model
                self.layers[number].refusal = startup.NO_KEYS
                failure = f"in layer {number}, {startup.NO_KEYS}"
            elif transfer := begin():
                transfer.send(number, q=args[1], k=args[2])
        except Exception as error:
            failure = repr(error)
        if failure:
            for sequence in (each for each in running if number in each.parts):
                sequence.fail(failure)
        return forward(*args, **kwargs)

    def collect(self, ticket: str, pattern: str, generated: int) -> bytes | str:
        self._staging.deliver()
        return super().collect(ticket, pattern, generated)
