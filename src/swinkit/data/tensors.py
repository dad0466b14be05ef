"""Resizing and normalising images that are already tensors, (C, H, W): uint8, or floats from 0 to 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from swinkit.models import Preprocessing

_MODES = {"nearest": "nearest-exact", "lanczos": "bicubic"}  # torch has no Lanczos filter for floats


def interpolated(image: Tensor, size: tuple[int, ...], interpolation: str) -> Tensor:
    """In the image's own type."""
    if image.shape[1:] == size:
        return image
    mode = _MODES.get(interpolation, interpolation)
    return F.interpolate(image[None], size, mode=mode, antialias=interpolation != "nearest")[0]


def resized(image: Tensor, size: tuple[int, ...], interpolation: str) -> Tensor:
    """As floats from 0 to 1."""
    image = interpolated(image, size, interpolation)
    return image / 255 if image.dtype == torch.uint8 else image.clamp(0, 1)


def normalised(image: Tensor, steps: Preprocessing) -> Tensor:
    """A model's input, from one image or from a batch."""
    image = image / 255 if image.dtype == torch.uint8 else image
    mean, std = image.new_tensor([steps.mean, steps.std])[..., None, None]
    return (image - mean) / std


def unnormalised(x: Tensor, steps: Preprocessing) -> Tensor:
    mean, std = x.new_tensor([steps.mean, steps.std])[..., None, None]
    return x * std + mean
