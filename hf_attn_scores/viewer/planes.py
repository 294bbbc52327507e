"""Says what each matrix of a page is, from its map's record: its name, its address, and the kind of its values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ..engines.selection import Head
from ..maps.expression import nodes
from ..maps.expression.cells import PLANES
from ..maps.expression.describing import origin_of
from ..maps.expression.origins import UNKNOWN, LayerName, Origin
from ..maps.readouts import as_lazy
from ..maps.tensor import AttentionMap


class Plane(NamedTuple):
    """Describes one matrix. What its record does not tell is replaced by a place in what was given, in brackets."""

    address: Head  # by which `to_html` and the page's address choose it
    name: str  # only what the record tells, which may be nothing
    label: str  # short, and different for each matrix of an item
    is_shares: bool


def record_of(*maps: Tensor, with_padding: bool = False) -> Origin | None:
    """The record of maps of one size, as if they were stacked. Plain tensors have none."""
    if not all(isinstance(each, AttentionMap) for each in maps):
        return None
    return origin_of(nodes.concat([as_lazy(each).node for each in maps], PLANES), with_padding)


def planes_of(layers: Mapping[int, Tensor]) -> dict[Head, Plane]:
    """Describes the matrices of maps [H, Q, K], by each map's key and each matrix's index."""
    known: dict[Head, tuple[LayerName | None, int, bool]] = {}
    for key, attention in layers.items():
        record = record_of(attention)
        for index in range(len(attention)):
            own = record and (record.layers[index], int(record.heads[index]), record.is_shares)
            known[key, index] = own or (None, UNKNOWN, False)
    named = {place: _plane(place, *own) for place, own in known.items()}
    if len({each.label for each in named.values()}) < len(named):
        return {place: plane._replace(address=place, label=_bracketed(place)) for place, plane in named.items()}
    if len({each.address for each in named.values()}) < len(named):
        return {place: plane._replace(address=place) for place, plane in named.items()}
    return named


def _plane(place: Head, layer: LayerName | None, head: int, is_shares: bool) -> Plane:
    number = layer and layer.number
    parts = [] if layer is None else [layer.path or "The model" if number is None else f"Layer {number}"]
    parts += [] if head == UNKNOWN else [f"head {head}" if parts else f"Head {head}"]
    address = place[0] if number is None else number, place[1] if head == UNKNOWN else head
    first = f"[{place[0]}]" if number is None else str(number)
    without_head = _bracketed(place) if number is None else first
    label = without_head if head == UNKNOWN else f"{first}.{head}"
    return Plane(address, ", ".join(parts), label, is_shares)


def _bracketed(place: Head) -> str:
    return "[{}, {}]".format(*place)
