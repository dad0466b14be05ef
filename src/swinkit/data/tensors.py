"""Resizing and normalising images that are already tensors, (C, H, W): uint8, or floats from 0 to 1."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.data import opencv
from swinkit.data.readers.base import Size
from swinkit.models import Preprocessing

_MODES = {"nearest": "nearest-exact", "lanczos": "bicubic"}  # torch has no Lanczos filter for floats


def resize_image(image: Tensor, size: tuple[int, ...], interpolation: str) -> Tensor:
    """Resize, and keep the dtype."""
    if image.shape[1:] == size:
        return image
    if interpolation == "opencv":
        return opencv.resize(image, opencv.Axis(image.shape[1], size[0]), opencv.Axis(image.shape[2], size[1]))
    mode = _MODES.get(interpolation, interpolation)
    return F.interpolate(image[None], size, mode=mode, antialias=interpolation != "nearest")[0]


def to_float(image: Tensor) -> Tensor:
    return image / 255 if image.dtype == torch.uint8 else image


def resize_to_float(image: Tensor, size: tuple[int, ...], interpolation: str) -> Tensor:
    """Resize, and return floats from 0 to 1."""
    image = resize_image(image, size, interpolation)
    return image / 255 if image.dtype == torch.uint8 else image.clamp(0, 1)


def normalize(image: Tensor, preprocessing: Preprocessing) -> Tensor:
    """A model's input, from one image or from a batch."""
    image = to_float(image)
    mean, std = _mean_and_std(preprocessing, image)
    return (image - mean) / std


def denormalize(x: Tensor, preprocessing: Preprocessing) -> Tensor:
    mean, std = _mean_and_std(preprocessing, x)
    return x * std + mean


def _mean_and_std(preprocessing: Preprocessing, like: Tensor) -> Tensor:
    values = torch.tensor([preprocessing.mean, preprocessing.std], dtype=like.dtype)
    return values.to(like.device, non_blocking=True)[..., None, None]  # `new_tensor` would wait for a GPU


def fit_within(
    size: Size, limits: Size, any_orientation: bool = True, round_side: Callable[[float], int] = round
) -> Size:
    """The largest size of the same shape within the limits. With `any_orientation`, the limits may swap."""
    sides = sorted(limits, reverse=size[0] > size[1]) if any_orientation else limits
    scale = min(sides[0] / size[0], sides[1] / size[1])
    return max(round_side(size[0] * scale), 1), max(round_side(size[1] * scale), 1)
