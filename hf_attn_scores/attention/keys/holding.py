"""What a map holds of its own: queries with a buffer of keys that decoding steps may share, or else dense rows."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from ...backends.plans import Totals
from ...lasting_copies import compact_copy
from ...maps.expression.factors import Factors, KeyBuffer, logits_of_rows
from ...maps.expression.nodes import Node
from ...maps.expression.origins import LateOrigin
from ...maps.reading.lazy import Lazy
from ...maps.tensor import AttentionMap, deferred, wrap
from ...spec import LogitForm, Logits
from ...transforms import outside_inference_mode

if TYPE_CHECKING:
    from .device import DeviceKeys
    from .host import HostKeys
    from .rooms import Room

Queries = Tensor | Callable[[], Tensor]
KeyStore: TypeAlias = "LatestKeys | Room"  # where the keys that a layer's maps share are found


class LateCall(tuple[Any, ...]):
    """A function and its arguments, called when a map is first read. A tuple is cheaper to make than a partial."""

    __slots__ = ()

    def __call__(self) -> Any:
        return self[0](*self[1:])


@dataclasses.dataclass(eq=False, slots=True)
class LatestKeys:
    """The copy of a layer's keys that its latest map holds, and that its next map may share."""

    on_host: HostKeys | None = None
    on_device: weakref.ref[DeviceKeys] | None = None


def factors_of(logits: Logits, totals: Totals, dtype: torch.dtype, keys: KeyBuffer | None = None) -> Factors:
    return Factors(logits, totals.normalizer, dtype, totals.backend, totals.moments, keys)


class Holding:
    """The queries and keys that one map owns. The map's nodes are made from them later, if at all."""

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
        """Replaces the layer's tensors in `factors` by these copies of them."""
        factors.hold(*self.held())

    def as_map(
        self, totals: Totals, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, origin: LateOrigin
    ) -> AttentionMap:
        """The map. Unless autograd must see it now, its nodes are made when it is first read."""
        if totals.requires_grad:
            return wrap(self.lazy(totals, shape, dtype, origin))
        return deferred(LateCall((self.lazy, totals, shape, dtype, origin)), shape, dtype, device)

    def _node(self, totals: Totals, dtype: torch.dtype) -> Node:
        logits, keys = self.held()
        return factors_of(logits, totals, dtype, keys)

    def lazy(self, totals: Totals, shape: tuple[int, ...], dtype: torch.dtype, origin: LateOrigin) -> Lazy:
        """Builds the map's expression."""
        with outside_inference_mode():  # whatever the first reader's mode, a later one may need gradients
            (node := self._node(totals, dtype)).origin = origin
            return Lazy.of_planes(node, shape[:2])


# Takes a call's queries, keys and totals, and returns tensors for its map that no later write can reach.
Keeper = Callable[[KeyStore, Tensor, Tensor, Totals], Holding]


class CopyingKeeper:
    """The `Keeper` for keys that cannot be shared, because they have a gradient or cannot be compared."""

    def __init__(self, logits: Logits) -> None:
        self._form = logits.form

    def __call__(self, store: KeyStore, q: Tensor, k: Tensor, totals: Totals) -> Holding:
        return Holding(compact_copy(q), self._form, k.shape[2], KeyBuffer(compact_copy(k)))


def rows_are_smaller(rows: int, bytes_of_a_key: int) -> bool:
    """Whether dense rows take less memory than their keys would. Both count all heads of one sequence."""
    return 4 * rows < bytes_of_a_key
