"""Everyday image formats, and PIL images in memory, through Pillow."""

import struct
from collections.abc import Callable, Sequence
from typing import BinaryIO, ClassVar, NamedTuple

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from swinkit.data.readers.base import (
    HEADER_BYTES,
    FileReader,
    Metadata,
    Pixels,
    Window,
    check_single,
    check_size,
    crop,
    is_ground_camera,
)
from swinkit.data.readers.orientation import make_upright, steps_for, upright_size

_PLUGINS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_EXTENT = "swinkit_extent"  # a key in the `info` of a JPEG decoded at a reduced size
_MP_ENTRIES = 0xB002  # the tag that lists the pictures in a camera's JPEG


class PillowReader(FileReader):
    formats: ClassVar[Sequence[str]] = ("JPEG", "WebP", "GIF", "BMP", "AVIF", "PNM")
    suffixes: ClassVar[Sequence[str]] = (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".gif", ".bmp", ".avif"),
        *(".pbm", ".pgm", ".ppm", ".pnm"),
    )

    @staticmethod
    def recognises(header: bytes) -> bool:
        return _plugin_for(header) is not None

    def __init__(self, source: BinaryIO | Image.Image) -> None:
        self._image = image = source if isinstance(source, Image.Image) else self._open(source)
        if image is not source:  # an image in memory is at the frame that its owner chose
            check_single(_count_frames(image), "frames")
        self._is_deep = image.mode.startswith(("I", "F"))
        has_alpha = image.has_transparency_data and not self._is_deep
        self._mode = ("L" if self._is_deep or image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * has_alpha
        exif = _header_exif(image)
        # Pillow has applied a TIFF's orientation to its size already.
        self.size = upright_size((image.height, image.width), 1 if image.format == "TIFF" else exif.orientation)
        self.bands = len(self._mode)
        self._is_jpeg = image.format in ("JPEG", "MPO")
        self.metadata = Metadata("straight" if has_alpha else None, self._is_jpeg, from_camera=exif.names_camera)

    @property
    def orientation(self) -> int:
        """This decodes a PNG, whose EXIF data may follow its pixels."""
        return _exif(self._load() if self._image.format == "PNG" else self._image).orientation

    def read(self, window: Window | None = None, short_side: int | None = None) -> Pixels:
        may_reduce = self._is_jpeg and window is None
        draft = self._image.draft(None, (short_side, short_side)) if short_side and may_reduce else None
        image = self._load()  # this turns a TIFF upright and drops its tag, so it must precede `self.orientation`
        if self._is_deep:
            is_pgm16 = image.format == "PPM" and image.mode == "I"
            return self._upright_array(np.asarray(image, np.uint16 if is_pgm16 else None), window)
        image = make_upright(image if image.mode == self._mode else image.convert(self._mode), self.orientation)
        if draft:
            self._record_extent(image, draft[1][3], draft[1][2])
        return crop(image, window)

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        image, palette = self._load(), None
        if image.mode == "P":
            palette = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
            palette = np.pad(palette, ((0, 256 - len(palette)), (0, 0)))
        return self._upright_array(np.asarray(image), window), palette

    def _open(self, file: BinaryIO) -> Image.Image:
        return open_with_pillow(file)

    def _load(self) -> Image.Image:
        check_size(self.size)
        image = self._image
        if isinstance(image, TiffImageFile) and image.tile:  # allocating here avoids Pillow's pixel limit
            image.im = Image.new(image.mode, (image.tag_v2[IMAGEWIDTH], image.tag_v2[IMAGELENGTH]), None).im
        image.load()
        return image

    def _upright_array(self, values: np.ndarray, window: Window | None) -> np.ndarray:
        return crop(make_upright(np.atleast_3d(values), self.orientation), window)

    def _record_extent(self, reduced: Image.Image, height: float, width: float) -> None:
        """A reduced size is rounded up, so the last stored row and column lie partly outside the picture."""
        steps = steps_for(self.orientation)
        if steps.transpose:
            height, width = width, height
        left = reduced.width - width if steps.flip_horizontal else 0
        top = reduced.height - height if steps.flip_vertical else 0
        reduced.info[_EXTENT] = (left, top, width, height)


def extent_of(image: Image.Image) -> tuple[float, float, float, float]:
    """The picture's left, top, width and height: the whole image, unless it is a JPEG decoded at a reduced size."""
    return image.info.get(_EXTENT, (0, 0, *image.size))


class _Exif(NamedTuple):
    orientation: int = 1
    names_camera: bool = False


def _exif(image: Image.Image) -> _Exif:
    """Damaged EXIF data counts as none, as it does in a viewer."""
    try:
        tags = image.getexif()
        camera = [str(tags[tag]) for tag in (ExifTags.Base.Make, ExifTags.Base.Model) if tag in tags]
        return _Exif(tags.get(ExifTags.Base.Orientation, 1), is_ground_camera(" ".join(camera)))
    except (SyntaxError, ValueError, TypeError, struct.error):
        return _Exif()


def _header_exif(image: Image.Image) -> _Exif:
    """Found without decoding."""
    if image.format == "PNG":  # whose own getexif decodes it, so a blank image parses the header's EXIF data
        info, image = image.info, Image.new("1", (1, 1))
        image.info = info
    return _exif(image)


def _count_frames(image: Image.Image) -> int:
    """The previews and depth maps in a camera's JPEG are not frames, though the views of a stereo pair are."""
    if image.format == "TIFF":  # whose pages TiffReader has counted
        return 1
    if isinstance(image, JpegImageFile):
        try:
            pictures = (image._getmp() or {}).get(_MP_ENTRIES, ())
        except (SyntaxError, TypeError, IndexError):
            return 1
        return sum(picture["Attribute"]["MPType"].startswith("Multi-Frame") for picture in pictures)
    return getattr(image, "n_frames", 1)


def open_with_pillow(file: BinaryIO) -> Image.Image:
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
