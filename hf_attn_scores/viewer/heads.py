"""Packs the heads of a page, for the explorer and for traces alike."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..maps.pooling import plain
from ..maps.reading.limits import format_bytes
from ..maps.tensor import in_fp32
from . import factored, packing
from .pictures import Picture
from .summaries import HeadSummary
from .tokens import Axis

ROOM = 4_600_000  # bytes, before base64 adds a third
_MOST_BYTES = 300 << 20  # a browser's strings end not far beyond
_FEWEST_LARGEST, _USEFUL_LARGEST = 4, 16
_BYTES_A_LARGEST = 4


@dataclasses.dataclass(frozen=True, eq=False)
class HeadData:
    """Holds one head of a page, or with no `layer` and `head`, the mean of a trace's. Traces pickle this class."""

    layer: int | None
    head: int | None
    rows: Axis
    keys: Axis
    weights: Tensor  # [Q, K], or with `places`, each row's largest. No rows if only the summary was kept
    summary: HeadSummary | None = None  # a live page asks for it later
    places: Tensor | None = None  # the key of each of `weights`


Details = Mapping[HeadData, dict[str, Any]]  # the packed weights of the heads that a page has room for


def packed_item(
    heads: Sequence[HeadData], details: Details, measured: int, padding: int = 0, pictures: Sequence[Picture] = ()
) -> dict[str, Any]:
    """One sequence, as the page's script takes it. Its heads' figures are means over `measured` rows."""
    axes = {id(axis): axis for head in heads for axis in (head.keys, head.rows)}
    sheets: list[dict[str, Any]] = [
        {"layer": head.layer, "head": head.head, "axes": [list(axes).index(id(x)) for x in (head.rows, head.keys)]}
        | (head.summary.packed() if head.summary else {})
        | ({"detail": details[head]} if head in details else {})
        for head in heads
    ]
    for sheet in sheets:
        if sheet.get("detail", {}).get("kind") == "cells" and [*sheet.get("pooled", {}).get("steps", ())] == [1, 1]:
            del sheet["pooled"]["values"]  # a short input's picture is its cells
    payload = {"axes": [axis.packed() for axis in axes.values()], "sheets": sheets}
    shown = [picture.packed(head.keys) for head in heads[:1] for picture in pictures]
    return payload | {"padding": padding, "pictures": shown, "measured": measured}


def exact_size(head: HeadData, bits: int = 32) -> float:
    """The most bytes that a head's exact weights take. Only packing tells if 16 `bits` do for its queries and keys."""
    if head.places is not None:
        return float("inf")
    logits = factored.logits_behind(head.weights)
    return min(2 * head.weights.numel(), float("inf") if logits is None else factored.size_of(logits, bits))


def details_of(
    heads: Sequence[HeadData], required: int = 0, room: float = ROOM, moved: Callable[[Tensor], Tensor] = Tensor.detach
) -> Details:
    """Packs each head in turn: exactly, as its rows' largest weights, or not at all. The first `required` are exact."""
    if (most := sum(exact_size(head) for head in heads[:required])) > _MOST_BYTES:
        raise ValueError(
            f"Those heads could take {format_bytes(most)} of a page, more than a browser opens. "
            "Choose fewer, slice the maps, or explore them live: in a notebook, or with `hf-attn-scores view --serve`."
        )
    rows, least = sum(len(head.weights) for head in heads), sum(exact_size(head, 16) for head in heads)
    # Each row's few largest weights answer most questions, so all heads get those if a third of the room will do.
    spared = room / 3 if least > room and rows * _BYTES_A_LARGEST * _FEWEST_LARGEST <= room / 3 else 0
    details, rest, bits = {}, [], 16
    for number, head in enumerate(heads):
        if (size := exact_size(head, bits)) <= room - spared or number < required:
            detail = _exact(moved(head.weights))
            taken = _size_of(detail)
            if number < required or taken <= max(size, room - spared):
                details[head], room = detail, room - taken
                continue
            bits = 32  # so that the heads after it are not packed in vain too
        rest.append(head)
    width = int(room) // max(1, _BYTES_A_LARGEST * sum(len(head.weights) for head in rest))
    width = width if width >= _FEWEST_LARGEST else _USEFUL_LARGEST
    for head in rest:
        room -= _BYTES_A_LARGEST * width * len(head.weights)
        if room >= 0:
            details[head] = _largest(head, moved(head.weights), width)
    return details


def _size_of(detail: dict[str, Any]) -> int:
    return sum(len(each["bytes"]) for each in detail["arrays"].values()) * 3 // 4


def _exact(weights: Tensor) -> dict[str, Any]:
    """Packs a head as its queries and keys, or as its cells where those are smaller."""
    logits, of_cells = factored.logits_behind(weights), 2 * weights.numel()
    if logits is not None and factored.size_of(logits, 16) < of_cells:
        detail = factored.packed(weights, logits)
        if _size_of(detail) < of_cells:
            return detail
    return {"kind": "cells", "arrays": {"values": packing.halves(plain(weights).cpu())}}


def _largest(head: HeadData, weights: Tensor, width: int) -> dict[str, Any]:
    width = min(width, weights.shape[1])
    values, places = (each.cpu() for each in in_fp32(weights).topk(width))
    if head.summary is not None and not head.summary.are_shares:  # the largest in size may be below zero
        lowest = in_fp32(weights).topk(width, largest=False)
        values = torch.cat([values.clamp(min=0), lowest.values.cpu().clamp(max=0)], 1)
        kept = values.abs().topk(width).indices
        values, places = values.gather(1, kept), torch.cat([places, lowest.indices.cpu()], 1).gather(1, kept)
    places = places if head.places is None else head.places.gather(1, places)
    arrays = {"values": packing.halves(values), "places": packing.places(places, len(head.keys.positions))}
    return {"kind": "largest", "width": values.shape[1], "arrays": arrays}
