"""Reading a map after the forward pass: blocks, top-k, spans and columns, and the keys that it keeps."""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    address,
    keys_at,
    load_keys,
    load_normalizer,
    load_queries,
    load_rows,
    load_tile,
    logits_by_row,
    max_keeping_nan,
    own_row_tile,
    own_tile,
    probability,
    rows_at,
    rows_of_head,
    seen_by_any,
    store_rows,
    tile_at,
    viewing_tiles,
)


@triton.jit
def block(P, queries, keys, normalizer, out):
    """Writes the visible cells to `out`, which comes filled as hidden. Programs along axis 1 share the keys."""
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
            cells = probability(cells, lse[:, None], residual[:, None])
        tl.store(out + place[:, None] * keys + key[None, :], cells, mask=exists[:, None] & valid[None, :])


@triton.jit
def top_k(P, queries, keys, normalizer, count, values, indices):
    """Finds each row's `count` largest weights, in no order. `count` is at most a tile of keys."""
    # The first keys start as the best, so that all stay distinct.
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
    store_rows(values + place * count, probability(best, lse[:, None], residual[:, None]), exists, count)
    store_rows(indices + place * count, best_keys, exists, count)


@triton.jit
def spans(P, queries, keys, normalizer, bounds, out, TAKE_MAX: tl.constexpr):
    """Sums each row, or takes its maximum, over one span for each program along axis 1."""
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
        p = probability(logits, lse[:, None], residual[:, None])
        if TAKE_MAX:
            result = tl.maximum(result, max_keeping_nan(p, 1), propagate_nan=tl.PropagateNan.ALL)
        else:
            result += tl.sum(p, 1)
    tl.store(out + place * tl.num_programs(1) + tl.program_id(1), result, mask=exists)


@triton.jit
def columns(P, queries, keys, q_tiles, normalizer, weights, viewers, out, heads_per_kv_head, TAKE_MAX: tl.constexpr):
    """Reduces each column. A program owns a tile of one head's keys, so `P` counts each head as a group."""
    tiles = tl.cdiv(keys, P.KEYS)
    batch, own_head, tile = own_tile(P, tiles)
    key, valid = keys_at(P, batch, tile * P.KEYS, keys)
    k = load_keys(P, batch, own_head // heads_per_kv_head, key, valid)
    row_tiles = viewing_tiles(P, viewers, batch, tile, tiles)
    cells = tl.zeros([P.ROWS, P.KEYS], tl.float32)  # threads exchange nothing until the end
    for on_edge in tl.static_range(2):
        for step in range(row_tiles[on_edge]):
            first = tile_at(row_tiles, step, on_edge) * P.ROWS
            head, query, place, exists, start, end = rows_of_head(P, batch, own_head, first, queries, keys, on_edge)
            q = load_tile(P.q, q_tiles, batch, own_head, first, query, None, P.SIZE, P.PADDED_SIZE)
            lse, residual = load_normalizer(normalizer, place, exists)
            logits, _ = logits_by_row(P, q, k, batch, head, query, start, end, key, valid, on_edge)
            p = probability(logits, lse[:, None], residual[:, None])
            if weights is not None:
                p *= tl.load(weights + place)[:, None]
            cells = tl.maximum(cells, p, propagate_nan=tl.PropagateNan.ALL) if TAKE_MAX else cells + p
    result = max_keeping_nan(cells, 0) if TAKE_MAX else tl.sum(cells, 0)
    tl.store(out + (batch.to(tl.int64) * P.kv_heads + own_head) * keys + key, result, mask=key < keys)


@triton.jit
def keep(P, queries, keys, kept, is_written, slots, verdicts, entry, out):
    """Compares a tile of one KV head's keys with `kept`, adds the new ones, and writes their logits to `out`."""
    batch, kv_head, tile = own_tile(P, tl.cdiv(keys, P.KEYS))
    key, valid = keys_at(P, batch, tile * P.KEYS, keys)
    k = load_keys(P, batch, kv_head, key, valid)
    low, high = keys, 0
    for first in range(0, queries * P.GROUP, P.ROWS):
        head, query, place, exists, start, end = rows_at(P, batch, kv_head, first, queries, keys)
        own_low, own_high = seen_by_any(start, end, keys)
        low, high = tl.minimum(low, own_low), tl.maximum(high, own_high)
        if out is not None:
            q = load_queries(P, batch, head, query)
            logits, _ = logits_by_row(P, q, k, batch, head, query, start, end, key, valid)
            tl.store(out + place[:, None] * keys + key[None, :], logits, mask=exists[:, None] & (key < keys)[None, :])
    is_seen = valid & (key >= low) & (key < high)
    marks = is_written + (batch.to(tl.int64) * P.kv_heads + kv_head) * slots + key
    is_old = tl.load(marks, mask=is_seen, other=0) != 0
    copies = address(kept, batch, kv_head, key)
    differs = (load_rows(copies, is_old, P.SIZE, P.PADDED_SIZE) != k) & is_old[:, None]
    tl.store(verdicts + entry, True, mask=tl.max(differs.to(tl.int32)) > 0)
    store_rows(copies, k, is_seen & ~is_old, P.SIZE)
    tl.debug_barrier()  # several threads read each mark
    tl.store(marks, True, mask=is_seen)
