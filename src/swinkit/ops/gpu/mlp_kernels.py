# mypy: allow-untyped-defs, allow-incomplete-defs
"""The MLP's matrix products in Triton. Bias, GELU and the residual sum are applied to each tile before it is stored."""

import triton
import triton.language as tl

SIZES = ["count", "per_image"]  # one compiled kernel serves all values


@triton.jit
def _normal_cdf(x):
    """Within 1e-6, with one exponential and no branch: a minimax polynomial for the tail's logarithm."""
    t = tl.abs(x)
    slope = -1.1510701 + t * (-0.45936866 + t * (-0.052387323 + t * (7.3002534e-3 - t * 5.0279076e-4)))
    tail = tl.exp2(t * slope - 1)
    return tl.where(x > 0, 1 - tail, tail)


@triton.jit
def _load(matrix, first_row, rows, columns, count, WIDTH: tl.constexpr):
    """A tile of a (count, WIDTH) matrix, with zeros outside it. `rows` count from `first_row`."""
    inside = (rows < count - first_row)[:, None] & (columns < WIDTH)
    return tl.load(matrix + tl.cast(first_row, tl.int64) * WIDTH + (rows[:, None] * WIDTH + columns), inside, 0.0)


@triton.jit
def _store(matrix, tile, first_row, rows, columns, count, WIDTH: tl.constexpr):
    inside = (rows < count - first_row)[:, None] & (columns < WIDTH)
    tl.store(matrix + tl.cast(first_row, tl.int64) * WIDTH + (rows[:, None] * WIDTH + columns), tile, inside)


@triton.jit
def _add_bias(tile, bias, columns, WIDTH: tl.constexpr):
    if bias is not None:
        tile += tl.load(bias + columns, columns < WIDTH, 0.0).to(tl.float32)
    return tile


@triton.jit
def _finish(tile, targets, first_row, rows, columns, count, per_image, WIDTH: tl.constexpr):
    """out = stream + keep * (tile + bias), of which only `out` must be given."""
    bias, stream, keep, out = targets
    tile = _add_bias(tile, bias, columns, WIDTH)
    if keep is not None:
        tile *= tl.load(keep + (first_row + rows) // per_image, rows < count - first_row, 0.0).to(tl.float32)[:, None]
    if stream is not None:
        tile += _load(stream, first_row, rows, columns, count, WIDTH).to(tl.float32)
    _store(out, tile, first_row, rows, columns, count, WIDTH)


@triton.jit(do_not_specialize=SIZES)
def linear(
    x, weight, bias, stream, keep, out, count, per_image,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """One layer, followed either by GELU or by the residual sum."""
    TILES: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    first_row, rows = tl.program_id(0) // TILES * ROWS, tl.arange(0, ROWS)
    columns = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = _load(x, first_row, rows, inner, count, INPUTS)
        tile = tl.dot(left, tl.trans(_load(weight, 0, columns, inner, OUTPUTS, INPUTS)), tile)
    if GELU:
        tile = _add_bias(tile, bias, columns, OUTPUTS)
        _store(out, tile * _normal_cdf(tile), first_row, rows, columns, count, OUTPUTS)
    else:
        _finish(tile, (bias, stream, keep, out), first_row, rows, columns, count, per_image, OUTPUTS)


@triton.jit(do_not_specialize=SIZES)
def both_layers(
    x, first, first_bias, second, bias, stream, keep, out, count, per_image,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, LOW: tl.constexpr, HIGH: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A narrow MLP, whose hidden layer never leaves the registers.

    A tile's sides are powers of two and Swin's widths are not, so the channels are taken as LOW and then HIGH more.
    """
    first_row, rows = tl.program_id(0) * ROWS, tl.arange(0, ROWS)
    low, high = tl.arange(0, LOW), LOW + tl.arange(0, HIGH)
    x_low, x_high = _load(x, first_row, rows, low, count, WIDTH), _load(x, first_row, rows, high, count, WIDTH)
    out_low, out_high = tl.zeros((ROWS, LOW), tl.float32), tl.zeros((ROWS, HIGH), tl.float32)
    for start in range(0, HIDDEN, COLUMNS):
        units = start + tl.arange(0, COLUMNS)
        hidden = tl.dot(x_low, tl.trans(_load(first, 0, units, low, HIDDEN, WIDTH)))
        hidden = tl.dot(x_high, tl.trans(_load(first, 0, units, high, HIDDEN, WIDTH)), hidden)
        hidden = _add_bias(hidden, first_bias, units, HIDDEN)
        activated = (hidden * _normal_cdf(hidden)).to(x_low.dtype)
        out_low = tl.dot(activated, tl.trans(_load(second, 0, low, units, WIDTH, HIDDEN)), out_low)
        out_high = tl.dot(activated, tl.trans(_load(second, 0, high, units, WIDTH, HIDDEN)), out_high)
    _finish(out_low, (bias, stream, keep, out), first_row, rows, low, count, per_image, WIDTH)
    _finish(out_high, (bias, stream, keep, out), first_row, rows, high, count, per_image, WIDTH)


@triton.jit(do_not_specialize=["count"])
def hidden_gradient(
    x, first, first_bias, second, grad, activated, d_hidden, sums, count,
    WIDTH: tl.constexpr, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The hidden layer again, and its gradient before GELU. `sums` takes the column sums of each tile of that."""
    TILES: tl.constexpr = (HIDDEN + COLUMNS - 1) // COLUMNS
    strip = tl.program_id(0) // TILES
    first_row, rows = strip * ROWS, tl.arange(0, ROWS)
    units = tl.program_id(0) % TILES * COLUMNS + tl.arange(0, COLUMNS)
    hidden, gradient = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        left = _load(x, first_row, rows, inner, count, WIDTH)
        hidden = tl.dot(left, tl.trans(_load(first, 0, units, inner, HIDDEN, WIDTH)), hidden)
        left = _load(grad, first_row, rows, inner, count, WIDTH)
        gradient = tl.dot(left, _load(second, 0, inner, units, WIDTH, HIDDEN), gradient)
    hidden = _add_bias(hidden, first_bias, units, HIDDEN)
    cdf = _normal_cdf(hidden)
    _store(activated, hidden * cdf, first_row, rows, units, count, HIDDEN)
    gradient *= cdf + hidden * 0.3989422804 * tl.exp2(hidden * hidden * -0.7213475204)
    _store(d_hidden, gradient, first_row, rows, units, count, HIDDEN)
    tl.store(sums + strip.to(tl.int64) * HIDDEN + units, tl.sum(gradient, 0), units < HIDDEN)
