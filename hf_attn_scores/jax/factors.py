"""Carries what a map is made of out of a JAX program, and makes the map."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from torch import Tensor

from .. import backends
from ..maps.expression.factors import Factors as Node
from ..maps.tensor import AttentionMap, map_of
from ..spec import Logits, Mask, Normalizer
from .problem import Options


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Factors:
    """Holds the queries, the keys and each row's logsumexp of one call, as a pytree that `to_map` reads.

    Return it from `jit`, `scan` or ``grad(has_aux=True)`` like any array. It carries no gradient.

    Example:
        >>> q = jnp.ones((1, 2, 5, 8))
        >>> jax.jit(lambda q: hfa.jax.attention(q, q, q)[1])(q)
        Factors(shape=[1, 2, 5, 5], dtype=float32)
    """

    _q: Array
    _k: Array
    _lse: Array
    _residual: Array
    _mask: Array | None
    _options: Options = dataclasses.field(metadata={"static": True})

    def __repr__(self) -> str:
        if not hasattr(self._q, "shape"):  # a tree of something else, such as shardings
            return f"Factors({self._q!r}, ...)"
        return f"Factors(shape={[*self._q.shape[:-1], self._k.shape[-2]]}, dtype={self._q.dtype})"


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)


def to_torch(array: Any) -> Tensor:
    """Copies an array to the host, whole. numpy has no bf16 that torch would take, so that goes as integers."""
    values = np.array(array, order="C")
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(torch_dtype(values.dtype))


def to_map(factors: Factors) -> AttentionMap:
    """Make the probabilities of a JAX call an ordinary map, for readouts, `save` and `show`.

    Args:
        factors: The second result of `attention`. They are copied to the host, and their shards are joined.

    Returns:
        An `AttentionMap` [B, H, Q, K] on the CPU, in the dtype of the queries.

    Raises:
        TypeError: `factors` is something else, or is being traced.
        ValueError: `scan` or `vmap` has stacked several.

    Example:
        >>> q = jax.random.normal(jax.random.key(0), (1, 2, 1000, 64))
        >>> out, factors = hfa.jax.attention(q, q, q, causal=True)
        >>> hfa.entropy(hfa.jax.to_map(factors)).shape
        torch.Size([1, 2, 1000])
    """
    if not isinstance(factors, Factors):
        raise TypeError(f"`factors` must be the second result of jax.attention, not {type(factors).__name__}.")
    if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(factors)):
        raise TypeError("`to_map` needs values. Return the factors from the jitted function, and call it outside.")
    if factors._q.ndim != 4:
        raise ValueError(f"{factors} is a stack. Take one with jax.tree.map(lambda each: each[i], factors).")
    q, k, lse, residual = map(to_torch, (factors._q, factors._k, factors._lse, factors._residual))
    causal, scale, window, softcap = factors._options
    mask = Mask.banded(q.shape[2], k.shape[2], causal, window, q.device)
    if factors._mask is not None:
        mask = mask._replace(allowed=to_torch(factors._mask))
    logits = Logits(q, k, scale, softcap, mask)
    backend = backends.choose_unless_empty(logits)
    return map_of(Node(logits, Normalizer(lse[..., None], residual[..., None]), q.dtype, backend.name))
