"""Augmentation of training images: (C, H, W), uint8 or float from 0 to 1, with any number of bands.

Every draw comes from torch's global generator, which the training loop seeds for each image and each batch.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode, RandomErasing
from torchvision.transforms.v2 import functional as TF

from swinkit.data.sampling import randint, uniform
from swinkit.data.tensors import resize_to_float

Operation = Callable[[Tensor, float], Tensor]  # an image, and a strength from -1 to 1


@dataclass(frozen=True, kw_only=True)
class Augmentation:
    """`kind` is photo, aerial, medical or none. See docs/training.md for what each does."""

    kind: str
    size: tuple[int, int]
    interpolation: str
    crop_scale: float | None  # None keeps the whole image
    crop_padding: int = 0  # pad with this many black pixels on each side, then crop back to the size at random
    magnitude: float  # of RandAugment, from 0 to 10

    def __call__(self, image: Tensor) -> Tensor:
        image = TF.to_dtype(image, torch.float32, scale=True)
        if self.kind == "aerial":  # before the resize, so that a size need not be square
            image = image.rot90(randint(4), (1, 2))
        if self.crop_scale is not None:
            image = _random_crop(image, self.crop_scale, self.size[1] / self.size[0])
        image = resize_to_float(image, self.size, self.interpolation)
        if self.crop_padding:
            down, right = (torch.randint(2 * self.crop_padding + 1, (2,)) - self.crop_padding).tolist()
            image = torch.nn.functional.pad(image, (right, -right, down, -down))
        if self.kind in ("photo", "aerial") and randint(2):  # with the rotations, this gives vertical flips too
            image = image.flip(2)
        if self.kind == "medical" and randint(2):
            image = _tilt(image, uniform(-10, 10))
        return rand_augment(image, self.magnitude, self.kind) if self.magnitude else image


def rand_augment(image: Tensor, magnitude: float, kind: str) -> Tensor:
    """Two random operations, each applied half of the time, at a magnitude that varies a little."""
    operations = {"photo": _PHOTO, "aerial": _AERIAL}.get(kind, _TONE)
    for _ in range(2):
        if randint(2):
            strength = min(max(magnitude + 0.5 * torch.randn(()).item(), 0), 10) / 10
            image = operations[randint(len(operations))](image, strength if randint(2) else -strength)
    return image


def erase(image: Tensor, chance: float) -> Tensor:
    """Noise over a random rectangle of a normalised image."""
    return RandomErasing(chance, value="random")(image) if chance else image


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
    return _warp(
        image,
        angle=degrees,
        scale=1 / (math.cos(angle) + math.sin(angle) * max(height / width, width / height)),
        fill=0,
    )


def _warp(
    image: Tensor,
    angle: float = 0,
    shift: tuple[float, float] = (0, 0),
    scale: float = 1,
    shear: tuple[float, float] = (0, 0),
    fill: float = 0.5,
) -> Tensor:
    pixels = [shift[0] * image.shape[2], shift[1] * image.shape[1]]
    degrees = [math.degrees(math.atan(slope)) for slope in shear]
    warped = TF.affine(image, angle, pixels, scale, degrees, InterpolationMode.BILINEAR, [fill])
    return warped.clamp(0, 1)  # rounding can leave black just below 0, whose power is NaN


def _blend(base: Tensor | float, image: Tensor, strength: float) -> Tensor:
    return (base + (image - base) * (1 + 0.9 * strength)).clamp(0, 1)


def _bandwise(operation: Callable[..., Tensor], image: Tensor, *args: float) -> Tensor:
    """torchvision takes one channel or three, so the bands go in as a batch of grey images."""
    return operation(image[:, None], *args)[:, 0]


# Safe where pixel values are measurements: mild, the same for all bands, and with no cropping.
_TONE: tuple[Operation, ...] = (
    lambda image, strength: _blend(0.0, image, strength / 3),
    lambda image, strength: _blend(image.mean(), image, strength / 3),
    lambda image, strength: image ** (1.5**strength),
    lambda image, strength: _bandwise(TF.adjust_sharpness, image, 1 + 0.9 * strength),
)
_GEOMETRY: tuple[Operation, ...] = (
    lambda image, strength: _warp(image, angle=30 * strength),
    lambda image, strength: _warp(image, shear=(0.3 * strength, 0)),
    lambda image, strength: _warp(image, shear=(0, 0.3 * strength)),
    lambda image, strength: _warp(image, shift=(0.45 * strength, 0)),
    lambda image, strength: _warp(image, shift=(0, 0.45 * strength)),
)
_AERIAL = _TONE + _GEOMETRY
_PHOTO: tuple[Operation, ...] = (
    *_GEOMETRY,
    lambda image, strength: _blend(0.0, image, strength),  # brightness
    lambda image, strength: _blend(image.mean(), image, strength),  # contrast
    lambda image, strength: _blend(image.mean(0), image, strength),  # colour
    lambda image, strength: _bandwise(TF.adjust_sharpness, image, 1 + 0.9 * strength),
    lambda image, strength: _bandwise(TF.autocontrast, image),
    lambda image, strength: _bandwise(TF.equalize, image),
    lambda image, strength: _bandwise(TF.posterize, image, round(8 - 6 * abs(strength))),
    lambda image, strength: TF.solarize(image, 1 - abs(strength)),
)
