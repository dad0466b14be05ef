"""Converts between the photo's pixels, the input's pixels and the tokens. Pixel i covers i to i + 1."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from swinkit.explaining.probe import BlockAttention, Grid

Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Frame:
    """Where a model's input lies in the upright photo."""

    size: tuple[int, int]  # of the photo: height, width
    seen: Box  # the part of it that became the input
    input_size: tuple[int, int]

    def scaled(self, height: int, width: int) -> "Frame":
        """The frame of a resized copy of the photo."""
        across, down = width / self.size[1], height / self.size[0]
        left, top, right, bottom = self.seen
        return Frame((height, width), (left * across, top * down, right * across, bottom * down), self.input_size)

    def to_input(self, x: int, y: int) -> tuple[int, int] | None:
        """The input's pixel under the middle of the photo's, or None if the model did not see it."""
        column, row = math.floor(self._place(1, x)), math.floor(self._place(0, y))
        return (column, row) if 0 <= row < self.input_size[0] and 0 <= column < self.input_size[1] else None

    def to_photo(self, x: float, y: float) -> tuple[float, float]:
        """A point in the padding comes back to the edge of what was seen."""
        (left, top, right, bottom), (height, width) = self.seen, self.input_size
        return float(np.interp(x, (0, width), (left, right))), float(np.interp(y, (0, height), (top, bottom)))

    def spread(self, grid: Grid, smooth: bool = True) -> np.ndarray:
        """A value for each pixel of the photo, 0 outside what was seen: bilinear, or else that of the pixel's token."""
        down, across = (self._weights(axis, grid.stride, smooth) for axis in (0, 1))
        return down @ grid.values @ across.T

    def peak(self, grid: Grid) -> tuple[int, int]:
        """The pixel (x, y) at the middle of the highest token."""
        row, column = np.unravel_index(grid.values.argmax(), grid.values.shape)
        x, y = self.to_photo(self._centres(1, grid.stride)[column], self._centres(0, grid.stride)[row])
        return int(x), int(y)

    def borders(self, attention: BlockAttention) -> tuple[list[float], list[float]]:
        """The x and the y of every window's borders, with the edges of what was seen."""
        stride, (height, width), (down, right) = attention.weights.stride, self.input_size, attention.shifts
        columns = sorted({0, *range(right * stride, width, attention.window * stride), width})
        rows = sorted({0, *range(down * stride, height, attention.window * stride), height})
        return [self.to_photo(x, 0)[0] for x in columns], [self.to_photo(0, y)[1] for y in rows]

    def window(self, attention: BlockAttention, point: tuple[int, int]) -> Box:
        """The window that holds this pixel of the input."""
        stride, side = attention.weights.stride, attention.window * attention.weights.stride
        left, top = (at - (at - shift * stride) % side for at, shift in zip(point, attention.shifts[::-1], strict=True))
        return *self.to_photo(left, top), *self.to_photo(left + side, top + side)

    def _place(self, axis: int, pixels: Any) -> Any:
        """Where the middles of the photo's pixels lie in the input."""
        low, high = self.seen[1 - axis], self.seen[3 - axis]
        return (pixels + 0.5 - low) * self.input_size[axis] / (high - low)

    def _centres(self, axis: int, stride: int) -> np.ndarray:
        """The middle of each token's pixels. The last token's padding does not count."""
        starts = np.arange(0, self.input_size[axis], stride)
        return (starts + np.minimum(starts + stride, self.input_size[axis])) / 2

    def _weights(self, axis: int, stride: int, smooth: bool) -> np.ndarray:
        """(pixels, tokens) along one axis."""
        places, side = self._place(axis, np.arange(self.size[axis])), self.input_size[axis]
        centres = self._centres(axis, stride)
        tokens = np.arange(len(centres))
        at = np.interp(places, centres, tokens) if smooth else places // stride
        weights = (1 - abs(at[:, None] - tokens)).clip(min=0)
        return (weights * ((places >= 0) & (places < side))[:, None]).astype(np.float32)
