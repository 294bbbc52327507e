"""Keeps the queries and keys of one sequence, as they arrive in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..engines.scoring import HeadChoice, Scoring, note_origin, score_on
from .protocol import Order


class CapturableLayer(Protocol):
    """Describes this rank's share of one attention layer."""

    all_heads: int  # of every rank
    refusal: str | None  # why it cannot be captured
    own_heads: range
    group: int  # query heads for each KV head
    head_size: int
    dtype: torch.dtype
    window: int | None
    chunk: int | None

    def scoring(self) -> Scoring: ...


class _Vectors:
    """Keeps some heads of a tensor [tokens, heads, size], from position `first` on, as bytes in pageable memory."""

    def __init__(self, heads: list[int], size: int, dtype: torch.dtype, first: int) -> None:
        self.heads, self.token_bytes = tuple(heads), len(heads) * size * dtype.itemsize
        self._size, self._dtype, self._first, self._bytes = size, dtype, first, bytearray()

    def put(self, position: int, values: memoryview) -> None:
        """Stores values from `position` on. Values that would leave a gap are dropped, and `read` names the gap."""
        start = (position - self._first) * self.token_bytes
        if start == len(self._bytes):
            self._bytes += values
        elif start < len(self._bytes):  # a preempted request is read again
            self._bytes[start : start + len(values)] = values

    def read(self, positions: range) -> Tensor:
        shape = (len(positions), len(self.heads), self._size)
        if not positions:
            return torch.empty(shape, dtype=self._dtype, device="cpu")
        end = self._first + len(self._bytes) // self.token_bytes
        if end < positions.stop:
            raise RuntimeError(
                f"token {end} never went through this worker's attention. A KV connector or a cached prefix, which "
                "brings keys from elsewhere, is the usual cause"
            )
        held = torch.frombuffer(self._bytes, dtype=self._dtype).view(-1, *shape[1:])
        return held[positions.start - self._first : positions.stop - self._first]


class _Part(NamedTuple):
    """Holds what a sequence keeps of one layer."""

    choice: HeadChoice
    queries: _Vectors
    keys: _Vectors


class CapturedSequence:
    """Keeps what an order wants of one sequence on this rank, and scores it once the sequence has ended."""

    def __init__(
        self, order: Order, prompt_length: int, layers: Mapping[int, CapturableLayer], device: torch.device
    ) -> None:
        self.ticket, self._selection = order
        self.prompt_length, self._layers, self._device = prompt_length, layers, device
        self.failure: str | None = None
        self.finished_at: float | None = None
        # However long the reply grows, the wanted rows lie between these two.
        self._first_row = self._selection.row_range(prompt_length, prompt_length).start
        self._last_row = self._selection.row_range(prompt_length, 2**62).stop
        self.parts: dict[int, _Part] = {}
        for number, heads in self._selection.heads.items():
            layer = layers.get(number)  # another stage of a pipeline may have it
            if layer and (own := [layer.own_heads.index(head) for head in heads if head in layer.own_heads]):
                choice, vector = HeadChoice.of(own, layer.group), (layer.head_size, layer.dtype)
                queries, keys = _Vectors(choice.heads, *vector, self._first_row), _Vectors(choice.kv_heads, *vector, 0)
                self.parts[number] = _Part(choice, queries, keys)
        self._row_bytes = sum(part.queries.token_bytes for part in self.parts.values())
        self._key_bytes = sum(part.keys.token_bytes for part in self.parts.values())
        self.nbytes = 0

    def fail(self, reason: str) -> None:
        self.failure, self.parts, self.nbytes = self.failure or reason, {}, 0

    def wanted_rows(self, position: int, tokens: range) -> range:
        """Returns the part of `tokens` whose queries are kept. The first token is at `position` in the sequence."""
        return tokens[max(self._first_row - position, 0) : max(self._last_row - position, 0)]

    def expect(self, length: int) -> int:
        """Counts the first `length` tokens in `nbytes` before they arrive, and returns what that grew by."""
        before, rows = self.nbytes, len(self.wanted_rows(0, range(length)))
        self.nbytes = max(before, length * self._key_bytes + rows * self._row_bytes)
        return self.nbytes - before

    def add(self, layer: int, first: int, q: memoryview, k: memoryview) -> None:
        """Copies in the keys of the tokens from position `first` on, and the queries of their wanted rows."""
        if part := self.parts.get(layer):  # the sequence may have failed during the transfer
            part.keys.put(first, k)
            part.queries.put(max(first, self._first_row), q)

    def result(self, length: int) -> dict[int, tuple[list[int], Any]]:
        """Gives this rank's heads of each layer, with their map or readout over the first `length` tokens."""
        rows = self._selection.row_range(self.prompt_length, length)
        end = torch.arange(len(rows)) + rows.start + 1
        results = {}
        for number, (choice, queries, keys) in self.parts.items():
            layer = self._layers[number]
            start = (end - 1) // layer.chunk * layer.chunk if layer.chunk else end - (layer.window or length)
            k, q = keys.read(range(length)), queries.read(rows)
            result = score_on(self._device, self._selection, q, k, start, end, layer.scoring(), choice)
            results[number] = (heads := [layer.own_heads[head] for head in choice.heads]), result
            if self._selection.readout is None:
                note_origin(result, number, heads, rows.start)
        return results
