"""Decoding: any image file or object becomes its upright, opaque pixels, with their stored values intact."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image

from swinkit._errors import SwinkitError
from swinkit.data.files import list_folder

MAX_PIXELS = 300_000_000
MAX_BYTES = 4 * 2**30  # of a decoded TIFF, which may have any number of bands

Source: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | torch.Tensor
# 8-bit grey and colour stay in Pillow, which resizes them without a copy. All else is an array, (H, W, bands).
Pixels: TypeAlias = Image.Image | np.ndarray
Warn: TypeAlias = Callable[[str], None]

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_TURNS = {  # what each EXIF orientation asks for
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPS, _FLIPS_DOWN, _FLIPS_ACROSS = (5, 6, 7, 8), (3, 4, 7, 8), (2, 3, 6, 7)  # the same, as steps in that order
_EXTENT, _FULL_SIZE = "swinkit_extent", "swinkit_full_size"


class UnreadableImage(SwinkitError):
    """One image cannot be used. Whoever reads many names it and goes on."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def name_of(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else "an image in memory"


def bands_of(pixels: Pixels) -> int:
    return len(pixels.getbands()) if isinstance(pixels, Image.Image) else pixels.shape[2]


def extent_of(image: Image.Image) -> tuple[float, float, float, float]:
    """Left, top, width and height of the picture: all of the image, unless it is a JPEG that was decoded small."""
    return image.info.get(_EXTENT, (0, 0, *image.size))


def full_size_of(image: Image.Image) -> tuple[int, int]:
    """The upright picture's height and width, also where it is a JPEG that was decoded small."""
    return image.info.get(_FULL_SIZE, (image.height, image.width))


def white_of(dtype: np.dtype) -> float:
    return 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)


def read_image(
    source: Source, *, channels: int | None = None, short_side: int | None = None, warn: Warn = lambda text: None
) -> Pixels:
    """Decode an image, or raise UnreadableImage.

    `channels` is what the model takes: a band marked as transparency is kept as data when that makes the count right.
    With `short_side`, a large JPEG may be decoded at a fraction of its size, though never below that.
    """
    try:
        if isinstance(source, str | os.PathLike):
            if Path(source).is_dir():
                list_folder(os.fspath(source))  # raises if that is why nothing was found in it
                raise _Refused("the folder holds no images")
            with Path(source).open("rb") as file:
                return _from_file(file, channels, short_side, warn)
        if isinstance(source, Image.Image):
            return _from_pillow(source, channels, warn)
        return _from_array(source, channels, warn)
    except _Refused as error:
        raise UnreadableImage(name_of(source), str(error)) from None
    except MemoryError:
        raise UnreadableImage(name_of(source), "there is not enough memory to decode it") from None
    except Exception as error:  # each decoder has exceptions of its own for a damaged file
        reason = getattr(error, "strerror", None) or f"the file is damaged or cut off ({error})"
        raise UnreadableImage(name_of(source), reason) from error


class _Refused(Exception):
    """The reason why an image is not read."""


def _check_size(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise _Refused(f"it is {width:,} x {height:,} pixels, and an image may have from 1 to {MAX_PIXELS:,}")


def _from_file(file: BinaryIO, channels: int | None, short_side: int | None, warn: Warn) -> Pixels:
    header = file.read(32)
    file.seek(0)
    if header.startswith(_TIFF_SIGNATURES):
        with tifffile.TiffFile(file) as tiff:
            if _holds_plain_bands(tiff.pages.first):
                return _from_tiff(tiff, channels, warn)
        file.seek(0)
    image = open_unlimited(file, header)
    _check_size(image.height, image.width)
    if image.format == "PNG" and header[24] == 16:  # Pillow would keep 8 of the bits of a colour image
        import imagecodecs

        orientation = image.getexif().get(ExifTags.Base.Orientation)
        file.seek(0)
        bands = np.atleast_3d(imagecodecs.png_decode(file.read()))
        return _finish(bands, orientation, channels, warn, alpha=bands.shape[2] in (2, 4))
    if image.format != "MPO" and getattr(image, "is_animated", False):  # a phone's MPO adds only a preview
        warn("it has several pages or frames, and only the first is read")
    stored = image.size
    reduced = image.draft(None, (short_side, short_side)) if short_side else None
    pixels = _from_pillow(image, channels, warn)
    if reduced and isinstance(pixels, Image.Image):
        # The reduced size is rounded up, so the stored last row and column lie partly outside the picture.
        orientation, (_, _, width, height) = image.getexif().get(ExifTags.Base.Orientation), reduced[1]
        if orientation in _SWAPS:
            width, height = height, width
        left = pixels.width - width if orientation in _FLIPS_ACROSS else 0
        top = pixels.height - height if orientation in _FLIPS_DOWN else 0
        pixels.info[_EXTENT] = left, top, width, height
        pixels.info[_FULL_SIZE] = stored if orientation in _SWAPS else stored[::-1]
    return pixels


def open_unlimited(file: BinaryIO, header: bytes) -> Image.Image:
    """`Image.open` without its pixel limit, which is below a 200-megapixel photo and can only be raised globally."""
    if not header:
        raise _Refused("the file is empty")
    Image.init()
    for factory, accepts in (Image.OPEN[name] for name in _FORMATS if name in Image.OPEN):
        if accepts is not None and accepts(header) is True:
            return factory(file, "")
    raise _Refused("it is not a JPEG, PNG, TIFF, WebP, GIF, BMP, AVIF or PNM image")


def _from_pillow(image: Image.Image, channels: int | None, warn: Warn) -> Pixels:
    _check_size(image.height, image.width)
    image.load()  # this turns a TIFF upright and drops its tag, so it comes first
    orientation = image.getexif().get(ExifTags.Base.Orientation)
    if image.mode.startswith(("I", "F")):
        deep_pgm = image.format == "PPM" and image.mode == "I"
        return _finish(np.atleast_3d(np.asarray(image, np.uint16 if deep_pgm else None)), orientation, channels, warn)
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = image.convert(mode + "A")
        if channels != len(image.mode):
            image, transparent = Image.new(mode, image.size, "white"), image
            image.paste(transparent, mask=transparent)
    elif image.mode != mode:
        image = image.convert(mode)
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    return image if image.mode == mode else np.asarray(image)


def _holds_plain_bands(page: tifffile.TiffPage) -> bool:
    """Pillow reads the other kinds: palette, CMYK, YCbCr, Lab and those of under 8 bits."""
    kinds = tifffile.PHOTOMETRIC
    return page.photometric in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB) and np.min(page.bitspersample) >= 8


def _from_tiff(tiff: tifffile.TiffFile, channels: int | None, warn: Warn) -> Pixels:
    page, series = tiff.pages.first, tiff.series[0]
    # The axes besides rows and columns are samples (S), channels (C), unnamed (Q), or pages, slices and times.
    others = [axis for axis, length in zip(series.axes, series.shape, strict=True) if axis not in "YX" and length > 1]
    part = series if others in ([], ["S"], ["C"], ["Q"]) else page
    if part is page or len(tiff.series) > 1:
        warn("it has several pages or frames, and only the first is read")
    axes = [(axis, length) for axis, length in zip(part.axes, part.shape, strict=True) if axis in "YX" or length > 1]
    shape = tuple(length for _, length in axes)
    # An (H, W, bands) array saved with no description is stored as H pages, so an unnamed axis goes by its length.
    bands_first = len(axes) == 3 and (shape[0] <= shape[2] if axes[0][0] == "Q" else axes[0][0] != "Y")
    _check_size(*(shape[1:3] if bands_first else shape[:2]))
    if part.nbytes > MAX_BYTES:
        raise _Refused(f"its bands take {part.nbytes / 2**30:.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > tiff.filehandle.size:
        raise _Refused("the file is cut off")
    bands = np.atleast_3d(part.asarray(maxworkers=1).reshape(shape))
    if bands_first:
        bands = np.moveaxis(bands, 0, 2)
    missing = bands == page.nodata if "GDAL_NODATA" in page.tags and page.nodata != 0 else np.False_
    if bands.dtype.kind in "if" and missing.any():
        bands = np.where(missing, np.float32("nan"), bands)
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE:
        bands = (2**page.bitspersample - 1 if bands.dtype.kind == "u" else white_of(bands.dtype)) - bands
    kinds, extra = tifffile.EXTRASAMPLE, tuple(page.extrasamples)
    alpha = extra in ((kinds.ASSOCALPHA,), (kinds.UNASSALPHA,))
    orientation = page.tags.valueof("Orientation")
    return _finish(bands, orientation, channels, warn, alpha=alpha, premultiplied=extra == (kinds.ASSOCALPHA,))


def _from_array(source: Any, channels: int | None, warn: Warn) -> Pixels:
    """Bands come last in an array and first in a tensor, unless only the other axis can be the bands."""
    bands_first = isinstance(source, torch.Tensor)
    if bands_first:
        source = source.detach().cpu()
        source = (source.float() if source.is_floating_point() else source).numpy()
    if source.ndim not in (2, 3):
        raise _Refused(f"its shape is {source.shape}, and an image has two or three axes")
    if source.ndim == 3:
        first, last = (length in (1, 3, 4, channels) for length in source.shape[::2])
        if bands_first if first == last else first:
            source = np.moveaxis(source, 0, 2)
    bands = np.atleast_3d(source)
    _check_size(*bands.shape[:2])
    return _finish(bands, None, channels, warn, alpha=bands.shape[2] == 4 and bands.dtype == np.uint8)


def _finish(
    bands: np.ndarray,
    orientation: Any,
    channels: int | None,
    warn: Warn,
    *,
    alpha: bool = False,
    premultiplied: bool = False,
) -> Pixels:
    if bands.dtype == bool:
        bands = bands * np.uint8(255)
    if bands.dtype.kind not in "uif":
        raise _Refused(f"its values are {bands.dtype}, not real numbers")
    if alpha and channels != bands.shape[2]:
        # Many writers mark any fourth band, near infrared included, as transparency.
        is_mask = _looks_like_a_mask(bands[..., -1])
        if channels and not is_mask:
            warn("its last band is taken for transparency, but may be data; a model with one more channel would use it")
        if channels or is_mask:
            bands = _on_white(bands, premultiplied)
    if orientation in _SWAPS:
        bands = bands.swapaxes(0, 1)
    bands = bands[:: -1 if orientation in _FLIPS_DOWN else 1, :: -1 if orientation in _FLIPS_ACROSS else 1]
    if bands.dtype == np.uint8 and bands.shape[2] in (1, 3):
        return Image.fromarray(bands if bands.shape[2] == 3 else bands[..., 0])
    return bands


def _looks_like_a_mask(band: np.ndarray) -> bool:
    """Most of a real mask is clear or opaque, or all of it is the same."""
    step = math.isqrt(band.size) // 256 + 1
    sample = band[::step, ::step]
    return bool(np.isin(sample, (0, white_of(band.dtype))).mean() > 0.5 or sample.min() == sample.max())


def _on_white(bands: np.ndarray, premultiplied: bool) -> np.ndarray:
    white = white_of(bands.dtype)
    if bands[..., -1].min() == white:
        return bands[..., :-1]
    opacity = (bands[..., -1:] / np.float32(white)).clip(0, 1)
    mixed = bands[..., :-1] * (1 if premultiplied else opacity) + white * (1 - opacity)
    return mixed if bands.dtype.kind == "f" else mixed.round().clip(max=white).astype(bands.dtype)
