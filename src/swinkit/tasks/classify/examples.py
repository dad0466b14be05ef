"""A classifier's images, as the training loop takes them."""

import dataclasses
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swinkit._progress import with_progress
from swinkit._train_options import TrainOptions
from swinkit.data import augment
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.data.tensors import normalised, unnormalised
from swinkit.tasks.classify.defaults import TINY
from swinkit.tasks.trainable import Examples

MOST_KEPT = 2**30  # bytes of decoded images in each process
_SMALL_FILE = 2**17  # bytes: 64 x 64 pixels in 16 bands of 16 bits


class TrainingImages(Examples):
    """Batches of augmented images and their targets, (B, classes)."""

    def __init__(self, samples: Samples, classes: int, loader: ImageLoader, options: TrainOptions) -> None:
        self.samples, self.classes, self.loader, preprocessing = samples, classes, loader, loader.preprocessing
        self.options = dataclasses.replace(options, model=None, teacher=None)
        self.augmentation = augment.Augmentation(
            kind=options.augment,
            size=preprocessing.size,
            interpolation=preprocessing.interpolation,
            crop_scale=options.crop_scale,
            crop_padding=options.crop_padding or 0,
            magnitude=options.rand_augment,
        )
        # Enough pixels that few crops are enlarged, and no more.
        self.short_side = math.ceil(max(preprocessing.size) / math.sqrt(max(options.crop_scale or 1, 0.25)))
        # Arrays, since each tensor that goes to a worker would hold a file open.
        self.kept: dict[int, np.ndarray] = {}
        if max(preprocessing.size) <= TINY:
            self._keep_decoded()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = torch.from_numpy(self.kept[index]) if index in self.kept else self._decode(index)
        image = augment.erase(normalised(self.augmentation(image), self.loader.preprocessing), self.options.erasing)
        return image, torch.from_numpy(self.samples.multi_hot(self.classes, index)).float()

    def collate(self, items: list[Any]) -> tuple[Tensor, Tensor]:
        images, targets = map(torch.stack, zip(*items, strict=True))
        return augment.mix(images, targets, self.options.mixup, self.options.cutmix)

    def _decode(self, index: int) -> Tensor:
        if self.options.augment == "none":  # exactly what `predict` sees
            return unnormalised(self.loader.prepare(self.samples[index]), self.loader.preprocessing)
        return self.loader.load(self.samples[index], self.short_side)

    def _keep_decoded(self) -> None:
        """Opening a small image costs more than augmenting it. This is done before the workers start, so only once.

        Larger files are left to the workers, which read them in parallel.
        """
        room = MOST_KEPT
        for index in with_progress(range(len(self)), len(self), "Decoding"):
            with suppress(OSError, UnreadableImage):  # the loop names the file when it meets it
                if Path(self.samples[index]).stat().st_size <= _SMALL_FILE:
                    image = self._decode(index).numpy()
                    if (room := room - image.nbytes) < 0:
                        return
                    self.kept[index] = image


class EvaluationImages(Examples):
    """Batches of images as `predict` sees them, and their indices."""

    def __init__(self, samples: Samples, loader: ImageLoader) -> None:
        self.samples, self.loader = samples, loader

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.loader.prepare(self.samples[index]), index

    def collate(self, items: list[Any]) -> tuple[Tensor, Tensor]:
        images, indices = zip(*items, strict=True)
        return torch.stack(images), torch.tensor(indices)
