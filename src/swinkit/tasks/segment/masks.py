"""A predicted mask, which may be too large to hold: in windows, compressed, or sampled for a picture."""

import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from swinkit.data.objects import rle
from swinkit.data.objects.patches import Patch, encode_spans, spans_of
from swinkit.data.readers.base import Size

NO_DATA = -1


class MaskWindow(NamedTuple):
    rows: slice
    columns: slice
    classes: np.ndarray  # (rows, columns): each pixel's class, or NO_DATA
    probabilities: np.ndarray | None = None  # (classes, rows, columns) in float32, and NaN where there is no data


Sink = Callable[[MaskWindow], None]  # is given each window of a mask in turn


@dataclass(frozen=True)
class PackedWindow:
    top: int
    left: int
    width: int
    dtype: str
    data: bytes

    @staticmethod
    def of(window: MaskWindow) -> "PackedWindow":
        rows, columns, classes, _ = window
        classes = classes.astype(np.int8) if classes.max() < 128 else classes
        return PackedWindow(
            rows.start, columns.start, classes.shape[1], classes.dtype.str, zlib.compress(classes.data, 1)
        )

    def unpack(self) -> MaskWindow:
        classes = np.frombuffer(zlib.decompress(self.data), self.dtype).reshape(-1, self.width)
        return MaskWindow(slice(self.top, self.top + len(classes)), slice(self.left, self.left + self.width), classes)


@dataclass(frozen=True)
class PackedMask:
    size: tuple[int, int]
    windows: tuple[PackedWindow, ...]

    def array(self, values: np.ndarray | None = None) -> np.ndarray:
        """(H, W): each pixel's class, or what `values` has at that index."""
        widest = np.result_type(np.int16, *{window.dtype for window in self.windows})
        array = np.empty(self.size, widest if values is None else values.dtype)
        for rows, columns, classes, _ in map(PackedWindow.unpack, self.windows):
            array[rows, columns] = classes if values is None else values[classes]
        return array

    def encoded(self, labels: set[int]) -> dict[int, rle.Rle]:
        """The mask of each of these classes."""
        spans = defaultdict(list)
        for rows, columns, classes, _ in map(PackedWindow.unpack, self.windows):
            for label in labels.intersection(np.unique(classes).tolist()):
                spans[label].append(spans_of(Patch(rows.start, columns.start, classes == label), self.size[0]))
        return {label: encode_spans(spans[label], self.size) for label in sorted(spans)}


class SampledMask:
    """A mask at a picture's size, filled in as its windows come."""

    def __init__(self, size: Size, picture_size: Size) -> None:
        self.array = np.empty(picture_size, np.int32)
        self._centres = [
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(size, picture_size, strict=True)
        ]

    def add(self, window: MaskWindow) -> None:
        parts, picked = [], []
        for centres, span in zip(self._centres, (window.rows, window.columns), strict=True):
            parts.append(part := slice(*centres.searchsorted((span.start, span.stop))))
            picked.append(centres[part] - span.start)
        self.array[tuple(parts)] = window.classes[np.ix_(*picked)]
