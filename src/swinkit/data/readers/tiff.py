"""TIFF files of any depth and number of bands, through tifffile."""

from typing import BinaryIO

import numpy as np
import tifffile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from swinkit.data.readers.base import FileReader, ImageError, Metadata, Pixels, Window, check_size, crop, white_level
from swinkit.data.readers.orientation import make_upright, upright_size
from swinkit.data.readers.pillow import PillowReader

MAX_BYTES = 4 * 2**30  # once decoded; the pixel limit is not enough, since there may be any number of bands

# ModelPixelScale, ModelTiepoint, ModelTransformation, GeoKeyDirectory, GDAL_NODATA and RPCCoefficient.
_GEO_TAGS = (33550, 33922, 34264, 34735, 42113, 50844)


class TiffReader(FileReader):
    formats = ("TIFF",)
    suffixes = (".tif", ".tiff")

    @staticmethod
    def recognises(header: bytes) -> bool:
        return header.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))

    def __init__(self, file: BinaryIO) -> None:
        self._tiff = tiff = tifffile.TiffFile(file)
        page, series = tiff.pages.first, tiff.series[0]
        if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > tiff.filehandle.size:
            raise ImageError("the file is cut off")
        self._file, self._page = file, page
        # Pillow converts the other kinds to grey or RGB: palette, CMYK, YCbCr, Lab, and fewer than 8 bits.
        is_direct = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB)
        self._needs_pillow = not is_direct or np.min(page.bitspersample) < 8

        # One axis of samples (S), channels (C) or unnamed (Q) is the bands. Any other holds pages, slices or times.
        self._extra_axes = "".join(axis for axis, _ in _axes(series) if axis not in "YX")
        is_one_image = self._extra_axes in ("", "S") or (self._extra_axes in ("C", "Q") and not self._needs_pillow)
        self._data = series if is_one_image else page
        axes, shape = zip(*_axes(self._data), strict=True)
        self._shape = shape
        # An (H, W, bands) array saved with no description is stored as H pages, so an unnamed axis goes by its length.
        self._bands_first = len(shape) == 3 and (shape[0] <= shape[2] if axes[0] == "Q" else axes[0] != "Y")
        height, width, self.bands = (*shape[1:], shape[0]) if self._bands_first else (*shape, 1)[:3]
        self.size = upright_size((height, width), self.orientation)

        extra = tuple(page.extrasamples)
        premultiplied, straight = extra == (EXTRASAMPLE.ASSOCALPHA,), extra == (EXTRASAMPLE.UNASSALPHA,)
        if self._needs_pillow:
            self.bands = (1 if is_direct and page.photometric != PHOTOMETRIC.RGB else 3) + straight
        self.metadata = Metadata(
            alpha="premultiplied" if premultiplied else "straight" if straight else None,
            multi_frame=not is_one_image or len(tiff.series) > 1,
            georeferenced=any(tag in page.tags for tag in _GEO_TAGS),
        )

    @property
    def orientation(self) -> int:
        return self._page.tags.valueof("Orientation", 1)

    def read(self, window: Window | None = None, short_side: int | None = None) -> Pixels:
        if self._needs_pillow:
            return PillowReader(self._file).read(window)
        page, values = self._page, self._decode(window)
        has_nodata = "GDAL_NODATA" in page.tags and page.nodata != 0 and values.dtype.kind in "if"
        if has_nodata and (missing := values == page.nodata).any():
            values = np.where(missing, np.float32("nan"), values)
        if page.photometric == PHOTOMETRIC.MINISWHITE:
            values = (2**page.bitspersample - 1 if values.dtype.kind == "u" else white_level(values.dtype)) - values
        return values

    def read_raw(self, window: Window | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        if self._extra_axes not in ("", "S"):
            raise ImageError("a mask has one page, and this has more")
        palette = None
        if self._page.photometric == PHOTOMETRIC.PALETTE and self._page.colormap is not None:
            colours = self._page.colormap.T  # 16-bit by the standard, but some writers store 8-bit values
            palette = (colours >> 8 if colours.max() > 255 else colours).astype(np.uint8)
        return self._decode(window), palette

    def close(self) -> None:
        self._tiff.close()

    def _decode(self, window: Window | None) -> np.ndarray:
        check_size(self.size)
        if (size := self._data.nbytes) > MAX_BYTES:
            raise ImageError(f"its bands take {size / 2**30:.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB")
        values = np.atleast_3d(self._data.asarray(maxworkers=1).reshape(self._shape))
        if self._bands_first:
            values = np.moveaxis(values, 0, 2)
        return crop(make_upright(values, self.orientation), window)


def _axes(data: tifffile.TiffPage | tifffile.TiffPageSeries) -> list[tuple[str, int]]:
    """The name and length of the rows (Y), the columns (X), and each other axis that is longer than 1."""
    return [(axis, length) for axis, length in zip(data.axes, data.shape, strict=True) if axis in "YX" or length > 1]
