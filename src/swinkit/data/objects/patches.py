"""Masks of small objects in a large image, encoded and decoded without an array of the whole image.

A span is a run of ones, as its start and its stop. Like RLE, it counts pixels down each column in turn.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from swinkit.data.objects import rle
from swinkit.data.readers.base import Size

_LONGEST_RUN = 2**29 - 1  # pycocotools decodes runs in 32 bits, five at a time


class Patch(NamedTuple):
    """A rectangle of a mask."""

    top: int
    left: int
    inside: np.ndarray  # booleans, (H, W)


def spans_of(patch: Patch, image_height: int) -> np.ndarray:
    """(N, 2)."""
    columns, rows = np.diff(patch.inside.T, axis=1, prepend=False, append=False).nonzero()
    return ((columns + patch.left) * image_height + rows + patch.top).reshape(-1, 2)


def encode_spans(parts: Sequence[np.ndarray], size: Size) -> rle.Rle:
    """The union of spans, which may overlap and come in any order."""
    spans = np.concatenate([np.empty((0, 2), np.int64), *parts])
    starts, stops = np.sort(spans, axis=0).T
    apart = starts[1:] > stops[:-1]
    edges = np.c_[np.r_[starts[:1], starts[1:][apart]], np.r_[stops[:-1][apart], stops[-1:]]].ravel()
    runs = np.diff(edges, prepend=0, append=size[0] * size[1])
    runs = runs if runs[-1] else runs[:-1]
    for at in np.flatnonzero(runs > _LONGEST_RUN)[::-1]:  # an empty run of the other value splits a long one
        whole, runs[at] = divmod(runs[at], _LONGEST_RUN)
        runs = np.insert(runs, at, [_LONGEST_RUN, 0] * whole)
    return rle.from_runs(runs, size)


def patch_of(mask: rle.Rle) -> Patch:
    """The smallest rectangle that holds the mask's ones."""
    columns, tops, bottoms = rle.strips_of(mask)
    if not len(columns):
        return Patch(0, 0, np.zeros((0, 0), bool))
    top, left = int(tops.min()), int(columns.min())
    changes = np.zeros((columns.max() - left + 1, bottoms.max() - top + 1), np.int8)
    changes[columns - left, tops - top] += 1
    changes[columns - left, bottoms - top] -= 1
    return Patch(top, left, changes.cumsum(1, dtype=np.int8)[:, :-1].T.astype(bool))


def bounds_of(mask: rle.Rle) -> tuple[int, int, int, int]:
    """The left, top, right and bottom of a mask that is not empty. pycocotools' overflows on a very large image."""
    columns, tops, bottoms = rle.strips_of(mask)
    return int(columns.min()), int(tops.min()), int(columns.max()) + 1, int(bottoms.max())
