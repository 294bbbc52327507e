"""What a map holds of its own: queries with a buffer of keys that decoding steps may share, or else dense rows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...backends.interface import RowTotals
from ...lasting_copies import compact_copy
from ...maps.expression.factors import Factors, KeyBuffer, logits_of_rows
from ...maps.expression.nodes import Node
from ...maps.expression.origins import LateOrigin
from ...maps.reading.lazy import Lazy
from ...maps.tensor import AttentionMap, deferred, map_of
from ...spec import LogitForm, Logits
from ...transforms import outside_inference_mode

Queries = Tensor | Callable[[], Tensor]


@dataclasses.dataclass(eq=False, slots=True)
class LatestKeys:
    """Where one layer's next map may find keys to share. The keepers own what is in it."""

    on_host: Any = None
    on_device: Any = None


class Holding:
    """The tensors of one map, which need not have been made yet."""

    __slots__ = ("count", "form", "keys", "q")

    def __init__(self, q: Queries | None, form: LogitForm, count: int, keys: KeyBuffer | Tensor) -> None:
        self.q, self.form, self.count = q, form, count
        self.keys = keys  # or the dense logits, which need no queries

    def held(self) -> tuple[Logits, KeyBuffer | None]:
        """The arguments of `Factors.hold`."""
        if isinstance(rows := self.keys, Tensor):
            return logits_of_rows(rows), None
        assert self.q is not None
        q = self.q if isinstance(self.q, Tensor) else self.q()
        return self.form.of(q, rows.tensor[:, :, : self.count]), rows

    def give_to(self, factors: Factors) -> None:
        """Makes these the tensors of `factors`, which have the same values."""
        factors.hold(*self.held())

    def as_map(
        self, totals: RowTotals, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, origin: LateOrigin
    ) -> AttentionMap:
        """The map. Unless autograd must see it now, its nodes are made when it is first read."""
        if totals.requires_grad:
            (factors := self._factors(totals, dtype)).origin = origin
            return map_of(factors)
        return deferred(functools.partial(self.lazy, totals, shape, dtype, origin), shape, dtype, device)

    def _factors(self, totals: RowTotals, dtype: torch.dtype) -> Factors:
        assert isinstance(totals.backend, str)
        logits, keys = self.held()
        return Factors(logits, totals.normalizer, dtype, totals.backend, totals.moments, keys)

    def _node(self, totals: RowTotals, dtype: torch.dtype) -> Node:
        return self._factors(totals, dtype)

    def lazy(self, totals: RowTotals, shape: tuple[int, ...], dtype: torch.dtype, origin: LateOrigin) -> Lazy:
        """What the map holds once it has been read."""
        with outside_inference_mode():  # whatever the first reader's mode, a later one may need gradients
            (node := self._node(totals, dtype)).origin = origin
            return Lazy.of_planes(node, shape[:2])


# Given a layer's `LatestKeys` or the `Room` that has its keys, and a call's queries, keys and totals, it returns
# tensors for a map.
Keeper = Callable[[Any, Tensor, Tensor, RowTotals], Holding]


class CopyingKeeper:
    """The `Keeper` for keys that cannot be shared, because they have a gradient or cannot be compared."""

    def __init__(self, logits: Logits) -> None:
        self._form = logits.form

    def __call__(self, latest: LatestKeys, q: Tensor, k: Tensor, totals: RowTotals) -> Holding:
        return Holding(compact_copy(q), self._form, k.shape[2], KeyBuffer(compact_copy(k)))


def rows_are_smaller(rows: int, bytes_of_a_key: int) -> bool:
    """Whether dense rows take less memory than their keys would. Both count all heads of one sequence."""
    return 4 * rows < bytes_of_a_key
