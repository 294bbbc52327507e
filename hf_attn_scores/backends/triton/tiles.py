"""What every kernel shares: its rows, its keys, and the one routine that turns dot products into logits.

`P` is an `arguments.Problem`. The rows of the heads that share a KV head are numbered query by query, so one tile
serves them all and spans few positions. The compiler fuses no multiplication with an addition: a logit must round alike
in every kernel, or a large one would exceed its own logsumexp. So `tl.fma` is written out where it is safe.
"""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(float("-inf"))
LOG2_E = tl.constexpr(1.4426950408889634)
GROUPS_AT_ONCE = tl.constexpr(8)
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def address(operand, batch, head, row):
    plane = batch.to(tl.int64) * operand.batch_stride + head.to(tl.int64) * operand.head_stride
    return operand.pointer + plane * operand.UNIT + row.to(tl.int64) * operand.row_stride * operand.UNIT


@triton.jit
def _multipliable(values):
    if INTERPRETED and values.dtype == tl.bfloat16:  # the interpreter multiplies its bits as integers
        values = values.to(tl.float32)
    return values


@triton.jit
def load_rows(starts, wanted, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Loads [rows, PADDED] from each row's address. `wanted` may be None."""
    columns = tl.arange(0, PADDED)[None, :]
    if wanted is None and WIDTH == PADDED:
        values = tl.load(starts[:, None] + columns)
    elif wanted is None:
        values = tl.load(starts[:, None] + columns, mask=columns < WIDTH, other=0.0)
    elif WIDTH == PADDED:
        values = tl.load(starts[:, None] + columns, mask=wanted[:, None], other=0.0)
    else:
        values = tl.load(starts[:, None] + columns, mask=wanted[:, None] & (columns < WIDTH), other=0.0)
    return _multipliable(values)


@triton.jit
def load_tile(operand, descriptor, batch, head, first, rows, wanted, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """Consecutive `rows` of one head, from `first` on. With a descriptor, the chip's copy engine (TMA) fetches them."""
    if descriptor is None:
        values = load_rows(address(operand, batch, head, rows), wanted, WIDTH, PADDED)
    else:
        place = [tl.where(operand.batch_stride == 0, 0, batch), tl.where(operand.head_stride == 0, 0, head), first, 0]
        values = _multipliable(descriptor.load(place).reshape(rows.shape[0], PADDED))
    return values


@triton.jit
def store_rows(starts, values, wanted, width):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + columns, values, mask=wanted[:, None] & (columns < width))


@triton.jit
def own_tile(P, tiles):
    """This program's batch, KV head and tile.

    Tile 0 of several groups starts before tile 1 of any, so that the longest work is not left to the end. They are
    only several, so that their keys stay in the cache.
    """
    section, turn = tl.program_id(0) // (tiles * GROUPS_AT_ONCE), tl.program_id(0) % (tiles * GROUPS_AT_ONCE)
    groups = tl.minimum(tl.num_programs(0) // tiles - section * GROUPS_AT_ONCE, GROUPS_AT_ONCE)
    group = section * GROUPS_AT_ONCE + turn % groups
    return group // P.kv_heads, group % P.kv_heads, turn // groups


@triton.jit
def own_row_tile(P, queries):
    """This program's batch, KV head and first row. Last rows go first: under a causal mask they cost most."""
    tiles = tl.cdiv(queries * P.GROUP, P.ROWS)
    batch, kv_head, tile = own_tile(P, tiles)
    return batch, kv_head, (tiles - 1 - tile) * P.ROWS


@triton.jit
def split_at_edges(first_tile, last_tile, low, high, WIDTH: tl.constexpr):
    """Splits a range of tiles into the inner ones, which lie wholly between `low` and `high`, and those on an edge.

    Only an edge needs the mask's intervals, so each kind has a loop of its own. The result starts with the two counts.
    """
    last_tile = tl.maximum(last_tile, first_tile)
    first_inner = tl.minimum(tl.maximum(tl.cdiv(low, WIDTH), first_tile), last_tile)
    inner = tl.maximum(tl.minimum(tl.maximum(high, 0) // WIDTH, last_tile) - first_inner, 0)
    return inner, last_tile - first_tile - inner, first_inner, first_tile


@triton.jit
def tile_at(split, step, ON_EDGE: tl.constexpr):
    """The tile that one of the two loops over `split_at_edges` takes at this step."""
    inner, _, first_inner, first_tile = split
    if ON_EDGE:
        tile = first_tile + step + tl.where(first_tile + step < first_inner, 0, inner)
    else:
        tile = first_inner + step
    return tile


@triton.jit
def viewing_tiles(P, viewers, batch, tile, tiles):
    """The tiles of queries that see a tile of keys, split at the edges. `viewers` is from `Launcher.viewers`."""
    bounds = viewers + 4 * (batch.to(tl.int64) * tiles + tile)
    first_tile, last_tile = tl.load(bounds) // P.ROWS, tl.cdiv(tl.load(bounds + 1), P.ROWS)
    return split_at_edges(first_tile, last_tile, tl.load(bounds + 2), tl.load(bounds + 3), P.ROWS)


@triton.jit
def rows_at(P, batch, kv_head, first, queries, keys):
    """Each row's head, query, place among all rows, whether it exists, and interval. Spare rows repeat the last."""
    number = first + tl.arange(0, P.ROWS)
    exists = number < queries * P.GROUP
    number = tl.minimum(number, queries * P.GROUP - 1)
    return _described(P, batch, kv_head * P.GROUP + number % P.GROUP, number // P.GROUP, exists, queries, keys)


@triton.jit
def rows_of_head(P, batch, head, first, queries, keys, ON_EDGE: tl.constexpr):
    """As `rows_at`, for consecutive queries of one head. Only a tile on an edge can have spare rows."""
    query = first + tl.arange(0, P.ROWS)
    exists = query < queries if ON_EDGE else tl.full([P.ROWS], True, tl.int1)
    if ON_EDGE:
        query = tl.minimum(query, queries - 1)
    return _described(P, batch, head + tl.zeros_like(query), query, exists, queries, keys)


@triton.jit
def _described(P, batch, head, query, exists, queries, keys):
    place = (batch.to(tl.int64) * P.kv_heads * P.GROUP + head) * queries + query
    start = tl.zeros_like(query)
    end = start + keys
    if P.start is not None:
        start = tl.maximum(start, tl.load(P.start + batch.to(tl.int64) * queries + query))
        end = tl.minimum(end, tl.load(P.end + batch.to(tl.int64) * queries + query))
    return head, query, place, exists, start, end


@triton.jit
def seen_by_any(start, end, keys):
    return tl.min(tl.where(start < end, start, keys)), tl.max(tl.where(start < end, end, 0))


@triton.jit
def keys_at(P, batch, first, keys):
    """Each key's position, and whether it exists and is not padding."""
    key = first + tl.arange(0, P.KEYS)
    valid = key < keys
    if P.key_valid is not None:
        valid = tl.load(P.key_valid + batch.to(tl.int64) * keys + key, mask=valid, other=0) != 0
    return key, valid


@triton.jit
def load_queries(P, batch, head, query):
    return load_rows(address(P.q, batch, head, query), None, P.SIZE, P.PADDED_SIZE)


@triton.jit
def load_keys(P, batch, kv_head, key, valid):
    # Padding may hold NaN, which a probability of 0 would not cancel.
    return load_rows(address(P.k, batch, kv_head, key), valid, P.SIZE, P.PADDED_SIZE)


@triton.jit
def dot(P, left, right, total=None):
    return tl.dot(left.to(right.dtype), right, total, input_precision=P.PRECISION)


@triton.jit
def tanh(x):
    # The quotient cancels near 0, and a softcap of 50 would magnify that. The fit is that of csrc/simd.h.
    square = x * x
    series = tl.fma(tl.fma(square, -0.00570493396, 0.0206390419), square, -0.0537397019)
    series = tl.fma(tl.fma(series, square, 0.13331442), square, -0.333332819)
    decay = tl.exp2(tl.abs(x) * (-2.0 * LOG2_E))
    quotient = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.390625, tl.fma(x * square, series, x), tl.where(x < 0, -quotient, quotient))


@triton.jit
def capped(P, dots):
    logits = dots * P.scale
    if P.softcap is not None:
        logits = tanh(logits / P.softcap) * P.softcap
    return logits


@triton.jit
def _masked(P, logits, batch, head, query, start, end, key, valid, ON_EDGE: tl.constexpr):
    """Applies biases, edits and masks to a tile, whose rows lie along either axis. Only an edge needs intervals."""
    if P.bias is not None:
        cells = address(P.bias, batch, head, query) + key.to(tl.int64) * P.bias.column_stride
        bias = tl.load(cells, mask=valid, other=0.0)
        lowest: tl.constexpr = -32752.0 if bias.dtype == tl.float16 else -1.6e38
        logits = tl.where(bias.to(tl.float32) <= lowest, HIDDEN, logits + bias.to(tl.float32))
    for edit in tl.static_range(P.EDITS):
        is_marked = tl.load(address(P.edit_rows, batch, head, query) + edit) != 0
        added = P.edit_bias.pointer + batch.to(tl.int64) * P.edit_bias.batch_stride + edit * P.edit_bias.row_stride
        logits = tl.where(is_marked, logits + tl.load(added + key, mask=valid, other=0.0), logits)
    if P.allowed is not None:
        flags = address(P.allowed, batch, head, query) + key.to(tl.int64) * P.allowed.column_stride
        logits = tl.where(tl.load(flags, mask=valid, other=0) != 0, logits, HIDDEN)
    if P.key_valid is not None:
        logits = tl.where(valid, logits, HIDDEN)
    if ON_EDGE:
        logits = tl.where((key >= start) & (key < end), logits, HIDDEN)
    return logits


@triton.jit
def masked_by_row(P, cells, batch, head, query, start, end, key, valid, ON_EDGE: tl.constexpr):
    rows = head[:, None], query[:, None], start[:, None], end[:, None]
    return _masked(P, cells, batch, rows[0], rows[1], rows[2], rows[3], key[None, :], valid[None, :], ON_EDGE)


@triton.jit
def logits_by_row(P, q, k, batch, head, query, start, end, key, valid, ON_EDGE: tl.constexpr = True):
    """The logits [rows, keys], and the dot products that they came from."""
    dots = dot(P, q, tl.trans(k))
    return masked_by_row(P, capped(P, dots), batch, head, query, start, end, key, valid, ON_EDGE), dots


@triton.jit
def logits_by_key(P, q, k, batch, head, query, start, end, key, valid, ON_EDGE: tl.constexpr):
    """The logits [keys, rows], for sums down the columns."""
    dots = dot(P, k, tl.trans(q))
    head, query, start, end = head[None, :], query[None, :], start[None, :], end[None, :]
    return _masked(P, capped(P, dots), batch, head, query, start, end, key[:, None], valid[:, None], ON_EDGE), dots


@triton.jit
def load_normalizer(normalizer, place, exists):
    """What `probability` takes. Rows that see nothing, and spare rows, get probability 0."""
    lse = tl.load(normalizer[0] + place)
    return tl.where(exists & (lse != HIDDEN), lse, -HIDDEN), tl.load(normalizer[1] + place) * -LOG2_E


@triton.jit
def probability(logits, lse, residual):
    return tl.exp2(tl.fma(logits - lse, LOG2_E, residual))


@triton.jit
def max_keeping_nan(values, axis: tl.constexpr):
    """The maximum of values that are not negative, or NaN if one of them is."""
    total = tl.sum(values, axis)
    return tl.where(total != total, total, tl.max(values, axis))


@triton.jit
def dropout_factor(dropout, place, key):
    """The generator of csrc/logits.h. `dropout` is the seeds, the threshold and the factor for a kept cell."""
    offset, step = tl.load(dropout[0] + 2 * place), tl.load(dropout[0] + 2 * place + 1) | 1
    x = offset.to(tl.uint32, bitcast=True) + step.to(tl.uint32, bitcast=True) * key.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return tl.where((x >> 8).to(tl.int32) >= dropout[1], dropout[2], 0.0)
