"""With p rebuilt from the normalizer and ``ds = p * (grad_out v^T - delta)``:

    grad_v = p^T grad_out,   grad_k = scale ds^T q,   grad_q = scale ds k,   grad_bias = ds.

An edit's bias gets the sum of ds over the rows that it marks.

One kernel owns rows and the other owns keys. That makes each tile twice, but needs no atomics, so it is deterministic.
"""

import triton
import triton.language as tl

from .tiles import (
    address,
    capped,
    dot,
    dropout_factor,
    keys_at,
    load_keys,
    load_normalizer,
    load_queries,
    load_rows,
    load_tile,
    logits_by_key,
    logits_by_row,
    own_row_tile,
    own_tile,
    probability,
    rows_at,
    rows_of_head,
    seen_by_any,
    split_at_edges,
    store_rows,
    tile_at,
    viewing_tiles,
)


@triton.jit
def _through_softcap(P, grad, dots):
    if P.softcap is not None:
        squashed = capped(P, dots) / P.softcap
        grad *= 1.0 - squashed * squashed
    return grad


@triton.jit
def query_gradients(P, queries, keys, normalizer, v, dropout, grad_out, delta, k_tiles, v_tiles, grad_q, grad_logits):
    """A program owns a tile of rows, and walks the keys that they see."""
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, start, end = rows_at(P, batch, kv_head, first_row, queries, keys)
    q = load_queries(P, batch, head, query)
    grad_rows = load_rows(address(grad_out, batch, head, query), None, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
    lse, residual = load_normalizer(normalizer, place, exists)
    row_delta = tl.load(delta + place)
    sums = tl.zeros([P.ROWS, P.PADDED_SIZE], tl.float32)
    low, high = seen_by_any(start, end, keys)
    tiles = split_at_edges(low // P.KEYS, tl.cdiv(high, P.KEYS), tl.max(start), tl.min(end), P.KEYS)
    for on_edge in tl.static_range(2):
        for step in range(tiles[on_edge]):
            first = tile_at(tiles, step, on_edge) * P.KEYS
            key, valid = keys_at(P, batch, first, keys)
            wanted = valid if on_edge or P.key_valid is not None else None
            k = load_tile(P.k, k_tiles, batch, kv_head, first, key, wanted, P.SIZE, P.PADDED_SIZE)
            values = load_tile(v, v_tiles, batch, kv_head, first, key, wanted, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
            logits, dots = logits_by_row(P, q, k, batch, head, query, start, end, key, valid, on_edge)
            grad = dot(P, grad_rows, tl.trans(values))
            if dropout is not None:
                grad *= dropout_factor(dropout, place[:, None], key[None, :])
            grad = probability(logits, lse[:, None], residual[:, None]) * (grad - row_delta[:, None])
            if grad_logits is not None:
                cells = grad_logits + place[:, None] * keys + key[None, :]
                tl.store(cells, grad, mask=exists[:, None] & valid[None, :])
            sums = dot(P, _through_softcap(P, grad, dots), k, sums)
    store_rows(address(grad_q, batch, head, query), sums * P.scale, exists, P.SIZE)


@triton.jit
def key_gradients(P, queries, keys, normalizer, v, dropout, grad_out, delta, q_tiles, grad_tiles, viewers, results):
    """A program owns a tile of one KV head's keys, and walks the queries that see them, one head at a time."""
    tiles = tl.cdiv(keys, P.KEYS)
    batch, kv_head, tile = own_tile(P, tiles)
    key, valid = keys_at(P, batch, tile * P.KEYS, keys)
    k = load_keys(P, batch, kv_head, key, valid)
    values = load_rows(address(v, batch, kv_head, key), valid, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
    key_sums = tl.zeros([P.KEYS, P.PADDED_SIZE], tl.float32)
    value_sums = tl.zeros([P.KEYS, P.PADDED_VALUE_SIZE], tl.float32)
    edit_sums = tl.zeros([P.KEYS, P.PADDED_EDITS], tl.float32)
    row_tiles = viewing_tiles(P, viewers, batch, tile, tiles)
    for on_edge in tl.static_range(2):
        for step in range(row_tiles[on_edge] * P.GROUP):
            turn = step // P.GROUP
            own_head, first = (kv_head - turn) * P.GROUP + step, tile_at(row_tiles, turn, on_edge) * P.ROWS
            head, query, place, exists, start, end = rows_of_head(P, batch, own_head, first, queries, keys, on_edge)
            lse, residual = load_normalizer(normalizer, place, exists)
            row_delta = tl.load(delta + place)
            q = load_tile(P.q, q_tiles, batch, own_head, first, query, None, P.SIZE, P.PADDED_SIZE)
            grad_rows = load_tile(
                grad_out, grad_tiles, batch, own_head, first, query, None, P.VALUE_SIZE, P.PADDED_VALUE_SIZE
            )
            logits, dots = logits_by_key(P, q, k, batch, head, query, start, end, key, valid, on_edge)
            grad = dot(P, values, tl.trans(grad_rows))
            p = probability(logits, lse[None, :], residual[None, :])
            weights = p
            if dropout is not None:
                kept = dropout_factor(dropout, place[None, :], key[:, None])
                grad, weights = grad * kept, p * kept
            value_sums = dot(P, weights, grad_rows, value_sums)
            grad = p * (grad - row_delta[None, :])
            if results[2] is not None:
                marks = load_rows(address(P.edit_rows, batch, head, query), None, P.EDITS, P.PADDED_EDITS)
                edit_sums = dot(P, grad, (marks != 0).to(q.dtype), edit_sums)
            key_sums = dot(P, _through_softcap(P, grad, dots), q, key_sums)
    store_rows(address(results[0], batch, kv_head, key), key_sums * P.scale, key < keys, P.SIZE)
    store_rows(address(results[1], batch, kv_head, key), value_sums, key < keys, P.VALUE_SIZE)
    if results[2] is not None:
        store_rows(address(results[2], batch, kv_head, key), edit_sums, key < keys, P.EDITS)
