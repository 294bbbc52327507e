"""Finds attention in a ggml graph while it runs, and puts it at token positions."""

from __future__ import annotations

import ctypes
import math
import re
from collections import Counter
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np
import torch

from ..engines.scoring import Scoring
from .ggml import Ggml, Node, unknown_graph

_LAYER_IN_NAME = re.compile(rb"-(\d+)")
_KEY_CACHE = re.compile(rb"cache_\w*k_l\d+")


class LayerStep(NamedTuple):
    """Holds one layer's attention inputs for a run of tokens."""

    layer: int
    first: int  # position
    q: np.ndarray  # [tokens, heads, size]
    k: np.ndarray  # [tokens, KV heads, size], as the cache holds them
    seen: np.ndarray  # [tokens, 2]: each row's first position and the one after its last
    scoring: Scoring
    mask_address: int  # the same on every device


class _Cache:
    """Tracks the position in each cell of a key cache. The two differ, since a sliding cache wraps around."""

    def __init__(self, size: int) -> None:
        self.position_of = np.full(size + 1, -1)  # the last is for the cell -1, which is padding
        self.latest = np.empty(0, np.int64)
        self.written = 0  # in this call of llama_decode


class _AttentionInputs(NamedTuple):
    """Holds the queries and new keys of a product or a flash attention node, until its mask is known."""

    address: int
    layer: int
    first: int
    q: np.ndarray
    k: np.ndarray
    cache: _Cache | None


class GraphReader:
    """Turns the nodes that the graph filter lets through into a `LayerStep` for each wanted layer.

    A source that lies on another device than its node is swapped for a bare copy. Only its original tells what it is,
    while its values must come from the copy, since the original's memory may have been reused.
    """

    def __init__(self, ggml: Ggml, find_original: Callable[[int], int | None]) -> None:
        self._ggml, self._operations, self._find_original = ggml, ggml.operations, find_original
        self._caches: dict[int, _Cache] = {}
        self._layer_named: dict[bytes, int] = {}
        self._scorings: dict[int, Scoring] = {}
        self.begin(0, (), lambda step: None)

    def begin(self, first: int, layers: Container[int] | None, deliver: Callable[[LayerStep], None]) -> None:
        """Prepares for a call of llama_decode, which may run several graphs. `layers` is None for all."""
        self._first, self._layers, self._deliver = first, layers, deliver
        self.tokens_read: Counter[int] = Counter()
        self._inputs: dict[tuple[int, int], np.ndarray] = {}  # what was made of an input, by address and position
        self._product: _AttentionInputs | RuntimeError | None = None
        for cache in self._caches.values():
            cache.written = 0

    def visit(self, node: Node) -> None:
        """Reads one node: a finished product or flash attention, a pending cache write, or a masked softmax."""
        operation = node.op
        if operation == self._operations.set_rows:
            self._note_cells(node)
        elif operation == self._operations.mul_mat:
            # Its queries may be overwritten by the time that the softmax has run.
            try:
                if self._original(node.source(0)).op == self._operations.permute:
                    self._product = self._read(node, q=node.source(1), k=node.source(0))
            except RuntimeError as error:  # it matters only if this turns out to be attention
                self._product = error
        elif operation == self._operations.soft_max:
            if node.src[1] and self._product:
                if isinstance(self._product, RuntimeError):
                    raise self._product
                self._finish_softmax(node, self._product)
            self._product = None
        elif product := self._read(node, q=node.source(0), k=node.source(1)):
            if product.layer not in self._scorings:
                scale, max_bias, softcap = node.op_params[:3]
                self._set_scoring(product, node, 6, Scoring(scale, softcap or None), max_bias, node.optional_source(4))
            self._finish(product, node.source(3), node.optional_source(5))

    def _original(self, node: Node) -> Node:
        """Returns the tensor that `node` was copied from on another device, or `node` if it is no copy."""
        if node.op:
            return node
        if (address := self._find_original(ctypes.addressof(node))) is None:
            raise unknown_graph(f"{node.name!r} is a copy from another device, of an unknown tensor")
        return Node.from_address(address)

    def _note_cells(self, node: Node) -> None:
        cache = self._caches.get(node.view_src)
        if cache is None:
            if not _KEY_CACHE.match((stored := Node.from_address(node.view_src)).name):
                return
            cache = self._caches[node.view_src] = _Cache(stored.ne[1])
        first = self._first + cache.written
        key = node.src[1], first
        if key not in self._inputs:
            self._inputs[key] = self._ggml.values(node.source(1)).reshape(-1)
        cache.latest = cells = self._inputs[key]
        cache.position_of[cells] = first if len(cells) == 1 else np.arange(first, first + len(cells))
        cache.written += len(cells)

    def _layer_of(self, q: Node) -> int:
        """Finds the layer of `q` in the names of the tensors that lead to it."""
        if (layer := self._layer_named.get(q.name)) is not None:
            return layer
        nearest = [q]
        for node in map(self._original, nearest):
            if found := _LAYER_IN_NAME.search(node.name):
                return self._layer_named.setdefault(node.name, int(found[1]))
            nearest += [Node.from_address(source) for source in node.src if source and len(nearest) < 64]
        raise unknown_graph("its queries are not named after a layer")

    def _read(self, node: Node, q: Node, k: Node) -> _AttentionInputs | None:
        layer = self._layer_of(q)
        if self._layers is not None and layer not in self._layers:
            return None
        stored = self._original(k)
        if stored.op == self._operations.cpy:  # flash attention casts f32 keys
            stored = self._original(stored.source(0))
        if q.ne[3] != 1 or k.ne[3] != 1 or q.ne[2] % k.ne[2]:
            raise unknown_graph(f"its queries are {q.ne[:]} and its keys {k.ne[:]}")
        queries, cache = self._ggml.values(q)[0].swapaxes(0, 1), self._caches.get(stored.view_src)
        first = self._first + self.tokens_read[layer]
        if cache is None:  # an encoder has only the tokens at hand, and padding
            if first:
                raise unknown_graph(f"layer {layer} has no cache, and the text does not fit one batch")
            keys = self._ggml.values(k)[0].swapaxes(0, 1)[: len(queries)]
        elif len(cells := cache.latest) == 1:
            keys = self._ggml.cached_keys(stored, int(cells[0]), 1)
        else:
            runs = np.split(cells, np.flatnonzero(np.diff(cells) != 1) + 1)
            keys = np.concatenate([self._ggml.cached_keys(stored, int(run[0]), len(run)) for run in runs])
        if len(keys) != len(queries):
            raise unknown_graph(f"layer {layer} has {len(queries)} new queries and {len(keys)} new keys")
        return _AttentionInputs(ctypes.addressof(node), layer, first, queries, keys, cache)

    def _finish_softmax(self, node: Node, product: _AttentionInputs) -> None:
        if product.layer not in self._scorings:
            scale, max_bias = node.op_params[:2]
            self._set_scoring(product, node, 3, self._up_to(product, node, scale), max_bias, node.optional_source(2))
        self._finish(product, node.source(1), None)

    def _up_to(self, product: _AttentionInputs, softmax: Node, scale: float) -> Scoring:
        """Reads the scoring from between the product and the softmax, where there may be scales, and one tanh."""
        node, softcap = self._original(softmax.source(0)), None
        while (address := ctypes.addressof(node)) != product.address:
            if node.op == self._operations.scale and node.op_params[1] == 0:
                scale *= node.op_params[0]
            elif self._ggml.describe(address) == b"TANH" and softcap is None:
                softcap = scale
            else:
                raise unknown_graph(f"{self._ggml.describe(address).decode()} comes before its softmax")
            node = self._original(node.source(0))
        return Scoring(scale, softcap)

    def _set_scoring(
        self, product: _AttentionInputs, node: Node, sources: int, scoring: Scoring, max_bias: float, sinks: Node | None
    ) -> None:
        if any(node.src[sources:]):
            raise unknown_graph(f"its attention has more than {sources} inputs")
        # Sinks are weights, so their original lasts, while a copy may still be on its way to a softmax.
        values = None if sinks is None else self._ggml.values(self._original(sinks))
        self._scorings[product.layer] = scoring._replace(
            sinks=None if values is None else torch.from_numpy(values.reshape(-1)).float(),
            slopes=_alibi_slopes(product.q.shape[1], max_bias) if max_bias else None,
        )

    def _finish(self, product: _AttentionInputs, mask: Node, listed_cells: Node | None) -> None:
        scoring, key = self._scorings[product.layer], (ctypes.addressof(mask), product.first)
        if key not in self._inputs:
            self._inputs[key] = self._intervals(product, mask, listed_cells, scoring.slopes is not None)
        self.tokens_read[product.layer] += len(product.q)
        seen, address = self._inputs[key], ctypes.addressof(self._original(mask))
        self._deliver(LayerStep(product.layer, product.first, product.q, product.k, seen, scoring, address))

    def _intervals(
        self, product: _AttentionInputs, mask: Node, listed_cells: Node | None, has_alibi: bool
    ) -> np.ndarray:
        """Reads each row's keys from the engine's own mask, so windows and chunks need no knowledge of the model."""
        tokens, values = len(product.q), self._ggml.values(mask)
        if values.shape[:2] != (1, 1):
            raise unknown_graph("it has a mask for each head")
        values = values[0, 0, :tokens]
        if product.cache is None:
            positions = np.arange(values.shape[1])
        elif listed_cells is None:
            positions = product.cache.position_of[: values.shape[1]]
        else:
            positions = product.cache.position_of[self._ggml.values(listed_cells).reshape(-1)]
        visible = values > -np.inf
        by_row = np.broadcast_to(positions, visible.shape)
        start = by_row.min(1, where=visible, initial=2**31)
        end = by_row.max(1, where=visible, initial=-1) + 1
        # With ALiBi the mask holds distances, and an encoder's run both ways.
        if product.cache is None if has_alibi else values.any(where=visible):
            raise unknown_graph("its mask adds a bias")
        if start.min() < 0 or (end - start != visible.sum(1)).any():
            raise RuntimeError(
                "A token sees keys that are not one run of positions, as after a removal from the middle of the KV "
                "cache. Call llama.reset() first."
            )
        return np.stack([start, end], 1)


def _alibi_slopes(heads: int, max_bias: float) -> torch.Tensor:
    power = 2 ** math.floor(math.log2(heads))
    exponents = [head + 1 if head < power else head - power + 0.5 for head in range(heads)]
    return torch.tensor([2 ** (-max_bias * exponent / power) for exponent in exponents], dtype=torch.float32)
