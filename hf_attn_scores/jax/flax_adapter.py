"""Fits `attention` to the `attention_fn` of Flax's multi-head attention, in both Linen and NNX."""

from __future__ import annotations

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from .function import attention


def flax_attention(
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Array | None = None,
    is_causal: bool = False,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    module: Any = None,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    precision: Any = None,
    **options: Any,
) -> Array:
    """Stand in for Flax's ``dot_product_attention``: pass it as a module's `attention_fn`.

    With ``sow_weights=True`` the module's "attention_weights" are `Factors`, which `to_map` reads. Any leading axes
    become one batch axis there.

    Args:
        query: [..., Q, H, D].
        key: [..., K, Hkv, D].
        value: [..., K, Hkv, Dv].
        mask: Broadcasts to [..., H, Q, K], where what is not zero attends. A row that sees nothing gives zeros.
        is_causal: Hide later keys, with no mask to build.
        dropout_rate: Must be 0, unless `deterministic`.
        deterministic: Turns dropout off.
        dtype: What to compute in. By default that of the inputs.
        module: Where the factors are sown.
        dropout_rng: Not used.
        broadcast_dropout: Not used.
        precision: Not used: products always have the full precision of `dtype`.
        **options: `window`, `sinks`, `softcap`, `scale` and `backend`, as for `attention`. Bind them with
            ``functools.partial``.

    Returns:
        The output [..., Q, H, Dv].

    Raises:
        TypeError: As for `attention`.
        ValueError: As for `attention`, or dropout is on, or `is_causal` is given with Q and K unequal.

    Example:
        >>> from flax import nnx
        >>> layer = nnx.MultiHeadAttention(4, 32, attention_fn=hfa.jax.flax_attention, decode=False, rngs=nnx.Rngs(0))
        >>> y, sown = nnx.capture(layer, nnx.Intermediate)(jnp.ones((2, 100, 32)), sow_weights=True)
        >>> hfa.jax.to_map(sown["attention_weights"][0]).shape
        torch.Size([2, 4, 100, 100])
    """
    if dropout_rate and not deterministic:
        raise ValueError("flax_attention has no dropout. Set dropout_rate=0, or call it with deterministic=True.")
    if min(query.ndim, key.ndim, value.ndim) < 3:
        raise ValueError(f"Flax's layout is [..., length, heads, size], but `query` is {list(query.shape)}.")
    if is_causal and query.shape[-3] != key.shape[-3]:
        raise ValueError("With unequal lengths, Flax aligns the first query and key, and we the last. Pass a `mask`.")
    leading, dtype = query.shape[:-3], dtype or jnp.result_type(query, key, value)

    def with_one_batch_axis(array: Array) -> Array:
        return array.reshape(math.prod(array.shape[:-3]), *array.shape[-3:])

    q, k, v = (with_one_batch_axis(each).swapaxes(1, 2).astype(dtype) for each in (query, key, value))
    if mask is not None and (mask := jnp.asarray(mask, bool)).ndim > 3:
        mask = with_one_batch_axis(jnp.broadcast_to(mask, leading + mask.shape[-3:]) if len(leading) > 1 else mask)
    out, factors = attention(q, k, v, causal=is_causal, mask=mask, **options)
    if module is not None:
        from flax import nnx

        collection = nnx.Intermediate if isinstance(module, nnx.Module) else "intermediates"
        module.sow(collection, "attention_weights", factors)
    return out.swapaxes(1, 2).reshape(*query.shape[:-1], value.shape[-1])
