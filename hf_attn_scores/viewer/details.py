"""Shares an offline page's room among its heads. Each gets every cell, each row's largest, or its pooled picture."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..maps.pooling import plain
from ..maps.reading.limits import format_bytes
from ..maps.tensor import in_fp32
from . import factored, packing

ROOM = 4_600_000  # bytes, before base64 adds a third
_MOST_BYTES = 300 << 20  # a browser's strings end not far beyond
_FEWEST_LARGEST, _USEFUL_LARGEST = 4, 16
_BYTES_A_LARGEST = 4


class Sheet(NamedTuple):
    """Holds one matrix: what the page is told of it, and its weights."""

    told: dict[str, Any]
    weights: Tensor  # [Q, K], or with `places`, only each row's largest
    keys: int
    places: Tensor | None = None

    def exact_size(self, bits: int = 32) -> float:
        """The most bytes that it can take. Only packing tells if 16 `bits` will do for its queries and keys."""
        if self.places is not None:
            return float("inf")
        logits = factored.logits_behind(self.weights)
        return min(2 * self.weights.numel(), float("inf") if logits is None else factored.size_of(logits, bits))


def add_details(
    sheets: Sequence[Sheet], required: int = 0, room: float = ROOM, moved: Callable[[Tensor], Tensor] = Tensor.detach
) -> None:
    """Tells the page as much of each sheet as fits, best first. The first `required` are exact whatever they take."""
    if (most := sum(sheet.exact_size() for sheet in sheets[:required])) > _MOST_BYTES:
        raise ValueError(
            f"Those heads could take {format_bytes(most)} of a page, more than a browser opens. "
            "Choose fewer, slice the maps, or explore them live: in a notebook, or with `hf-attn-scores view --serve`."
        )
    rows, least = sum(len(sheet.weights) for sheet in sheets), sum(sheet.exact_size(16) for sheet in sheets)
    # Each row's few largest weights answer most questions, so all heads get those if a third of the room will do.
    spared = room / 3 if least > room and rows * _BYTES_A_LARGEST * _FEWEST_LARGEST <= room / 3 else 0
    rest, bits = [], 16
    for number, sheet in enumerate(sheets):
        if (size := sheet.exact_size(bits)) <= room - spared or number < required:
            detail = _exact(moved(sheet.weights))
            taken = _size_of(detail)
            if number < required or taken <= max(size, room - spared):
                sheet.told["detail"], room = detail, room - taken
                continue
            bits = 32  # so that the heads after it are not packed in vain too
        rest.append(sheet)
    width = int(room) // max(1, _BYTES_A_LARGEST * sum(len(sheet.weights) for sheet in rest))
    width = width if width >= _FEWEST_LARGEST else _USEFUL_LARGEST
    for sheet in rest:
        room -= _BYTES_A_LARGEST * width * len(sheet.weights)
        if room >= 0:
            sheet.told["detail"] = _largest(sheet._replace(weights=moved(sheet.weights)), width)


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


def _largest(sheet: Sheet, width: int) -> dict[str, Any]:
    width = min(width, sheet.weights.shape[1])
    if sheet.told["shares"]:
        values, places = (each.cpu() for each in in_fp32(sheet.weights).topk(width))
    else:
        both = [in_fp32(sheet.weights).topk(max(1, width // 2), largest=largest) for largest in (True, False)]
        values = torch.cat([both[0].values.clamp(min=0), both[1].values.clamp(max=0)], 1).cpu()
        places = torch.cat([each.indices for each in both], 1).cpu()
    places = places if sheet.places is None else sheet.places.gather(1, places)
    arrays = {"values": packing.halves(values), "places": packing.places(places, sheet.keys)}
    return {"kind": "largest", "width": values.shape[1], "arrays": arrays}
