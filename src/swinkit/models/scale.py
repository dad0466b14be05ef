"""What a segmenter's or a detector's training images were like. Prediction picks each image's scale from it."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from swinkit._validation import Positive, Validated

Factor = Annotated[float, Field(ge=1e-9, le=1e9)]

# blocks: cut from large scenes. maps: georeferenced, TIFF or aerial, so that a pixel has a fixed size on the ground.
# photos: with camera tags, or of many sizes. chips and frames: all of one size, square or oblong, and with no tags.
ImageKind = Literal["blocks", "maps", "photos", "chips", "frames"]


@dataclass(frozen=True, kw_only=True)
class TrainingScale(Validated):
    error_prefix = "The training scale's "

    kind: ImageKind
    typical_size: tuple[Positive, Positive]  # as stored, the short side first
    largest_size: tuple[Positive, Positive]  # the longest short side, and the longest long side
    factor: Factor  # that an image of the typical size was scaled by
    ground_resolution: tuple[Factor, Factor] | None = None  # the least and most metres in a pixel, after scaling
