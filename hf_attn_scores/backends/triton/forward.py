"""``out = softmax(logits, sink) v``, with each row's normalizer and, on request, its moments.

With t = (logit - peak) log2(e) and e = 2^t, a row's running state is its peak and the sums of e, e t, e t^2 and e v.
"""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    LOG2_E,
    address,
    capped,
    dot,
    dropout_factor,
    keys_at,
    load_queries,
    load_rows,
    load_tile,
    masked_by_row,
    own_row_tile,
    rows_at,
    seen_by_any,
    split_at_edges,
    store_rows,
    tile_at,
)

MOST_SPLITS = tl.constexpr(64)
SPLITS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _finite(t):
    return tl.maximum(t, -200.0, propagate_nan=tl.PropagateNan.ALL)  # keeps 0 * -inf out of the moments


@triton.jit
def _origin(peak):
    return tl.where(peak == HIDDEN, 0.0, peak)


@triton.jit
def _rescaled(shift, total, first, second):
    """The sums once every t has moved by `shift`, and the factor by which they shrank."""
    factor, shift = tl.exp2(shift), _finite(shift)
    second = factor * (second + shift * (2.0 * first + shift * total))
    return factor * total, factor * (first + shift * total), second, factor


@triton.jit
def _finish(results, sinks, batch, head, query, place, exists, state, sums, VALUE_SIZE: tl.constexpr):
    """Writes finished rows to `results`: the output, the logsumexp, its residual and the moments."""
    peak, total, first, second = state
    if results[3] is not None:
        inverse = tl.where(total == 0, 0.0, 1.0 / total)
        variance = (second - first * first * inverse) * inverse
        tl.store(results[3] + 4 * place, tl.where(total != total, total, peak), mask=exists)
        tl.store(results[3] + 4 * place + 1, total, mask=exists)
        tl.store(results[3] + 4 * place + 2, first * inverse * (1 / LOG2_E), mask=exists)
        tl.store(results[3] + 4 * place + 3, variance * (1 / LOG2_E / LOG2_E), mask=exists)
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
        store_rows(address(results[0], batch, head, query), sums * factor[:, None], exists, VALUE_SIZE)


@triton.jit
def forward(P, queries, keys, v, k_tiles, v_tiles, sinks, dropout, results, partials):
    """Attends for a tile of rows. Programs along axis 1 share its keys, and leave `partials` for `merge`."""
    batch, kv_head, first_row = own_row_tile(P, queries)
    head, query, place, exists, start, end = rows_at(P, batch, kv_head, first_row, queries, keys)
    q = load_queries(P, batch, head, query)

    low, high = seen_by_any(start, end, keys)
    share = tl.cdiv(tl.maximum(tl.cdiv(high, P.KEYS) - low // P.KEYS, 0), tl.num_programs(1))
    first_tile = low // P.KEYS + share * tl.program_id(1)
    last_tile = tl.minimum(tl.cdiv(high, P.KEYS), first_tile + share)
    tiles = split_at_edges(first_tile, last_tile, tl.max(start), tl.min(end), P.KEYS)

    # Where the order of the products is that of the logits, one multiplication applies both scale and log2(e).
    to_exponent = P.scale * LOG2_E if P.FOLDS_SCALE else LOG2_E
    peak = tl.full([P.ROWS], HIDDEN, tl.float32)
    total, first, second = tl.zeros_like(peak), tl.zeros_like(peak), tl.zeros_like(peak)
    sums = tl.zeros([P.ROWS, P.PADDED_VALUE_SIZE], tl.float32)
    for on_edge in tl.static_range(2):
        for step in range(tiles[on_edge]):
            first_key = tile_at(tiles, step, on_edge) * P.KEYS
            key, valid = keys_at(P, batch, first_key, keys)
            wanted = valid if on_edge or P.key_valid is not None else None
            k = load_tile(P.k, k_tiles, batch, kv_head, first_key, key, wanted, P.SIZE, P.PADDED_SIZE)
            cells = dot(P, q, tl.trans(k))
            if not P.FOLDS_SCALE:
                cells = capped(P, cells)
            cells = masked_by_row(P, cells, batch, head, query, start, end, key, valid, on_edge)
            new_peak = tl.maximum(peak, tl.max(cells, 1))
            total, first, second, shrink = _rescaled((peak - _origin(new_peak)) * to_exponent, total, first, second)
            peak = new_peak
            t = (cells - _origin(peak)[:, None]) * to_exponent
            e = tl.exp2(t)
            total += tl.sum(e, 1)
            if results[3] is not None:
                first += tl.sum(e * _finite(t), 1)
                second += tl.sum(e * _finite(t) * _finite(t), 1)
            if dropout is not None:
                e *= dropout_factor(dropout, place[:, None], key[None, :])
            if v is not None:
                values = load_tile(
                    v, v_tiles, batch, kv_head, first_key, key, wanted, P.VALUE_SIZE, P.PADDED_VALUE_SIZE
                )
                sums = dot(P, e, values, sums * shrink[:, None])
    if P.FOLDS_SCALE:
        peak *= P.scale

    if tl.num_programs(1) == 1:
        _finish(results, sinks, batch, head, query, place, exists, (peak, total, first, second), sums, P.VALUE_SIZE)
    else:
        state = partials + (place * tl.num_programs(1) + tl.program_id(1)) * (P.PADDED_VALUE_SIZE + 4)
        tl.store(state, peak, mask=exists)
        tl.store(state + 1, total, mask=exists)
        if results[3] is not None:  # otherwise the compiler drops them from the loops, and from `merge`
            tl.store(state + 2, first, mask=exists)
            tl.store(state + 3, second, mask=exists)
        # Unaligned, each cell would have an address of its own, which takes more registers than the loops do.
        store_rows(tl.multiple_of(state + 4, 16), sums, exists, P.PADDED_VALUE_SIZE)


@triton.jit
def merge(heads, queries, splits, sinks, results, partials, VALUE_SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Joins the splits of one row, in an order that does not depend on which finished first."""
    states = partials + tl.program_id(0).to(tl.int64) * splits * (PADDED + 4)
    split = tl.arange(0, MOST_SPLITS)[None, :]
    state, exists = states + split * (PADDED + 4), split < splits
    peaks = tl.load(state, mask=exists, other=HIDDEN)
    peak = tl.max(peaks, 1)
    parts = _rescaled(
        (peaks - _origin(peak)[:, None]) * LOG2_E,
        tl.load(state + 1, mask=exists, other=0.0),
        tl.load(state + 2, mask=exists, other=0.0),
        tl.load(state + 3, mask=exists, other=0.0),
    )
    sums = tl.zeros([SPLITS_AT_ONCE, PADDED], tl.float32)
    for first in range(0, splits, SPLITS_AT_ONCE):
        some = first + tl.arange(0, SPLITS_AT_ONCE)
        starts = states + some * (PADDED + 4)
        factor = tl.exp2((tl.load(starts, mask=some < splits, other=HIDDEN) - _origin(peak)) * LOG2_E)
        sums += load_rows(starts + 4, some < splits, PADDED, PADDED) * factor[:, None]
    place = tl.program_id(0) + tl.arange(0, 1)
    batch, head, query = place // queries // heads, place // queries % heads, place % queries
    joined = peak, tl.sum(parts[0], 1), tl.sum(parts[1], 1), tl.sum(parts[2], 1)
    _finish(results, sinks, batch, head, query, place, place >= 0, joined, tl.sum(sums, 0)[None, :], VALUE_SIZE)
