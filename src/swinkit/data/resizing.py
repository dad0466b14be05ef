"""Resizing and cropping an 8-bit image or one band of floats, with Pillow's filters."""

from typing import cast

import numpy as np
import torch
from PIL import Image

from swinkit.data.readers.pillow import extent_of
from swinkit.models.preprocessing import Preprocessing


def resize(
    plane: Image.Image,
    size: tuple[int, int],
    preprocessing: Preprocessing,
    box: tuple[float, float, float, float] | None = None,
) -> Image.Image:
    """`size` is the width and height, as in Pillow."""
    # On a large photo torch's filter is several times as fast as Pillow's and differs only in rounding.
    # It needs a copy of the pixels, so huge images stay in Pillow.
    is_large_photo = plane.mode == "RGB" and 500_000 < plane.width * plane.height < 16_000_000
    if is_large_photo and box in (None, (0, 0, *plane.size)) and preprocessing.pillow_filter in ("bilinear", "bicubic"):
        x = torch.from_numpy(np.array(plane)[None]).permute(0, 3, 1, 2)
        x = torch.nn.functional.interpolate(x, size[::-1], mode=preprocessing.pillow_filter, antialias=True)
        return Image.fromarray(x[0].permute(1, 2, 0).numpy())
    resized = plane.resize(size, Image.Resampling[preprocessing.pillow_filter.upper()], box)
    if plane.mode != "F":
        return resized
    # The filter overshoots at edges. Clip that, as 8-bit resizing does, but keep the range of the original values.
    low, high = cast(tuple[float, float], plane.getextrema())
    return Image.fromarray(np.asarray(resized).clip(min(low, 0), max(high, 1)))


def shrink(plane: Image.Image, short_side: int | None, preprocessing: Preprocessing) -> Image.Image:
    if short_side is None or min(plane.size) <= short_side:
        return plane
    scale = short_side / min(plane.size)
    return resize(plane, (round(plane.width * scale), round(plane.height * scale)), preprocessing)


def crop_geometry(plane: Image.Image, preprocessing: Preprocessing) -> tuple[int, int, int, int]:
    """The height and width that the whole picture is resized to, and the top and left of the crop in that."""
    height, width = preprocessing.size
    _, _, extent_w, extent_h = extent_of(plane)
    full_height, full_width = height, width
    if preprocessing.resize is not None:
        # The crop with its margin must fit in the resized image. For a square crop, the short side becomes `resize`.
        full_height, full_width = (
            max(side, side * preprocessing.resize // min(preprocessing.size)) for side in preprocessing.size
        )
        if full_height * extent_w >= full_width * extent_h:
            full_width = int(full_height * extent_w // extent_h)
        else:
            full_height = int(full_width * extent_h // extent_w)
    return full_height, full_width, round((full_height - height) / 2), round((full_width - width) / 2)


def resize_and_crop(plane: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    (height, width), (x, y, extent_w, extent_h) = preprocessing.size, extent_of(plane)
    full_height, full_width, top, left = crop_geometry(plane, preprocessing)
    if full_height * full_width <= 4 * height * width:
        whole = resize(plane, (full_width, full_height), preprocessing, (x, y, x + extent_w, y + extent_h))
        return whole.crop((left, top, left + width, top + height))
    # For a long thin image, resample only the part that is kept. Pillow may then round differently.
    box = (
        x + left * extent_w / full_width,
        y + top * extent_h / full_height,
        x + (left + width) * extent_w / full_width,
        y + (top + height) * extent_h / full_height,
    )
    return resize(plane, (width, height), preprocessing, box)
