"""The index arithmetic of shifted windows, as ONNX nodes that take the map's height and width when they run."""

from typing import NamedTuple

from onnx_ir import Value

from swinkit.exporting.nodes import Nodes
from swinkit.ops.contract import Window


class Layout(NamedTuple):
    """Where each head of each token goes. One gather pads, rolls and cuts a map, and one more undoes all three."""

    to_windows: Value  # (windows * heads * M²,): rows of the map, in which token H * W is the padding
    to_map: Value  # (H * W * heads,): rows of the windows
    mask: Value | None  # (windows, 1, M², M²)
    windows: Value  # (1,)


class _Axis(NamedTuple):
    windows: Value
    padded: Value
    rolled: Value  # for each place on the padded and rolled axis, the cell that is there
    wrapped: Value  # 1 where that cell came round from the other edge
    unrolled: Value  # for each real cell, its place


def layout(op: Nodes, height: Value, width: Value, heads: int, window: Window, masked: float) -> Layout:
    """`height` and `width` hold one number each. `masked` is what the mask adds."""
    size, count = window.size, op.Mul(height, width)
    down, across = _axis(op, height, window), _axis(op, width, window)
    windows = op.Mul(down.windows, across.windows)

    def partition(grid: Value) -> Value:
        cut = op.Transpose(op.view(grid, down.windows, size, across.windows, size), perm=[0, 2, 1, 3])
        return op.view(cut, -1, 1, size * size)

    tokens = op.view(_arange(op, count), height, width)
    tokens = op.Pad(
        tokens, op.sizes(0, 0, op.Sub(down.padded, height), op.Sub(across.padded, width)), op.Squeeze(count)
    )
    tokens = partition(op.Gather(op.Gather(tokens, down.rolled, axis=0), across.rolled, axis=1))
    to_windows = op.Add(op.Mul(tokens, heads), [[head] for head in range(heads)])

    places = _arange(op, op.Mul(windows, heads * size * size))
    places = op.Transpose(op.view(places, down.windows, across.windows, heads, size, size), perm=[0, 3, 1, 4, 2])
    places = op.view(places, down.padded, across.padded, heads)
    to_map = op.Gather(op.Gather(places, down.unrolled, axis=0), across.unrolled, axis=1)

    mask = None
    if window.down:
        region = partition(op.Add(op.view(op.Mul(down.wrapped, 2), -1, 1), across.wrapped))
        mask = op.Where(op.Equal(op.Unsqueeze(region, [3]), op.Unsqueeze(region, [2])), 0.0, masked)
    return Layout(op.view(to_windows, -1), op.view(to_map, -1), mask, windows)


def relative_bias(op: Nodes, table: Value, size: int) -> Value:
    """(heads, M², M²) from the table (heads, (2M - 1)²). Stored whole, it could outweigh the model's weights."""
    position = [row * (2 * size - 1) + column for row in range(size) for column in range(size)]
    return op.Gather(table, op.Sub([[place + 2 * size * (size - 1)] for place in position], position), axis=1)


def _axis(op: Nodes, side: Value, window: Window) -> _Axis:
    windows = op.Div(op.Add(side, window.size - 1), window.size)
    padded = op.Mul(windows, window.size)
    # An axis that one window covers is not shifted.
    shift = window.down if window.keep_shift else op.Mul(op.Min(op.Sub(windows, 1), 1), window.down)
    moved = op.Add(_arange(op, padded), shift)
    unrolled = op.Mod(op.Add(_arange(op, side), op.Sub(padded, shift)), padded)
    return _Axis(windows, padded, op.Mod(moved, padded), op.Div(moved, padded), unrolled)


def _arange(op: Nodes, end: Value) -> Value:
    return op.Range(0, op.Squeeze(end), 1)
