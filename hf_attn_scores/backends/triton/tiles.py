"""What every kernel shares: its rows, its keys, and the one routine that turns dot products into logits.

`P` is a `launch.Problem`. An operand is ``(pointer, batch stride, head stride, row stride, column stride)``. The rows
of the heads that share a KV head are numbered query by query, so one tile serves them all and spans few positions.
"""

import triton
import triton.language as tl

HIDDEN = tl.constexpr(float("-inf"))
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def address(operand, batch, head, row):
    return operand[0] + batch.to(tl.int64) * operand[1] + head.to(tl.int64) * operand[2] + row.to(tl.int64) * operand[3]


@triton.jit
def load_rows(starts, wanted, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    """[rows, PADDED] from each row's address. `wanted` may be None."""
    columns = tl.arange(0, PADDED)[None, :]
    if wanted is None and WIDTH == PADDED:
        values = tl.load(starts[:, None] + columns)
    elif wanted is None:
        values = tl.load(starts[:, None] + columns, mask=columns < WIDTH, other=0.0)
    elif WIDTH == PADDED:
        values = tl.load(starts[:, None] + columns, mask=wanted[:, None], other=0.0)
    else:
        values = tl.load(starts[:, None] + columns, mask=wanted[:, None] & (columns < WIDTH), other=0.0)
    if INTERPRETED and values.dtype == tl.bfloat16:  # the interpreter multiplies its bits as integers
        values = values.to(tl.float32)
    return values


@triton.jit
def store_rows(starts, values, wanted, width):
    columns = tl.arange(0, values.shape[1])[None, :]
    tl.store(starts[:, None] + columns, values, mask=wanted[:, None] & (columns < width))


@triton.jit
def own_row_tile(P, queries):
    """This program's batch, KV head and first row. Last rows go first: under a causal mask they cost most."""
    tiles = tl.cdiv(queries * P.GROUP, P.ROWS)
    group = tl.program_id(0) // tiles
    return group // P.kv_heads, group % P.kv_heads, (tiles - 1 - tl.program_id(0) % tiles) * P.ROWS


@triton.jit
def rows_at(P, batch, kv_head, first, queries, keys):
    """Each row's head, query, place among all rows, whether it exists, and interval. Spare rows repeat the last."""
    number = first + tl.arange(0, P.ROWS)
    exists = number < queries * P.GROUP
    number = tl.minimum(number, queries * P.GROUP - 1)
    head, query = kv_head * P.GROUP + number % P.GROUP, number // P.GROUP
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
    series = (((square * -0.00570493396 + 0.0206390419) * square - 0.0537397019) * square + 0.13331442) * square
    decay = tl.exp(-2.0 * tl.abs(x))
    quotient = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.390625, x + x * square * (series - 0.333332819), tl.where(x < 0, -quotient, quotient))


@triton.jit
def capped(P, dots):
    logits = dots * P.scale
    if P.softcap is not None:
        logits = tanh(logits / P.softcap) * P.softcap
    return logits


@triton.jit
def to_logits(P, dots, batch, head, query, start, end, key, valid, ON_EDGE: tl.constexpr):
    """Rows and keys lie along different axes, either way round. Away from an edge, intervals hide nothing."""
    logits = capped(P, dots)
    if P.bias is not None:
        bias = tl.load(address(P.bias, batch, head, query) + key.to(tl.int64) * P.bias[4], mask=valid, other=0.0)
        lowest: tl.constexpr = -32752.0 if bias.dtype == tl.float16 else -1.6e38
        logits = tl.where(bias.to(tl.float32) <= lowest, HIDDEN, logits + bias.to(tl.float32))
    if P.allowed is not None:
        cells = address(P.allowed, batch, head, query) + key.to(tl.int64) * P.allowed[4]
        logits = tl.where(tl.load(cells, mask=valid, other=0) != 0, logits, HIDDEN)
    if P.key_valid is not None:
        logits = tl.where(valid, logits, HIDDEN)
    if ON_EDGE:
        logits = tl.where((key >= start) & (key < end), logits, HIDDEN)
    return logits


@triton.jit
def logits_by_row(P, q, k, batch, head, query, start, end, key, valid, ON_EDGE: tl.constexpr = True):
    """[rows, keys], and the dot products that they came from."""
    dots = dot(P, q, tl.trans(k))
    rows = head[:, None], query[:, None], start[:, None], end[:, None]
    return to_logits(P, dots, batch, rows[0], rows[1], rows[2], rows[3], key[None, :], valid[None, :], ON_EDGE), dots


@triton.jit
def logits_by_key(P, q, k, batch, head, query, start, end, key, valid):
    """[keys, rows], for sums down the columns."""
    dots = dot(P, k, tl.trans(q))
    rows = head[None, :], query[None, :], start[None, :], end[None, :]
    return to_logits(P, dots, batch, rows[0], rows[1], rows[2], rows[3], key[:, None], valid[:, None], True), dots


@triton.jit
def load_normalizer(normalizer, place, exists):
    """Rows that see nothing, and spare rows, get probability 0."""
    lse = tl.load(normalizer[0] + place)
    return tl.where(exists & (lse != HIDDEN), lse, -HIDDEN), tl.load(normalizer[1] + place)


@triton.jit
def max_keeping_nan(values, axis: tl.constexpr):
    """Of values that are not negative."""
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
