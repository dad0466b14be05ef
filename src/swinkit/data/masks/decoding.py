"""Decoding a mask to one integer code per pixel: its stored number, or its RGB colour with the COLOUR bit set."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from swinkit.data.images import open_image
from swinkit.data.readers.base import ImageError, Window, crop

COLOUR = 1 << 30
MISSING = -COLOUR  # the code of NaN


class DecodedMask(NamedTuple):
    values: np.ndarray  # (H, W): codes, or indices into the palette
    palette: np.ndarray | None  # the code of each index's colour
    lossy: bool
    nodata: int | None = None  # the value that the file declares as no data


class MaskHistogram(NamedTuple):
    """The distinct codes in one mask, and their pixel counts."""

    path: str
    codes: np.ndarray
    counts: np.ndarray
    colours: np.ndarray | None  # of the codes, if those index a palette
    lossy: bool
    nodata: int | None = None  # the value that its file declares as no data
    checksum: int = 0

    def without_nodata(self) -> "MaskHistogram":
        """With MISSING for that value."""
        is_nodata = self.codes == self.nodata
        codes = np.where(is_nodata, MISSING, self.codes)
        order = np.argsort(codes)
        colours = None if self.colours is None else np.where(is_nodata, MISSING, self.colours)[order]
        return self._replace(codes=codes[order], counts=self.counts[order], colours=colours)


def colour_code(red: int, green: int, blue: int) -> int:
    return int(_colour_codes(np.array([red, green, blue], np.uint8)))


def parse_code(value: int | str) -> int:
    """The code of a number, or of a colour written as #rrggbb."""
    return colour_code(*bytes.fromhex(str(value)[1:])) if str(value).startswith("#") else int(value)


def show_code(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


def histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values and their counts. A mask has long runs, so only those are sorted."""
    flat = values.ravel()
    starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]
    distinct, inverse = np.unique(flat[starts], return_inverse=True)
    return distinct.astype(np.int64), np.bincount(inverse, np.diff(starts, append=flat.size)).astype(np.int64)


def read_mask(path: str, window: Window | None = None) -> DecodedMask:
    """Decode a mask, or raise UnreadableImage."""
    with open_image(path) as reader:
        metadata = reader.metadata
        if window and not reader.windowed:
            whole, palette = _decode_once(path, Path(path).stat().st_mtime_ns)
            values = crop(whole, window)
        else:
            values, palette = reader.read_raw(window)
        is_a_code = metadata.nodata is not None and abs(metadata.nodata) < COLOUR and metadata.nodata % 1 == 0
        nodata = int(metadata.nodata or 0) if is_a_code else None
        return DecodedMask(
            _one_band(values), None if palette is None else _colour_codes(palette), metadata.lossy, nodata
        )


@lru_cache(maxsize=2)
def _decode_once(path: str, version: int) -> tuple[np.ndarray, np.ndarray | None]:
    """For a scene's mask that cannot be read by window, such as a PNG, and is wanted for each of its blocks."""
    with open_image(path) as reader:
        return reader.read_raw()


def _one_band(values: np.ndarray) -> np.ndarray:
    """(H, W, bands) to (H, W) codes."""
    if values.dtype == np.uint8 and values.shape[2] in (2, 4):
        values, alpha = values[..., :-1], values[..., -1:]
        if alpha.min() < alpha.max():  # painted on a transparent layer; paint that is all black becomes white
            values = np.where(alpha > 127, values if (values * (alpha > 127)).any() else np.uint8(255), np.uint8(0))
    if values.shape[2] > 1 and not (values == values[..., :1]).all():
        if values.dtype == np.uint8 and values.shape[2] == 3:
            return _colour_codes(values)
        raise ImageError("a mask has one band of class values or three of 8-bit colour, and this has more")
    values = values[..., 0]
    if values.dtype == bool:
        return values * np.uint8(255)
    if values.dtype in (np.uint8, np.uint16):
        return values
    known = np.abs(values.astype(np.float32)) < COLOUR  # false at NaN and at huge no-data values
    if (values[known] % 1).any():
        raise ImageError("the mask holds fractions, and classes are whole numbers")
    return np.where(known, values, np.int32(MISSING)).astype(np.int32)


def _colour_codes(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int32)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)
