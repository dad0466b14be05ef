# mypy: allow-untyped-defs, allow-incomplete-defs
"""Window attention in Triton.

A window's M² tokens are its slots, taken a tile at a time. A program keeps one head and one tile and walks over every
`groups`-th window, so that it looks up the bias once and sums the bias gradient in registers, in a fixed order. Heads
vary fastest among programs, as they do in memory. Logits are in base 2.
"""

import triton
import triton.language as tl

from swinkit.ops import contract

LOG2E = tl.constexpr(1.4426950408889634)
MASK = tl.constexpr(contract.MASK * 1.4426950408889634)
SIZES = ["height", "width", "down", "right", "heads", "windows", "groups"]  # one compiled kernel serves all values


@triton.jit
def _corner(window, geometry, SIZE: tl.constexpr):
    """A window's image and its shifted top left corner, and the size of the padded map."""
    height, width, down, right = geometry
    rows, columns = tl.cdiv(height, SIZE), tl.cdiv(width, SIZE)
    strip = window // columns
    return strip // rows, strip % rows * SIZE + down, window % columns * SIZE + right, rows * SIZE, columns * SIZE


@triton.jit
def _locate(window, slots, geometry, SIZE: tl.constexpr):
    """Each slot's token, and whether there is one: the others are padding or lie past the window's last slot."""
    height, width, _, _ = geometry
    image, top, left, rows, columns = _corner(window, geometry, SIZE)
    y, x = top + slots // SIZE, left + slots % SIZE
    y, x = tl.where(y >= rows, y - rows, y), tl.where(x >= columns, x - columns, x)
    tokens = image.to(tl.int64) * height * width + (y * width + x)
    return tokens, (y < height) & (x < width) & (slots < SIZE * SIZE)


@triton.jit
def _load(source, pad, place, stride, column, dims, DIM: tl.constexpr):
    """One head of some tokens, (slots, dims). `stride` and `column` count heads."""
    tokens, real = place
    rows = source + (tokens * stride + column) * DIM
    if pad is None:
        return tl.load(rows[:, None] + dims, real[:, None] & (dims < DIM), 0.0)
    else:
        return tl.load(tl.where(real, rows, pad + column * DIM)[:, None] + dims, (dims < DIM)[None, :], 0.0)


@triton.jit
def _store(target, values, place, stride, column, dims, DIM: tl.constexpr):
    tokens, real = place
    tl.store((target + (tokens * stride + column) * DIM)[:, None] + dims, values, real[:, None] & (dims < DIM))


@triton.jit
def _load_table(table, heads, head, SIZE: tl.constexpr):
    ENTRIES: tl.constexpr = (2 * SIZE - 1) * (2 * SIZE - 1)
    entries = tl.arange(0, triton.next_power_of_2(ENTRIES))
    if table is None:
        return tl.zeros(entries.shape, tl.float32)
    else:
        return tl.load(table + entries * heads + head, entries < ENTRIES, 0.0).to(tl.float32) * LOG2E


@triton.jit
def _bias(biases, queries, keys, SIZE: tl.constexpr):
    """The bias of each pair of slots, and minus infinity for keys past the last slot."""
    query, key = tl.minimum(queries, SIZE * SIZE - 1), tl.minimum(keys, SIZE * SIZE - 1)
    query, key = query + query // SIZE * (SIZE - 1), key + key // SIZE * (SIZE - 1)
    offsets = (query + 2 * SIZE * (SIZE - 1))[:, None] - key
    bias = tl.gather(biases, tl.ravel(offsets), 0).reshape(offsets.shape)
    return bias + tl.where(keys < SIZE * SIZE, 0.0, -float("inf"))


@triton.jit
def _inverse_norm(x):
    """Zero for a zero vector, such as a padded key: it has no direction, so it gets no gradient."""
    square = tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)
    return tl.where(square > 0, tl.rsqrt(tl.maximum(square, 1e-24)), 0.0)


@triton.jit
def _l2_normalize(x):
    return x.to(tl.float32) * _inverse_norm(x)[:, None]


@triton.jit
def _logits(q, k, factor, bias, COSINE: tl.constexpr, PRECISION: tl.constexpr):
    logits = tl.dot(q, tl.trans(k), input_precision=PRECISION)
    if COSINE:  # dividing after the product spares q and k a rounding, which a scale of 100 would magnify
        return logits * (factor * LOG2E * _inverse_norm(q))[:, None] * _inverse_norm(k) + bias
    else:
        return logits * (factor * LOG2E) + bias


@triton.jit
def _mask(logits, window, queries, keys, geometry, SIZE: tl.constexpr):
    _, top, left, rows, columns = _corner(window, geometry, SIZE)
    if (top + SIZE > rows) | (left + SIZE > columns):  # the window wraps around an edge
        below, beside = tl.minimum(rows - top, SIZE) * SIZE, columns - left
        apart = (queries >= below)[:, None] ^ (keys >= below)
        apart |= (queries % SIZE >= beside)[:, None] ^ (keys % SIZE >= beside)
        logits = tl.where(apart, logits + MASK, logits)
    return logits


@triton.jit(do_not_specialize=SIZES)
def forward(
    qkv, pad, table, scale, out, log_sums,
    height, width, down, right, heads, windows, groups,
    SIZE: tl.constexpr, DIM: tl.constexpr, PRECISION: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, TILE_D: tl.constexpr,
):  # fmt: skip
    """`log_sums` (windows, heads, M²) takes each softmax's denominator if a window is more than one tile."""
    SLOTS: tl.constexpr = SIZE * SIZE
    TILES: tl.constexpr = (SLOTS + TILE_Q - 1) // TILE_Q
    geometry = (height, width, down, right)
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    queries, keys, dims = rest % TILES * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, TILE_K), tl.arange(0, TILE_D)
    factor = DIM**-0.5 if scale is None else tl.load(scale + head).to(tl.float32)
    biases = _load_table(table, heads, head, SIZE)
    if SLOTS <= TILE_K:
        only_bias = _bias(biases, queries, keys, SIZE)

    for window in range(rest // TILES, windows, groups):
        here = _locate(window, queries, geometry, SIZE)
        q = _load(qkv, pad, here, 3 * heads, head, dims, DIM)
        peak, total = tl.full((TILE_Q,), -float("inf"), tl.float32), tl.zeros((TILE_Q,), tl.float32)
        result = tl.zeros((TILE_Q, TILE_D), tl.float32)
        for start in range(0, SLOTS, TILE_K):
            there = _locate(window, start + keys, geometry, SIZE)
            k = _load(qkv, pad, there, 3 * heads, heads + head, dims, DIM)
            v = _load(qkv, pad, there, 3 * heads, 2 * heads + head, dims, DIM)
            bias = only_bias if SLOTS <= TILE_K else _bias(biases, queries, start + keys, SIZE)
            logits = _logits(q, k, factor, bias, scale is not None, PRECISION)
            logits = _mask(logits, window, queries, start + keys, geometry, SIZE)
            new_peak = tl.maximum(peak, tl.max(logits, 1))
            weights = tl.exp2(logits - new_peak[:, None])
            if SLOTS > TILE_K:
                decay = tl.exp2(peak - new_peak)
                total, result = total * decay, result * decay[:, None]
            peak, total = new_peak, total + tl.sum(weights, 1)
            result = tl.dot(weights.to(v.dtype), v, result, input_precision=PRECISION)
        _store(out, result * (1 / total)[:, None], here, heads, head, dims, DIM)
        if log_sums is not None:
            row = (tl.cast(window, tl.int64) * heads + head) * SLOTS + queries
            tl.store(log_sums + row, peak + tl.log2(total), queries < SLOTS)


@triton.jit(do_not_specialize=SIZES)
def backward(
    qkv, pad, table, scale, out, log_sums, d_out, deltas, d_qkv, d_pad, d_bias, d_scale,
    height, width, down, right, heads, windows, groups,
    SIZE: tl.constexpr, DIM: tl.constexpr, PRECISION: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, TILE_D: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, BIAS: tl.constexpr,
):  # fmt: skip
    """The gradients of the QUERIES and scale, of the KEYS, values and padding, and of the BIAS.

    One launch does all three if a window is one tile. Otherwise each has a launch that walks along the axis it sums
    over, QUERIES first, because it writes `deltas`. `d_pad`, `d_bias` and `d_scale` take one partial sum a program.
    """
    SLOTS: tl.constexpr = SIZE * SIZE
    COSINE: tl.constexpr = scale is not None
    WALK_K: tl.constexpr = QUERIES and not KEYS
    WALK_Q: tl.constexpr = KEYS and not QUERIES
    TILES_Q: tl.constexpr = 1 if WALK_Q else (SLOTS + TILE_Q - 1) // TILE_Q
    TILES_K: tl.constexpr = 1 if WALK_K else (SLOTS + TILE_K - 1) // TILE_K
    STEP: tl.constexpr = TILE_K if WALK_K else TILE_Q if WALK_Q else SLOTS
    geometry = (height, width, down, right)
    head, rest = tl.program_id(0) % heads, tl.program_id(0) // heads
    group = rest // (TILES_Q * TILES_K)
    own_queries = rest // TILES_K % TILES_Q * TILE_Q + tl.arange(0, TILE_Q)
    own_keys, dims = rest % TILES_K * TILE_K + tl.arange(0, TILE_K), tl.arange(0, TILE_D)
    factor = tl.load(scale + head).to(tl.float32) if COSINE else DIM**-0.5
    biases = _load_table(table, heads, head, SIZE)
    if not (WALK_Q or WALK_K):
        only_bias = _bias(biases, own_queries, own_keys, SIZE)
    bias_sum, scale_sum = tl.zeros((TILE_Q, TILE_K), tl.float32), tl.zeros((TILE_Q,), tl.float32)
    pad_k_sum, pad_v_sum = tl.zeros((TILE_D,), tl.float32), tl.zeros((TILE_D,), tl.float32)

    for window in range(group, windows, groups):
        first_row = (tl.cast(window, tl.int64) * heads + head) * SLOTS
        if not WALK_Q:
            here = _locate(window, own_queries, geometry, SIZE)
            q = _load(qkv, pad, here, 3 * heads, head, dims, DIM)
            d_o = _load(d_out, None, here, heads, head, dims, DIM)
        if not WALK_K:
            there = _locate(window, own_keys, geometry, SIZE)
            k = _load(qkv, pad, there, 3 * heads, heads + head, dims, DIM)
            v = _load(qkv, pad, there, 3 * heads, 2 * heads + head, dims, DIM)
        if WALK_K:  # a query's delta is the mean gradient of its weights, and also this
            delta = tl.sum(d_o.to(tl.float32) * _load(out, None, here, heads, head, dims, DIM).to(tl.float32), 1)
            tl.store(deltas + first_row + own_queries, delta, own_queries < SLOTS)
        d_q = tl.zeros((TILE_Q, TILE_D), tl.float32)
        d_k, d_v = tl.zeros((TILE_K, TILE_D), tl.float32), tl.zeros((TILE_K, TILE_D), tl.float32)

        for start in range(0, SLOTS, STEP):
            queries = start + own_queries if WALK_Q else own_queries
            keys = start + own_keys if WALK_K else own_keys
            if WALK_Q:
                here = _locate(window, queries, geometry, SIZE)
                q = _load(qkv, pad, here, 3 * heads, head, dims, DIM)
                d_o = _load(d_out, None, here, heads, head, dims, DIM)
            if WALK_K:
                there = _locate(window, keys, geometry, SIZE)
                k = _load(qkv, pad, there, 3 * heads, heads + head, dims, DIM)
                v = _load(qkv, pad, there, 3 * heads, 2 * heads + head, dims, DIM)
            bias = _bias(biases, queries, keys, SIZE) if WALK_Q or WALK_K else only_bias
            logits = _mask(_logits(q, k, factor, bias, COSINE, PRECISION), window, queries, keys, geometry, SIZE)
            d_weights = tl.dot(d_o, tl.trans(v), input_precision=PRECISION)
            if log_sums is None:
                weights = tl.exp2(logits - tl.max(logits, 1)[:, None])
                weights *= (1 / tl.sum(weights, 1))[:, None]
                delta = tl.sum(weights * d_weights, 1)
            else:
                weights = tl.exp2(logits - tl.load(log_sums + first_row + queries, queries < SLOTS, 1e30)[:, None])
                if not WALK_K:
                    delta = tl.load(deltas + first_row + queries, queries < SLOTS, 0.0)
            d_logits = weights * (d_weights - delta[:, None])
            if BIAS:
                bias_sum += d_logits
            if QUERIES:
                other = _l2_normalize(k).to(k.dtype) if COSINE else k
                d_q = tl.dot(d_logits.to(k.dtype), other, d_q, input_precision=PRECISION)
            if KEYS:
                other = _l2_normalize(q).to(q.dtype) if COSINE else q
                d_k = tl.dot(tl.trans(d_logits.to(q.dtype)), other, d_k, input_precision=PRECISION)
                d_v = tl.dot(tl.trans(weights.to(q.dtype)), d_o, d_v, input_precision=PRECISION)

        if QUERIES:
            if COSINE:
                along = tl.sum(d_q * _l2_normalize(q), 1)
                scale_sum += along
                d_q = (d_q - along[:, None] * _l2_normalize(q)) * _inverse_norm(q)[:, None]
            _store(d_qkv, d_q * factor, here, 3 * heads, head, dims, DIM)
        if KEYS:
            if COSINE:
                d_k = (d_k - tl.sum(d_k * _l2_normalize(k), 1)[:, None] * _l2_normalize(k)) * _inverse_norm(k)[:, None]
            _store(d_qkv, d_k * factor, there, 3 * heads, heads + head, dims, DIM)
            _store(d_qkv, d_v, there, 3 * heads, 2 * heads + head, dims, DIM)
            if pad is not None:
                pad_k_sum += tl.sum(tl.where(there[1][:, None], 0.0, d_k), 0)
                pad_v_sum += tl.sum(tl.where(there[1][:, None], 0.0, d_v), 0)

    if QUERIES and COSINE:
        tl.store(d_scale + tl.program_id(0), tl.sum(scale_sum))
    if KEYS and pad is not None:  # (programs / heads, 3, heads, DIM); a padded query's output is dropped
        target = d_pad + (rest * 3 * heads + head) * DIM + dims
        tl.store(target, 0.0, dims < DIM)
        tl.store(target + heads * DIM, pad_k_sum * factor, dims < DIM)
        tl.store(target + 2 * heads * DIM, pad_v_sum, dims < DIM)
    if BIAS:  # (groups, heads, M², M²), with the keys reversed
        rows = d_bias + ((group * heads + head).to(tl.int64) * SLOTS + own_queries) * SLOTS
        tl.store(rows[:, None] + (SLOTS - 1 - own_keys), bias_sum, (own_queries < SLOTS)[:, None] & (own_keys < SLOTS))
