"""Whether a band that is marked as transparency really is, and blending it away."""

import math

import numpy as np
from PIL import Image

from swinkit.data.readers.base import white_level


def opaque_level(image: np.ndarray) -> float | None:
    """The value that means opaque in the last band of (H, W, bands), or None if that band is data or unused.

    Many writers mark any fourth band, near infrared included, as transparency. Real transparency is constant, or
    mostly fully clear or fully opaque.
    """
    highest = float(image[..., -1].max())
    if is_unused(image, highest):
        return None
    step = math.isqrt(image.shape[0] * image.shape[1]) // 256 + 1
    sample = image[::step, ::step]
    alpha = sample[sample.any(2), -1]  # a scene's empty border is 0 in every band, whatever the last one holds
    opaque = 255.0 if highest == 255 else white_level(image.dtype)  # GIS tools use 255 in deeper images too
    is_alpha = not alpha.size or np.isin(alpha, (0, opaque)).mean() > 0.5 or alpha.min() == alpha.max()
    return opaque if is_alpha else None


def is_unused(image: np.ndarray, highest_alpha: float) -> bool:
    """Some programs leave the fourth channel at 0 under a whole picture."""
    return highest_alpha == 0 and bool((image != image[0, 0]).any())


def blend_on_white(colours: np.ndarray, alpha: np.ndarray, opaque: float, premultiplied: bool) -> np.ndarray:
    if alpha.min() >= opaque:
        return colours
    white, opacity = white_level(colours.dtype), (alpha / np.float32(opaque)).clip(0, 1)
    mixed = colours * (1 if premultiplied else opacity) + white * (1 - opacity)
    return mixed if colours.dtype.kind == "f" else mixed.round().clip(max=white).astype(colours.dtype)


def flatten(image: Image.Image) -> Image.Image:
    """An LA or RGBA image on white."""
    if not image.getchannel("A").getbbox() and is_unused(np.asarray(image), 0):
        return image.convert(image.mode[:-1])
    background = Image.new(image.mode[:-1], image.size, "white")
    background.paste(image, mask=image)
    return background
