"""How an image becomes a model's input. It is saved with the weights; `swinkit.data` carries it out."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal

from pydantic import Field

from swinkit._validation import from_fields, require
from swinkit.models.scale import TrainingScale

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
MAX_SIDE = 16_384  # of a model's input

PerChannel = Annotated[tuple[float, ...], Field(min_length=1)]
Ranges = tuple[tuple[float, float], ...]  # per channel, the stored values that become 0 and 1
# "integer" has over 8 bits, "hounsfield" is a DICOM CT, and "windowed" another with a window.
ValueType = Literal["8-bit", "integer", "float", "hounsfield", "windowed"]


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    size: tuple[int, int] = (224, 224)  # the model's input: height, width
    resize: int | None = 256  # the short side before a centre crop; None squashes the whole image to `size`
    max_side: int | None = None  # a segmenter scales an image less than `resize` says, to keep its long side to this
    # "opencv" is bilinear as OpenCV computes it, with no antialiasing. The others are Pillow's filters.
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "opencv"] = "bicubic"
    mean: PerChannel = IMAGENET_MEAN  # of values from 0 to 1
    std: PerChannel = IMAGENET_STD
    bands: tuple[int, ...] | None = None  # the image's bands that become the channels, counted from 1; None is all
    ranges: Ranges | None = None
    value_type: ValueType | None = None  # what the model was trained on, and `ranges` are for; None is every type
    other_ranges: dict[ValueType, Ranges] | None = field(default=None, hash=False)  # for images of other types
    raw_integers: bool = False  # as format 1 was trained: no bit depth is inferred, and unsigned no-data is left in
    scale: TrainingScale | None = None  # of a segmenter or a detector that swinkit trained

    @property
    def pillow_filter(self) -> str:
        """The one nearest to `interpolation`."""
        return "bilinear" if self.interpolation == "opencv" else self.interpolation

    def round_side(self, side: float) -> int:
        """A scaled side in whole pixels. The libraries that resize with OpenCV round halves up, and not to even."""
        return max(int(side + 0.5) if self.interpolation == "opencv" else round(side), 1)

    def without_bands_and_ranges(self) -> "Preprocessing":
        """For another kind of images than the model was trained on."""
        return replace(self, bands=None, ranges=None, value_type=None, other_ranges=None, raw_integers=False)

    def for_new_channels(self, channels: int) -> "Preprocessing":
        """For untrained weights. Unless the images are RGB, the mean and std become 0.5."""
        return self if channels == 3 else replace(self, mean=(0.5,) * channels, std=(0.5,) * channels)

    def check(self, channels: int) -> None:
        """Raise unless this suits a model with so many input channels."""
        from_fields(Preprocessing, vars(self))
        for side in self.size:
            require(1 <= side <= MAX_SIDE, f"An input's sides are from 1 to {MAX_SIDE} pixels, not {side}")
        most = 2 * MAX_SIDE  # the largest input has a margin around its crop
        require(self.resize is None or 1 <= self.resize <= most, f"resize is from 1 to {most}, not {self.resize}")
        require(self.max_side is None or self.max_side >= 1, f"max_side is at least 1, not {self.max_side}")
        ranges = [each for each in (self.ranges, *(self.other_ranges or {}).values()) if each is not None]
        for name, values in (("mean", self.mean), ("std", self.std), *(("ranges", each) for each in ranges)):
            count = len(values)
            require(count == channels, f"The preprocessing's {name} has {count} values for {channels} channels")
        require(min(self.std) > 0, f"std must be above 0, not {self.std}")
        for each in ranges:
            require(all(low < high for low, high in each), f"Each of the ranges must rise, unlike {each}")
        if self.bands is not None:
            require(min(self.bands, default=0) > 0, f"Bands are counted from 1, unlike {self.bands}")
            count = len(self.bands)
            require(fits_channels(count, channels), f"The model takes {channels} bands, and {count} were picked")


def fits_channels(bands: int, channels: int) -> bool:
    """Grey and colour convert to each other."""
    return bands == channels or {bands, channels} == {1, 3}
