"""Moves a step's queries and keys to the host, in one asynchronous transfer a layer, whatever the batch."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..spec import describe
from .sequence import CapturedSequence
from .startup import VllmLayer

_SMALL_STEP_BYTES = 64 << 20


class BatchEntry(NamedTuple):
    """Says where a sequence's tokens lie in the batch."""

    sequence: CapturedSequence
    tokens: range
    position: int  # of the first token, within its sequence


Run = tuple[range, tuple[int, ...]]  # tokens of the batch, and the heads wanted of each


class _Layout(NamedTuple):
    """Orders the vectors that a layer gathers: each sequence's queries, then each sequence's keys."""

    sharers: list[int]  # which of the step's entries have a part in the layer
    edges: list[int]  # between the runs
    start: int  # of its columns in the step's index


def _index(runs: list[Run]) -> np.ndarray:
    """Lists the token and the head of every vector in `runs`, token by token, as [2, vectors]."""
    firsts, counts, widths = np.array([(tokens.start, len(tokens), len(heads)) for tokens, heads in runs]).T
    heads = np.fromiter(itertools.chain.from_iterable(heads for _, heads in runs), np.int64)
    sizes = counts * widths
    run = np.repeat(np.arange(len(runs)), sizes)
    token, column = np.divmod(np.arange(len(run)) - (sizes.cumsum() - sizes)[run], widths[run])
    return np.stack([firsts[run] + token, heads[(widths.cumsum() - widths)[run] + column]])


class StepTransfer:
    """Copies one forward pass's wanted queries and keys, through one pinned buffer, into the captured sequences."""

    def __init__(self, entries: list[BatchEntry], layers: Mapping[int, VllmLayer]) -> None:
        self._entries, self._layers = entries, layers
        self._tokens = max(entry.tokens.stop for entry in entries)
        rows = [sequence.wanted_rows(position, tokens) for sequence, tokens, position in entries]
        runs: list[Run] = []
        layouts: dict[tuple[Any, ...], _Layout] = {}  # most often, one serves every layer
        self._regions: dict[int, tuple[_Layout, slice]] = {}  # with the layer's bytes in the buffer
        vectors = size = 0
        for number in sorted({number for entry in entries for number in entry.sequence.parts}):
            parts = [entry.sequence.parts.get(number) for entry in entries]
            if (key := tuple(part and (part.queries.heads, part.keys.heads) for part in parts)) not in layouts:
                own = [(row, part.queries.heads) for row, part in zip(rows, parts) if part]
                own += [(entry.tokens, part.keys.heads) for entry, part in zip(entries, parts) if part]
                edges = list(itertools.accumulate((len(tokens) * len(heads) for tokens, heads in own), initial=0))
                layouts[key] = _Layout([at for at, part in enumerate(parts) if part], edges, vectors)
                runs, vectors = runs + own, vectors + edges[-1]
            start, size = size, size + layouts[key].edges[-1] * layers[number].vector_bytes
            self._regions[number] = layouts[key], slice(start, size)
        self._index = torch.from_numpy(_index(runs))
        self.nbytes = self._index.nbytes + size
        self._arrivals: dict[int | None, Any] = {}  # an event for each layer that was sent, and one for the index

    def begin(self, buffer: Tensor, device: torch.device) -> None:
        """Sends the index to the device. `buffer` holds bytes, and is this step's until `deliver` returns."""
        index, self._buffer = buffer[: self._index.nbytes], buffer[self._index.nbytes :]
        self._index = index.view(torch.int64).view(2, -1).copy_(self._index).to(device, non_blocking=True)
        self._mark(None)

    def send(self, number: int, q: Tensor, k: Tensor) -> None:
        """Starts the transfer of a layer's `q` [tokens, heads, size] and `k` [tokens, KV heads, size]."""
        if number not in self._regions:
            return
        (sharers, edges, start), region = self._regions[number]
        layer, split = self._layers[number], edges[len(sharers)]
        size, heads, kv_heads = layer.module.head_size, layer.module.num_heads, layer.module.num_kv_heads
        gathered = q.new_empty(edges[-1], size)
        for values, count, first, last in ((q, heads, 0, split), (k, kv_heads, split, edges[-1])):
            # On a GPU, an index that is out of bounds would end the process.
            if len(values) < self._tokens or values.shape[1:] != (count, size) or values.dtype != layer.dtype:
                raise ValueError(
                    f"layer {number} got {describe(values)}, not {[self._tokens, count, size]} {layer.dtype}"
                )
            index = self._index[:, start + first : start + last].unbind()
            torch.ops.aten.index.Tensor_out(values, index, out=gathered[first:last])
        self._buffer[region].view(layer.dtype).copy_(gathered.view(-1), non_blocking=True)
        self._mark(number)

    def _mark(self, number: int | None) -> None:
        self._arrivals[number] = torch.get_device_module(self._index.device.type).Event()
        self._arrivals[number].record()

    def deliver(self) -> None:
        """Waits for each layer that was sent, and gives each sequence a copy of its share."""
        for number, arrival in self._arrivals.items():
            arrival.synchronize()
            if number is None:
                continue
            (sharers, edges, _), region = self._regions[number]
            arrived, width = self._buffer[region].numpy().data, self._layers[number].vector_bytes
            shares = [arrived[first * width : last * width] for first, last in itertools.pairwise(edges)]
            for at, q, k in zip(sharers, shares, shares[len(sharers) :]):
                sequence, _, position = self._entries[at]
                try:
                    sequence.add(number, position, q, k)
                except Exception as error:
                    sequence.fail(repr(error))

    def fail(self, reason: str) -> None:
        for entry in self._entries:
            entry.sequence.fail(reason)


class Staging:
    """Owns the pinned memory that steps pass through: two buffers for small steps in turn, and one for large steps.

    A small step is delivered once the next has been launched, so that the host can stay ahead of the device. A large
    one is delivered as it runs, since a second buffer of its size would cost more than the wait.
    """

    def __init__(self) -> None:
        self._buffers: dict[int | None, Tensor] = {}
        self._pending: list[StepTransfer] = []
        self._turn = 0  # the small buffer that a pending step may be in

    def begin(self, step: StepTransfer, device: torch.device) -> None:
        slot = None if step.nbytes > _SMALL_STEP_BYTES else 1 - self._turn
        if slot not in self._buffers or len(self._buffers[slot]) < step.nbytes:
            size = 1 << (step.nbytes - 1).bit_length()  # torch rounds pinned memory up to this in any case
            self._buffers[slot] = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type != "cpu")
        step.begin(self._buffers[slot], device)
        self._pending.append(step)
        self._turn = 1 - self._turn

    def end_step(self) -> None:
        """Frees a buffer for the next step, whatever its size."""
        is_small = bool(self._pending) and self._pending[-1].nbytes <= _SMALL_STEP_BYTES
        self.deliver(keep=int(is_small))

    def deliver(self, keep: int = 0) -> None:
        """Delivers all steps but the latest `keep`, in order, since a later one may read a token again."""
        while len(self._pending) > keep:
            step = self._pending.pop(0)
            try:
                step.deliver()
            except Exception as error:
                step.fail(repr(error))
