"""Flash attention in plain JAX: one tile of logits at a time, and none for the tiles that a band hides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .problem import Inputs, Options, Outputs, padded

TILE_ROWS, TILE_KEYS = 1024, 512  # the rows are shared by the heads of a group; the tile stays in a CPU's cache
_LEAST_QUERIES = 64
_CELLS_AT_ONCE = {"cpu": TILE_ROWS * TILE_KEYS}
_CELLS_ELSEWHERE = 1 << 25  # an accelerator needs many tiles at once to stay busy


def _even_size(length: int, largest: int) -> int:
    return -(-length // -(-length // largest))


def _product(formula: str, first: Array, second: Array) -> Array:
    wide = jnp.promote_types(second.dtype, jnp.float32)
    return jnp.einsum(formula, first.astype(second.dtype), second, precision="highest", preferred_element_type=wide)


class _Tiling(NamedTuple):
    """Cuts the logits of one KV head's group into tiles [group, `rows`, `columns`]."""

    options: Options
    queries: int
    keys: int
    rows: int
    columns: int

    @staticmethod
    def of(options: Options, q: Array, k: Array) -> _Tiling:
        queries, keys, group = q.shape[2], k.shape[2], q.shape[1] // k.shape[1]
        # A tile far wider than the window would be mostly hidden.
        side = min(TILE_KEYS, max(_LEAST_QUERIES, options.window or TILE_KEYS))
        rows = _even_size(queries, min(side, max(_LEAST_QUERIES, TILE_ROWS // group)))
        return _Tiling(options, queries, keys, rows, _even_size(keys, side))

    def in_rows(self, array: Array, kv_heads: int) -> Array:
        """Turns [B,H,Q,...] into [B * Hkv, tiles, group, rows, ...]."""
        array = padded(array, 2, self.rows)
        batch, heads, length, *rest = array.shape
        return array.reshape(batch * kv_heads, heads // kv_heads, length // self.rows, self.rows, *rest).swapaxes(1, 2)

    def from_rows(self, array: Array, batch: int) -> Array:
        planes, tiles, group, rows, *rest = array.shape
        return array.swapaxes(1, 2).reshape(batch, planes * group // batch, tiles * rows, *rest)[:, :, : self.queries]

    def in_columns(self, array: Array) -> Array:
        """Turns [B,Hkv,K,D] into [B * Hkv, tiles, columns, D]."""
        array = padded(array, 2, self.columns)
        batch, heads, length, size = array.shape
        return array.reshape(batch * heads, length // self.columns, self.columns, size)

    def from_columns(self, array: Array, like: Array) -> Array:
        _, tiles, columns, size = array.shape
        return array.reshape(*like.shape[:2], tiles * columns, size)[:, :, : self.keys].astype(like.dtype)

    def over_keys(self, row_tile: Array, add_tile: Callable[[Array, Any], Any], totals: Any) -> Any:
        """Folds over the tiles of keys that some query of a row tile may see."""
        behind, ahead = self.options.reach(self.queries, self.keys)
        first = row_tile * self.rows + self.keys - self.queries
        start, last = jnp.maximum(first - behind, 0), jnp.minimum(first + self.rows - 1 + ahead, self.keys - 1)
        return lax.fori_loop(start // self.columns, last // self.columns + 1, add_tile, totals)

    def logits(self, q: Array, k: Array, allowed: _Allowed, row_tile: Array, key_tile: Array) -> tuple[Array, Any]:
        """Gives a tile's logits, and their slope with respect to the dot products."""
        _, scale, _, softcap = self.options
        logits, slope = _product("gqd,kd->gqk", q, k) * scale, scale
        if softcap is not None:
            capped = jnp.tanh(logits / softcap)
            logits, slope = softcap * capped, scale * (1 - capped**2)
        row, key = row_tile * self.rows + jnp.arange(self.rows), key_tile * self.columns + jnp.arange(self.columns)
        behind, ahead = self.options.reach(self.queries, self.keys)
        own = row[:, None] + self.keys - self.queries
        is_seen = (key >= own - behind) & (key <= jnp.minimum(own + ahead, self.keys - 1)) & allowed(row, key)
        return jnp.where(is_seen, logits, -jnp.inf), slope


_Allowed = Callable[[Array, Array], Any]


def _over_planes(tiling: _Tiling, inputs: Inputs, attend_plane: Callable[..., Any], *arrays: Array) -> Any:
    """Maps ``attend_plane(allowed, q, k, v, *arrays)`` over the KV heads of the batch. `arrays` are [B,H,Q,...]."""
    q, k, v, _, mask = inputs
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]

    def attend(arguments: tuple[Array, ...]) -> Any:
        plane, *own = arguments

        def allowed(row: Array, key: Array) -> Any:
            if mask is None:
                return True
            heads = plane % kv_heads * group + jnp.arange(group)
            # Clipping an index is what broadcasts an axis of size 1.
            return mask.at[plane // kv_heads, heads[:, None, None], row[:, None], key].get(mode="clip")

        return attend_plane(allowed, *own)

    rows = [tiling.in_rows(each, kv_heads) for each in (q, *arrays)]
    at_once = _CELLS_AT_ONCE.get(jax.default_backend(), _CELLS_ELSEWHERE) // (group * tiling.rows * tiling.columns)
    planes = (jnp.arange(len(rows[0])), rows[0], tiling.in_columns(k), tiling.in_columns(v), *rows[1:])
    return lax.map(attend, planes, batch_size=min(at_once, len(rows[0])) if at_once > 1 else None)


def _or_zero(largest: Array) -> Array:
    """Replaces the largest logit of a fully masked row by 0, since -inf minus -inf would give NaN."""
    return jnp.where(largest == -jnp.inf, 0, largest)


def _forward(options: Options, inputs: Inputs) -> Outputs:
    tiling = _Tiling.of(options, inputs.q, inputs.k)

    def attend_plane(allowed: _Allowed, q: Array, k: Array, v: Array, sinks: Array) -> Outputs:
        def attend_rows(row_tile: Array) -> Outputs:
            def add_tile(key_tile: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
                earlier, total, out = totals
                logits, _ = tiling.logits(q[row_tile], k[key_tile], allowed, row_tile, key_tile)
                largest = jnp.maximum(earlier, logits.max(-1))
                weights, decay = jnp.exp(logits - _or_zero(largest)[..., None]), jnp.exp(earlier - _or_zero(largest))
                out = out * decay[..., None] + _product("gqk,kd->gqd", weights, v[key_tile])
                return largest, total * decay + weights.sum(-1), out

            # Made from `q`, so that under shard_map they vary over the same axes as what is added to them.
            zeros = jnp.zeros_like(q[0], sinks.dtype, shape=q.shape[1:3])
            sink = sinks[row_tile] + zeros
            totals = sink, jnp.exp(sink - _or_zero(sink)), zeros[..., None] + jnp.zeros(v.shape[-1], sink.dtype)
            largest, total, out = tiling.over_keys(row_tile, add_tile, totals)
            total = jnp.where(total == 0, 1, total)
            lse = largest + jnp.log(total)
            residual = lax.optimization_barrier(_or_zero(largest) - _or_zero(lse)) + jnp.log(total)
            return Outputs((out / total[..., None]).astype(v.dtype), lse, residual)

        return lax.map(attend_rows, jnp.arange(len(q)))

    results = _over_planes(tiling, inputs, attend_plane, jnp.broadcast_to(inputs.sinks[..., None], inputs.q.shape[:3]))
    return Outputs(*(tiling.from_rows(each, len(inputs.q)) for each in results))


def _forward_and_keep(options: Options, inputs: Inputs) -> tuple[Outputs, tuple[Inputs, Outputs]]:
    results = _forward(options, inputs)
    return results, (inputs, results)


def _backward(options: Options, kept: tuple[Inputs, Outputs], gradients: Outputs) -> tuple[Inputs]:
    (inputs, (out, lse, residual)), grad_out = kept, gradients.out
    tiling, lse = _Tiling.of(options, inputs.q, inputs.k), _or_zero(lse)
    delta = jnp.sum(grad_out.astype(lse.dtype) * out, -1)

    def attend_plane(allowed: _Allowed, q: Array, k: Array, v: Array, *of_rows: Array) -> tuple[Array, ...]:
        def attend_rows(of_keys: tuple[Array, Array], row_tile: Array) -> tuple[Any, Array]:
            own, (grad_out, delta, lse, residual) = q[row_tile], (each[row_tile] for each in of_rows)

            def add_tile(key_tile: Array, totals: tuple[Array, ...]) -> tuple[Array, ...]:
                logits, slope = tiling.logits(own, k[key_tile], allowed, row_tile, key_tile)
                weights = jnp.exp(logits - lse[..., None] - residual[..., None])
                grad_dots = weights * (_product("gqd,kd->gqk", grad_out, v[key_tile]) - delta[..., None]) * slope
                return (
                    totals[0] + _product("gqk,kd->gqd", grad_dots, k[key_tile]),
                    totals[1].at[key_tile].add(_product("gqk,gqd->kd", grad_dots, own)),
                    totals[2].at[key_tile].add(_product("gqk,gqd->kd", weights, grad_out)),
                )

            grad_q, *rest = tiling.over_keys(row_tile, add_tile, (jnp.zeros_like(own, lse.dtype), *of_keys))
            return tuple(rest), grad_q.astype(q.dtype)

        zeros = jnp.zeros_like(k, lse.dtype), jnp.zeros_like(v, lse.dtype)
        of_keys, grad_q = lax.scan(attend_rows, zeros, jnp.arange(len(q)))
        return grad_q, *of_keys

    grad_q, grad_k, grad_v = _over_planes(tiling, inputs, attend_plane, grad_out, delta, lse, residual)
    grad_sinks = -jnp.sum(jnp.exp(inputs.sinks[..., None] - lse - residual) * delta, -1)
    of_keys = tiling.from_columns(grad_k, inputs.k), tiling.from_columns(grad_v, inputs.v)
    return (Inputs(tiling.from_rows(grad_q, len(out)), *of_keys, grad_sinks, None),)


attend = jax.custom_vjp(_forward, nondiff_argnums=(0,))
attend.defvjp(_forward_and_keep, _backward)
