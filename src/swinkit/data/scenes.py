"""An image of any size, read a part at a time and at any scale."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swinkit.data import opencv
from swinkit.data.images import Source
from swinkit.data.preprocess import ImageLoader
from swinkit.data.readers.base import Size, Window
from swinkit.data.tensors import resize_image
from swinkit.data.windows import WindowedImage
from swinkit.models import Preprocessing

READ_VALUES = 2**25  # the most pixels times bands that are read at once
_FILTER_RADIUS = 3  # of the widest filter, Lanczos, in pixels of the coarser of the two images


class Part(Protocol):
    @property
    def pixels(self) -> Tensor: ...  # (C, H, W), as `ImageLoader.load` gives it

    @property
    def missing(self) -> Tensor | None: ...  # (H, W), true where it has no data


class OpenImage(Protocol):
    """A `WindowedImage`, or pixels that are loaded already."""

    size: Size
    windowed: bool
    from_camera: bool
    lossy: bool
    is_block: bool  # of a larger scene

    @property
    def georeferenced(self) -> bool: ...

    @property
    def ground_resolution(self) -> float | None: ...

    def load(self, window: Window | None = None) -> Part: ...


@dataclass
class TensorImage:
    pixels: Tensor
    missing: Tensor | None = None
    from_camera: bool = False
    lossy: bool = False
    is_block: bool = False
    georeferenced: bool = False
    ground_resolution: float | None = None
    windowed: bool = field(default=False, init=False)
    size: Size = field(init=False)

    def __post_init__(self) -> None:
        self.size = self.pixels.shape[1], self.pixels.shape[2]

    @staticmethod
    def of(image: OpenImage) -> "TensorImage":
        whole, place = image.load(), (image.georeferenced, image.ground_resolution)
        return TensorImage(whole.pixels, whole.missing, image.from_camera, image.lossy, image.is_block, *place)

    def open(self) -> AbstractContextManager[OpenImage]:
        return nullcontext(self)

    def load(self, window: Window | None = None) -> "TensorImage":
        top, left, height, width = window or (0, 0, *self.size)
        at = ..., slice(top, top + height), slice(left, left + width)
        return TensorImage(self.pixels[at], None if self.missing is None else self.missing[at])


def read_ahead(source: Source, loader: ImageLoader) -> Callable[[], AbstractContextManager[OpenImage]]:
    """Gives a function that opens the image. Its pixels are read now, unless it is large and can be read by window."""
    with WindowedImage(source, loader) as image:
        if image.windowed and math.prod(image.size) * loader.channels > READ_VALUES:
            return partial(WindowedImage, source, loader)
        return TensorImage.of(image).open


class Scene:
    """`size` in its methods is what the whole image is resized to, and `rows` and `columns` are a part of that."""

    def __init__(self, image: OpenImage, preprocessing: Preprocessing) -> None:
        self.image, self.size, self.interpolation = image, image.size, preprocessing.interpolation
        self._pixels_per_read = READ_VALUES // len(preprocessing.mean)
        self._has_gaps = False  # in what has been read so far

    def resized(self, size: Size) -> Tensor:
        return self.read(size, slice(0, size[0]), slice(0, size[1]))[0]

    def tiles(self, size: Size, rows: slice, spans: Sequence[slice]) -> Iterator[Tensor | None]:
        """A row of tiles, from left to right. One that holds no data is None. Many are read at once."""
        rows = slice(rows.start, min(rows.stop, size[0]))
        width = self._pixels_per_read // (rows.stop - rows.start)
        held = slice(0, 0)
        for span in spans:
            if (stop := min(span.stop, size[1])) > held.stop:
                ends = (other.stop for other in spans if other.stop <= span.start + width)
                held = slice(span.start, min(max(stop, max(ends, default=0)), size[1]))
                pixels, missing = self.read(size, rows, held)
            inside = slice(span.start - held.start, stop - held.start)
            yield None if missing is not None and missing[:, inside].all() else pixels[..., inside]

    def missing(self, rows: slice, columns: slice) -> np.ndarray | None:
        """The no-data mask of a part of the unscaled image. That part must have been read already, at any scale."""
        return self.read(self.size, rows, columns)[1] if self._has_gaps else None

    def read(self, size: Size, rows: slice, columns: slice) -> tuple[Tensor, np.ndarray | None]:
        """The pixels and their no-data mask, as if the whole image were resized and then cropped."""
        (top, bottom), (left, right) = (
            _source_span(span, old, new) for span, old, new in zip((rows, columns), self.size, size, strict=True)
        )
        window = Window(top, left, bottom - top, right - left)
        shape = rows.stop - rows.start, columns.stop - columns.start
        is_in_memory = shape == size and not self.image.windowed
        if (
            window.height * window.width > self._pixels_per_read
            and max(shape) > 2 * _FILTER_RADIUS
            and not is_in_memory
        ):
            return self._read_halves(size, rows, columns)
        part = self.image.load(window)
        pixels, missing = part.pixels, None if part.missing is None else part.missing.numpy()
        self._has_gaps |= missing is not None
        if size == self.size:
            return pixels, missing
        down, across = self.size[0] / size[0], self.size[1] / size[1]
        box = (
            columns.start * across - left,
            rows.start * down - top,
            min(columns.stop * across - left, window.width),
            min(rows.stop * down - top, window.height),
        )
        if missing is not None:
            missing = _resample((~missing).astype(np.float32), shape, box, "box") == 0
        if shape == size:
            return resize_image(pixels, size, self.interpolation), missing
        if self.interpolation == "opencv":
            axes = map(opencv.Axis, self.size, size, (rows, columns), (top, left))
            return opencv.resize(pixels, *axes), missing
        # Only Pillow resizes a box whose edges lie between pixels.
        bands = [_resample(band, shape, box, self.interpolation) for band in pixels.numpy()]
        return torch.from_numpy(np.stack(bands)), missing

    def _read_halves(self, size: Size, rows: slice, columns: slice) -> tuple[Tensor, np.ndarray | None]:
        """Rows are split first, since most files store whole rows together."""
        by_rows = rows.stop - rows.start > 8 * _FILTER_RADIUS or rows.stop - rows.start > columns.stop - columns.start
        span = rows if by_rows else columns
        middle = (span.start + span.stop) // 2
        halves = slice(span.start, middle), slice(middle, span.stop)
        parts = [self.read(size, half, columns) if by_rows else self.read(size, rows, half) for half in halves]
        pixels = torch.cat([pixels for pixels, _ in parts], 1 if by_rows else 2)
        if all(missing is None for _, missing in parts):
            return pixels, None
        gaps = [np.zeros(half.shape[1:], bool) if missing is None else missing for half, missing in parts]
        return pixels, np.concatenate(gaps, 0 if by_rows else 1)


def _source_span(span: slice, old: int, new: int) -> tuple[int, int]:
    """The start and stop of the stored pixels that these resized ones are made from."""
    step = old / new
    reach = 0 if old == new else _FILTER_RADIUS * max(step, 1)
    return max(math.floor(span.start * step - reach), 0), min(math.ceil(span.stop * step + reach), old)


def _resample(band: np.ndarray, shape: Size, box: tuple[float, float, float, float], filter: str) -> np.ndarray:
    return np.asarray(Image.fromarray(band).resize(shape[::-1], Image.Resampling[filter.upper()], box))
