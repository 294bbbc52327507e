"""The worker's side. An exception here would kill the engine, so each becomes one sequence's failure."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch import Tensor

from ..engines.patching import replaced
from ..maps import storage
from ..settings import size_setting
from . import startup
from .protocol import KEY, Order
from .sequence import Sequence

_LIMIT = "HF_ATTN_SCORES_CAPTURE_BYTES"
_ABANDONED_AFTER_SECONDS = 3600

Place = tuple[Sequence, slice, int]  # a sequence's tokens within the batch, and the position of the first


class Worker:
    """Captures attention in vLLM: pass ``worker_extension_cls="hf_attn_scores.vllm.Worker"``."""

    _hfa_capturer: _Capturer  # the hfa_ methods are for this package, and are not public

    # vLLM mixes this class in behind its own, which leaves this as the only method that runs before the model loads.
    def __new__(cls, *args: Any, **kwargs: Any) -> Worker:
        worker, config = super().__new__(cls), kwargs["vllm_config"]
        if config.parallel_config.worker_extension_cls:  # the mix-in outlives an engine that ran in this process
            startup.adapt(config)
            worker._hfa_capturer = _Capturer(worker, config)
        return worker

    def hfa_describe(self) -> list[list[Any]]:
        layers = self._hfa_capturer.layers.items()
        return [[number, layer.all_heads, [layer.window, layer.chunk], layer.refusal] for number, layer in layers]

    def hfa_collect(self, ticket: str, pattern: str, generated: int) -> bytes | str:
        return self._hfa_capturer.collect(ticket, pattern, generated)

    def hfa_discard(self, ticket: str) -> None:
        self._hfa_capturer.drop(lambda sequence: sequence.ticket == ticket)


class _Capturer:
    def __init__(self, worker: Any, config: Any) -> None:
        self._worker, self._config = worker, config
        self._limit = (
            int(size_setting(_LIMIT) or psutil.virtual_memory().total / 4) // config.parallel_config.world_size
        )
        self._sequences: dict[str, Sequence] = {}
        self._held = 0
        self.layers: dict[int, startup.Layer] = {}
        worker.load_model = functools.partial(self._load_model, worker.load_model)
        worker.execute_model = functools.partial(self._execute_model, worker.execute_model)

    def _load_model(self, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        self.layers = startup.decoder_layers(self._config)

    def _execute_model(self, execute_model: Callable[..., Any], step: Any, *args: Any, **kwargs: Any) -> Any:
        for request in step.scheduled_new_reqs:
            if request.sampling_params and KEY in (request.sampling_params.extra_args or ()):
                self._admit(request)
        if not self._sequences:
            return execute_model(step, *args, **kwargs)
        for name in step.finished_req_ids & self._sequences.keys():
            self._sequences[name].finished_at = time.monotonic()
        running = [self._sequences[name] for name in step.num_scheduled_tokens if name in self._sequences]
        with contextlib.ExitStack() as hooks:
            try:
                places = self._places(step, hooks)
                for number in {number for sequence in running for number in sequence.parts}:
                    impl = self.layers[number].module.impl
                    hooks.enter_context(replaced(impl, "forward", functools.partial(self._attend, number, places)))
            except Exception as error:
                self._fail(running, repr(error))
            return execute_model(step, *args, **kwargs)

    def _admit(self, request: Any) -> None:
        long_ago = time.monotonic() - _ABANDONED_AFTER_SECONDS
        self.drop(lambda sequence: sequence.finished_at is not None and sequence.finished_at < long_ago)
        if request.req_id in self._sequences:  # it is back after a preemption
            return
        try:
            order = Order.read(request.sampling_params.extra_args[KEY])
            prompt = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
            self._sequences[request.req_id] = Sequence(order, len(prompt), self.layers, self._worker.device)
        except Exception as error:
            startup.logger.warning("Not capturing attention: extra_args[%r] is not ours (%.200r).", KEY, error)

    def _places(self, step: Any, hooks: contextlib.ExitStack) -> Callable[[], list[Place]]:
        """The runner decides the order of the batch only once the step is under way."""
        runner, batches = self._worker.model_runner, []

        def prepare_inputs(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            batches.append(original(*args, **kwargs))
            return batches[-1]

        if is_v2 := hasattr(runner, "prepare_inputs"):
            hooks.enter_context(replaced(runner, "prepare_inputs", prepare_inputs))

        @functools.cache
        def places() -> list[Place]:
            batch = batches[-1] if is_v2 else runner.input_batch
            positions = batch.num_computed_tokens_np if is_v2 else batch.num_computed_tokens_cpu
            edges = itertools.accumulate((step.num_scheduled_tokens[name] for name in batch.req_ids), initial=0)
            return [
                (self._sequences[name], slice(*tokens), int(position))
                for name, tokens, position in zip(batch.req_ids, itertools.pairwise(edges), positions)
                if name in self._sequences
            ]

        return places

    def _attend(
        self, number: int, places: Callable[[], list[Place]], forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            for place in places():
                self._keep(number, *place, q=args[1], k=args[2])
        except Exception as error:
            self._fail([each for each in self._sequences.values() if each.finished_at is None], repr(error))
        return forward(*args, **kwargs)

    def _keep(self, layer: int, sequence: Sequence, tokens: slice, position: int, q: Tensor, k: Tensor) -> None:
        if layer not in sequence.parts:
            return
        try:
            self._held += sequence.add(layer, position, q[tokens], k[tokens])
        except Exception as error:
            self._fail([sequence], repr(error))
        if self._held > self._limit:
            self._fail(
                [sequence],
                f"the running requests' queries and keys would pass {self._limit:,} bytes. Choose fewer layers, heads "
                f"or rows, or raise {_LIMIT}",
            )

    def _fail(self, sequences: list[Sequence], reason: str) -> None:
        for sequence in sequences:
            self._held -= sequence.nbytes
            sequence.fail(reason)

    def drop(self, is_unwanted: Callable[[Sequence], bool]) -> None:
        for name in [name for name, sequence in self._sequences.items() if is_unwanted(sequence)]:
            self._held -= self._sequences.pop(name).nbytes

    def collect(self, ticket: str, pattern: str, generated: int) -> bytes | str:
        found = (
            each for name, each in self._sequences.items() if each.ticket == ticket and re.fullmatch(pattern, name)
        )
        if (sequence := next(found, None)) is None:
            return "Attention was not captured: the request never reached the model."
        self.drop(lambda each: each is sequence)
        try:
            if sequence.failure is None:
                with torch.inference_mode():
                    return storage.to_bytes(sequence.result(generated))
        except Exception as error:
            sequence.fail(str(error).rstrip(".") or repr(error))
        return f"Attention was not captured: {sequence.failure}."
