"""What a segmenter is trained on and scored on."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swinkit._train_options import TrainOptions
from swinkit.data.images import UnreadableImage
from swinkit.data.masks.augment import Cropping, resize_mask
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.data.tensors import normalised
from swinkit.tasks.trainable import Examples

HELD_BYTES = 2**29  # of decoded images, in each process that reads them
_MOST_FAVOURED = 5  # times the share of the spare crops that an image's area would give it
_LEAST_HELD = 4  # images, so that a batch has several


def zooms(sizes: np.ndarray, resize: int | None) -> np.ndarray:
    """The factor that brings each image to the model's resolution."""
    return resize / sizes.min(1) if resize else np.ones(len(sizes))


def crops_in(sizes: np.ndarray, size: tuple[int, int], resize: int | None) -> np.ndarray:
    """The crops that each image adds to an epoch: as many as its area holds."""
    return np.maximum(sizes.prod(1) * zooms(sizes, resize) ** 2 // math.prod(size), 1).astype(np.int64)


def _shared_out(crops: np.ndarray, data: MaskDataset, samples: Samples) -> np.ndarray:
    """Each image keeps about half of its crops. The rest go to the images that hold most of some class's pixels."""
    labels, areas = data.masks.labels[samples.rows], data.areas[samples.rows]
    merits = (areas / np.maximum(data.pixels(samples), 1)[labels]).sum(1) + 1e-9
    merits = np.minimum(merits, _MOST_FAVOURED * merits.sum() * crops / crops.sum())
    kept = np.maximum(crops // 2, 1)
    ends = np.round(merits.cumsum() / merits.sum() * (crops - kept).sum()).astype(np.int64)
    return kept + np.diff(ends, prepend=0)


def load_pair(data: MaskDataset, loader: ImageLoader, path: str, row: int, side: int | None) -> tuple[Tensor, Tensor]:
    """An image, shrunk to this short side if it is larger, and its mask at full size."""
    (image, size), mask = loader.load_with_size(path, side), data.mask(row)
    if size != mask.shape:
        raise UnreadableImage(path, "it no longer has the size of its mask")
    return image, torch.from_numpy(mask)


class Crops(Examples):
    """Batches of normalised crops and their masks, (B, H, W)."""

    def __init__(self, data: MaskDataset, loader: ImageLoader, options: TrainOptions) -> None:
        assert options.scales
        self.data, self.samples, self.loader, steps = data, data.splits["train"], loader, loader.preprocessing
        self.cropping = Cropping(
            kind=options.augment,
            size=steps.size,
            scales=options.scales,
            magnitude=options.rand_augment,
            appeal=torch.from_numpy(1 / np.maximum(data.pixels(self.samples), 1)),
            fill=steps.mean,
        )
        sizes = data.sizes[self.samples.rows]
        self.crops = _shared_out(crops_in(sizes, steps.size, steps.resize), data, self.samples)
        self.ends = self.crops.cumsum()
        self.short_side = steps.resize and math.ceil(steps.resize * options.scales[1])  # no crop needs more pixels
        largest = (sizes.prod(1) * np.minimum(zooms(sizes, self.short_side), 1) ** 2).max()
        self.pool = max(int(HELD_BYTES / largest / (2 + loader.channels * (4 if steps.ranges else 1))), _LEAST_HELD)
        self._held: dict[int, tuple[Tensor, Tensor]] = {}

    def __len__(self) -> int:
        return int(self.ends[-1])

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        image, mask = self._decoded(int(self.ends.searchsorted(index, "right")))
        resize = self.loader.preprocessing.resize
        image, mask = self.cropping(image, mask, resize / min(mask.shape) if resize else 1.0)
        return normalised(image, self.loader.preprocessing), mask

    def collate(self, items: list[Any]) -> tuple[Tensor, ...]:
        return tuple(map(torch.stack, zip(*items, strict=True)))

    def steps(self, count: int) -> tuple[Tensor, ...]:
        """A pool of images at a time, as many as stay decoded, with all their crops shuffled."""
        ranks = torch.randperm(len(self.samples)) * math.ceil(len(self.samples) / self.pool) // len(self.samples)
        pools = ranks.repeat_interleave(torch.from_numpy(self.crops))
        return (pools + torch.rand(len(self), dtype=torch.float64)).argsort().tensor_split(count)

    def _decoded(self, index: int) -> tuple[Tensor, Tensor]:
        if (pair := self._held.pop(index, None)) is None:
            row = self.samples.rows[index]
            image, mask = load_pair(self.data, self.loader, self.samples[index], row, self.short_side)
            pair = image, resize_mask(mask, image.shape[1:])
        if self.crops[index] > 1:
            self._held[index] = pair
            if len(self._held) > self.pool:
                del self._held[next(iter(self._held))]  # the least recently used
        return pair


class WholeImages(Examples):
    """Lists of whole images, each with its mask and its index."""

    def __init__(self, data: MaskDataset, samples: Samples, loader: ImageLoader) -> None:
        self.data, self.samples, self.loader = data, samples, loader

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, int]:
        side = self.loader.preprocessing.resize
        return *load_pair(self.data, self.loader, self.samples[index], self.samples.rows[index], side), index

    def collate(self, items: list[Any]) -> list[Any]:
        return items
