"""How an image becomes a model's input. It travels with the weights; `swinkit.data` carries it out."""

from dataclasses import dataclass
from typing import Literal

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: tuple[int, int] = (224, 224)  # the model's input: height, width
    resize: int | None = 256  # the short side before a centre crop; None squashes the whole image to `size`
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    mean: tuple[float, ...] = IMAGENET_MEAN  # per channel, of values from 0 to 1
    std: tuple[float, ...] = IMAGENET_STD
    ranges: tuple[tuple[float, float], ...] | None = None  # per channel, the stored values that become 0 and 1
