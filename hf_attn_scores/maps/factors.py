"""The node that a forward pass leaves: queries, keys and each row's normalizer."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import backends
from ..backends.interface import Backend
from ..spec import ALL, Logits, Normalizer
from ..transforms import is_transforming
from .cells import COLUMNS, Cells, Index, selector, take
from .evaluation import Plan
from .nodes import Node
from .operators import with_values_of


@dataclass(eq=False)
class KeyBuffer:
    """Keys [B,Hkv,capacity,D] that many decoding steps may share. Growing it replaces `tensor` for all of them."""

    tensor: Tensor


class Piece(NamedTuple):
    """Some batches, heads, rows and columns of a map, in the form that a backend takes."""

    backend: Backend
    logits: Logits
    normalizer: Normalizer
    place: tuple[slice, slice, slice | Tensor]  # batches, heads and rows


class Factors(Node):
    def __init__(
        self,
        logits: Logits,
        normalizer: Normalizer,
        dtype: torch.dtype,
        backend: str,
        moments: Tensor | None = None,
        keys: KeyBuffer | None = None,
        gives_logits: bool = False,
    ) -> None:
        batch, heads, queries, key_count = logits.shape
        super().__init__((batch * heads, queries, key_count), dtype, logits.q.device, False)
        self.normalizer, self.backend, self.gives_logits = normalizer, backend, gives_logits
        self.reader: str | None = backend  # None once the map is somewhere that another may suit better
        self.moments = moments  # of every whole row, once known
        self.hold(logits, keys)
        self.requires_grad = any(tensor.requires_grad for tensor in self.tensors())

    def hold(self, logits: Logits, keys: KeyBuffer | None = None) -> None:
        """Take `logits`, which define the same values, in place of the present ones."""
        # Only the buffer refers to the keys: a view here would keep it alive after it has been outgrown.
        self._state = logits._replace(k=logits.q), keys or KeyBuffer(logits.k)
        self._borrowed: list[tuple[Tensor, int]] = []

    def borrow(self) -> Factors:
        """Note that the tensors are someone else's, so that a later change to them is caught."""
        self._borrowed = [(tensor, tensor._version) for tensor in self.tensors() if not tensor.is_inference()]
        return self

    @property
    def is_borrowed(self) -> bool:
        return bool(self._borrowed)

    @property
    def logits(self) -> Logits:
        return self.held()[0]

    def held(self) -> tuple[Logits, KeyBuffer]:
        """The logits and the buffer that their keys lie in, together: another thread may swap both with `hold`."""
        if any(tensor._version != version for tensor, version in self._borrowed):
            raise RuntimeError(
                "This attention map borrows the inputs of hf_attn_scores.attention, and one of them has since been "
                "changed in place. Read the map before changing them, or pass copies (k.clone())."
            )
        logits, keys = self._state
        return logits._replace(k=take(keys.tensor, 2, range(self.shape[COLUMNS]))), keys

    def tensors(self) -> Sequence[Tensor]:
        logits, keys = self._state
        held = (logits.q, keys.tensor, logits.bias, *logits.mask[:4], *self.normalizer)
        return [tensor for tensor in held if tensor is not None]

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Node:
        (q, k, scale, softcap, mask, bias), buffer = self.held()
        keys = buffer.tensor
        buffer = buffer if (converted := convert(keys)) is keys else KeyBuffer(converted)
        bias = None if bias is None else convert(bias)
        logits = Logits(convert(q), converted[:, :, : k.shape[2]], scale, softcap, mask.map_tensors(convert), bias)
        normalizer = Normalizer(*map(convert, self.normalizer))
        moments = None if self.moments is None else self.moments.to(logits.q.device)
        factors = Factors(logits, normalizer, self.dtype, self.backend, moments, buffer, self.gives_logits)
        factors.reader = self.reader if factors.device == self.device else None
        return factors.borrow() if self.is_borrowed else factors

    def as_logits(self) -> Factors:
        (logits, keys), dtype = self.held(), self.normalizer.lse.dtype
        return Factors(logits, self.normalizer, dtype, self.backend, self.moments, keys, gives_logits=True)

    def pieces(self, cells: Cells) -> Iterator[Piece]:
        """In the order of `cells.planes`. The columns are sorted."""
        logits = self.logits
        differentiating = (self.requires_grad and torch.is_grad_enabled()) or is_transforming()
        backend = backends.REFERENCE if differentiating else backends.choose_after(logits, 0, self.reader)
        rows, columns = (
            ALL if isinstance(index, range) and len(index) == size else selector(index)
            for index, size in zip(cells[1:], self.shape[1:])
        )
        heads = logits.q.shape[1]
        for batches, some_heads in _head_runs(cells.planes, heads, heads // logits.k.shape[1]):
            place = batches, some_heads, rows
            yield Piece(backend, logits.select(*place, columns), self.normalizer.select(*place), place)

    def plan(self, cells: Cells) -> Plan:
        def block_of(piece: Piece) -> Tensor:
            return piece.backend.block(piece.logits.without_rule(), None if self.gives_logits else piece.normalizer)

        def values() -> Tensor:
            return join_planes([block_of(piece) for piece in self.pieces(cells)])

        def make() -> Tensor:
            block = values()
            if (
                not block.requires_grad
                or is_transforming()
                or backends.choose_after(self.logits, 0, self.reader) is backends.REFERENCE
            ):
                return block
            # A threshold or a maximum must pick the cells that it picked in the forward pass, to the last bit.
            with torch.no_grad():
                as_read = values()
            return with_values_of(block, as_read)

        return Plan((), make)

    def block_in_one_call(self, cells: Cells) -> Tensor | None:
        """The final values, if a kernel can write them with no working memory and no copy."""
        if (
            self.requires_grad
            or self.dtype != torch.float32
            or 0 in cells.shape
            or not isinstance(cells.columns, range)
        ):
            return None
        piece, *others = itertools.islice(self.pieces(cells), 2)
        if others or piece.backend is backends.REFERENCE or piece.logits.mask.rule is not None:
            return None
        return piece.backend.block(piece.logits, None if self.gives_logits else piece.normalizer).flatten(0, 1)

    def row_moments(self, cells: Cells) -> list[tuple[Tensor, Normalizer]]:
        """For each piece. Those of the whole map are kept, so that a second statistic costs nothing."""
        whole = [isinstance(index, range) and len(index) == size for index, size in zip(cells, self.shape)]
        results = []
        for piece in self.pieces(cells):
            if whole[COLUMNS] and self.moments is not None:
                moments = self.moments[piece.place]
            else:
                computed = piece.backend.forward(piece.logits, None, None, None, True).moments
                assert computed is not None
                moments = computed
            if all(whole):
                self.moments = moments
            results.append((moments, piece.normalizer))
        return results


def join_planes(results: Sequence[Tensor]) -> Tensor:
    """Results of pieces, each [batches, heads, ...], as [planes, ...]."""
    return results[0].flatten(0, 1) if len(results) == 1 else torch.cat([result.flatten(0, 1) for result in results])


def _head_runs(planes: Index, heads: int, group: int) -> Iterator[tuple[slice, slice]]:
    """Cuts planes into whole batches, whole groups that share a KV head, and parts of such a group."""
    if isinstance(planes, range):
        runs = [(planes.start, planes.stop)]
    else:
        runs = [(int(run[0]), int(run[-1]) + 1) for run in np.split(planes, np.flatnonzero(np.diff(planes) != 1) + 1)]
    for first, last in runs:
        while first < last:
            batch, head = divmod(first, heads)
            if head == 0 and last - first >= heads:
                count = (last - first) // heads * heads
                yield slice(batch, batch + count // heads), ALL
            else:
                count = min(last - first, heads - head)
                count = (
                    count // group * group if head % group == 0 and count >= group else min(count, group - head % group)
                )
                yield slice(batch, batch + 1), slice(head, head + count)
            first += count
