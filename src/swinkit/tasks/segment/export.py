"""Exporting a segmenter."""

from typing import Any

from torch import Tensor

from swinkit.data.preprocess import ImageLoader
from swinkit.data.tensors import normalize, resize_to_float
from swinkit.tasks.exportable import ExportRules


class Export(ExportRules):
    def unlabelled_input(self, loader: ImageLoader, path: str, fixed_size: bool) -> Tensor:
        """The middle tile, at the scale that the model works at."""
        preprocessing, image = loader.preprocessing, loader.load(path)
        scale = preprocessing.resize / min(image.shape[1:]) if preprocessing.resize else 1
        for axis, side in enumerate(preprocessing.size, 1):
            kept = min(max(int(side / scale), 1), image.shape[axis])
            image = image.narrow(axis, (image.shape[axis] - kept) // 2, kept)
        size = tuple(max(round(side * scale), 1) for side in image.shape[1:])
        return normalize(resize_to_float(image, size, preprocessing.interpolation), preprocessing)

    def agreement(self, model: Any, exact: Tensor, quantised: Tensor) -> Tensor:
        return exact.argmax(0) == quantised.argmax(0)
