"""Masks as competitions write them in a cell: the start and the length of each run of pixels, as in "1 3 10 5"."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from swinkit.data.readers.base import Size
from swinkit.data.tables.cells import is_missing
from swinkit.data.tables.columns import LABELS
from swinkit.data.text import header_key

_HEADERS = ("encodedpixels", "rle", "rlemask", "maskrle", "runlength", "runlengths", "encoding", "pixels")
_LIKELY_HEADERS = ("segmentation", "annotation", "mask")
_NUMBERS = re.compile(r"[0-9 ]+")


@dataclass(frozen=True)
class RunColumn:
    index: int
    first_pixel: int  # what the first pixel is numbered
    has_gaps: bool  # each run gives the gap since the last, in place of its start

    def runs(self, cell: str, size: Size) -> np.ndarray:
        """(N, 2): where each starts and ends, from 0. Raises ValueError."""
        if is_empty(cell):
            return np.zeros((0, 2), np.int64)
        if (pairs := _pairs(cell)) is None:
            raise ValueError("its mask is not pairs of a start and a length.")
        lengths = pairs[:, 1]
        starts = pairs.sum(1).cumsum() - lengths if self.has_gaps else pairs[:, 0] - self.first_pixel
        # Some encoders write one pixel too many where a mask reaches the last corner.
        if starts.min() < 0 or (starts + lengths).max() > size[0] * size[1] + 1:
            raise ValueError(
                f"its mask's runs do not fit the image's {size[1]} x {size[0]} pixels. Was the image resized?"
            )
        return np.c_[starts, starts + lengths].clip(max=size[0] * size[1])


def is_empty(cell: str) -> bool:
    return cell in ("", "-1", "-") or is_missing(cell)


def _pairs(cell: str) -> np.ndarray | None:
    words = cell.split() if _NUMBERS.fullmatch(cell) else []
    is_sound = words and len(words) % 2 == 0 and max(map(len, words)) <= 12
    return np.array(words, np.int64).reshape(-1, 2) if is_sound else None


def find_run_column(header: Sequence[str], sample: Sequence[Sequence[str]]) -> RunColumn | None:
    """By its header and its cells, or by its cells alone if they are too long and too regular to be anything else."""
    for index, key in enumerate(map(header_key, header)):
        cells = [cells[index] for cells in sample if not is_empty(cells[index])][:200]
        found = [pairs for pairs in map(_pairs, cells) if pairs is not None]
        if not found or len(found) < 0.8 * len(cells):
            continue
        ascend = sum((np.diff(pairs[:, 0]) >= pairs[:-1, 1]).all() for pairs in found) >= 0.8 * len(found)
        is_long = max(map(len, found)) > 8 and key not in LABELS  # a list of class numbers may ascend too
        if (ascend and (is_long or key in _HEADERS + _LIKELY_HEADERS)) or (is_long and key in _HEADERS[:-1]):
            counts_from_zero = any(pairs[0, 0] == 0 for pairs in found)
            return RunColumn(index, 0 if counts_from_zero else 1, not ascend)
    return None


def decode(runs: Iterable[Sequence[int]], size: Size, order: str) -> np.ndarray:
    """Booleans, (H, W). `order` is "columns" or "rows"."""
    flat = np.zeros(size[0] * size[1], bool)
    for start, end in runs:
        flat[start:end] = True
    return flat.reshape(size, order="F" if order == "columns" else "C")
