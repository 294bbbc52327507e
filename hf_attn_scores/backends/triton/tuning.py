"""Tile sizes for each kernel and architecture. They follow from the head size and the dtype, never from a length.

`tilings.json` holds those that `make gpu-tune` has measured. A rule gives the rest.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from ..interface import FEW_ROWS

TABLE = Path(__file__).with_name("tilings.json")


class Chip(NamedTuple):
    architecture: str
    shared_memory: int  # bytes that one program may use
    processors: int

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def is_cramped(self) -> bool:
        return self.shared_memory < 128 << 10

    @property
    def has_tma(self) -> bool:
        return self.architecture in ("sm_90", "sm_100", "interpreter")

    @property
    def multiplies_in_registers(self) -> bool:
        """Whether both operands of a product must be there, which leaves less room for the rest."""
        return not (self.has_tma or self.is_amd)

    @property
    def widest_fp32_head(self) -> int:
        return 256 if self.is_cramped else 512


CHIPS = {
    chip.architecture: chip
    for chip in (
        Chip("sm_80", 163 << 10, 108),
        Chip("sm_86", 99 << 10, 84),  # and sm_89, and any other NVIDIA chip
        Chip("sm_90", 227 << 10, 132),
        Chip("sm_100", 227 << 10, 148),
        Chip("gfx942", 64 << 10, 304),  # and any other AMD chip
    )
}
_INTERPRETER = Chip("interpreter", 1 << 30, 6)  # few processors, so that small inputs take every path


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if device.type != "cuda":
        return _INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    name = properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    like = CHIPS.get(name) or CHIPS["gfx942" if torch.version.hip else "sm_86"]
    return Chip(name, like.shared_memory, properties.multi_processor_count)


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    tma: bool = False  # the copy engine fetches the tiles


# By their need for registers. Extras: padding, a softcap, dropout, or moments alone. Moments: those and the output.
# Dense: a mask, a bias or an edit is applied to every cell.
Features = Literal["plain", "extras", "moments", "dense"]


class Work(NamedTuple):
    """What the best tiling depends on."""

    padded_size: int
    itemsize: int
    has_few_rows: bool
    features: Features

    def name(self, kernel: str) -> str:
        rows = "few" if self.has_few_rows else "many"
        return f"{kernel}, {8 * self.itemsize} bits, size {self.padded_size}, {rows} rows, {self.features}"


# For half precision at head sizes up to 128.
_TILINGS = {
    "forward": Tiling(128, 64, 8, 3),
    "query_gradients": Tiling(128, 32, 8, 2),
    "key_gradients": Tiling(32, 64, 8, 2),
    "block": Tiling(64, 64, 8, 1),
    "top_k": Tiling(128, 32, 8, 2),
    "spans": Tiling(64, 64, 4, 2),
    "columns": Tiling(64, 128, 8, 2),
    "keep": Tiling(16, 64, 8, 1),
}
_DENSE_TILES = {"key_gradients": (16, 64), "columns": (64, 64)}
_CRAMPED_DENSE_TILES = {"key_gradients": (16, 32), "top_k": (32, 32)}
_OWNS_KEYS = ("key_gradients", "columns")
_USES_TMA = ("forward", "query_gradients", "key_gradients", "columns")
_FEWEST_KEYS = {"top_k": 32}  # it keeps its candidates in one tile


@functools.cache
def measured() -> dict[str, dict[str, list[int]]]:
    """The tilings that were measured, by architecture and then by `Work.name`."""
    return json.loads(TABLE.read_bytes())


@functools.cache
def tiling_for(kernel: str, chip: Chip, work: Work) -> Tiling:
    entry = measured().get(chip.architecture, {}).get(work.name(kernel))
    return by_rule(kernel, chip, work) if entry is None else Tiling._make(entry)


def by_rule(kernel: str, chip: Chip, work: Work) -> Tiling:
    rows, keys, warps, stages, _ = _TILINGS[kernel]
    is_dense = work.features == "dense"
    if kernel == "forward" and work.padded_size > 64:
        if work.features == "moments":
            rows, keys = 64 if chip.multiplies_in_registers else rows, 32
        elif work.features == "extras" and chip.multiplies_in_registers:
            keys = 32
    if chip.is_amd:  # its waves are twice as wide
        warps, stages = 4, min(stages, 2)
    if is_dense or chip.is_cramped:
        stages = min(stages, 2)
    if is_dense and chip is not _INTERPRETER:  # each cell then has an address of its own
        rows, keys = _DENSE_TILES.get(kernel, (min(rows, 64), 32))
        if chip.is_cramped and not chip.is_amd and work.padded_size > 64:
            rows, keys = _CRAMPED_DENSE_TILES.get(kernel, (rows, keys))
        # These two would spill registers.
        if kernel == "query_gradients" and chip.multiplies_in_registers:
            keys = 16
        if kernel == "key_gradients" and chip.architecture == "sm_100":
            stages = 1
    # fp32 is multiplied as three products of split operands, which take twice the room again.
    row_bytes = work.padded_size * (2 if work.itemsize == 2 else 8)
    shrink = max(1, row_bytes // 256)
    if shrink > 1 and chip is not _INTERPRETER:
        rows, keys, stages = rows // shrink, keys // max(1, shrink // 2), 1 if shrink > 2 else min(stages, 2)
        if chip.is_cramped:
            keys, stages = keys // 2, 1
    if work.has_few_rows and kernel not in (*_OWNS_KEYS, "keep"):
        rows, warps = FEW_ROWS, 4
    is_common = shrink == 1 and work.features == "plain" and not work.has_few_rows
    tma = chip.has_tma and kernel in _USES_TMA and is_common
    if is_common and kernel == "forward" and chip.architecture == "sm_90":
        keys, stages = 128, 2  # a third stage spills in Triton 3.6
    return Tiling(max(rows, 16), max(keys, _FEWEST_KEYS.get(kernel, 16)), warps, stages, tma)
