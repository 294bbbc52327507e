"""What a JAX backend is asked to compute, and what it gives back."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array


class Options(NamedTuple):
    """The part of a call that is known when it is compiled."""

    causal: bool
    scale: float
    window: int | None
    softcap: float | None

    def reach(self, queries: int, keys: int) -> tuple[int, int]:
        """How many keys before and after its own a query sees. The last query's own is the last key."""
        behind = min(self.window or queries + keys, queries + keys) - 1
        return behind, 0 if self.causal else behind


class Inputs(NamedTuple):
    """The arrays of a call. Each has batch and heads as its first two axes."""

    q: Array
    k: Array
    v: Array
    sinks: Array  # [B,H], and -inf for no sink
    mask: Array | None  # bool [B,H,Q,K], in which an axis of size 1 broadcasts


class Outputs(NamedTuple):
    """The output, and each row's `Normalizer`. Only the output carries a gradient."""

    out: Array
    lse: Array  # [B,H,Q]
    residual: Array


def padded(array: Array, axis: int, multiple: int) -> Array:
    """Adds zeros to the end of an axis, up to a multiple."""
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, -array.shape[axis] % multiple)
    return jnp.pad(array, widths)
