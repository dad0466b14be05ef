"""A classifier's images, as the training loop takes them."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swinkit._progress import with_progress
from swinkit.data import augment
from swinkit.data.images import UnreadableImage
from swinkit.data.preprocess import ImageLoader
from swinkit.data.rand_augment import rand_augment
from swinkit.data.samples import Samples
from swinkit.data.splits.contents import file_sizes
from swinkit.data.tensors import denormalize, normalize, to_float
from swinkit.tasks.classify.defaults import TINY
from swinkit.tasks.options import Regularization
from swinkit.tasks.trainable import Examples

CACHE_BYTES = 2**30  # bytes of decoded images in each process
_SMALL_FILE = 2**17  # bytes: 64 x 64 pixels in 16 bands of 16 bits


class TrainingImages(Examples):
    """Batches of augmented images and their targets, (B, classes)."""

    def __init__(self, samples: Samples, classes: int, loader: ImageLoader, options: Regularization) -> None:
        self.samples, self.classes, self.loader, preprocessing = samples, classes, loader, loader.preprocessing
        self.options = options
        self.framing = augment.Framing(
            kind=options.augment,
            size=preprocessing.size,
            interpolation=preprocessing.interpolation,
            crop_scale=options.crop_scale,
            crop_padding=options.crop_padding or 0,
        )
        # Enough pixels that few crops are enlarged, and no more.
        self.short_side = math.ceil(max(preprocessing.size) / math.sqrt(max(options.crop_scale or 1, 0.25)))
        # NumPy arrays, since each tensor shared with a worker would hold a file descriptor.
        self.cache: dict[int, np.ndarray] = {}
        if max(preprocessing.size) <= TINY:
            self._cache_small_images()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image = torch.from_numpy(self.cache[index]) if index in self.cache else self._decode(index)
        return self.framing(image), torch.from_numpy(self.target(index)).float()

    def target(self, index: int) -> np.ndarray:
        return self.samples.multi_hot(self.classes, index)

    def collate(self, items: list[Any]) -> tuple[Tensor, Tensor]:
        images, targets = zip(*items, strict=True)
        if any(image.is_floating_point() for image in images):
            images = tuple(map(to_float, images))
        return torch.stack(images), torch.stack(targets)

    def finish(self, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        images, options = to_float(batch[0]), self.options
        if options.rand_augment:
            images = rand_augment(images, options.rand_augment, options.augment)
        images = augment.erase(normalize(images, self.loader.preprocessing), options.erasing)
        return augment.mix(images, batch[1], options.mixup, options.cutmix)

    def _decode(self, index: int) -> Tensor:
        if self.options.augment == "none":  # exactly what `predict` sees
            return denormalize(self.loader.prepare(self.samples[index]), self.loader.preprocessing)
        return self.loader.read(self.samples[index], self.short_side, slack=2).pixels

    def _cache_small_images(self) -> None:
        """Opening a small image costs more than augmenting it. This is done before the workers start, so only once.

        Larger files are left to the workers, which read them in parallel.
        """
        bytes_left, sizes = CACHE_BYTES, file_sizes(self.samples)
        small = np.flatnonzero((sizes > 0) & (sizes <= _SMALL_FILE))  # not a dataset's items, which may vary
        for index in with_progress(small.tolist(), len(small), "Decoding"):
            with suppress(UnreadableImage):  # the loop reports the file when it reaches it
                image = self._decode(index).numpy()
                if (bytes_left := bytes_left - image.nbytes) < 0:
                    return
                self.cache[index] = image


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
