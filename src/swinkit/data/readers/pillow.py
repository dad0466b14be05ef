"""Everyday image formats, and PIL images in memory, through Pillow."""

from collections.abc import Callable
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image

from swinkit.data.readers.base import HEADER_BYTES, FileReader, Metadata, Pixels, Size, Window, check_size, crop
from swinkit.data.readers.orientation import make_upright, steps_for, upright_size

_PLUGINS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_EXTENT, _FULL_SIZE = "swinkit_extent", "swinkit_full_size"  # keys in the `info` of a JPEG decoded at a reduced size


class PillowReader(FileReader):
    formats = ("JPEG", "PNG", "WebP", "GIF", "BMP", "AVIF", "PNM")
    suffixes = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp", ".avif"),
        *(".pbm", ".pgm", ".ppm", ".pnm"),
    )

    @staticmethod
    def recognises(header: bytes) -> bool:
        return _plugin_for(header) is not None

    def __init__(self, source: BinaryIO | Image.Image) -> None:
        self._image = image = source if isinstance(source, Image.Image) else _open(source)
        # An image in memory is at the frame that its owner chose, and the second frame of an MPO is only a preview.
        multi_frame = image is not source and image.format != "MPO" and getattr(image, "is_animated", False)
        self._is_deep = image.mode.startswith(("I", "F"))
        has_alpha = image.has_transparency_data and not self._is_deep
        self._mode = ("L" if self._is_deep or image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * has_alpha
        self.size = upright_size((image.height, image.width), _header_orientation(image))
        self.bands = len(self._mode)
        self.metadata = Metadata("straight" if has_alpha else None, image.format in ("JPEG", "MPO"), multi_frame)

    @property
    def orientation(self) -> int:
        """This decodes a PNG, whose EXIF data may follow its pixels."""
        return self._image.getexif().get(ExifTags.Base.Orientation, 1)

    def read(self, window: Window | None = None, short_side: int | None = None) -> Pixels:
        check_size(self.size)
        image = self._image
        draft = image.draft(None, (short_side, short_side)) if short_side and window is None else None
        image.load()  # this turns a TIFF upright and drops its tag, so it must precede `self.orientation`
        if self._is_deep:
            is_pgm16 = image.format == "PPM" and image.mode == "I"
            return self._upright_array(np.asarray(image, np.uint16 if is_pgm16 else None), window)
        image = make_upright(image if image.mode == self._mode else image.convert(self._mode), self.orientation)
        if draft:
            self._record_extent(image, draft[1][3], draft[1][2])
        return crop(image, window)

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        check_size(self.size)
        values, palette = np.asarray(self._image), None
        if self._image.mode == "P":
            palette = np.array(self._image.getpalette(), np.uint8).reshape(-1, 3)
            palette = np.pad(palette, ((0, 256 - len(palette)), (0, 0)))
        return self._upright_array(values, window), palette

    def _upright_array(self, values: np.ndarray, window: Window | None) -> np.ndarray:
        return crop(make_upright(np.atleast_3d(values), self.orientation), window)

    def _record_extent(self, reduced: Image.Image, height: float, width: float) -> None:
        """A reduced size is rounded up, so the last stored row and column lie partly outside the picture."""
        steps = steps_for(self.orientation)
        if steps.transpose:
            height, width = width, height
        left = reduced.width - width if steps.flip_horizontal else 0
        top = reduced.height - height if steps.flip_vertical else 0
        reduced.info[_EXTENT], reduced.info[_FULL_SIZE] = (left, top, width, height), self.size


def extent_of(image: Image.Image) -> tuple[float, float, float, float]:
    """The picture's left, top, width and height: the whole image, unless it is a JPEG decoded at a reduced size."""
    return image.info.get(_EXTENT, (0, 0, *image.size))


def full_size_of(image: Image.Image) -> Size:
    """The upright height and width before any reduction in decoding."""
    return image.info.get(_FULL_SIZE, (image.height, image.width))


def _header_orientation(image: Image.Image) -> int:
    """The orientation that `image.size` does not yet include, found without decoding."""
    if image.format == "TIFF":  # Pillow applies it to the size
        return 1
    if image.format == "PNG":  # whose own getexif decodes it, so a blank image parses the header's EXIF data
        info, image = image.info, Image.new("1", (1, 1))
        image.info = info
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _open(file: BinaryIO) -> Image.Image:
    """Replaces `Image.open`, whose pixel limit refuses a 200-megapixel photo and can only be raised globally."""
    file.seek(0)
    plugin = _plugin_for(file.read(HEADER_BYTES))
    assert plugin
    file.seek(0)
    return plugin(file, "")


def _plugin_for(header: bytes) -> Callable[..., Image.Image] | None:
    Image.init()
    plugins = (Image.OPEN[name] for name in _PLUGINS if name in Image.OPEN)
    return next((plugin for plugin, accepts in plugins if accepts and accepts(header) is True), None)
