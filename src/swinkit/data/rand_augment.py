"""RandAugment (Cubuk et al. 2020) for batches (B, C, H, W) of floats from 0 to 1, with any number of bands.

The images that drew the same operation take it together, so a batch needs few kernels on a GPU. Every draw comes from
torch's global generator for the CPU, and nothing waits for the device.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

Operation = Callable[[Tensor, Tensor], Tensor]  # images, and each one's strength from -1 to 1, which is on the CPU


def rand_augment(images: Tensor, magnitude: float, kind: str) -> Tensor:
    """Two random operations for each image, each applied half of the time, at a magnitude that varies a little."""
    operations, count = {"photo": _PHOTO, "aerial": _AERIAL}.get(kind, _TONE), len(images)
    for _ in range(2):
        choices, order = torch.randint(2 * len(operations), (count,)).sort(stable=True)
        strengths = (magnitude + 0.5 * torch.randn(count)).clamp(0, 10) / 10 * (2 * torch.randint(2, (count,)) - 1)
        sizes = choices.bincount(minlength=len(operations))[: len(operations)].tolist()
        if changed := sum(sizes):
            rows = order[:changed].to(images.device, non_blocking=True)
            groups = zip(operations, images[rows].split(sizes), strengths[:changed].split(sizes), strict=True)
            results = [operation(group, strength) for operation, group, strength in groups if len(group)]
            images = images.index_copy(0, rows, torch.cat(results))
    return images


def _per_image(values: Tensor, images: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1).to(images.device, non_blocking=True)


def _blend(base: Tensor | float, images: Tensor, strength: Tensor) -> Tensor:
    return (base + (images - base) * _per_image(1 + 0.9 * strength, images)).clamp(0, 1)


def _bandwise(operation: Callable[..., Tensor], images: Tensor) -> Tensor:
    """torchvision takes one channel or three, so the bands go in as grey images."""
    return operation(images[:, :, None])[:, :, 0]


def _contrast(images: Tensor, strength: Tensor) -> Tensor:
    return _blend(images.mean((1, 2, 3), keepdim=True), images, strength)


def _sharpen(images: Tensor, strength: Tensor) -> Tensor:
    """Away from a 3 x 3 mean whose centre counts five times. The border stays."""
    blurred, inner = images.clone(), (..., slice(1, -1), slice(1, -1))
    if min(images.shape[2:]) > 2:
        blurred[inner] = (9 * F.avg_pool2d(images, 3, 1) + 4 * images[inner]) / 13
    return _blend(blurred, images, strength)


def _posterize(images: Tensor, strength: Tensor) -> Tensor:
    levels = _per_image(2 ** (8 - 6 * strength.abs()).round(), images)
    return (images * levels).floor().minimum(levels - 1) / levels


def _solarize(images: Tensor, strength: Tensor) -> Tensor:
    return torch.where(images >= _per_image(1 - strength.abs(), images), 1 - images, images)


def _warp(images: Tensor, entries: dict[tuple[int, int], Tensor]) -> Tensor:
    """The identity's 2 x 3 matrix with these entries changed. Shifts are shares of a side, and gaps turn grey."""
    aspect, matrix = images.shape[3] / images.shape[2], torch.eye(2, 3).repeat(len(images), 1, 1)
    for (row, column), values in entries.items():
        matrix[:, row, column] = values
    matrix *= torch.tensor([[1, 1 / aspect, 2], [aspect, 1, 2]])  # a grid runs from -1 to 1 along each side
    grid = F.affine_grid(matrix.to(images.device, non_blocking=True), list(images.shape), align_corners=False)
    return (F.grid_sample(images - 0.5, grid, align_corners=False) + 0.5).clamp(0, 1)


def _rotate(images: Tensor, strength: Tensor) -> Tensor:
    angle = math.radians(30) * strength
    return _warp(images, {(0, 0): angle.cos(), (0, 1): angle.sin(), (1, 0): -angle.sin(), (1, 1): angle.cos()})


# Safe where pixel values are measurements: mild, the same for all bands, and with no cropping.
_TONE: tuple[Operation, ...] = (
    lambda images, strength: _blend(0.0, images, strength / 3),
    lambda images, strength: _contrast(images, strength / 3),
    lambda images, strength: images ** _per_image(1.5**strength, images),
    _sharpen,
)
_GEOMETRY: tuple[Operation, ...] = (
    _rotate,
    lambda images, strength: _warp(images, {(0, 1): 0.3 * strength}),  # shear
    lambda images, strength: _warp(images, {(1, 0): 0.3 * strength}),
    lambda images, strength: _warp(images, {(0, 2): -0.45 * strength}),  # shift
    lambda images, strength: _warp(images, {(1, 2): -0.45 * strength}),
)
_AERIAL = _TONE + _GEOMETRY
_PHOTO: tuple[Operation, ...] = (
    *_GEOMETRY,
    lambda images, strength: _blend(0.0, images, strength),  # brightness
    _contrast,
    lambda images, strength: _blend(images.mean(1, keepdim=True), images, strength),  # colour
    _sharpen,
    lambda images, strength: _bandwise(TF.autocontrast, images),
    lambda images, strength: _bandwise(TF.equalize, images),
    _posterize,
    _solarize,
)
