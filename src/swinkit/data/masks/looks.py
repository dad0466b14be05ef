"""Whether pictures look like masks: a few flat values, where a photo has many."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from swinkit._numbers import evenly_spaced
from swinkit.data.images import UnreadableImage, open_image
from swinkit.data.masks.decoding import read_mask
from swinkit.data.readers.base import Window

_MAX_SIDE = 2048  # of the part of a larger picture that is looked at
_THUMBNAIL = 32


class Look(NamedTuple):
    is_flat: bool  # every file has only a few distinct values
    is_blank: bool  # every file has a single value: empty masks, or just plain pictures
    is_field_of_view: bool  # the same large shape in every file: the camera's field of view, and not a label


NOT_FLAT = Look(False, False, False)


def look_at(paths: Sequence[str], most: int) -> Look:
    """Opens files until one is not flat, or three have shapes, or `most` have been opened."""
    shapes, blank = [], 0
    order = evenly_spaced(len(paths), most)
    for index in order[::3] + order[1::3] + order[2::3]:
        if (values := _values(paths[index])) is None or not _is_flat(values):
            return NOT_FLAT
        if values.min() == values.max():
            blank += 1
            continue
        rows, columns = (np.linspace(0, side - 1, _THUMBNAIL).astype(int) for side in values.shape)
        shapes.append(values[rows][:, columns] > values.min())
        if len(shapes) == 3:
            break
    is_constant = len(shapes) > 1 and not blank and all((each == shapes[0]).mean() > 0.95 for each in shapes)
    return Look(True, not shapes, bool(is_constant and shapes[0].mean() > 0.5))


def _values(path: str) -> np.ndarray | None:
    try:
        with open_image(path) as reader:
            height, width = reader.size
        rows, columns = min(height, _MAX_SIDE), min(width, _MAX_SIDE)
        is_large = height * width > 4 * _MAX_SIDE**2
        middle = Window((height - rows) // 2, (width - columns) // 2, rows, columns) if is_large else None
        return read_mask(path, middle).values
    except UnreadableImage:
        return None


def _is_flat(values: np.ndarray) -> bool:
    rows = values[:: len(values) // 256 + 1]
    distinct = len(np.unique(rows))
    if distinct <= min(12, rows.size // 4) or (distinct <= 100 and (rows[:, 1:] == rows[:, :-1]).mean() > 0.8):
        return True
    # Black and white, with edges that JPEG or resizing has blurred.
    dark, light = (rows < 16).mean(), ((rows > 239) & (rows < 256)).mean()
    return bool(rows.min() >= 0 and rows.max() < 256 and min(dark, light) > 0 and dark + light > 0.9)
