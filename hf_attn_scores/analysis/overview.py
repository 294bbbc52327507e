"""Lets the traces that version 0.1.0 pickled be opened, since they name this class."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class LayerSummary(NamedTuple):
    entropy: Tensor  # [H], the mean over rows
    sink_mass: Tensor
    shares: Tensor  # [H,rows,columns]: the part of a typical row's attention that falls in each bin of keys
    queries: int
    keys: int
