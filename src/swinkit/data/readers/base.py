"""The interface that every image reader implements."""

import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, BinaryIO, ClassVar, Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
from PIL import Image

MAX_PIXELS = 300_000_000  # of an image or a window that is decoded whole
_DRONE_MAKERS = ("dji", "autel", "parrot", "skydio", "sensefly", "micasense", "yuneec")
MAX_BYTES = 4 * 2**30  # once decoded; the pixel limit is not enough, since there may be any number of bands
HEADER_BYTES = 256  # how much of a file `recognises` is given
HUGE = 1e30  # GIS tools mark no-data with floats beyond this, often without declaring it

Size: TypeAlias = tuple[int, int]  # height, width
# 8-bit grey and colour can stay in Pillow, which resizes them without a copy. All else is an array, (H, W, bands).
Pixels: TypeAlias = Image.Image | np.ndarray
P = TypeVar("P", Image.Image, np.ndarray)

_WARNING_FILTERS = threading.RLock()


class ImageError(Exception):
    """Why an image cannot be read. `open_image` adds the image's name."""


class Window(NamedTuple):
    """A rectangle of the upright image, in pixels."""

    top: int
    left: int
    height: int
    width: int


@dataclass(frozen=True)
class Display:
    """How a grey medical image asks to be shown."""

    hounsfield: bool  # its values mean the same in every file
    window: tuple[float, float] | None  # the values that are black and white
    inverted_from: float | None  # if low values were white: what each value, and the window, was subtracted from


@dataclass(frozen=True)
class Metadata:
    alpha: Literal["straight", "premultiplied"] | None = None  # set if the last band is marked as transparency
    lossy: bool = False  # compressed as a JPEG file
    georeferenced: bool = False  # the file itself has map coordinates or a no-data value
    nodata: float | None = None  # the stored value that is declared to mean no data
    from_camera: bool = False  # its tags name a camera, and not a drone's
    bits: int | None = None  # of a value, if the file says that it uses fewer than its type has
    display: Display | None = None


class ImageReader(ABC):
    """An open image. Opening decodes no pixels. Sizes, windows and pixels are those of the upright image."""

    size: Size
    bands: int  # of what `read` returns, transparency included
    metadata: Metadata
    path: str | None = None  # if it is read from a file on disk

    @property
    def orientation(self) -> int:
        """The EXIF orientation that reading applies."""
        return 1

    @property
    def windowed(self) -> bool:
        """Whether a window is read without decoding the rest. Such a reader also has `read_reduced`."""
        return False

    @abstractmethod
    def read(self, window: Window | None = None, short_side: int | None = None) -> Pixels:
        """The image as a viewer shows it, at its full bit depth. A PIL result has mode L, LA, RGB or RGBA.

        With `short_side` and no window, a reader may decode at a reduced size, but never below that.
        """

    def read_reduced(self, window: Window | None, size: Size) -> np.ndarray:
        """As `read`, averaged down to `size` without holding the window at full size."""
        raise NotImplementedError

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        """The numbers as stored, (H, W, bands), and the 8-bit RGB palette that they index, if any.

        This is what a mask needs: no palette, inversion or no-data value is applied.
        """
        return np.atleast_3d(np.asarray(self.read(window))), None

    def find_nodata(self, pixels: Pixels, window: Window | None) -> np.ndarray | None:
        """Where the file declares that `pixels`, which were read from `window`, hold no data: (H, W, 1 or bands)."""
        nodata = self.metadata.nodata
        if nodata is None or not abs(nodata) < HUGE:  # NaN and huge values are no-data in any case
            return None
        return np.atleast_3d(np.asarray(pixels)) == (int(nodata) if nodata.is_integer() else nodata)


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


def path_of(file: BinaryIO) -> str | None:
    """None for bytes in memory."""
    return getattr(file, "name", None)


def import_extra(module: str, extra: str, reason: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ImageError(f"{reason}; to read it, pip install 'swinkit[{extra}]'") from None


@contextmanager
def without_warnings() -> Iterator[None]:
    """For a library that warns of harmless things. Python's filters are global, so threads take turns."""
    with _WARNING_FILTERS, warnings.catch_warnings(action="ignore"):
        yield


def white_level(dtype: np.dtype) -> float:
    return 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)


def size_of(pixels: Pixels) -> Size:
    return (pixels.height, pixels.width) if isinstance(pixels, Image.Image) else (pixels.shape[0], pixels.shape[1])


def is_ground_camera(name: str) -> bool:
    """Whether the tags name a camera that is not a drone's. A drone's photo may be a scene."""
    return bool(name) and not any(maker in name.lower() for maker in _DRONE_MAKERS)


def is_large(size: Size, bytes_per_pixel: int = 1) -> bool:
    """Whether it is too much to decode at once."""
    pixels = size[0] * size[1]
    return pixels > MAX_PIXELS or pixels * bytes_per_pixel > MAX_BYTES


def check_size(size: Size, bytes_per_pixel: int = 1) -> None:
    """Raise if an image of this size is empty, or too large to decode at once."""
    height, width = size
    if not 0 < height * width <= MAX_PIXELS:
        raise ImageError(f"it is {width:,} x {height:,} pixels, and from 1 to {MAX_PIXELS:,} can be decoded at once")
    if (total := height * width * bytes_per_pixel) > MAX_BYTES:
        raise ImageError(f"its bands take {total / 2**30:.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB")


def check_single(count: int, parts: str) -> None:
    """Raise for a stack of pages or frames, whose first would not stand for the rest."""
    if count > 1:
        raise ImageError(f"it holds {count:,} {parts}, not one image; save each as a file, or pass them from Python")


def check_window(window: Window, size: Size) -> None:
    (top, left, rows, columns), (height, width) = window, size
    if not (0 <= top < top + rows <= height and 0 <= left < left + columns <= width):
        raise ImageError(f"the window does not lie inside its {width:,} x {height:,} pixels")


def crop(pixels: P, window: Window | None) -> P:
    """For readers that must decode the whole image to give a window of it."""
    if window is None:
        return pixels
    check_window(window, size_of(pixels))
    top, left, bottom, right = window.top, window.left, window.top + window.height, window.left + window.width
    if isinstance(pixels, Image.Image):
        return pixels.crop((left, top, right, bottom))
    return pixels[top:bottom, left:right]
