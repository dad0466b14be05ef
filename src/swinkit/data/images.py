"""Any image source, decoded to upright, opaque pixels at their stored bit depth."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image

from swinkit._errors import SwinkitError
from swinkit.data.files import list_folder
from swinkit.data.readers import open_file
from swinkit.data.readers.array import ArrayReader
from swinkit.data.readers.base import ImageError, ImageReader, Metadata, Pixels, Size, Window, check_size, white_level
from swinkit.data.readers.pillow import PillowReader


@dataclass(frozen=True)
class SceneWindow:
    """One window of a large image file."""

    path: str
    window: Window


@dataclass(frozen=True)
class DatasetItem:
    """The image of one `(image, target)` pair in a map-style dataset. It is fetched only when it is read."""

    dataset: Any
    index: int


WholeImage: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor
Source: TypeAlias = WholeImage | SceneWindow | DatasetItem
Warn: TypeAlias = Callable[[str], None]


class UnreadableImage(SwinkitError):
    """One image cannot be used. Code that reads many images reports it and continues."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def name_of(source: Source) -> str:
    match source:
        case str() | os.PathLike():
            return os.fspath(source)
        case SceneWindow(path, (top, left, height, width)):
            return f"{path}[{top}:{top + height}, {left}:{left + width}]"
        case DatasetItem(dataset, index):
            return f"{type(dataset).__name__}[{index}]"
    return "an image in memory"


def bands_of(pixels: Pixels) -> int:
    return len(pixels.getbands()) if isinstance(pixels, Image.Image) else pixels.shape[2]


@contextmanager
def open_image(image: WholeImage, channels: int | None = None, name: str | None = None) -> Iterator[ImageReader]:
    """The image's reader. Any error inside the block is raised as UnreadableImage."""
    name = name or name_of(image)
    try:
        if isinstance(image, Image.Image):
            yield PillowReader(image)
        elif not isinstance(image, str | os.PathLike):
            yield ArrayReader(image, channels)
        elif Path(image).is_dir():
            list_folder(os.fspath(image))  # raises if the folder is unreadable rather than empty
            raise ImageError("the folder holds no images")
        else:
            with open_file(image) as reader:
                yield reader
    except ImageError as error:
        raise UnreadableImage(name, str(error)) from None
    except MemoryError:
        raise UnreadableImage(name, "there is not enough memory to decode it") from None
    except Exception as error:  # each decoder has exceptions of its own for a damaged file
        reason = getattr(error, "strerror", None) or f"the file is damaged or cut off ({error})"
        raise UnreadableImage(name, reason) from error


def read_size(path: str) -> Size:
    """The upright height and width, from the header. Raises UnreadableImage, also if it is too large to decode."""
    with open_image(path) as reader:
        check_size(reader.size)
        return reader.size


def read_orientation(path: str) -> int:
    """The EXIF orientation, or 1 if the file is damaged, which reading its pixels will report."""
    try:
        with open_image(path) as reader:
            return reader.orientation
    except UnreadableImage:
        return 1


def read_image(
    source: Source, *, channels: int | None = None, short_side: int | None = None, warn: Warn = lambda text: None
) -> Pixels:
    """Decode an image, or raise UnreadableImage.

    `channels` is what the model takes: a band marked as transparency is kept as data when that makes the count right.
    With `short_side`, a large JPEG may be decoded at a fraction of its size, though never below that.
    """
    image, window = (source.path, source.window) if isinstance(source, SceneWindow) else (source, None)
    if isinstance(image, DatasetItem):  # outside `open_image`, so that a bug in the dataset keeps its traceback
        image = image.dataset[image.index][0]
    if isinstance(image, Image.Image):
        short_side = None  # reduced decoding would change the caller's image
    with open_image(image, channels, name_of(source)) as reader:
        if reader.metadata.multi_frame:
            warn("it has several pages or frames, and only the first is read")
        pixels = reader.read(window, short_side)
        if isinstance(pixels, Image.Image):
            return _opaque_image(pixels, channels)
        return _opaque_array(pixels, reader.metadata, channels, warn)


def _opaque_image(image: Image.Image, channels: int | None) -> Pixels:
    if not image.mode.endswith("A"):
        return image
    if channels == len(image.mode):
        return np.asarray(image)
    background = Image.new(image.mode[:-1], image.size, "white")
    background.paste(image, mask=image)
    return background


def _opaque_array(bands: np.ndarray, metadata: Metadata, channels: int | None, warn: Warn) -> Pixels:
    if bands.dtype == bool:
        bands = bands * np.uint8(255)
    if bands.dtype.kind not in "uif":
        raise ImageError(f"its values are {bands.dtype}, not real numbers")
    if metadata.alpha and channels != bands.shape[2]:
        # Many writers mark any fourth band, near infrared included, as transparency.
        is_alpha = _looks_like_alpha(bands[..., -1])
        if channels and not is_alpha:
            warn("its last band is taken for transparency, but may be data; a model with one more channel would use it")
        if channels or is_alpha:
            bands = _composite_on_white(bands, metadata.alpha == "premultiplied")
    if bands.dtype == np.uint8 and bands.shape[2] in (1, 3):
        return Image.fromarray(bands if bands.shape[2] == 3 else bands[..., 0])
    return bands


def _looks_like_alpha(band: np.ndarray) -> bool:
    """Real transparency is constant, or mostly fully clear or fully opaque."""
    step = math.isqrt(band.size) // 256 + 1
    sample = band[::step, ::step]
    return bool(np.isin(sample, (0, white_level(band.dtype))).mean() > 0.5 or sample.min() == sample.max())


def _composite_on_white(bands: np.ndarray, premultiplied: bool) -> np.ndarray:
    white = white_level(bands.dtype)
    if bands[..., -1].min() == white:
        return bands[..., :-1]
    opacity = (bands[..., -1:] / np.float32(white)).clip(0, 1)
    mixed = bands[..., :-1] * (1 if premultiplied else opacity) + white * (1 - opacity)
    return mixed if bands.dtype.kind == "f" else mixed.round().clip(max=white).astype(bands.dtype)
