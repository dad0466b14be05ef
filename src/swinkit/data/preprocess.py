"""Pixels to a model's input: scale the stored values, resize, crop and normalise, as its Preprocessing says."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit._validation import Positive, validate
from swinkit.data.decoding import Decoded, decode
from swinkit.data.images import Source, UnreadableImage, name_of, reading
from swinkit.data.readers.base import Size
from swinkit.data.resizing import crop_geometry, resize_and_crop, shrink
from swinkit.data.scaling import Scale, choose_scale, scaled_planes
from swinkit.models.preprocessing import MAX_SIDE, Preprocessing

JPEG_MARGIN = 4  # a JPEG is decoded at 1/2, 1/4 or 1/8 size when it stays this many times larger than needed


def override_preprocessing(
    preprocessing: Preprocessing,
    *,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
) -> Preprocessing:
    """Apply a user's options. A new size keeps the share of the image that the crop takes."""
    if size is not None:
        sides = tuple(size) if isinstance(size, Sequence) else (size, size)
        if len(sides) != 2 or not all(isinstance(side, int) and 1 <= side <= MAX_SIDE for side in sides):
            raise UsageError(f"size takes one side, or height and width, each from 1 to {MAX_SIDE:,}, not {size}.")
        resize, max_side = (
            side and round(side * min(sides) / min(preprocessing.size))
            for side in (preprocessing.resize, preprocessing.max_side)
        )
        preprocessing = replace(preprocessing, size=(sides[0], sides[1]), resize=resize, max_side=max_side)
    if range is not None:
        if len(range) != 2 or not -math.inf < range[0] < range[1] < math.inf:
            raise UsageError(f"range takes a low value and a higher one, not {range}.")
        ranges = ((float(range[0]), float(range[1])),) * len(preprocessing.mean)
        preprocessing = replace(preprocessing, ranges=ranges, value_type=None, other_ranges=None)
    if bands is not None:
        preprocessing = replace(preprocessing, bands=parse_bands(bands))
        preprocessing.check(len(preprocessing.mean))
    return preprocessing


def parse_bands(bands: int | Sequence[int] | None) -> tuple[int, ...] | None:
    return validate("bands", (bands,) if isinstance(bands, int) else bands, tuple[Positive, ...] | None)


class LoadedImage(NamedTuple):
    pixels: Tensor  # (C, H, W): uint8 if it is plain 8-bit, else float32 from 0 to 1
    size: Size  # the upright height and width, before any resizing
    missing: Tensor | None  # (H, W) like `pixels`: true where no band has data. None if there is no such pixel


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
        decoded = self._decode(source, JPEG_MARGIN * max(*preprocessing.size, preprocessing.resize or 0))
        if decoded.nodata is not None and decoded.nodata.all():
            raise UnreadableImage(name_of(source), "all of its values are missing")
        crops = []
        for plane in self._planes(decoded, name_of(source)):
            crops.append(resize_and_crop(plane, preprocessing))
        # Numpy, since a torch operation would start a team of threads under each reading thread.
        image = self._stack(crops)
        x = image.astype(np.float32, order="C")
        if image.dtype == np.uint8:
            x /= 255
        x -= np.array(preprocessing.mean, np.float32)[:, None, None]
        x /= np.array(preprocessing.std, np.float32)[:, None, None]
        (height, width), (rows, columns, top, left) = decoded.size, crop_geometry(plane, preprocessing)
        x_scale, y_scale = width / columns, height / rows
        seen = (
            left * x_scale,
            top * y_scale,
            (left + preprocessing.size[1]) * x_scale,
            (top + preprocessing.size[0]) * y_scale,
        )
        return InputWithBox(torch.from_numpy(x), (height, width), seen)

    def read(self, source: Source, short_side: int | None = None, slack: float = 1) -> LoadedImage:
        """The whole image. One whose short side is over `slack` times `short_side` is shrunk to `short_side`."""
        decoded = self._decode(source, short_side)
        planes = self._planes(decoded, name_of(source))
        if short_side and min(decoded.size) <= slack * short_side:
            short_side = None
        return self.assemble(decoded, (shrink(plane, short_side, self.preprocessing) for plane in planes))

    def load(self, source: Source, short_side: int | None = None) -> Tensor:
        """The pixels that `read` gives."""
        return self.read(source, short_side).pixels

    def thumbnail(self, source: Source, long_side: int) -> Image.Image:
        """An RGB picture to show, no larger than `long_side`. Of many bands it shows the first three."""
        image = self.load(source, long_side).numpy()
        if image.dtype != np.uint8:
            image = (image.clip(0, 1) * 255).round().astype(np.uint8)
        picture = Image.fromarray(np.moveaxis(image[:3], 0, 2) if len(image) >= 3 else image[0]).convert("RGB")
        picture.thumbnail((long_side, long_side))
        return picture

    def planes(self, source: Source) -> Iterator[Image.Image]:
        """The image at full size, in pieces: an 8-bit image whole, or else each band scaled to floats."""
        return self._planes(self._decode(source), name_of(source))

    def scale_for(self, decoded: Decoded, name: str) -> Scale:
        with reading(name):
            return choose_scale(decoded, self.preprocessing, partial(self._warn, name))

    def assemble(self, decoded: Decoded, planes: Iterable[Image.Image]) -> LoadedImage:
        """A decoded image from its scaled and perhaps resized planes."""
        pixels, missing = self._stack(planes), decoded.missing()
        if missing is not None and missing.shape != pixels.shape[1:]:
            missing = np.array(Image.fromarray(missing).resize(pixels.shape[:0:-1], Image.Resampling.NEAREST))
        return LoadedImage(
            torch.from_numpy(pixels), decoded.size, None if missing is None else torch.from_numpy(missing)
        )

    def _decode(self, source: Source, short_side: int | None = None) -> Decoded:
        return decode(source, channels=self.channels, bands=self.preprocessing.bands, short_side=short_side)

    def _planes(self, decoded: Decoded, name: str) -> Iterator[Image.Image]:
        return scaled_planes(decoded, self.scale_for(decoded, name), self.preprocessing)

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
