"""Runs JAX's splash kernel for TPUs, at any length, with both its logsumexp and its gradients."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from .problem import Inputs, Options, Outputs, padded

_LANES, _LARGEST_BLOCK = 128, 512
_BLOCKS = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")


def _block(length: int) -> int:
    return min(_LARGEST_BLOCK, -(-length // _LANES) * _LANES)


def _run(options: Options, interpret: bool, with_lse: bool, inputs: Inputs) -> Any:
    """Calls the kernel on padded lengths. Every query must see a key."""
    _, heads, queries, _ = inputs.q.shape
    keys = inputs.k.shape[2]
    q, k, v = (padded(each, 2, _block(each.shape[2])) for each in inputs[:3])
    band = splash.LocalMask((q.shape[2], k.shape[2]), options.reach(queries, keys), offset=keys - queries)
    sizes = {f"block_{name}": _block(queries if name.startswith("q") else keys) for name in _BLOCKS}
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([band] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        save_residuals=with_lse,
        attn_logits_soft_cap=options.softcap,
        interpret=interpret,
    )
    segments = None
    if k.shape[2] > keys and not options.causal:  # or the band would reach the padding
        segments = splash.SegmentIds(jnp.zeros(q.shape[2], jnp.int32), jnp.int32(jnp.arange(k.shape[2]) >= keys))
    # The kernel takes its starting maximum from the sink, so that has to be finite.
    sinks = jnp.maximum(inputs.sinks, jnp.finfo(jnp.float32).min / 2)
    results = jax.vmap(lambda q, k, v, sinks: kernel(q, k, v, segments, sinks))(q, k, v, sinks)
    return jax.tree.map(lambda each: each[:, :, :queries], results)


def _precision_for(q: Array) -> Any:
    """A TPU rounds fp32 to bf16 before it multiplies, and its logsumexp would then not fit the factors."""
    return jax.default_matmul_precision("highest" if q.dtype == jnp.float32 else "default")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(options: Options, interpret: bool, inputs: Inputs) -> tuple[Array, Array]:
    with _precision_for(inputs.q):
        out, (lse,) = _run(options, interpret, True, inputs)
    return out, lse


def _backward(options: Options, interpret: bool, inputs: Inputs, gradients: tuple[Array, Array]) -> tuple[Inputs]:
    # The kernel gives either its logsumexp or a gradient, so its forward pass runs again here.
    with _precision_for(inputs.q):
        return jax.vjp(functools.partial(_run, options, interpret, False), inputs)[1](gradients[0])


_attend.defvjp(lambda options, interpret, inputs: (_attend(options, interpret, inputs), inputs), _backward)


def attend(options: Options, inputs: Inputs, interpret: bool) -> Outputs:
    """Takes queries that are already scaled, and no mask."""
    queries, keys = inputs.q.shape[2], inputs.k.shape[2]
    blind = max(0, queries - keys - options.reach(queries, keys)[1])  # the first queries may lie before every key
    out, lse = _attend(options, interpret, inputs._replace(q=inputs.q[:, :, blind:]))
    lse = jnp.concatenate([jnp.repeat(inputs.sinks[..., None], blind, 2), lse], 2)
    return Outputs(jnp.pad(out, ((0, 0), (0, 0), (blind, 0), (0, 0))), lse, jnp.zeros_like(lse))
