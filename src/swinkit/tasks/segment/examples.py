"""What a segmenter is trained on and scored on."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swinkit.data.images import UnreadableImage
from swinkit.data.masks.augment import RandomMaskCrop, resize_mask
from swinkit.data.masks.coding import IGNORED
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.data.tensors import normalize
from swinkit.data.windows import WindowedImage
from swinkit.tasks.options import Regularization
from swinkit.tasks.scale import ScaleChooser, scaled_size
from swinkit.tasks.trainable import Examples

CACHE_BYTES = 2**29  # of decoded images, in each process that reads them
_MAX_OVERSAMPLING = 5  # caps an image's priority for extra crops, as a multiple of its share of the area
_MIN_CACHED = 4  # images, so that a batch draws its crops from several


def scale_factors(sizes: np.ndarray, resize: int | None) -> np.ndarray:
    """The factor that brings each image to the model's resolution."""
    return resize / sizes.min(1) if resize else np.ones(len(sizes))


def crops_per_image(sizes: np.ndarray, size: tuple[int, int], resize: int | None) -> np.ndarray:
    """The crops that each image adds to an epoch: as many as its area holds."""
    return np.maximum(sizes.prod(1) * scale_factors(sizes, resize) ** 2 // math.prod(size), 1).astype(np.int64)


def _allocate_crops(crops: np.ndarray, data: MaskDataset, samples: Samples) -> np.ndarray:
    """Oversample rare classes: half the crops move to the images that hold a large share of some class's pixels."""
    labels, areas = data.masks.labels[samples.rows], data.areas[samples.rows]
    priorities = (areas / np.maximum(data.pixels(samples), 1)[labels]).sum(1) + 1e-9
    priorities = np.minimum(priorities, _MAX_OVERSAMPLING * priorities.sum() * crops / crops.sum())
    kept = np.maximum(crops // 2, 1)
    ends = np.round(priorities.cumsum() / priorities.sum() * (crops - kept).sum()).astype(np.int64)
    return kept + np.diff(ends, prepend=0)


def load_pair(data: MaskDataset, loader: ImageLoader, path: str, row: int, side: int | None) -> tuple[Tensor, Tensor]:
    """An image, shrunk to this short side if it is larger, and its full-size mask, with no-data pixels IGNORED."""
    (image, size, missing), mask = loader.read(path, side), data.mask(row)
    if size != mask.shape:
        raise UnreadableImage(path, "it no longer has the size of its mask")
    if missing is not None:
        mask[resize_mask(missing.byte(), size).numpy() > 0] = IGNORED
    return image, torch.from_numpy(mask)


class Crops(Examples):
    """Batches of normalised training crops and their masks, (B, H, W). An index counts crops, not images."""

    def __init__(self, data: MaskDataset, loader: ImageLoader, options: Regularization) -> None:
        self.data, self.samples, self.loader, preprocessing = data, data.splits["train"], loader, loader.preprocessing
        self.random_crop = RandomMaskCrop(
            kind=options.augment,
            size=preprocessing.size,
            scales=options.scales,
            magnitude=options.rand_augment,
            class_weights=torch.from_numpy(1 / np.maximum(data.pixels(self.samples), 1)),
            fill=preprocessing.mean,
        )
        sizes = data.sizes[self.samples.rows]
        self.crops = _allocate_crops(
            crops_per_image(sizes, preprocessing.size, preprocessing.resize), data, self.samples
        )
        self.ends = self.crops.cumsum()
        # Images are shrunk on loading to the most that the random zoom can use.
        self.short_side = preprocessing.resize and math.ceil(preprocessing.resize * options.scales[1])
        largest = (sizes.prod(1) * np.minimum(scale_factors(sizes, self.short_side), 1) ** 2).max()
        # How many images the cache holds. A pixel takes 2 bytes of mask, and 1 or 4 for each channel.
        self.pool = max(
            int(CACHE_BYTES / largest / (2 + loader.channels * (4 if preprocessing.ranges else 1))), _MIN_CACHED
        )
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return int(self.ends[-1])

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, mask = self._load_cached(int(self.ends.searchsorted(index, "right")))
        resize = self.loader.preprocessing.resize
        image, mask = self.random_crop(image, mask, resize / min(mask.shape) if resize else 1.0)
        return normalize(image, self.loader.preprocessing), mask

    def collate(self, items: list[Any]) -> tuple[Tensor, ...]:
        return tuple(map(torch.stack, zip(*items, strict=True)))

    def steps(self, count: int) -> tuple[Tensor, ...]:
        """Images are dealt into pools that fit the cache, and crops are shuffled only within a pool."""
        ranks = torch.randperm(len(self.samples)) * math.ceil(len(self.samples) / self.pool) // len(self.samples)
        pools = ranks.repeat_interleave(torch.from_numpy(self.crops))
        return (pools + torch.rand(len(self), dtype=torch.float64)).argsort().tensor_split(count)

    def _load_cached(self, index: int) -> tuple[Tensor, Tensor]:
        if (pair := self._cache.pop(index, None)) is None:
            row = self.samples.rows[index]
            image, mask = load_pair(self.data, self.loader, self.samples[index], row, self.short_side)
            pair = image, resize_mask(mask, image.shape[1:])
        if self.crops[index] > 1:
            self._cache[index] = pair
            if len(self._cache) > self.pool:
                del self._cache[next(iter(self._cache))]  # the least recently used
        return pair


class WholeImages(Examples):
    """Lists of whole images, each with its mask, its index, and the short side that `eval` would scale it to."""

    def __init__(self, data: MaskDataset, samples: Samples, loader: ImageLoader, chooser: ScaleChooser) -> None:
        self.data, self.samples, self.loader, self.chooser = data, samples, loader, chooser

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, int, int]:
        with WindowedImage(source := self.samples[index], self.loader) as image:
            side = min(scaled_size(image.size, self.chooser.choose_for_validation(image.name, image).factor))
        return *load_pair(self.data, self.loader, source, self.samples.rows[index], side), index, side

    def collate(self, items: list[Any]) -> list[Any]:
        return items
