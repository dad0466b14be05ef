"""Random changes to training images that move their objects with them.

Every draw comes from torch's global generator, which the training loop seeds for each batch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.data.objects.annotations import Objects
from swinkit.data.rand_augment import rand_augment
from swinkit.data.readers.base import Size
from swinkit.data.sampling import randint, uniform
from swinkit.data.tensors import fit_within, resize_to_float
from swinkit.models import Preprocessing
from swinkit.models.heads.detection.boxes import Target, have_area

Example = tuple[Tensor, Objects]  # a whole image, (C, H, W), as it is stored

MIN_VISIBLE = 0.25  # of its box, for an object that a crop cuts to stay a target
_AIMED_CROPS = 0.75  # the share of crops that are placed on an object. The rest fall anywhere, to show background


@dataclass(frozen=True)
class View:
    """A part of an image, resized, then transposed, then flipped."""

    rows: slice
    columns: slice
    size: Size  # before it is transposed
    transposed: bool = False
    flips: tuple[int, ...] = ()  # axes: -1 is left to right, and -2 top to bottom

    def image(self, image: Tensor, interpolation: str) -> Tensor:
        return self._transpose_and_flip(resize_to_float(image[:, self.rows, self.columns], self.size, interpolation))

    def mask(self, mask: Tensor) -> Tensor:
        """(H, W) of 0 and 1. A pixel is set where the object covers half of it."""
        part = mask[None, None, self.rows, self.columns] * 255
        return self._transpose_and_flip(F.interpolate(part, self.size, mode="bilinear", antialias=True)[0, 0] // 128)

    def boxes(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The boxes in the view, and the share of each that is left."""
        start = boxes.new_tensor([self.columns.start, self.rows.start])
        extent = boxes.new_tensor([self.columns.stop, self.rows.stop]) - start
        whole = (boxes.view(-1, 2, 2) - start) / extent  # (N, corner, xy), with the view from 0 to 1
        cut = whole.clamp(0, 1)
        visible = (cut.diff(dim=1) / whole.diff(dim=1)).prod(2)[:, 0]
        sides = boxes.new_tensor(self.size[::-1])
        if self.transposed:
            cut, sides = cut.flip(2), sides.flip(0)
        for axis in self.flips:
            cut[..., -1 - axis] = 1 - cut[..., -1 - axis].flip(1)
        return (cut * sides).flatten(1), visible

    def _transpose_and_flip(self, pixels: Tensor) -> Tensor:
        return (pixels.mT if self.transposed else pixels).flip(self.flips)


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """`kind` is photo, aerial, medical or none. See docs/detection.md for what each does."""

    kind: str
    preprocessing: Preprocessing
    scales: tuple[float, float]
    crop_scale: float | None  # None keeps the whole image
    magnitude: float  # of the changes of tone, from 0 to 10
    masks: bool

    def __call__(self, examples: Sequence[Example]) -> list[tuple[Tensor, Target]]:
        """Images from 0 to 1, with their targets. They share a scale and an orientation, to limit padding."""
        scale = math.exp(uniform(*map(math.log, self.scales)))
        share = 1.0 if self.crop_scale is None else uniform(self.crop_scale, min(2 * self.crop_scale, 1))
        transposed = self.kind == "aerial" and uniform() < 0.5
        return [
            self._apply(self._view(objects, scale, share, transposed), image, objects) for image, objects in examples
        ]

    def _view(self, objects: Objects, scale: float, share: float, transposed: bool) -> View:
        aim = None
        if len(objects) and uniform() < _AIMED_CROPS:  # in a large image, most places hold nothing
            aim = objects.boxes[randint(len(objects))].reshape(2, 2).mean(0)[::-1].tolist()
        parts, size = [], []
        for axis, (side, goal) in enumerate(
            zip(objects.size, fit_within(objects.size, self.preprocessing.size), strict=True)
        ):
            length = max(round(side * math.sqrt(share)), 1)
            first, last = 0.0, float(side - length)
            if aim:
                first, last = (min(max(aim[axis] - part * length, 0), last) for part in (0.9, 0.1))
            start = round(uniform(first, last))
            parts.append(slice(start, start + length))
            size.append(max(round(length * goal / side * scale), 1))
        axes = {"photo": (-1,), "aerial": (-1, -2)}.get(self.kind, ())
        return View(parts[0], parts[1], (size[0], size[1]), transposed, tuple(axis for axis in axes if uniform() < 0.5))

    def _apply(self, view: View, image: Tensor, objects: Objects) -> tuple[Tensor, Target]:
        image = view.image(image, self.preprocessing.interpolation)
        if self.magnitude:
            image = rand_augment(image[None], self.magnitude, "tone")[0]
        boxes, visible = view.boxes(torch.tensor(objects.boxes))
        boxes = boxes.float()
        kept = (visible >= MIN_VISIBLE) & have_area(boxes)
        objects = objects.select(kept.numpy())
        target = {"boxes": boxes[kept], "labels": torch.tensor(objects.labels, dtype=torch.int64)}
        if self.masks:
            target["masks"] = torch.empty(len(objects), *image.shape[1:], dtype=torch.uint8)
            for index, mask in enumerate(target["masks"]):  # singly, since each is as large as the stored image
                mask.copy_(view.mask(torch.from_numpy(objects.select([index]).masks()[0])))
        return image, target
