"""Measures what a run's training images are like, for its model to record."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from swinkit._numbers import evenly_spaced
from swinkit.data.blocks import MAP_SUFFIXES
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader
from swinkit.data.readers.base import Size
from swinkit.data.samples import Samples
from swinkit.data.windows import WindowedImage
from swinkit.models import Preprocessing
from swinkit.models.scale import ImageKind, TrainingScale

_SAMPLE = 50  # training files whose headers are read
_ONE_SIZE = 0.6  # if this share of the images has one size, they are chips or frames. Edge chips may be smaller


class _Tags(NamedTuple):
    georeferenced: bool
    from_camera: bool
    is_tiff: bool


def with_training_scale(
    preprocessing: Preprocessing,
    train: Samples,
    sizes: np.ndarray,
    usual_factor: Callable[[Preprocessing, Size], float],
    is_aerial: bool,
) -> Preprocessing:
    """With a record of the training images, whose heights and widths are `sizes`."""
    loader, opened, resolutions = ImageLoader(preprocessing), [], []
    for index in evenly_spaced(len(train), _SAMPLE):
        with suppress(UnreadableImage), WindowedImage(train[index], loader) as image:
            opened.append(_Tags(image.georeferenced, image.from_camera, image.name.lower().endswith(MAP_SUFFIXES)))
            if metres := image.ground_resolution:
                resolutions.append(metres / usual_factor(preprocessing, image.size))
    sides = np.sort(sizes)
    typical, largest = (tuple(np.round(each).astype(int).tolist()) for each in (np.median(sides, 0), sides.max(0)))
    scale = TrainingScale(
        kind="blocks" if train.windows is not None else "maps" if is_aerial else _kind(opened, sides, typical),
        typical_size=typical,
        largest_size=largest,
        factor=usual_factor(preprocessing, typical),
        ground_resolution=(min(resolutions), max(resolutions)) if 2 * len(resolutions) > len(opened) else None,
    )
    return replace(preprocessing, scale=scale)


def _kind(opened: list[_Tags], sides: np.ndarray, typical: Size) -> ImageKind:
    most = _Tags(*np.sum(np.reshape(opened, (-1, 3)), 0) * 2 > len(opened))
    if most.georeferenced or (most.is_tiff and not most.from_camera):
        return "maps"
    if most.from_camera or (sides == typical).all(1).mean() < _ONE_SIZE:
        return "photos"
    return "chips" if typical[0] == typical[1] else "frames"
