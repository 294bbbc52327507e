"""The queries and keys of one sequence, as they arrive in a worker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..engines.scoring import HeadChoice, attention_map
from ..maps import nodes
from ..maps.tensor import AttentionMap, unwrap, wrap
from .protocol import Order
from .startup import Layer

_TENSOR_OVERHEAD = 512  # bytes, which matter when a tensor holds one token


class _Chunks:
    """Some heads of a tensor [tokens, heads, size], kept in host memory by position."""

    def __init__(self, heads: list[int], device: torch.device) -> None:
        self._heads = torch.tensor(heads, device=device)
        self._chunks: list[tuple[int, Tensor]] = []
        self._end = self.nbytes = 0

    def add(self, first: int, values: Tensor) -> None:
        chunk = values.index_select(1, self._heads).to("cpu", non_blocking=True)
        end = first + len(chunk)
        if first < self._end:  # a preempted request is read again
            self._chunks = [(at, old) for at, old in self._chunks if at < first or at + len(old) > end]
            self.nbytes = sum(old.nbytes + _TENSOR_OVERHEAD for _, old in self._chunks)
        self._chunks.append((first, chunk))
        self._end, self.nbytes = max(self._end, end), self.nbytes + chunk.nbytes + _TENSOR_OVERHEAD

    def joined(self, positions: range, size: int, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(len(positions), len(self._heads), size, dtype=dtype)
        is_held = bytearray(len(positions))
        for first, chunk in self._chunks:
            start, stop = max(first, positions.start), min(first + len(chunk), positions.stop)
            if start < stop:
                place = slice(start - positions.start, stop - positions.start)
                whole[place], is_held[place] = chunk[start - first : stop - first], b"\1" * (stop - start)
        if 0 in is_held:
            raise RuntimeError(
                f"token {positions[is_held.index(0)]} never went through this worker's attention. A KV connector, "
                "which loads keys from elsewhere, is the usual cause"
            )
        return whole


class Sequence:
    def __init__(self, order: Order, prompt_length: int, layers: Mapping[int, Layer], device: torch.device) -> None:
        self.ticket, self._selection = order
        self._prompt_length, self._layers, self._device = prompt_length, layers, device
        self.failure: str | None = None
        self.finished_at: float | None = None
        self.parts: dict[int, tuple[HeadChoice, _Chunks, _Chunks]] = {}
        for number, heads in self._selection.heads.items():
            layer = layers.get(number)  # another stage of a pipeline may have it
            if layer and (own := [layer.own_heads.index(head) for head in heads if head in layer.own_heads]):
                choice = HeadChoice.of(own, layer.group)
                self.parts[number] = choice, _Chunks(choice.heads, device), _Chunks(choice.kv_heads, device)
        # However long the reply grows, the wanted rows lie between these.
        self._first_row = self._selection.row_range(prompt_length, prompt_length).start
        self._last_row = self._selection.row_range(prompt_length, 2**62).stop
        self._dtype = torch.float32

    @property
    def nbytes(self) -> int:
        return sum(queries.nbytes + keys.nbytes for _, queries, keys in self.parts.values())

    def fail(self, reason: str) -> None:
        self.failure, self.parts = self.failure or reason, {}

    def add(self, layer: int, first: int, q: Tensor, k: Tensor) -> int:
        """Returns the bytes that it grew by."""
        _, queries, keys = self.parts[layer]
        before, self._dtype = queries.nbytes + keys.nbytes, q.dtype
        keys.add(first, k)
        start, stop = max(first, self._first_row), min(first + len(q), self._last_row)
        if start < stop:
            queries.add(start, q[start - first : stop - first])
        return queries.nbytes + keys.nbytes - before

    def result(self, generated: int) -> dict[int, tuple[list[int], Any]]:
        """For each layer, this rank's heads and their map or readout. The reply's last token has no row."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)  # the copies did not block
        length = self._prompt_length + max(generated - 1, 0)
        rows = self._selection.row_range(self._prompt_length, length)
        end = torch.arange(len(rows)) + rows.start + 1
        results = {}
        for number, (choice, queries, keys) in self.parts.items():
            layer = self._layers[number]
            start = (end - 1) // layer.chunk * layer.chunk if layer.chunk else end - (layer.window or length)
            q, k = (
                chunks.joined(positions, layer.module.head_size, self._dtype).to(self._device)
                for chunks, positions in ((queries, rows), (keys, range(length)))
            )
            reduced = self._selection.reduce(attention_map(q, k, start, end, layer.scoring(), choice))
            results[number] = [layer.own_heads[head] for head in choice.heads], _on_host(reduced)
        return results


def _on_host(result: Any) -> Any:
    """A layer at a time, since the KV cache leaves a GPU little room."""
    if isinstance(result, AttentionMap):
        lazy = unwrap(result)
        return wrap(lazy.with_node(nodes.map_tensors(lazy.node, Tensor.cpu)))
    return {name: each.cpu() for name, each in result.items()} if isinstance(result, dict) else result.cpu()
