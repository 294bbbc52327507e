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
    logits_by_key,
    logits_by_row,
    own_row_tile,
    own_tile,
    probability,
    rows_at,
    seen_by_any,
    store_rows,
    viewers_of,
)


@triton.jit
def _through_softcap(P, grad, dots):
    if P.softcap is not None:
        squashed = capped(P, dots) / P.softcap
        grad *= 1.0 - squashed * squashed
    return grad


@triton.jit
def query_gradients(P, queries, keys, normalizer, v, dropout, grad_out, delta, grad_q, grad_logits):
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, start, end = rows_at(P, batch, kv_head, first_row, queries, keys)
    q = load_queries(P, batch, head, query)
    grad_rows = load_rows(address(grad_out, batch, head, query), None, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
    lse, residual = load_normalizer(normalizer, place, exists)
    row_delta = tl.load(delta + place)
    sums = tl.zeros([P.ROWS, P.PADDED_SIZE], tl.float32)
    low, high = seen_by_any(start, end, keys)
    for tile in range(low // P.KEYS, tl.cdiv(high, P.KEYS)):
        key, valid = keys_at(P, batch, tile * P.KEYS, keys)
        k = load_keys(P, batch, kv_head, key, valid)
        logits, dots = logits_by_row(P, q, k, batch, head, query, start, end, key, valid)
        values = load_rows(address(v, batch, kv_head, key), valid, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
        grad = dot(P, grad_rows, tl.trans(values))
        if dropout is not None:
            grad *= dropout_factor(dropout, place[:, None], key[None, :])
        grad = probability(logits, lse[:, None], residual[:, None]) * (grad - row_delta[:, None])
        if grad_logits is not None:
            tl.store(grad_logits + place[:, None] * keys + key[None, :], grad, mask=exists[:, None] & valid[None, :])
        sums = dot(P, _through_softcap(P, grad, dots), k, sums)
    store_rows(address(grad_q, batch, head, query), sums * P.scale, exists, P.SIZE)


@triton.jit
def key_gradients(P, queries, keys, normalizer, v, dropout, grad_out, delta, viewers, grad_k, grad_v, grad_edits):
    tiles = tl.cdiv(keys, P.KEYS)
    batch, kv_head, tile = own_tile(P, tiles)
    key, valid = keys_at(P, batch, tile * P.KEYS, keys)
    k = load_keys(P, batch, kv_head, key, valid)
    values = load_rows(address(v, batch, kv_head, key), valid, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
    key_sums = tl.zeros([P.KEYS, P.PADDED_SIZE], tl.float32)
    value_sums = tl.zeros([P.KEYS, P.PADDED_VALUE_SIZE], tl.float32)
    edit_sums = tl.zeros([P.KEYS, P.PADDED_EDITS], tl.float32)
    bounds = viewers_of(viewers, batch, tile, tiles)
    for row_tile in range(bounds[0] * P.GROUP // P.ROWS, tl.cdiv(bounds[1] * P.GROUP, P.ROWS)):
        head, query, place, exists, start, end = rows_at(P, batch, kv_head, row_tile * P.ROWS, queries, keys)
        q = load_queries(P, batch, head, query)
        logits, dots = logits_by_key(P, q, k, batch, head, query, start, end, key, valid)
        lse, residual = load_normalizer(normalizer, place, exists)
        p = probability(logits, lse[None, :], residual[None, :])
        grad_rows = load_rows(address(grad_out, batch, head, query), None, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
        grad, weights = dot(P, values, tl.trans(grad_rows)), p
        if dropout is not None:
            kept = dropout_factor(dropout, place[None, :], key[:, None])
            grad, weights = grad * kept, p * kept
        value_sums = dot(P, weights, grad_rows, value_sums)
        grad = p * (grad - tl.load(delta + place)[None, :])
        if grad_edits is not None:
            marks = load_rows(address(P.edit_rows, batch, head, query), None, P.EDITS, P.PADDED_EDITS)
            edit_sums = dot(P, grad, (marks != 0).to(q.dtype), edit_sums)
        key_sums = dot(P, _through_softcap(P, grad, dots), q, key_sums)
    store_rows(address(grad_k, batch, kv_head, key), key_sums * P.scale, key < keys, P.SIZE)
    store_rows(address(grad_v, batch, kv_head, key), value_sums, key < keys, P.VALUE_SIZE)
    if grad_edits is not None:
        store_rows(address(grad_edits, batch, kv_head, key), edit_sums, key < keys, P.EDITS)
