"""A mask file's stored values. A pixel's code is its number or grey level, or its colour with the COLOUR bit set."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags

from swinkit.data.images import MAX_PIXELS, UnreadableImage, open_unlimited

COLOUR = 1 << 30
MISSING = -COLOUR  # the code of NaN


class Stored(NamedTuple):
    values: np.ndarray  # (H, W): codes, or indices into the palette
    palette: np.ndarray | None  # the code of each index's colour
    lossy: bool


def colour_code(red: int, green: int, blue: int) -> int:
    return int(_codes(np.array([red, green, blue], np.uint8)))


def parse_code(value: int | str) -> int:
    """Of a number, or of a colour as #rrggbb."""
    return colour_code(*bytes.fromhex(str(value)[1:])) if str(value).startswith("#") else int(value)


def show_code(code: int) -> str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else str(code)


def turned(values: np.ndarray, orientation: int) -> np.ndarray:
    """As this EXIF orientation asks."""
    values = values.T if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values and their counts. A mask has long runs, so only those are sorted."""
    flat = values.ravel()
    starts = np.r_[0, np.flatnonzero(flat[1:] != flat[:-1]) + 1]
    distinct, inverse = np.unique(flat[starts], return_inverse=True)
    return distinct.astype(np.int64), np.bincount(inverse, np.diff(starts, append=flat.size)).astype(np.int64)


def read_stored(path: str) -> Stored:
    """Decode a mask, or raise UnreadableImage."""
    try:
        return _from_tiff(path) if Path(path).suffix.lower() in (".tif", ".tiff") else _from_pillow(path)
    except UnreadableImage:
        raise
    except Exception as error:  # each decoder has exceptions of its own for a damaged file
        reason = getattr(error, "strerror", None) or f"the mask cannot be decoded ({error})"
        raise UnreadableImage(path, reason) from error


def _from_pillow(path: str) -> Stored:
    with Path(path).open("rb") as file:
        header = file.read(32)
        file.seek(0)
        image = open_unlimited(file, header)
        _check_size(path, image.height * image.width)
        image.load()
        palette = None
        if image.mode == "P":
            palette = _codes(np.array(image.getpalette(), np.uint8).reshape(-1, 3))
            palette = np.pad(palette, (0, 256 - len(palette)))
        values = _one_band(np.asarray(image), path)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return Stored(turned(values, orientation), palette, image.format in ("JPEG", "MPO"))


def _from_tiff(path: str) -> Stored:
    with tifffile.TiffFile(path) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        _check_size(path, series.size // min(page.samplesperpixel, 4))
        values = series.asarray(maxworkers=1)
        values = values.squeeze() if values.ndim > 2 else values
        if values.ndim == 3 and series.axes[-1] != "S":
            values = np.moveaxis(values, 0, 2) if series.axes[0] == "S" else values[..., None]
        palette = None
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            colours = page.colormap.T
            palette = _codes((colours >> 8 if colours.max() > 255 else colours).astype(np.uint8))
        return Stored(turned(_one_band(values, path), page.tags.valueof("Orientation", 1)), palette, False)


def _check_size(path: str, pixels: int) -> None:
    if not 0 < pixels <= MAX_PIXELS:
        raise UnreadableImage(path, f"it has {pixels:,} pixels, and a mask may have from 1 to {MAX_PIXELS:,}")


def _one_band(values: np.ndarray, path: str) -> np.ndarray:
    if values.ndim == 3 and values.dtype == np.uint8 and values.shape[2] in (2, 4):
        values, alpha = values[..., :-1], values[..., -1:]
        if alpha.min() < alpha.max():  # painted on a clear layer, perhaps in black
            values = np.where(alpha > 127, values if (values * (alpha > 127)).any() else np.uint8(255), np.uint8(0))
    if values.ndim == 3 and (values == values[..., :1]).all():
        values = values[..., 0]
    if values.ndim == 3 and values.dtype == np.uint8 and values.shape[2] == 3:
        return _codes(values)
    if values.ndim != 2:
        raise UnreadableImage(path, "a mask has one band of class values or three of 8-bit colour, and this has more")
    if values.dtype == bool:
        return values * np.uint8(255)
    if values.dtype in (np.uint8, np.uint16):
        return values
    known = np.abs(values.astype(np.float32)) < COLOUR  # not NaN, nor the extreme value that marks a gap in a map
    if (values[known] % 1).any():
        raise UnreadableImage(path, "the mask holds fractions, and classes are whole numbers")
    return np.where(known, values, np.int32(MISSING)).astype(np.int32)


def _codes(colours: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int32)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)
