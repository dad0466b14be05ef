"""The interface that every image reader implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import BinaryIO, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from PIL import Image

MAX_PIXELS = 300_000_000  # of an image that is decoded whole
HEADER_BYTES = 256  # how much of a file `recognises` is given

Size: TypeAlias = tuple[int, int]  # height, width
# 8-bit grey and colour can stay in Pillow, which resizes them without a copy. All else is an array, (H, W, bands).
Pixels: TypeAlias = Image.Image | np.ndarray
P = TypeVar("P", Image.Image, np.ndarray)


class ImageError(Exception):
    """Why an image cannot be read. `open_image` adds the image's name."""


class Window(NamedTuple):
    """A rectangle of the upright image, in pixels."""

    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class Metadata:
    alpha: Literal["straight", "premultiplied"] | None = None  # set if the last band is marked as transparency
    lossy: bool = False  # compressed as a JPEG file
    multi_frame: bool = False  # only the first page or frame is read
    georeferenced: bool = False  # it has map coordinates or a no-data value


class ImageReader(ABC):
    """An open image. Opening decodes no pixels. Sizes, windows and pixels are those of the upright image."""

    size: Size
    bands: int  # of what `read` returns, transparency included
    metadata: Metadata

    @property
    def orientation(self) -> int:
        """The EXIF orientation that reading applies."""
        return 1

    @abstractmethod
    def read(self, window: Window | None = None, short_side: int | None = None) -> Pixels:
        """The image as a viewer shows it, at its full bit depth. A PIL result has mode L, LA, RGB or RGBA.

        With `short_side` and no window, a reader may decode at a reduced size, but never below that.
        """

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """The numbers as stored, (H, W, bands), and the 8-bit RGB palette that they index, if any.

        This is what a mask needs: no palette, inversion or no-data value is applied.
        """
        return np.atleast_3d(np.asarray(self.read(window))), None


class FileReader(ImageReader):
    formats: ClassVar[Sequence[str]]  # their names, for messages
    suffixes: ClassVar[Sequence[str]]  # of the files that are listed in a folder; the header picks the reader

    @staticmethod
    @abstractmethod
    def recognises(header: bytes) -> bool: ...

    @abstractmethod
    def __init__(self, file: BinaryIO) -> None: ...

    def close(self) -> None:
        """Release what the reader opened itself. The caller closes `file`."""


def white_level(dtype: np.dtype) -> float:
    return 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)


def check_size(size: Size) -> None:
    height, width = size
    if not 0 < height * width <= MAX_PIXELS:
        raise ImageError(f"it is {width:,} x {height:,} pixels, and an image may have from 1 to {MAX_PIXELS:,}")


def crop(pixels: P, window: Window | None) -> P:
    """For readers that must decode the whole image to give a window of it."""
    if window is None:
        return pixels
    height, width = (pixels.height, pixels.width) if isinstance(pixels, Image.Image) else pixels.shape[:2]
    top, left, bottom, right = window.top, window.left, window.top + window.height, window.left + window.width
    if not (0 <= top < bottom <= height and 0 <= left < right <= width):
        raise ImageError(f"the window does not lie inside its {width:,} x {height:,} pixels")
    if isinstance(pixels, Image.Image):
        return pixels.crop((left, top, right, bottom))
    return pixels[top:bottom, left:right]
