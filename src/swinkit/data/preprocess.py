"""Pixels to a model's input: scale the stored values, resize, crop and normalise, as its Preprocessing says."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swinkit._errors import SwinkitError, UsageError
from swinkit._log import log
from swinkit._numbers import evenly_spaced
from swinkit.data.images import Source, UnreadableImage, Warn, bands_of, name_of, read_image
from swinkit.data.readers.base import Pixels, white_level
from swinkit.data.readers.pillow import extent_of, full_size_of
from swinkit.models.preprocessing import MAX_SIDE, Preprocessing

Ranges = tuple[tuple[float, float], ...]
JPEG_MARGIN = 4  # a JPEG is decoded at 1/2, 1/4 or 1/8 size when it stays this many times larger than needed
_LUMA = (0.299, 0.587, 0.114)  # Pillow's weights


def override_preprocessing(
    preprocessing: Preprocessing, *, size: int | Sequence[int] | None = None, range: Sequence[float] | None = None
) -> Preprocessing:
    """Apply a user's options. A new size keeps the share of the image that the crop takes."""
    if size is not None:
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2 or not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides):
            raise UsageError(f"size takes one side, or height and width, each from 1 to {MAX_SIDE:,}, not {size}.")
        resize = preprocessing.resize and round(preprocessing.resize * min(sides) / min(preprocessing.size))
        preprocessing = replace(preprocessing, size=(sides[0], sides[1]), resize=resize)
    if range is not None:
        if len(range) != 2 or not -math.inf < range[0] < range[1] < math.inf:
            raise UsageError(f"range takes a low value and a higher one, not {range}.")
        preprocessing = replace(preprocessing, ranges=((float(range[0]), float(range[1])),) * len(preprocessing.mean))
    return preprocessing


class InputWithBox(NamedTuple):
    """A model's input, and the part of the image that it shows."""

    input: Tensor
    size: tuple[int, int]  # the upright image's height and width
    seen: tuple[float, float, float, float]  # left, top, right and bottom of the input, in that image's pixels


class ImageLoader:
    """Reads images for one model. Its methods raise UnreadableImage, and can be called from several threads."""

    def __init__(self, preprocessing: Preprocessing) -> None:
        self.preprocessing = preprocessing
        self.channels = len(preprocessing.mean)
        self._warned: set[str] = set()

    def prepare(self, source: Source) -> Tensor:
        """The model's input: float32 (C, H, W), resized, cropped and normalised."""
        return self.prepare_with_box(source).input

    def prepare_with_box(self, source: Source) -> InputWithBox:
        """The model's input, and where it lies in the image."""
        preprocessing = self.preprocessing
        needed = max(*preprocessing.size, preprocessing.resize or 0)
        crops = []
        for plane in self.planes(source, JPEG_MARGIN * needed):
            crops.append(_resize_and_crop(plane, preprocessing))
        # Numpy, since a torch operation would start a team of threads under each reading thread.
        image = self._stack(crops)
        x = image.astype(np.float32, order="C")
        if image.dtype == np.uint8:
            x /= 255
        x -= np.array(preprocessing.mean, np.float32)[:, None, None]
        x /= np.array(preprocessing.std, np.float32)[:, None, None]
        (height, width), (rows, columns, top, left) = full_size_of(plane), _crop_geometry(plane, preprocessing)
        x_scale, y_scale = width / columns, height / rows
        seen = (
            left * x_scale,
            top * y_scale,
            (left + preprocessing.size[1]) * x_scale,
            (top + preprocessing.size[0]) * y_scale,
        )
        return InputWithBox(torch.from_numpy(x), (height, width), seen)

    def load(self, source: Source, short_side: int | None = None) -> Tensor:
        """The whole image, (C, H, W): uint8 if it is plain 8-bit, else float32 from 0 to 1.

        An image whose short side is longer than `short_side` is shrunk to that.
        """
        return self.load_with_size(source, short_side)[0]

    def load_with_size(self, source: Source, short_side: int | None = None) -> tuple[Tensor, tuple[int, int]]:
        """As `load`, with the upright image's height and width before it was shrunk."""
        sizes = []

        def shrink(plane: Image.Image) -> Image.Image:
            sizes.append(full_size_of(plane))
            return _shrink(plane, short_side, self.preprocessing)

        return torch.from_numpy(self._stack(map(shrink, self.planes(source, short_side)))), sizes[0]

    def thumbnail(self, source: Source, long_side: int) -> Image.Image:
        """An RGB picture to show, no larger than `long_side`. Of many bands it shows the first three."""
        image = self.load(source, long_side).numpy()
        if image.dtype != np.uint8:
            image = (image.clip(0, 1) * 255).round().astype(np.uint8)
        picture = Image.fromarray(np.moveaxis(image[:3], 0, 2) if len(image) >= 3 else image[0]).convert("RGB")
        picture.thumbnail((long_side, long_side))
        return picture

    def planes(self, source: Source, short_side: int | None = None) -> Iterator[Image.Image]:
        """The image in pieces that Pillow can resize: an 8-bit image whole, or else each band scaled to floats."""
        name, ranges = name_of(source), self.preprocessing.ranges
        warn = partial(self._warn, name)
        pixels = read_image(source, channels=self.channels, short_side=short_side, warn=warn)
        if (count := bands_of(pixels)) != self.channels and {count, self.channels} != {1, 3}:
            raise UnreadableImage(name, f"it has {count} band{'s' * (count > 1)}, and the model takes {self.channels}")
        if isinstance(pixels, Image.Image) and ranges is None:
            yield pixels.convert("L") if self.channels == 1 else pixels
            return
        bands = np.atleast_3d(np.asarray(pixels))
        if ranges and bands.dtype == np.uint8 and max(high for _, high in ranges) > 2 * 255:
            warn("it has 8 bits, but the range in use is for deeper images; give --range 0 255")
        limits = ranges or (_default_range(name, bands, warn),) * self.channels
        if bands.shape[2] == 1 and len(set(limits)) == 1:
            limits = limits[:1]  # grey is repeated after it is resized
        for channel, (low, high) in enumerate(limits):
            to_grey = self.channels == 1 and bands.shape[2] == 3
            stored = bands if to_grey else bands[..., channel % bands.shape[2]]
            if stored.dtype.kind == "f" and not (valid := _is_valid(stored)).all():
                warn("it has missing values (NaN, infinite or no-data), which are read as black")
                stored = np.where(valid, stored, np.float32(low))
            plane = (stored @ np.array(_LUMA, np.float32) if to_grey else stored).astype(np.float32, order="C")
            plane -= low
            plane /= high - low
            scaled = Image.fromarray(plane.clip(0, 1, out=plane) if ranges else plane)
            scaled.info = getattr(pixels, "info", {})
            yield scaled

    def _stack(self, planes: Iterable[Image.Image]) -> np.ndarray:
        """(C, H, W) in channels-last memory. Planes are consumed one at a time, to limit peak memory."""
        image = None
        for index, plane in enumerate(planes):
            pixels = np.atleast_3d(np.asarray(plane))
            if image is None:  # the first fills every channel, since it may be RGB, or the only one of a grey image
                image = np.broadcast_to(pixels, (*pixels.shape[:2], self.channels)).copy()
            else:
                image[..., index] = pixels[..., 0]
        assert image is not None
        return np.moveaxis(image, 2, 0)

    def _warn(self, name: str, text: str) -> None:
        """Warn once for each kind of problem. Texts that differ only in the details in brackets are one kind."""
        kind = text.partition("(")[0]
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning(f"{name}: {text}. Other such images are not named.")


def _is_valid(values: np.ndarray) -> np.ndarray:
    """False at NaN, infinity, and the huge values that GIS tools use for no-data."""
    return np.abs(values) < np.float32(1e30)


def _default_range(name: str, bands: np.ndarray, warn: Warn) -> tuple[float, float]:
    """The stored values that mean black and white when no range is given."""
    values = bands[_is_valid(bands)] if bands.dtype.kind == "f" else bands
    if not values.size:
        raise UnreadableImage(name, "all of its values are missing")
    low, high, white = values.min(), values.max(), white_level(bands.dtype)
    found = f"{bands.dtype.name} values from {low:g} to {high:g}"
    if (low < -0.1 or high > 1.1) if bands.dtype.kind == "f" else bands.itemsize > 2:
        raise UnreadableImage(name, f"it holds {found}; say which are black and white with --range LO HI")
    if bands.dtype.kind != "f" and bands.itemsize == 2 and high <= white / 4:
        warn(f"it uses little of the 16-bit range ({found}), so it looks dark; give --range LO HI")
    return 0.0, white


def _resize(
    plane: Image.Image,
    size: tuple[int, int],
    preprocessing: Preprocessing,
    box: tuple[float, float, float, float] | None,
) -> Image.Image:
    # On a large photo torch's filter is several times as fast as Pillow's and differs only in rounding.
    # It needs a copy of the pixels, so huge images stay in Pillow.
    is_large_photo = plane.mode == "RGB" and 500_000 < plane.width * plane.height < 16_000_000
    if is_large_photo and box in (None, (0, 0, *plane.size)) and preprocessing.interpolation in ("bilinear", "bicubic"):
        x = torch.from_numpy(np.array(plane)[None]).permute(0, 3, 1, 2)
        x = torch.nn.functional.interpolate(x, size[::-1], mode=preprocessing.interpolation, antialias=True)
        return Image.fromarray(x[0].permute(1, 2, 0).numpy())
    resized = plane.resize(size, Image.Resampling[preprocessing.interpolation.upper()], box)
    if plane.mode != "F":
        return resized
    # The filter overshoots at edges. Clip that, as 8-bit resizing does, but keep the range of the original values.
    low, high = cast(tuple[float, float], plane.getextrema())
    return Image.fromarray(np.asarray(resized).clip(min(low, 0), max(high, 1)))


def _shrink(plane: Image.Image, short_side: int | None, preprocessing: Preprocessing) -> Image.Image:
    if short_side is None or min(plane.size) <= short_side:
        return plane
    scale = short_side / min(plane.size)
    return _resize(plane, (round(plane.width * scale), round(plane.height * scale)), preprocessing, None)


def _crop_geometry(plane: Image.Image, preprocessing: Preprocessing) -> tuple[int, int, int, int]:
    """The height and width that the whole picture is resized to, and the top and left of the crop in that."""
    height, width = preprocessing.size
    _, _, extent_w, extent_h = extent_of(plane)
    full_height, full_width = height, width
    if preprocessing.resize is not None:
        # The crop with its margin must fit in the resized image. For a square crop, the short side becomes `resize`.
        full_height, full_width = (
            max(side, side * preprocessing.resize // min(preprocessing.size)) for side in preprocessing.size
        )
        if full_height * extent_w >= full_width * extent_h:
            full_width = int(full_height * extent_w // extent_h)
        else:
            full_height = int(full_width * extent_h // extent_w)
    return full_height, full_width, round((full_height - height) / 2), round((full_width - width) / 2)


def _resize_and_crop(plane: Image.Image, preprocessing: Preprocessing) -> Image.Image:
    (height, width), (x, y, extent_w, extent_h) = preprocessing.size, extent_of(plane)
    full_height, full_width, top, left = _crop_geometry(plane, preprocessing)
    if full_height * full_width <= 4 * height * width:
        whole = _resize(plane, (full_width, full_height), preprocessing, (x, y, x + extent_w, y + extent_h))
        return whole.crop((left, top, left + width, top + height))
    # For a long thin image, resample only the part that is kept. Pillow may then round differently.
    box = (
        x + left * extent_w / full_width,
        y + top * extent_h / full_height,
        x + (left + width) * extent_w / full_width,
        y + (top + height) * extent_h / full_height,
    )
    return _resize(plane, (width, height), preprocessing, box)


def fit_bands(sources: Sequence[Source], *, sample: int = 200) -> tuple[int, Ranges | None]:
    """The channels and ranges that suit a data set, judged from an evenly spread sample of its files.

    Grey and colour count as three channels. 8-bit grey and colour need no ranges. A band's range spans every sampled
    image's values but for the 0.1% at each end, so hot pixels do not set it and one bright class is not cut off.
    """
    limits: dict[int, list[np.ndarray | None]] = {}
    failure = None
    for index in evenly_spaced(len(sources), sample):
        try:
            pixels = read_image(sources[index], short_side=1)
        except UnreadableImage as error:
            failure = error
            continue
        channels = 3 if bands_of(pixels) == 1 else bands_of(pixels)
        limits.setdefault(channels, []).append(_band_limits(pixels, channels))
    if not limits:
        raise SwinkitError(f"None of the images tried could be read. {failure or 'There are none'}.")
    channels = Counter({channels: len(found) for channels, found in limits.items()}).most_common(1)[0][0]
    deep = [found for found in limits[channels] if found is not None]
    if len(deep) < len(limits[channels]):
        if deep:
            log.warning("The data mixes 8-bit images with deeper ones, so each is scaled by the maximum of its type.")
        return channels, None
    lows, highs = np.nan_to_num([np.fmin.reduce(deep)[0], np.fmax.reduce(deep)[1]]).tolist()
    return channels, tuple((low, high if high > low else low + 1) for low, high in zip(lows, highs, strict=True))


def _band_limits(pixels: Pixels, channels: int) -> np.ndarray | None:
    """(2, channels): the low and the high end of each band, or NaN for a band with no values."""
    if isinstance(pixels, Image.Image):
        return None
    step = math.isqrt(pixels.shape[0] * pixels.shape[1]) // 256 + 1
    limits = []
    for band in np.moveaxis(pixels[::step, ::step], 2, 0):
        values = band[_is_valid(band)].astype(np.float64)
        ends = np.quantile(values, (0.001, 0.999)) if values.size else np.full(2, np.nan)
        limits.append((values.min(), values.max()) if ends[0] == ends[1] else ends)  # a few spots on a flat background
    return np.broadcast_to(np.transpose(limits), (2, channels))
