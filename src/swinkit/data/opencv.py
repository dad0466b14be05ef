"""Bilinear resizing as OpenCV does it: never antialiased, and on 8-bit images in fixed point.

torch's differs by 1 in an eighth of the values, which is enough to move a detector's boxes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_ONE = 2048  # a weight of 1, in fixed point


class Axis(NamedTuple):
    old: int  # the whole image's length
    new: int
    part: slice = slice(None)  # of the new pixels, that is wanted
    start: int = 0  # the first of the old pixels that is given

    def neighbours(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each new pixel, the two old ones that it lies between, and the second one's weight."""
        at = ((np.arange(*self.part.indices(self.new)) + 0.5) * (1 / (self.new / self.old)) - 0.5).astype(np.float32)
        before = np.floor(at)
        first, second = (each.clip(0, self.old - 1).astype(np.intp) - self.start for each in (before, before + 1))
        return first, second, at - before


def resize(image: Tensor, down: Axis, across: Axis) -> Tensor:
    """From (C, H, W) on the CPU, as uint8 or floats, to the same type."""
    pixels = image.numpy().transpose(1, 2, 0)  # a torch operation would start a team of threads under each reader
    (above, below, lower), (left, right, further) = down.neighbours(), across.neighbours()
    rows, (above, below) = _unique(np.stack((above, below)))
    pixels = pixels[rows]  # a large photo has many that are not read
    left, right, further, lower = pixels.take(left, 1), pixels.take(right, 1), further[:, None], lower[:, None, None]
    if image.dtype != torch.uint8:
        wide = left * (1 - further) + right * further
        return torch.from_numpy(wide[above] * (1 - lower) + wide[below] * lower).permute(2, 0, 1)
    wide = (left * _fixed(1 - further) + right * _fixed(further)) >> 4
    resized = ((wide[above] * _fixed(1 - lower) >> 16) + (wide[below] * _fixed(lower) >> 16) + 2) >> 2
    return torch.from_numpy(resized.astype(np.uint8)).permute(2, 0, 1)


def _unique(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    values, inverse = np.unique(indices, return_inverse=True)
    return values, inverse.reshape(indices.shape)


def _fixed(weights: np.ndarray) -> np.ndarray:
    return np.rint(weights * _ONE).astype(np.int32)
