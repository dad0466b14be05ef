"""`swinkit.transform`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from swinkit._errors import UsageError
from swinkit.data.images import WholeImage
from swinkit.data.preprocess import ImageLoader, override_preprocessing
from swinkit.data.tensors import fit_within, normalize, resize_to_float
from swinkit.tasks.segment.inference import usual_size
from swinkit.verbs.load import load


def transform(
    model: Any,
    *,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
) -> Callable[[WholeImage], Tensor]:
    """The model's own preprocessing: a function from an image to a normalised float (C, H, W) tensor.

    `model` is a model, or whatever `load` takes. The function takes any one image that `predict` does, holds no
    weights, and can be pickled, so it suits a data set's workers. It never tiles.
    """
    if isinstance(model, str | os.PathLike):
        model = load(model)
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    if not hasattr(model, "preprocessing"):
        raise UsageError(f"transform takes a swinkit model or a name to load, not {type(model).__name__}.")
    loader = ImageLoader(override_preprocessing(model.preprocessing, size=size, range=range, bands=bands))
    return partial(_WHOLE_IMAGE.get(model.task, ImageLoader.prepare), loader)


def _scale_short_side(loader: ImageLoader, image: WholeImage) -> Tensor:
    pixels, preprocessing = loader.load(image), loader.preprocessing
    size = usual_size(preprocessing, (pixels.shape[1], pixels.shape[2]))
    return normalize(resize_to_float(pixels, size, preprocessing.interpolation), preprocessing)


def _fit_within_size(loader: ImageLoader, image: WholeImage) -> Tensor:
    pixels, preprocessing = loader.load(image), loader.preprocessing
    size = fit_within((pixels.shape[1], pixels.shape[2]), preprocessing.size, round_side=preprocessing.round_side)
    return normalize(resize_to_float(pixels, size, preprocessing.interpolation), preprocessing)


# The tasks whose input keeps the image's shape, with no crop.
_WHOLE_IMAGE: dict[str, Callable[[ImageLoader, Any], Tensor]] = {
    "segment": _scale_short_side,
    "detect": _fit_within_size,
}
