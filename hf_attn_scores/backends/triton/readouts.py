"""Reading a map after the forward pass: blocks, top-k, spans and columns."""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    keys_at,
    load_keys,
    load_normalizer,
    load_queries,
    logits_by_key,
    logits_by_row,
    max_keeping_nan,
    own_row_tile,
    rows_at,
    seen_by_any,
    store_rows,
)


@triton.jit(do_not_specialize=["queries", "keys"])
def block(P, queries, keys, normalizer, out):
    """The programs along axis 1 take turns at the tiles of keys. `out` comes filled with a hidden cell's value."""
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, start, end = rows_at(P, batch, kv_head, first_row, queries, keys)
    q = load_queries(P, batch, head, query)
    low, high = seen_by_any(start, end, keys)
    for tile in range(low // P.KEYS + tl.program_id(1), tl.cdiv(high, P.KEYS), tl.num_programs(1)):
        key, valid = keys_at(P, batch, tile * P.KEYS, keys)
        k = load_keys(P, batch, kv_head, key, valid)
        cells, _ = logits_by_row(P, q, k, batch, head, query, start, end, key, valid)
        if normalizer is not None:
            lse, residual = load_normalizer(normalizer, place, exists)
            cells = tl.exp(cells - lse[:, None] - residual[:, None])
        tl.store(out + place[:, None] * keys + key[None, :], cells, mask=exists[:, None] & valid[None, :])


@triton.jit(do_not_specialize=["queries", "keys", "count"])
def top_k(P, queries, keys, normalizer, count, values, indices):
    """In no order. `count` is at most a tile of keys. The first keys start as the best, so that all stay distinct."""
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, start, end = rows_at(P, batch, kv_head, first_row, queries, keys)
    q = load_queries(P, batch, head, query)
    slot, valid = keys_at(P, batch, 0, keys)
    best, _ = logits_by_row(
        P, q, load_keys(P, batch, kv_head, slot, valid), batch, head, query, start, end, slot, valid
    )
    best = tl.where((slot < count)[None, :], best, -HIDDEN)
    best_keys = slot[None, :] + tl.zeros([P.ROWS, P.KEYS], tl.int32)
    low, high = seen_by_any(start, end, keys)
    for tile in range(low // P.KEYS, tl.cdiv(high, P.KEYS)):
        key, valid = keys_at(P, batch, tile * P.KEYS, keys)
        k = load_keys(P, batch, kv_head, key, valid)
        logits, _ = logits_by_row(P, q, k, batch, head, query, start, end, key, valid)
        logits = tl.where((key >= count)[None, :] & (logits == logits), logits, HIDDEN)
        top, bar = tl.max(logits, 1), tl.min(best, 1)
        while tl.max((top > bar).to(tl.int32)) > 0:  # each turn trades every row's worst for the tile's best
            found = tl.min(tl.where(logits == top[:, None], slot[None, :], P.KEYS), 1)
            worst = tl.min(tl.where(best == bar[:, None], slot[None, :], P.KEYS), 1)
            traded = (top > bar)[:, None] & (slot[None, :] == worst[:, None])
            best = tl.where(traded, top[:, None], best)
            best_keys = tl.where(traded, (found + tile * P.KEYS)[:, None], best_keys)
            logits = tl.where(slot[None, :] == found[:, None], HIDDEN, logits)
            top, bar = tl.max(logits, 1), tl.min(best, 1)
    lse, residual = load_normalizer(normalizer, place, exists)
    store_rows(values + place * count, tl.exp(best - lse[:, None] - residual[:, None]), exists, count)
    store_rows(indices + place * count, best_keys, exists, count)


@triton.jit(do_not_specialize=["queries", "keys"])
def spans(P, queries, keys, normalizer, bounds, out, TAKE_MAX: tl.constexpr):
    """One span for each program along axis 1."""
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, start, end = rows_at(P, batch, kv_head, first_row, queries, keys)
    start = tl.maximum(start, tl.load(bounds + 2 * tl.program_id(1)))
    end = tl.minimum(end, tl.load(bounds + 2 * tl.program_id(1) + 1))
    q = load_queries(P, batch, head, query)
    lse, residual = load_normalizer(normalizer, place, exists)
    result = tl.zeros([P.ROWS], tl.float32)
    low, high = seen_by_any(start, end, keys)
    for first_key in range(low, high, P.KEYS):
        key, valid = keys_at(P, batch, first_key, keys)
        k = load_keys(P, batch, kv_head, key, valid)
        logits, _ = logits_by_row(P, q, k, batch, head, query, start, end, key, valid)
        p = tl.exp(logits - lse[:, None] - residual[:, None])
        if TAKE_MAX:
            result = tl.maximum(result, max_keeping_nan(p, 1), propagate_nan=tl.PropagateNan.ALL)
        else:
            result += tl.sum(p, 1)
    tl.store(out + place * tl.num_programs(1) + tl.program_id(1), result, mask=exists)


@triton.jit(do_not_specialize=["queries", "keys"])
def columns(P, queries, keys, normalizer, weights, viewers, out, heads_per_kv_head, TAKE_MAX: tl.constexpr):
    """A program owns a tile of one head's keys, so `P` counts each head as a group. `viewers` is as in backward.py."""
    tiles = tl.cdiv(keys, P.KEYS)
    plane, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    batch, own_head = plane // P.kv_heads, plane % P.kv_heads
    key, valid = keys_at(P, batch, tile * P.KEYS, keys)
    k = load_keys(P, batch, own_head // heads_per_kv_head, key, valid)
    result = tl.zeros([P.KEYS], tl.float32)
    bounds = viewers + 2 * (batch * tiles + tile)
    for row_tile in range(tl.load(bounds) // P.ROWS, tl.cdiv(tl.load(bounds + 1), P.ROWS)):
        head, query, place, exists, start, end = rows_at(P, batch, own_head, row_tile * P.ROWS, queries, keys)
        logits, _ = logits_by_key(P, load_queries(P, batch, head, query), k, batch, head, query, start, end, key, valid)
        lse, residual = load_normalizer(normalizer, place, exists)
        p = tl.exp(logits - lse[None, :] - residual[None, :])
        if weights is not None:
            p *= tl.load(weights + place)[None, :]
        if TAKE_MAX:
            result = tl.maximum(result, max_keeping_nan(p, 1), propagate_nan=tl.PropagateNan.ALL)
        else:
            result += tl.sum(p, 1)
    tl.store(out + plane.to(tl.int64) * keys + key, result, mask=key < keys)
