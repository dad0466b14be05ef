"""Random training crops of an image and its mask, moved together. Every draw comes from torch's global generator."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from swinkit.data.masks.coding import IGNORED
from swinkit.data.rand_augment import rand_augment
from swinkit.data.sampling import uniform
from swinkit.data.tensors import resize_to_float

CLASS_CENTRED_SHARE = 0.5  # the share of crops that are placed around a pixel of a chosen class
_SEARCH_GRID = 512  # a mask is subsampled to at most this many rows and columns to find a class's pixels


@dataclass(frozen=True, kw_only=True)
class RandomMaskCrop:
    """`kind` is photo, aerial, medical or none. See docs/segmentation.md for what each does."""

    kind: str
    size: tuple[int, int]
    scales: tuple[float, float]
    magnitude: float  # of the photometric changes, from 0 to 10
    class_weights: Tensor  # the weight with which each class is chosen to place a crop on
    fill: tuple[float, ...]  # each band's value where a crop reaches beyond the image

    def __call__(self, image: Tensor, mask: Tensor, zoom: float = 1.0) -> tuple[Tensor, Tensor]:
        """`image` is (C, H, W), uint8 or 0 to 1; `mask` is (H, W). `zoom` scales both to the model's resolution."""
        low, high = self.scales
        zoom *= low * (high / low) ** uniform()
        quarter_turns = int(4 * uniform()) if self.kind == "aerial" else 0
        size = self.size[::-1] if quarter_turns % 2 else self.size
        sides = [min(max(round(side / zoom), 1), limit) for side, limit in zip(size, mask.shape, strict=True)]
        rows, columns = self._choose_crop(mask, sides)
        shape = [
            side if cropped < limit else min(max(round(cropped * zoom), 1), side)
            for side, cropped, limit in zip(size, sides, mask.shape, strict=True)
        ]
        image = TF.to_dtype(image[:, rows, columns], torch.float32, scale=True)
        image = resize_to_float(image, tuple(shape), "bilinear")
        if self.magnitude:
            image = rand_augment(image[None], self.magnitude, "tone")[0]
        image, mask = image.rot90(quarter_turns, (1, 2)), resize_mask(mask[rows, columns], shape).rot90(quarter_turns)
        if self.kind in ("photo", "aerial") and uniform() < 0.5:  # with the rotations, this gives vertical flips too
            image, mask = image.flip(2), mask.flip(1)
        if self.kind == "medical" and uniform() < 0.5:
            degrees = 20 * uniform() - 10
            image = TF.rotate(image, degrees, InterpolationMode.BILINEAR, fill=list(self.fill))
            mask = TF.rotate(mask[None], degrees, InterpolationMode.NEAREST, fill=[IGNORED])[0]
        return self._padded(image, mask)

    def _choose_crop(self, mask: Tensor, sides: list[int]) -> list[slice]:
        """Anywhere, or with a pixel of one class in its middle half. A crop that overhangs is pushed back in."""
        point = self._choose_pixel(mask) if uniform() < CLASS_CENTRED_SHARE else None
        spans = []
        for axis, (side, limit) in enumerate(zip(sides, mask.shape, strict=True)):
            start = (limit - side + 1) * uniform() if point is None else point[axis] - side * (0.25 + uniform() / 2)
            first = min(max(int(start), 0), limit - side)
            spans.append(slice(first, first + side))
        return spans

    def _choose_pixel(self, mask: Tensor) -> list[int] | None:
        step = math.ceil(max(mask.shape) / _SEARCH_GRID)
        top, left = (int(step * uniform()) for _ in range(2))
        grid = mask[top::step, left::step]
        chances = self.class_weights * (grid[grid != IGNORED].bincount(minlength=len(self.class_weights)) > 0)
        if not chances.any():
            return None
        pixels = (grid == chances.multinomial(1)).nonzero()
        row, column = pixels[torch.randint(len(pixels), ())].tolist()
        return [top + row * step, left + column * step]

    def _padded(self, image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        height, width = mask.shape
        canvas = torch.tensor(self.fill)[:, None, None].repeat(1, *self.size)
        canvas[:, :height, :width] = image
        return canvas, F.pad(mask, (0, self.size[1] - width, 0, self.size[0] - height), value=IGNORED)


def resize_mask(mask: Tensor, size: list[int] | tuple[int, ...]) -> Tensor:
    """Each new pixel takes the class under its centre, which is where resizing an image samples it."""
    for axis, (old, new) in enumerate(zip(mask.shape, size, strict=True)):
        if old != new:
            mask = mask.index_select(axis, (2 * torch.arange(new) + 1) * old // (2 * new))
    return mask
