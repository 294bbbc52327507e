"""``out = softmax(logits, sink) v``, with each row's normalizer and, on request, its moments.

With t = logit - peak and e = exp(t), a row's running state is its peak and the sums of e, e t, e t^2 and e v.
"""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    address,
    dot,
    dropout_factor,
    keys_at,
    load_keys,
    load_queries,
    load_rows,
    logits_by_row,
    own_row_tile,
    rows_at,
    seen_by_any,
    store_rows,
)


@triton.jit
def _finite(t):
    return tl.where(t < -200.0, -200.0, t)  # keeps 0 * -inf out of the moments, and lets NaN through


@triton.jit
def _origin(peak):
    return tl.where(peak == HIDDEN, 0.0, peak)


@triton.jit
def _rescaled(peak, new_peak, total, first, second):
    """The sums about a higher peak, and the factor by which they shrank."""
    shift = _finite(peak - _origin(new_peak))
    factor = tl.exp(shift)
    second = factor * (second + shift * (2.0 * first + shift * total))
    return factor * total, factor * (first + shift * total), second, factor


@triton.jit
def _finish(P, results, sinks, batch, head, query, place, exists, peak, total, first, second, sums):
    """`results` is the output, the logsumexp, its residual and the moments."""
    if results[3] is not None:
        inverse = tl.where(total == 0, 0.0, 1.0 / total)
        tl.store(results[3] + 4 * place, tl.where(total != total, total, peak), mask=exists)
        tl.store(results[3] + 4 * place + 1, total, mask=exists)
        tl.store(results[3] + 4 * place + 2, first * inverse, mask=exists)
        tl.store(results[3] + 4 * place + 3, (second - first * first * inverse) * inverse, mask=exists)
    top, share = peak, tl.full(peak.shape, 1.0, tl.float32)
    if sinks is not None:
        sink = tl.load(address(sinks, batch, head, query))
        top = tl.maximum(peak, sink)
        share = tl.exp(peak - _origin(top))
        total = total * share + tl.exp(sink - _origin(top))
    lse = top + tl.log(total)
    tl.store(results[1] + place, lse, mask=exists)
    tl.store(results[2] + place, tl.where(total == 0, 0.0, (top - lse) + tl.log(total)), mask=exists)
    if results[0] is not None:
        factor = tl.where(total == 0, 0.0, share / total)
        store_rows(address(results[0], batch, head, query), sums * factor[:, None], exists, P.VALUE_SIZE)


@triton.jit(do_not_specialize=["queries", "keys"])
def forward(P, queries, keys, v, sinks, dropout, results, partials):
    """With `partials`, the programs along axis 1 share the keys, and leave their states there for `merge`."""
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, start, end = rows_at(P, batch, kv_head, first_row, queries, keys)
    q = load_queries(P, batch, head, query)

    low, high = seen_by_any(start, end, keys)
    first_tile, last_tile = low // P.KEYS, tl.cdiv(high, P.KEYS)
    if partials is not None:
        share = tl.cdiv(tl.maximum(last_tile - first_tile, 0), tl.num_programs(1))
        first_tile += share * tl.program_id(1)
        last_tile = tl.minimum(last_tile, first_tile + share)
    last_tile = tl.maximum(last_tile, first_tile)
    # Every row sees every key of the inner tiles.
    first_inner = tl.minimum(tl.maximum(tl.cdiv(tl.max(start), P.KEYS), first_tile), last_tile)
    inner = tl.maximum(tl.minimum(tl.maximum(tl.min(end), 0) // P.KEYS, last_tile) - first_inner, 0)

    peak = tl.full([P.ROWS], HIDDEN, tl.float32)
    total, first, second = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)
    sums = tl.zeros([P.ROWS, P.PADDED_VALUE_SIZE], tl.float32)
    for on_edge in tl.static_range(2):
        begin = first_tile if on_edge else first_inner
        stop = last_tile - inner if on_edge else first_inner + inner
        for step in range(begin, stop):
            tile = step + tl.where(step < first_inner, 0, inner) if on_edge else step
            key, valid = keys_at(P, batch, tile * P.KEYS, keys)
            wanted = valid if on_edge or P.key_valid is not None else None
            k = load_keys(P, batch, kv_head, key, wanted)
            logits, _ = logits_by_row(P, q, k, batch, head, query, start, end, key, valid, on_edge)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            total, first, second, shrink = _rescaled(peak, new_peak, total, first, second)
            peak = new_peak
            t = logits - _origin(peak)[:, None]
            e = tl.exp(t)
            total += tl.sum(e, 1)
            if results[3] is not None:
                first += tl.sum(e * _finite(t), 1)
                second += tl.sum(e * _finite(t) * _finite(t), 1)
            if dropout is not None:
                e *= dropout_factor(dropout, place[:, None], key[None, :])
            if v is not None:
                values = load_rows(address(v, batch, kv_head, key), wanted, P.VALUE_SIZE, P.PADDED_VALUE_SIZE)
                sums = dot(P, e, values, sums * shrink[:, None])

    if partials is None:
        _finish(P, results, sinks, batch, head, query, place, exists, peak, total, first, second, sums)
    else:
        state = partials + (place * tl.num_programs(1) + tl.program_id(1)) * (P.PADDED_VALUE_SIZE + 4)
        tl.store(state, peak, mask=exists)
        tl.store(state + 1, total, mask=exists)
        tl.store(state + 2, first, mask=exists)
        tl.store(state + 3, second, mask=exists)
        store_rows(state + 4, sums, exists, P.PADDED_VALUE_SIZE)


@triton.jit(do_not_specialize=["queries", "keys", "splits"])
def merge(P, queries, keys, sinks, results, partials, splits):
    """Joins the splits in order, so the result does not depend on which finished first."""
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, _start, _end = rows_at(P, batch, kv_head, first_row, queries, keys)
    states = partials + place * splits * (P.PADDED_VALUE_SIZE + 4)
    peak = tl.full([P.ROWS], HIDDEN, tl.float32)
    for split in range(splits):
        peak = tl.maximum(peak, tl.load(states + split * (P.PADDED_VALUE_SIZE + 4)))
    total, first, second = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)
    sums = tl.zeros([P.ROWS, P.PADDED_VALUE_SIZE], tl.float32)
    for split in range(splits):
        state = states + split * (P.PADDED_VALUE_SIZE + 4)
        part = _rescaled(tl.load(state), peak, tl.load(state + 1), tl.load(state + 2), tl.load(state + 3))
        total, first, second = total + part[0], first + part[1], second + part[2]
        sums += load_rows(state + 4, None, P.PADDED_VALUE_SIZE, P.PADDED_VALUE_SIZE) * part[3][:, None]
    _finish(P, results, sinks, batch, head, query, place, exists, peak, total, first, second, sums)
