"""hf_attn_scores.jax.attention: checks a call as the torch function does, and hands it to a backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from ..attention.function import check_options, check_sinks
from ..errors import warn_once
from ..spec import check_broadcasts, check_factors, describe
from . import blockwise
from .factors import Factors, torch_dtype
from .problem import Inputs, Options, Outputs
from .sharding import on_each_device

BACKENDS = ("blockwise", "splash", "splash_interpreted")


def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    sinks: Array | None = None,
    softcap: float | None = None,
    *,
    mask: Array | None = None,
    backend: str | None = None,
) -> tuple[Array, Factors]:
    """Run attention in linear memory in JAX, and get what its probabilities are made of.

    It works under `jit`, `vmap`, `grad` and `shard_map`, and with the batch and the heads sharded over a mesh.

    Args:
        q: Queries [B, H, Q, D].
        k: Keys [B, Hkv, K, D]. Each KV head serves H / Hkv consecutive query heads.
        v: Values [B, Hkv, K, Dv].
        causal: Hide later keys. The last query is aligned with the last key.
        scale: Multiplies the dot products. By default ``1 / sqrt(D)``.
        window: How many keys a query sees, its own included. Without `causal` it sees as far ahead as behind.
        sinks: One more logit for each head [H], which takes its share of every row and has no column.
        softcap: Scaled dot products become ``softcap * tanh(x / softcap)``.
        mask: Booleans that broadcast to [B, H, Q, K], where True attends.
        backend: "splash", JAX's kernel for TPUs, "splash_interpreted", which runs that anywhere for tests, or
            "blockwise". By default "splash" on a TPU, and "blockwise" elsewhere.

    Returns:
        The output [B, H, Q, Dv], differentiable in `q`, `k`, `v` and `sinks`, and the `Factors` for `to_map`.

    Raises:
        TypeError: An input is not an array, or the dtypes differ or are not floats.
        ValueError: Shapes do not fit, an option is out of range, or `backend` cannot run these inputs.

    Example:
        >>> q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 8, 1000, 64))
        >>> out, factors = hfa.jax.attention(q, k, v, causal=True, window=128, sinks=jnp.zeros(8))
        >>> hfa.jax.to_map(factors)
        AttentionMap(shape=[1, 8, 1000, 1000], dtype=torch.float32, device='cpu')
    """
    _check_arrays({"q": q, "k": k, "v": v, "sinks": sinks, "mask": mask})
    check_options(causal, scale, window, softcap, 0)
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else float(scale)
    options = Options(causal, scale, window and int(window), softcap and float(softcap))
    return _attend(q, k, v, sinks, mask, options, _choose(backend, q, mask))


def _check_arrays(arrays: dict[str, Any]) -> None:
    """Puts stand-ins with no values through the torch function's checks, so that both give the same errors."""
    alike = {}
    for name, array in arrays.items():
        if isinstance(array, jax.Array | np.ndarray):
            alike[name] = torch.empty(array.shape, dtype=torch_dtype(array.dtype), device="meta")
        elif array is not None or name in "qkv":
            raise TypeError(f"`{name}` must be a JAX or numpy array, not {type(array).__name__}.")
    q, k = alike["q"], alike["k"]
    check_factors(q, k, alike["v"])
    if "sinks" in alike:
        check_sinks(alike["sinks"], q)
    if "mask" in alike:
        if alike["mask"].dtype != torch.bool:
            raise TypeError(f"`mask` must be boolean, where True attends, but it is {describe(alike['mask'])}.")
        check_broadcasts("mask", alike["mask"], (*q.shape[:3], k.shape[2]), q.device)


def _choose(backend: str | None, q: Array, mask: Array | None) -> str:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"`backend` is {backend!r}; the choices are {', '.join(map(repr, BACKENDS))}.")
    if backend == "blockwise" or (backend is None and jax.default_backend() != "tpu"):
        return "blockwise"
    if mask is None and q.dtype in (jnp.float32, jnp.bfloat16):
        return backend or "splash"
    reason = "The splash kernel takes float32 or bfloat16, and `causal` and `window` but no `mask`."
    if backend is not None:
        raise ValueError(f'{reason} Use backend="blockwise".')
    warn_once(f'{reason} This call runs blockwise, which is slower. Pass backend="blockwise" to say that you know.')
    return "blockwise"


@functools.partial(jax.jit, static_argnames=("options", "backend"))
def _attend(
    q: Array, k: Array, v: Array, sinks: Array | None, mask: Array | None, options: Options, backend: str
) -> tuple[Array, Factors]:
    wide = jnp.promote_types(q.dtype, jnp.float32)
    sinks = jnp.broadcast_to(-jnp.inf if sinks is None else sinks, q.shape[:2]).astype(wide)
    mask = None if mask is None else mask[(None,) * (4 - mask.ndim)]
    attend: Callable[[Inputs], Outputs] = functools.partial(blockwise.attend, options)
    if 0 in (*q.shape[:3], k.shape[2]):
        attend = _attend_to_nothing
    elif backend != "blockwise":
        from . import splash

        # The factors keep the queries as the kernel had them, so that its logsumexp is theirs.
        q, options = (q.astype(wide) * options.scale).astype(q.dtype), options._replace(scale=1.0)
        attend = functools.partial(splash.attend, options, interpret=backend == "splash_interpreted")
    out, lse, residual = on_each_device(attend, Inputs(q, k, v, sinks, mask))
    return out, lax.stop_gradient(Factors(q, k, lse, residual, mask, options))


def _attend_to_nothing(inputs: Inputs) -> Outputs:
    lse = jnp.broadcast_to(inputs.sinks[..., None], inputs.q.shape[:3])
    return Outputs(jnp.zeros((*lse.shape, inputs.v.shape[3]), inputs.v.dtype), lse, jnp.zeros_like(lse))
