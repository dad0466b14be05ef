"""An open image, or a window of it, as upright and opaque bands at their stored bit depth, with its no-data."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from PIL import Image

from swinkit.data.images import Source, locate, name_of, open_image
from swinkit.data.readers.base import (
    HUGE,
    ImageError,
    ImageReader,
    Metadata,
    Pixels,
    Size,
    Window,
    crop,
    is_large,
)
from swinkit.data.readers.gdal import is_georeferenced
from swinkit.data.transparency import blend_on_white, flatten, opaque_level

_SAMPLE_GRID, _SAMPLE_SIDE = 6, 40  # a file that is read by window is judged from 6 x 6 patches of this side
_MAX_SAMPLED_WHOLE = 4096**2  # pixels
_MAX_REMEMBERED = 256
# By path and time of change. Training opens a scene anew for each crop, and would otherwise sample it each time.
_samples: dict[tuple[str, int], tuple[np.ndarray, np.ndarray | None]] = {}


@dataclass(frozen=True)
class Decoded:
    pixels: Pixels
    nodata: np.ndarray | None  # (H, W, 1 or bands): true at each value that is no data
    size: Size  # before any reduction in decoding
    metadata: Metadata
    sample_file: Callable[[], "Decoded"] | None = None  # for a window: pixels from all over its file

    @property
    def bands(self) -> int:
        return len(self.pixels.getbands()) if isinstance(self.pixels, Image.Image) else self.pixels.shape[2]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8) if isinstance(self.pixels, Image.Image) else self.pixels.dtype

    def missing(self) -> np.ndarray | None:
        """(H, W): true where no band has data. None if there is no such pixel."""
        missing = None if self.nodata is None else np.asarray(self.nodata.all(2))
        return missing if missing is not None and missing.any() else None

    def file_values(self) -> np.ndarray:
        """The values that are data, by which the file's scale is judged. Every window of a file gives the same."""
        image = self.sample_file() if self.sample_file else self
        values = np.atleast_3d(np.asarray(image.pixels))
        return values if image.nodata is None else values[np.broadcast_to(~image.nodata, values.shape)]


class Decoder:
    """Decodes an open image for a model with `channels`. `bands` picks bands, counted from 1.

    A band marked as transparency is kept as data if it is picked, or if that gives the model its number of channels.
    """

    def __init__(self, reader: ImageReader, channels: int | None = None, bands: Sequence[int] | None = None) -> None:
        if bands and max(bands) > reader.bands:
            count = f"{reader.bands} band{'s' * (reader.bands > 1)}"
            raise ImageError(f"it has {count}, and band {max(bands)} is asked for; choose its bands with --bands")
        self._reader, self._channels, self._bands = reader, channels, bands
        alpha_is_wanted = reader.bands in bands if bands else channels == reader.bands
        self._may_be_transparent = reader.metadata.alpha is not None and not alpha_is_wanted

    def whole(self, short_side: int | None = None) -> Decoded:
        """With `short_side`, a JPEG, or a scene too large to decode, may be reduced, though never below that."""
        reader = self._reader
        if short_side and is_large(reader.size, 4 * reader.bands) and reader.windowed:
            factor = min(max(short_side, 1024) / min(reader.size), 1)
            return self.window(None, (math.ceil(reader.size[0] * factor), math.ceil(reader.size[1] * factor)))
        pixels = reader.read(None, short_side)
        return self._finish(pixels, reader.find_nodata(pixels, None), reader.size, lambda: np.asarray(pixels))

    def window(self, window: Window | None, size: Size | None = None) -> Decoded:
        """With `size`, a reader that can will reduce the window to that."""
        reader, full_size = self._reader, window[2:] if window else self._reader.size
        if not reader.windowed:
            whole = self._kept_whole
            nodata = None if whole.nodata is None else crop(whole.nodata, window)
            return Decoded(crop(whole.pixels, window), nodata, full_size, whole.metadata, lambda: whole)  # type: ignore[type-var]
        pixels = reader.read_reduced(window, size) if size else reader.read(window)
        part = self._finish(pixels, reader.find_nodata(pixels, window), full_size, lambda: self._patches[0])
        return replace(part, sample_file=self.sample)

    def sample(self) -> Decoded:
        """Pixels from all over the image, at a cost that does not grow with a file that is read by window."""
        if math.prod(self._reader.size) <= _MAX_SAMPLED_WHOLE or not self._reader.windowed:
            return self._kept_whole
        return self._finish(*self._patches, self._reader.size, lambda: self._patches[0])

    @cached_property
    def _kept_whole(self) -> Decoded:
        return self.whole()

    @cached_property
    def _patches(self) -> tuple[np.ndarray, np.ndarray | None]:
        path = self._reader.path
        if path is None:
            return _read_patches(self._reader)
        key = os.path.abspath(path), os.stat(path).st_mtime_ns  # noqa: PTH100, PTH116
        if (patches := _samples.get(key)) is None:
            if len(_samples) >= _MAX_REMEMBERED:
                _samples.clear()
            patches = _samples[key] = _read_patches(self._reader)
        return patches

    @cached_property
    def _is_map(self) -> bool:
        return is_georeferenced(self._reader)

    def _finish(
        self, pixels: Pixels, nodata: np.ndarray | None, size: Size, whole_file: Callable[[], np.ndarray]
    ) -> Decoded:
        """Pick the bands, and apply alpha and no-data. `whole_file` gives pixels to tell if alpha is really data."""
        metadata = self._reader.metadata
        if isinstance(pixels, Image.Image) and not self._bands and not (metadata.alpha and self._is_map):
            if metadata.alpha:
                pixels = flatten(pixels) if self._may_be_transparent else np.asarray(pixels)
            return Decoded(pixels, nodata, size, metadata)

        values = _real_numbers(np.atleast_3d(np.asarray(pixels)))
        if values.dtype.kind == "f":
            nodata = _either(nodata, ~(np.abs(values) < np.float32(HUGE)))
        opaque = opaque_level(whole_file()) if self._may_be_transparent else None
        alpha, kept = values[..., -1:], self._kept_bands(values, is_transparent=opaque is not None)
        values = values[..., kept]
        if nodata is not None and nodata.shape[2] > 1:
            nodata = nodata[..., kept]
            if values.dtype == np.uint8:  # where 0 or 255 is declared, real colours reach it in one band or two
                nodata = np.atleast_3d(nodata.all(2))
        if opaque is not None:
            values = blend_on_white(values, alpha, opaque, metadata.alpha == "premultiplied")
            if self._is_map:
                nodata = _either(nodata, alpha == 0)
        nodata = nodata if nodata is not None and nodata.any() else None
        if values.dtype == np.uint8 and values.shape[2] in (1, 3) and metadata.bits is None:
            return Decoded(Image.fromarray(values if values.shape[2] == 3 else values[..., 0]), nodata, size, metadata)
        return Decoded(values, nodata, size, metadata)

    def _kept_bands(self, values: np.ndarray, is_transparent: bool) -> list[int] | slice:
        if self._bands:
            return [band - 1 for band in self._bands]
        if not self._may_be_transparent:
            return slice(None)
        # With no model yet, a last band that holds data becomes a channel.
        is_data = not is_transparent and self._channels is None and values[..., -1].any()
        return slice(None if is_data else -1)


def decode(
    source: Source, *, channels: int | None = None, bands: Sequence[int] | None = None, short_side: int | None = None
) -> Decoded:
    """Decode an image, or raise UnreadableImage. See `Decoder`."""
    image, window = locate(source)
    with open_image(image, None if bands else channels, name_of(source)) as reader:
        decoder = Decoder(reader, channels, bands)
        if window is None:
            return decoder.whole(None if isinstance(image, Image.Image) else short_side)  # a caller's is not reduced
        return replace(decoder.window(window), sample_file=lambda: sample(image, channels=channels, bands=bands))


def sample(source: Source, *, channels: int | None = None, bands: Sequence[int] | None = None) -> Decoded:
    """Enough of an image to judge its values by, as cheaply as its format allows."""
    image, window = locate(source)
    with open_image(image, None if bands else channels, name_of(source)) as reader:
        decoder = Decoder(reader, channels, bands)
        if window:
            return decoder.window(window)
        return decoder.whole(1) if reader.metadata.lossy and reader.path else decoder.sample()


def _read_patches(reader: ImageReader) -> tuple[np.ndarray, np.ndarray | None]:
    """A grid of small windows, one below the other, and their no-data."""
    height, width = (min(side, _SAMPLE_SIDE) for side in reader.size)
    places = (np.arange(_SAMPLE_GRID) + 0.5) / _SAMPLE_GRID
    tops, lefts = (places * (reader.size[0] - height)).astype(int), (places * (reader.size[1] - width)).astype(int)
    windows = [Window(top, left, height, width) for top in tops.tolist() for left in lefts.tolist()]
    patches = [np.asarray(reader.read(window)) for window in windows]
    nodata = [found for found in map(reader.find_nodata, patches, windows) if found is not None]
    return np.concatenate(patches), np.concatenate(nodata) if nodata else None


def _real_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype == bool:
        return values * np.uint8(255)
    if values.dtype.kind not in "uif":
        raise ImageError(f"its values are {values.dtype}, not real numbers")
    return values


def _either(mask: np.ndarray | None, other: np.ndarray) -> np.ndarray:
    return other if mask is None else mask | other
