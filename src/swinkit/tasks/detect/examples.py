"""A split's images and objects, as batches for the training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from swinkit.data.images import name_of
from swinkit.data.objects.annotations import Annotations, ObjectDataset, Objects
from swinkit.data.objects.augment import Augmentation, Example
from swinkit.data.objects.loading import load_example
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.data.scenes import OpenImage, TensorImage
from swinkit.data.tensors import normalize
from swinkit.data.windows import WindowedImage
from swinkit.models.heads.detection.boxes import Target
from swinkit.tasks.detect.inference import PreparedImage, prepare
from swinkit.tasks.scale import ScaleChooser
from swinkit.tasks.trainable import Examples

_SHAPE_NOISE = 0.1  # images whose proportions differ by less than about this share may meet in a batch


class AnnotatedImages(Examples):
    """Batches of images as `predict` sees them, and their indices."""

    def __init__(self, samples: Samples, annotations: Annotations, loader: ImageLoader) -> None:
        self.samples, self.annotations, self.loader = samples, annotations, loader

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.prepare(index), index

    def collate(self, items: list[Any]) -> Any:
        return items

    def prepare(self, index: int) -> PreparedImage:
        return prepare(self.load(index), self.loader.preprocessing)

    def objects(self, index: int) -> Objects:
        return self.annotations.objects(int(self.samples.rows[index]))

    def picture(self, index: int, long_side: int) -> Image:
        return self.loader.thumbnail(self.load(index), long_side)

    @contextmanager
    def open(self, index: int) -> Iterator[OpenImage]:
        """The image, turned as its annotations are, to be read a part at a time."""
        with WindowedImage(self.samples[index], self.loader) as image:
            row, annotations = self.samples.rows[index], self.annotations
            is_upright = image.size == tuple(annotations.sizes[row]) and row not in annotations.ignored_rotations
            yield image if is_upright else TensorImage(self.load(index), from_camera=image.from_camera)

    def load(self, index: int) -> Tensor:
        """The whole image, (C, H, W), turned as its annotations are."""
        return load_example(self.annotations, self.samples, index, self.loader)[0]


class ScoredImages(AnnotatedImages):
    """For a scene, an item holds the split's name in place of pixels. `Training.predict` then runs it in tiles."""

    def __init__(self, split: str, data: ObjectDataset, loader: ImageLoader, chooser: ScaleChooser) -> None:
        super().__init__(data.splits[split], data.annotations, loader)
        self.split, self.chooser = split, chooser

    def __getitem__(self, index: int) -> tuple[PreparedImage | str, int]:
        with self.open(index) as image:
            scale = self.chooser.choose_for_validation(name_of(self.samples[index]), image)
        is_scene = scale.is_unsure or scale.factor != self.chooser.usual(image.size)
        return self.split if is_scene else self.prepare(index), index


class TrainingImages(AnnotatedImages):
    """Batches of augmented images, padded at the right and bottom, with each one's own size and its target."""

    def __init__(
        self, samples: Samples, annotations: Annotations, loader: ImageLoader, augmentation: Augmentation
    ) -> None:
        super().__init__(samples, annotations, loader)
        self.augmentation = augmentation

    def __getitem__(self, index: int) -> Example:
        image, objects = load_example(self.annotations, self.samples, index, self.loader)
        return image, objects.select(~(objects.crowd | objects.difficult))

    def collate(self, items: list[Example]) -> tuple[Tensor, list[tuple[int, int]], list[Target]]:
        images, targets = zip(*self.augmentation(items), strict=True)
        sizes = [(image.shape[1], image.shape[2]) for image in images]
        batch = torch.zeros(len(images), self.loader.channels, *np.max(sizes, axis=0).tolist())
        for slot, image, (height, width) in zip(batch, images, sizes, strict=True):
            slot[:, :height, :width] = normalize(image, self.loader.preprocessing)
        return batch, sizes, list(targets)

    def steps(self, count: int) -> Sequence[Tensor]:
        """Each step takes images of about one shape, so that little of it is padding."""
        heights, widths = torch.tensor(self.annotations.sizes[self.samples.rows]).T
        shapes = (widths / heights).log() + _SHAPE_NOISE * torch.rand(len(self))
        steps = shapes.argsort(stable=True).tensor_split(count)
        return [steps[index] for index in torch.randperm(count).tolist()]
