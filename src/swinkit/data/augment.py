"""Augmentation of training images: (C, H, W), uint8 or float from 0 to 1, with any number of bands.

Every draw comes from torch's global generator, which the training loop seeds for each image and each batch.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from swinkit.data.sampling import randint, uniform
from swinkit.data.tensors import resize_image


@dataclass(frozen=True, kw_only=True)
class Framing:
    """Crops, resizes, turns and flips one image, and keeps its type, since bytes are the quickest to resize and send.

    `kind` is photo, aerial, medical or none. See docs/training.md for what each does.
    """

    kind: str
    size: tuple[int, int]
    interpolation: str
    crop_scale: float | None  # None keeps the whole image
    crop_padding: int = 0  # pad with this many black pixels on each side, then crop back to the size at random

    def __call__(self, image: Tensor) -> Tensor:
        if self.kind == "aerial":  # before the resize, so that a size need not be square
            image = image.rot90(randint(4), (1, 2))
        if self.crop_scale is not None:
            image = _random_crop(image, self.crop_scale, self.size[1] / self.size[0])
        image = resize_image(image, self.size, self.interpolation)
        if self.crop_padding:
            down, right = (torch.randint(2 * self.crop_padding + 1, (2,)) - self.crop_padding).tolist()
            image = torch.nn.functional.pad(image, (right, -right, down, -down))
        if self.kind in ("photo", "aerial") and randint(2):  # with the rotations, this gives vertical flips too
            image = image.flip(2)
        if self.kind == "medical" and randint(2):
            image = _tilt(image, uniform(-10, 10))
        return image.clamp(0, 1) if image.is_floating_point() else image


def erase(images: Tensor, chance: float) -> Tensor:
    """Noise over a rectangle of some of a batch's normalised images: 2% to 33% of the area, up to 3.3 times as long."""
    if not chance:
        return images
    count, sides = len(images), torch.tensor(images.shape[2:])
    area = torch.empty(count, 1).uniform_(0.02, 1 / 3) * sides.prod() * (torch.rand(count, 1) < chance)
    aspect = 3.3 ** (torch.empty(count, 1).uniform_(-1, 1) * torch.tensor([1, -1]))
    lengths = (area * aspect).sqrt().round().minimum(sides)
    starts = (torch.rand(count, 2) * (sides - lengths + 1)).floor()
    places = torch.arange(int(sides.max()))
    spans = (places >= starts[..., None]) & (places < (starts + lengths)[..., None])
    rows, columns = spans.to(images.device, non_blocking=True).unbind(1)
    inside = rows[:, None, : images.shape[2], None] & columns[:, None, None, : images.shape[3]]
    return torch.where(inside, torch.randn_like(images), images)


def mix(images: Tensor, targets: Tensor, mixup: float, cutmix: float) -> tuple[Tensor, Tensor]:
    """MixUp or CutMix of a batch with itself, rolled by one. Targets are (B, classes), so several labels mix too."""
    if not (mixup or cutmix):
        return images, targets
    cut = bool(randint(2)) if mixup and cutmix else bool(cutmix)
    alpha = float(cutmix if cut else mixup)
    share = torch.distributions.Beta(alpha, alpha).sample().item()  # of the other image
    others = images.roll(1, 0)
    if cut:
        height, width = images.shape[2:]
        rows, columns = round(height * math.sqrt(share)), round(width * math.sqrt(share))
        top, left = randint(height - rows + 1), randint(width - columns + 1)
        box = (..., slice(top, top + rows), slice(left, left + columns))
        images, share = images.clone(), rows * columns / (height * width)
        images[box] = others[box]
    else:
        images = images.lerp(others, share)
    return images, targets.lerp(targets.roll(1, 0), share)


def _random_crop(image: Tensor, min_area: float, aspect: float) -> Tensor:
    """At least `min_area` of the largest box that fits, whose width / height is `aspect` with some jitter."""
    height, width = image.shape[1:]
    aspect *= math.exp(uniform(-1, 1) * math.log(4 / 3))
    rows = min(height, width / aspect) * math.sqrt(uniform(min_area, 1))
    rows, columns = max(round(rows), 1), min(max(round(rows * aspect), 1), width)
    top, left = randint(height - rows + 1), randint(width - columns + 1)
    return image[:, top : top + rows, left : left + columns]


def _tilt(image: Tensor, degrees: float) -> Tensor:
    """A rotation, shrunk just enough that the corners stay in the frame."""
    height, width = image.shape[1:]
    angle = math.radians(abs(degrees))
    scale = 1 / (math.cos(angle) + math.sin(angle) * max(height / width, width / height))
    return TF.affine(image, degrees, [0, 0], scale, [0, 0], InterpolationMode.BILINEAR)
