"""The node of a layer's map: queries, keys and each row's logsumexp, from which a kernel rebuilds probabilities."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import backends
from ...backends.cpu import CpuBackend
from ...backends.interface import Backend
from ...spec import ALL, Edits, Logits, Normalizer
from ...torch_compat import is_transforming, version_of
from .cells import COLUMNS, Cells, Index, as_array, is_sorted, selector, take
from .evaluation import Recipe, evaluate
from .kernel_gradients import WholeRows, differentiable_block
from .nodes import Node
from .operators import with_values_of
from .origins import origin_of_pass

FEW_ROWS = 12  # with so few, a block is small and the kernels' lanes would be mostly empty
_SPARE_KEYS = 32  # a growing cache copies its keys at every step; this copies them at every 32nd, or less often


@dataclass(eq=False)
class KeyBuffer:
    """Keys [B,Hkv,capacity,D] that many decoding steps may share. Growing it replaces `tensor` for all of them."""

    tensor: Tensor


def room_for(slots: int) -> int:
    return slots + max(_SPARE_KEYS, slots // 32)


def with_room(per_key: Tensor, slots: int) -> Tensor:
    """A copy with zeros added along axis 2."""
    roomy = per_key.new_empty(*per_key.shape[:2], slots, *per_key.shape[3:])
    roomy[:, :, : per_key.shape[2]] = per_key
    roomy[:, :, per_key.shape[2] :] = 0
    return roomy


def keys_in_use(logits: Logits) -> int:
    """How many keys there are, less the unused slots of a static cache, which no query sees."""
    _, _, queries, slots = logits.shape
    if logits.mask.end is None or logits.mask.band is not None or not 0 < queries < slots:
        return slots
    return max(0, min(slots, int(logits.mask.end.max())))


Place = tuple[slice, slice, slice | Tensor]  # batches, heads and rows


class Piece(NamedTuple):
    """Some batches, heads, rows and columns of a map, in the form that a backend takes."""

    backend: Backend
    logits: Logits
    normalizer: Normalizer
    place: Place


class Factors(Node):
    """A layer's probabilities, as the logits and the normalizer from which a backend rebuilds any block of them."""

    whole_rows: WholeRows | None = None  # if all that its logsumexp depends on is known
    gives_logits = False  # its cells are then the logits, and not the probabilities

    def __init__(
        self,
        logits: Logits,
        normalizer: Normalizer,
        dtype: torch.dtype,
        backend: str,
        moments: Tensor | None = None,
        keys: KeyBuffer | None = None,
    ) -> None:
        batch, heads, queries, key_count = logits.shape
        super().__init__((batch * heads, queries, key_count), dtype, logits.q.device, False)
        self.origin = functools.partial(origin_of_pass, (batch, heads, queries, key_count))
        self.normalizer, self.backend = normalizer, backend
        self.reader: str | None = backend  # None once the map is somewhere that another may suit better
        self.rows_of_pass = queries * heads // max(1, logits.k.shape[1])  # for each KV head. It chooses the kernel
        self.moments = moments  # of every whole row, as many as are known
        self.hold(logits, keys)
        self.requires_grad = any(tensor.requires_grad for tensor in self.tensors_at_hand())

    def hold(self, logits: Logits, keys: KeyBuffer | None = None) -> None:
        """Take `logits`, which define the same values, in place of the present ones."""
        # Only the buffer refers to the keys: a view here would keep it alive after it has been outgrown.
        self._state = logits._replace(k=logits.q), keys or KeyBuffer(logits.k)
        self._borrowed: list[tuple[Tensor, int]] = []

    def borrow(self, versions: Iterable[tuple[Tensor, int]] | None = None) -> Factors:
        """Notes that the tensors belong to the caller, so that reading after a change to them raises.

        `versions` are the tensors' version counters at the forward pass, by default the present ones.
        """
        self._borrowed = list(versions or ((t, version_of(t)) for t in self.tensors() if not t.is_inference()))
        return self

    @property
    def is_borrowed(self) -> bool:
        return bool(self._borrowed)

    @property
    def logits(self) -> Logits:
        return self.held()[0]

    def held(self) -> tuple[Logits, KeyBuffer]:
        """The logits and the buffer that their keys lie in, together: another thread may swap both with `hold`."""
        if any(version_of(tensor) != version for tensor, version in self._borrowed):
            raise RuntimeError(
                "This attention map borrows the inputs of hf_attn_scores.attention, and one of them has since been "
                "changed in place. Read the map before changing them, or pass copies (k.clone())."
            )
        logits, keys = self._state
        return logits._replace(k=take(keys.tensor, 2, range(self.shape[COLUMNS]))), keys

    def tensors(self) -> Sequence[Tensor]:
        return [*self._tensors_of_logits(), *self.normalizer]

    def _tensors_of_logits(self) -> list[Tensor]:
        logits, keys = self._state
        return [tensor for tensor in (logits.tensors() | {"k": keys.tensor}).values() if tensor is not None]

    def gradient_source(self) -> Tensor:
        lse = self.normalizer.lse  # a backward pass to q, k or a bias goes through the logsumexp
        return lse if lse.requires_grad else super().gradient_source()

    def holding(self, logits: Logits, keys: KeyBuffer | None = None, normalizer: Normalizer | None = None) -> Factors:
        """Factors of the same pass with other tensors, which define these values or some of them."""
        factors = Factors(logits, normalizer or self.normalizer, self.dtype, self.backend, None, keys)
        factors.rows_of_pass, factors.gives_logits = self.rows_of_pass, self.gives_logits
        factors.reader = self.reader if factors.device == self.device else None
        if self.moments is not None and factors.shape == self.shape:
            factors.moments = self.moments.to(factors.device)
        return factors

    def rebuilt(self, children: Sequence[Node], convert: Callable[[Tensor], Tensor]) -> Factors:
        logits, buffer = self.held()
        keys = buffer.tensor
        buffer = buffer if (converted := convert(keys)) is keys else KeyBuffer(converted)
        logits = logits.form.map_tensors(convert).of(convert(logits.q), converted[:, :, : logits.k.shape[2]])
        factors = self.holding(logits, buffer, Normalizer(*map(convert, self.normalizer)))
        return factors.borrow() if self.is_borrowed else factors

    def as_logits(self) -> Factors:
        factors = self.holding(*self.held())
        factors.dtype, factors.gives_logits = self.normalizer.lse.dtype, True
        return factors

    @property
    def row_bytes(self) -> int:
        """What its dense logits would take."""
        return math.prod(self.shape) * self.normalizer.lse.itemsize

    def as_rows(self) -> Factors:
        """The same values, with dense logits in place of queries and keys."""
        rows = evaluate(self.as_logits(), Cells.all(self.shape)).view(self.logits.shape)
        return self.holding(logits_of_rows(rows))

    def pieces(self, cells: Cells) -> Iterator[Piece]:
        """Cuts `cells`, whose columns are sorted, into pieces for a backend, in the order of their planes."""
        backend = backends.REFERENCE if is_transforming() else backends.choose_after(self.logits, 0, self.reader)
        backend = backend.reading(self.rows_of_pass) if isinstance(backend, CpuBackend) else backend
        for place, logits in self.parts(cells):
            is_whole = logits.q.shape[:3] == self.normalizer.lse.shape[:3] and place[2] is ALL
            yield Piece(backend, logits, self.normalizer if is_whole else self.normalizer.select(*place), place)

    def parts(self, cells: Cells) -> Iterator[tuple[Place, Logits]]:
        """The place and the logits of each of the `pieces`."""
        logits = self.logits
        rows, columns = (
            ALL if isinstance(index, range) and len(index) == size else selector(index)
            for index, size in zip(cells[1:], self.shape[1:])
        )
        heads = logits.q.shape[1]
        for batches, some_heads in _head_runs(cells.planes, heads, heads // logits.k.shape[1]):
            place = batches, some_heads, rows
            is_whole = batches == slice(0, len(logits.q)) and some_heads is rows is columns is ALL
            yield place, logits if is_whole else logits.select(*place, columns)

    @property
    def has_rule(self) -> bool:
        return self._state[0].mask.rule is not None

    @property
    def is_differentiated(self) -> bool:
        return self.requires_grad and torch.is_grad_enabled()

    def recipe(self, cells: Cells) -> Recipe:
        return Recipe((), lambda: join_planes([self._block(piece) for piece in self.pieces(cells)]))

    def _block(self, piece: Piece) -> Tensor:
        backend, logits = piece.backend, piece.logits.without_rule()
        normalizer = None if self.gives_logits else piece.normalizer
        if backend is backends.REFERENCE or not self.is_differentiated:
            return backend.block(logits, normalizer)
        if normalizer is not None and (block := differentiable_block(backend, logits, normalizer)) is not None:
            return block
        # A threshold or a maximum must pick the cells that it picked in the forward pass, to the last bit.
        with torch.no_grad():
            as_read = backend.block(logits, normalizer)
        return with_values_of(backends.REFERENCE.block(logits, normalizer), as_read)

    @functools.cached_property
    def _intervals(self) -> tuple[np.ndarray, np.ndarray] | None:
        """For each row, the keys that it may see in any batch item."""
        mask, rows = self._state[0].mask, self.shape[1]
        if mask.start is None or mask.end is None or mask.start.is_meta:
            return None
        start, end = mask.start.amin(0).flatten().numpy(force=True), mask.end.amax(0).flatten().numpy(force=True)
        return np.broadcast_to(start, rows), np.broadcast_to(end, rows)

    def varying(self, cells: Cells, axis: int) -> range:
        if self._intervals is None:
            return super().varying(cells, axis)
        start, end = self._intervals
        if axis == COLUMNS:
            rows = as_array(cells.rows)
            return range(max(0, int(start[rows].min())), min(self.shape[COLUMNS], int(end[rows].max())))
        columns = as_array(cells.columns)
        seeing = np.flatnonzero((start <= columns.max()) & (end > columns.min()))
        return range(seeing[0], seeing[-1] + 1) if len(seeing) else range(0)

    def over_planes(self, cells: Cells, group: int, take_max: bool) -> Recipe | None:
        if self.gives_logits or len(cells.rows) <= FEW_ROWS or not is_sorted(cells.columns):
            return None
        pieces = list(self.pieces(cells))
        kernel = getattr(pieces[0].backend, "over_heads", None)
        if kernel is None or self.has_rule or any(each.logits.shape[1] != group for each in pieces):
            return None
        return Recipe((), lambda: join_planes([kernel(each.logits, each.normalizer, take_max) for each in pieces]))

    def block_in_one_call(self, cells: Cells) -> Tensor | None:
        """The values in fp32, if a kernel can write them with no working memory and no copy."""
        if self.requires_grad or 0 in cells.shape or not isinstance(cells.columns, range):
            return None
        piece, *others = itertools.islice(self.pieces(cells), 2)
        if others or piece.backend is backends.REFERENCE or piece.logits.mask.rule is not None:
            return None
        return piece.backend.block(piece.logits, None if self.gives_logits else piece.normalizer).flatten(0, 1)

    def has_every_key(self, cells: Cells) -> bool:
        return isinstance(cells.columns, range) and len(cells.columns) == self.shape[COLUMNS]

    def known_moments(self, cells: Cells, count: int) -> Tensor | None:
        """The first `count` moments of every row, if they are known and hold for the columns of `cells`."""
        if self.moments is None or self.moments.shape[3] < count or not self.has_every_key(cells):
            return None
        return self.moments[..., :count]

    def row_moments(self, cells: Cells, count: int) -> list[tuple[Tensor, Normalizer]]:
        """Each piece's first `count` moments, and its normalizer. The whole map's are kept for the next statistic."""
        if (known := self.known_moments(cells, count)) is not None:
            return [(known[piece.place], piece.normalizer) for piece in self.pieces(cells)]
        results = []
        for piece in self.pieces(cells):
            moments = piece.backend.forward(piece.logits, None, None, None, True).moments
            assert moments is not None
            if cells.is_all_of(self.shape):
                self.moments = moments
            results.append((moments[..., :count], piece.normalizer))
        return results


Sharers = dict[Factors, Logits]


def by_keys(nodes: Iterable[Node]) -> list[tuple[KeyBuffer, Sharers]]:
    """Groups the factors among `nodes` by the tensor that their keys lie in."""
    groups: dict[int, tuple[KeyBuffer, Sharers]] = {}
    for node in nodes:
        if isinstance(node, Factors):
            logits, keys = node.held()
            groups.setdefault(id(keys.tensor), (keys, {}))[1][node] = logits
    return list(groups.values())


def with_tensors(logits: Logits, changes: dict[str, Tensor]) -> Logits:
    """`logits` with some tensors replaced, by the names that `Logits.tensors` gives them."""
    tensors = logits.tensors() | changes
    parts: dict[str, Any] = {name: tensors[name] for name in logits.mask.tensors()}
    mask = logits.mask._replace(**parts)
    edits = logits.edits and Edits(tensors["edit_rows"], tensors["edit_bias"])
    return logits._replace(q=tensors["q"], k=tensors["k"], mask=mask, bias=tensors["bias"], edits=edits)


def logits_of_rows(rows: Tensor) -> Logits:
    """Dense logits [B,H,Q,K] in the form that a backend takes: a bias, on queries and keys that have no width."""
    batch, heads, queries, keys = rows.shape
    return Logits(rows.new_empty(batch, heads, queries, 0), rows.new_empty(batch, 1, keys, 0), 1.0, bias=rows)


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
                has_whole_groups = head % group == 0 and count >= group
                count = count // group * group if has_whole_groups else min(count, group - head % group)
                yield slice(batch, batch + 1), slice(head, head + count)
            first += count
