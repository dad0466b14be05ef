"""TIFF files of any depth and number of bands: whole through tifffile, and by window through rasterio."""

import math
import os
import re
from functools import cached_property
from importlib.util import find_spec
from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from swinkit.data.readers.base import (
    FileReader,
    ImageError,
    Metadata,
    Pixels,
    Size,
    Window,
    check_single,
    check_size,
    crop,
    is_ground_camera,
    path_of,
    size_of,
    white_level,
)
from swinkit.data.readers.gdal import GdalReader
from swinkit.data.readers.offline import driver_for
from swinkit.data.readers.orientation import make_upright, upright_size
from swinkit.data.readers.pillow import PillowReader

# ModelPixelScale, ModelTiepoint, ModelTransformation, GeoKeyDirectory, GDAL_NODATA and RPCCoefficient.
_GEO_TAGS = (33550, 33922, 34264, 34735, 42113, 50844)
_DIRECT = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)
_GDAL_COMPRESSIONS = {  # those in rasterio's wheels; tifffile decodes more
    *(COMPRESSION.NONE, COMPRESSION.LZW, COMPRESSION.PACKBITS, COMPRESSION.DEFLATE, COMPRESSION.ADOBE_DEFLATE),
    *(COMPRESSION.ZSTD, COMPRESSION.LERC, COMPRESSION.JPEG, COMPRESSION.WEBP, COMPRESSION.CCITTFAX4),
}
_SLIDE_PREVIEWS = ("Thumbnail", "Label", "Macro", "Overview", "Map")  # tifffile's names for a slide scanner's extras


class TiffReader(FileReader):
    formats = ("TIFF",)
    suffixes = (".tif", ".tiff")

    @staticmethod
    def recognises(header: bytes) -> bool:
        return driver_for(header) == "GTiff"

    def __init__(self, file: BinaryIO) -> None:
        self._tiff = tiff = tifffile.TiffFile(file)
        images = [series for series in tiff.series if not _is_auxiliary(series)] or tiff.series[:1]
        self._file, self._series, page = file, images[0], images[0].keyframe
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > tiff.filehandle.size:
            raise ImageError("the file is cut off")
        self._page, self._bits = page, int(np.min(page.bitspersample))
        # JPEG's decoder gives RGB. Pillow converts the other kinds: CMYK, Lab and uncompressed YCbCr.
        is_jpeg, is_planar = page.compression == COMPRESSION.JPEG, page.planarconfig == PLANARCONFIG.SEPARATE
        decodes_to_rgb = is_jpeg and not is_planar and page.photometric == PHOTOMETRIC.YCBCR
        self._needs_pillow = page.photometric not in _DIRECT and not decodes_to_rgb
        if is_jpeg and is_planar and page.photometric == PHOTOMETRIC.RGB:
            page.photometric = PHOTOMETRIC.MINISBLACK  # or tifffile would decode each grey plane as colour
        self._palette = _palette(page)

        # One axis of samples (S), channels (C) or unnamed (Q) is the bands. Any other holds pages, slices or times.
        axes, self._shape = zip(*_axes(self._series), strict=True)
        self._extra_axes = "".join(axis for axis in axes if axis not in "YX")
        holds_bands = self._extra_axes in ("C", "Q") and not self._needs_pillow and self._palette is None
        if len(images) > 1 or not (holds_bands or self._extra_axes in ("", "S")):
            check_single(sum(series.size // series.keyframe.size for series in images), "pages or slices")
        # An (H, W, bands) array saved with no description is stored as H pages, so an unnamed axis goes by its length.
        shape = self._shape
        self._bands_first = len(shape) == 3 and (shape[0] <= shape[2] if axes[0] == "Q" else axes[0] != "Y")
        height, width, self.bands = (*shape[1:], shape[0]) if self._bands_first else (*shape, 1)[:3]
        self.size = upright_size((height, width), self.orientation)

        extra = tuple(page.extrasamples)[-1:]
        premultiplied, straight = extra == (EXTRASAMPLE.ASSOCALPHA,), extra == (EXTRASAMPLE.UNASSALPHA,)
        if self._needs_pillow or self._palette is not None:
            self.bands = 3 + straight
        self.metadata = Metadata(
            alpha="premultiplied" if premultiplied else "straight" if straight else None,
            georeferenced=any(tag in page.tags for tag in _GEO_TAGS),
            nodata=_nodata(page),
            from_camera=is_ground_camera(str(page.tags.valueof("Make", ""))),
            bits=self._bits if 8 < self._bits < 16 else None,
        )

    @property
    def orientation(self) -> int:
        return self._page.tags.valueof("Orientation", 1)

    @cached_property
    def windowed(self) -> bool:
        """GDAL reads only the first page, as it is stored, and rasterio takes only paths that are valid Unicode."""
        page, path = self._page, path_of(self._file)
        is_as_stored = self.orientation == 1 and self.size == (page.imagelength, page.imagewidth)
        is_plain = self._extra_axes in ("", "S") and page.index == 0 and is_as_stored and not self._needs_pillow
        is_named = path is not None and not re.search("[\ud800-\udfff]", os.path.abspath(path))  # noqa: PTH100
        return bool(is_plain and is_named and page.compression in _GDAL_COMPRESSIONS and find_spec("rasterio"))

    def read(self, window: Window | None = None, short_side: int | None = None) -> Pixels:
        return PillowReader(self._file).read(window) if self._needs_pillow else self._shown(self._decode(window))

    def read_reduced(self, window: Window | None, size: Size) -> np.ndarray:
        return self._shown(self._gdal.read_stored(window, size))

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        if self._extra_axes not in ("", "S"):
            raise ImageError("a mask has one page, and this has more")
        return self._decode(window), self._palette

    def find_nodata(self, pixels: Pixels, window: Window | None) -> np.ndarray | None:
        masks = (series for series in self._tiff.series if series.keyframe.is_mask)
        mask = next((series for series in masks if series.shape == self._series.keyframe.shaped[2:4]), None)
        is_as_stored = self._palette is None and self._page.photometric != PHOTOMETRIC.MINISWHITE
        if mask is None and (is_as_stored or self.metadata.nodata is None):
            return super().find_nodata(pixels, window)
        if self.windowed and (window or size_of(pixels) != self.size):
            return self._gdal.read_mask(window, size_of(pixels))
        if mask is None:
            return super().find_nodata(self._decode(window), window)
        return crop(make_upright(mask.asarray(maxworkers=1)[..., None] == 0, self.orientation), window)

    def close(self) -> None:
        self._tiff.close()
        if "_gdal" in vars(self):
            self._gdal.close()

    @cached_property
    def _gdal(self) -> GdalReader:
        return GdalReader(self._file)

    def _decode(self, window: Window | None) -> np.ndarray:
        if window and self.windowed:
            values = self._gdal.read_stored(window)
            return values.astype(bool) if self._bits == 1 else values
        try:
            check_size(self.size, self._series.nbytes // max(math.prod(self.size), 1))
        except ImageError as error:
            advice = "" if find_spec("rasterio") else "; to read it in parts, pip install 'swinkit[geo]'"
            raise ImageError(f"{error}{advice}") from None
        values = np.atleast_3d(self._series.asarray(maxworkers=1).reshape(self._shape))
        if self._bands_first:
            values = np.moveaxis(values, 0, 2)
        return crop(make_upright(values, self.orientation), window)

    def _shown(self, values: np.ndarray) -> np.ndarray:
        """Stored values as a viewer shows them."""
        if self._palette is not None:
            colours = self._palette[values[..., 0].astype(np.uint16)]
            return np.dstack([colours, values[..., -1:]]) if self.bands == 4 else colours
        white = 2**self._bits - 1 if values.dtype.kind in "ub" else white_level(values.dtype)
        if self._bits < 8:
            values, white = (values * np.float32(255 / white)).round().astype(np.uint8), 255
        return white - values if self._page.photometric == PHOTOMETRIC.MINISWHITE else values


def _is_auxiliary(series: tifffile.TiffPageSeries) -> bool:
    """Whether it is a no-data mask or a smaller copy, and so not a page of its own."""
    return series.keyframe.is_mask or series.keyframe.is_reduced or series.name in _SLIDE_PREVIEWS


def _axes(series: tifffile.TiffPageSeries) -> list[tuple[str, int]]:
    """The name and length of the rows (Y), the columns (X), and each other axis that is longer than 1."""
    lengths = zip(series.axes, series.shape, strict=True)
    return [(axis, length) for axis, length in lengths if axis in "YX" or length > 1]


def _palette(page: tifffile.TiffPage) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    colours = page.colormap.T  # 16-bit by the standard, but some writers store 8-bit values
    return (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)


def _nodata(page: tifffile.TiffPage) -> float | None:
    """tifffile's own `nodata` is 0 where the tag is absent or does not fit the type."""
    try:
        return float(page.tags.valueof("GDAL_NODATA", "").replace(",", "."))
    except ValueError:
        return None
