"""Keeps account of the sequences that a worker captures, from their admission to their collection."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import torch

from ..maps import storage
from ..settings import size_setting
from .protocol import KEY, Order
from .sequence import CapturableLayer, CapturedSequence
from .startup import logger

_LIMIT = "HF_ATTN_SCORES_CAPTURE_BYTES"
_ABANDONED_AFTER_SECONDS = 3600

OwnLayer = TypeVar("OwnLayer", bound=CapturableLayer)


class Ledger(Generic[OwnLayer]):
    """Holds one worker's captured sequences, within its share of the memory limit."""

    layers: Mapping[int, OwnLayer]

    def __init__(self, workers: int) -> None:
        import psutil  # here, so that the package imports in a tree that was never installed

        self._limit = int(size_setting(_LIMIT) or psutil.virtual_memory().total / 4) // workers
        self._sequences: dict[str, CapturedSequence] = {}
        self.layers = {}

    @property
    def _held(self) -> int:
        return sum(sequence.nbytes for sequence in self._sequences.values())

    def running_in(self, step: Any, device: torch.device) -> list[CapturedSequence]:
        """Notes which requests begin and end with a step of the scheduler, and returns the captured ones in it."""
        for request in step.scheduled_new_reqs:
            if request.sampling_params and KEY in (request.sampling_params.extra_args or ()):
                self._admit(request, device)
        if not self._sequences:
            return []
        for name in step.finished_req_ids & self._sequences.keys():
            self._sequences[name].finished_at = time.monotonic()
        return [self._sequences[name] for name in step.num_scheduled_tokens if name in self._sequences]

    def _admit(self, request: Any, device: torch.device) -> None:
        long_ago = time.monotonic() - _ABANDONED_AFTER_SECONDS
        self.drop(lambda sequence: sequence.finished_at is not None and sequence.finished_at < long_ago)
        if request.req_id in self._sequences:  # it is back after a preemption
            return
        try:
            order = Order.read(request.sampling_params.extra_args[KEY])
            prompt = request.prompt_embeds if request.prompt_token_ids is None else request.prompt_token_ids
            self._sequences[request.req_id] = CapturedSequence(order, len(prompt), self.layers, device)
        except Exception as error:
            logger.warning("Not capturing attention: extra_args[%r] is not ours (%.200r).", KEY, error)

    def make_room(self, lengths: Iterable[tuple[CapturedSequence, int]]) -> None:
        """Counts the lengths that sequences are about to reach. Past the limit, the fastest-growing ones fail."""
        growth = {sequence: sequence.expect(length) for sequence, length in lengths}
        held = self._held
        for sequence in sorted(growth, key=lambda each: (growth[each], each.nbytes), reverse=True):
            if held <= self._limit:
                break
            held -= sequence.nbytes
            sequence.fail(
                f"the running requests' queries and keys would pass {self._limit:,} bytes. Choose fewer layers, heads "
                f"or rows, or raise {_LIMIT}"
            )

    def drop(self, is_unwanted: Callable[[CapturedSequence], bool]) -> None:
        for name in [name for name, sequence in self._sequences.items() if is_unwanted(sequence)]:
            self._sequences.pop(name).fail("it was dropped")  # a step on its way may still refer to it

    def collect(self, ticket: str, pattern: str, generated: int) -> bytes | str:
        """Removes a sequence, and returns its result or why it has none. The reply's last token has no row."""
        found = (one for name, one in self._sequences.items() if one.ticket == ticket and re.fullmatch(pattern, name))
        if (sequence := next(found, None)) is None:
            return "Attention was not captured: the request never reached the model."
        try:
            if sequence.failure is None:
                with torch.inference_mode():
                    return storage.to_bytes(sequence.result(sequence.prompt_length + max(generated - 1, 0)))
            return f"Attention was not captured: {sequence.failure}."
        except Exception as error:
            return f"Attention was not captured: {str(error).rstrip('.') or repr(error)}."
        finally:
            self.drop(lambda each: each is sequence)
