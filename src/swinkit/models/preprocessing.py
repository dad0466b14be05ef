"""How an image becomes a model's input. It is saved with the weights; `swinkit.data` carries it out."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal

from pydantic import Field

from swinkit._validation import from_fields, require
from swinkit.models.scale import TrainingScale

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_SIDE = 16_384  # of a model's input

PerChannel = Annotated[tuple[float, ...], Field(min_length=1)]


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: tuple[int, int] = (224, 224)  # the model's input: height, width
    resize: int | None = 256  # the short side before a centre crop; None squashes the whole image to `size`
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bicubic"
    mean: PerChannel = IMAGENET_MEAN  # of values from 0 to 1
    std: PerChannel = IMAGENET_STD
    ranges: tuple[tuple[float, float], ...] | None = None  # per channel, the stored values that become 0 and 1
    scale: TrainingScale | None = None  # of a segmenter or a detector that swinkit trained

    def for_new_channels(self, channels: int) -> "Preprocessing":
        """For untrained weights. Unless the images are RGB, the mean and std become 0.5."""
        return self if channels == 3 else replace(self, mean=(0.5,) * channels, std=(0.5,) * channels)

    def check(self, channels: int) -> None:
        """Raise unless this suits a model with so many input channels."""
        from_fields(Preprocessing, vars(self))
        for side in (*self.size, 1 if self.resize is None else self.resize):
            require(1 <= side <= MAX_SIDE, f"An input's sides are from 1 to {MAX_SIDE} pixels, not {side}")
        for name, values in (("mean", self.mean), ("std", self.std), ("ranges", self.ranges)):
            count = channels if values is None else len(values)
            require(count == channels, f"The preprocessing's {name} has {count} values for {channels} channels")
        require(min(self.std) > 0, f"std must be above 0, not {self.std}")
        rising = all(low < high for low, high in self.ranges or ())
        require(rising, f"Each of the ranges must rise, unlike {self.ranges}")
