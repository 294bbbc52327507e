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

from ..engines.patching import replaced
from ..maps import storage
from ..settings import size_setting
from . import startup
from .protocol import KEY, Order
from .sequence import Sequence
from .transfer import Place, Staging, Step

_LIMIT = "HF_ATTN_SCORES_CAPTURE_BYTES"
_ABANDONED_AFTER_SECONDS = 3600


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
        self._staging = Staging()
        self.layers: dict[int, startup.Layer] = {}
        worker.load_model = functools.partial(self._load_model, worker.load_model)
        worker.execute_model = functools.partial(self._execute_model, worker.execute_model)
        for name in ("determine_available_memory", "compile_or_warm_up_model"):  # each may run the model
            setattr(worker, name, functools.partial(self._warm_up, getattr(worker, name)))

    @property
    def _held(self) -> int:
        return sum(sequence.nbytes for sequence in self._sequences.values())

    def _load_model(self, load_model: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        load_model(*args, **kwargs)
        self.layers = startup.decoder_layers(self._config)

    def _warm_up(self, warm_up: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return startup.check_keys_during(self.layers, functools.partial(warm_up, *args, **kwargs))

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
            hooks.callback(self._staging.end_step)
            try:
                begin = functools.cache(functools.partial(self._begin, self._places(step, hooks)))
                for number in {number for sequence in running for number in sequence.parts}:
                    attend = functools.partial(self._attend, number, running, begin)
                    hooks.enter_context(replaced(self.layers[number].module.impl, "forward", attend))
            except Exception as error:
                for sequence in running:
                    sequence.fail(repr(error))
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

        def places() -> list[Place]:
            batch = batches[-1] if is_v2 else runner.input_batch
            positions = batch.num_computed_tokens_np if is_v2 else batch.num_computed_tokens_cpu
            edges = itertools.accumulate((step.num_scheduled_tokens[name] for name in batch.req_ids), initial=0)
            return [
                Place(self._sequences[name], range(*tokens), int(position))
                for name, tokens, position in zip(batch.req_ids, itertools.pairwise(edges), positions)
                if name in self._sequences
            ]

        return places

    def _begin(self, places: Callable[[], list[Place]]) -> Step | None:
        """Plans the step's transfers. Past the limit, the sequences that grow most in it give way."""
        found = [place for place in places() if place.sequence.parts]
        growth = {sequence: sequence.expect(position + len(tokens)) for sequence, tokens, position in found}
        held = self._held
        for sequence in sorted(growth, key=lambda each: (growth[each], each.nbytes), reverse=True):
            if held <= self._limit:
                break
            held -= sequence.nbytes
            sequence.fail(
                f"the running requests' queries and keys would pass {self._limit:,} bytes. Choose fewer layers, heads "
                f"or rows, or raise {_LIMIT}"
            )
        if not (kept := [place for place in found if place.sequence.parts]):
            return None
        step = Step(kept, self.layers)
        self._staging.begin(step, self._worker.device)
        return step

    def _attend(
        self,
        number: int,
        running: list[Sequence],
        begin: Callable[[], Step | None],
        forward: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        failure = None
        try:
            if args[2] is None:  # vLLM may start without running the model
                self.layers[number].refusal = startup.NO_KEYS
                failure = f"in layer {number}, {startup.NO_KEYS}"
            elif step := begin():
                step.send(number, q=args[1], k=args[2])
        except Exception as error:
            failure = repr(error)
        if failure:
            for sequence in (each for each in running if number in each.parts):
                sequence.fail(failure)
        return forward(*args, **kwargs)

    def drop(self, is_unwanted: Callable[[Sequence], bool]) -> None:
        for name in [name for name, sequence in self._sequences.items() if is_unwanted(sequence)]:
            self._sequences.pop(name).fail("it was dropped")  # a step on its way may still refer to it

    def collect(self, ticket: str, pattern: str, generated: int) -> bytes | str:
        found = (
            each for name, each in self._sequences.items() if each.ticket == ticket and re.fullmatch(pattern, name)
        )
        if (sequence := next(found, None)) is None:
            return "Attention was not captured: the request never reached the model."
        self._staging.deliver()
        try:
            if sequence.failure is None:
                with torch.inference_mode():
                    return storage.to_bytes(sequence.result(generated))
            return f"Attention was not captured: {sequence.failure}."
        except Exception as error:
            return f"Attention was not captured: {str(error).rstrip('.') or repr(error)}."
        finally:
            self.drop(lambda each: each is sequence)
