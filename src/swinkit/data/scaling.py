"""Which stored values are black and white, for one image and one model, and scaling them to 0 and 1."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from swinkit.data.decoding import Decoded
from swinkit.data.readers.base import HUGE, ImageError, white_level
from swinkit.models.preprocessing import Preprocessing, Ranges, ValueType, fits_channels

SCALE_TOLERANCE = 8  # values this many times larger or smaller than a model's ranges are in another unit
_DEPTHS = (8, 10, 12, 14)  # that cameras and scanners store in 16-bit files
_LUMA = (0.299, 0.587, 0.114)  # Pillow's weights

Notify = Callable[[str], None]


class Scale(NamedTuple):
    ranges: Ranges | None  # None for plain 8-bit images, which need no scaling
    clip: bool = True


def value_type_of(image: Decoded) -> ValueType:
    display = image.metadata.display
    if display and (display.hounsfield or display.window):
        return "hounsfield" if display.hounsfield else "windowed"
    return "8-bit" if image.dtype == np.uint8 else "float" if image.dtype.kind == "f" else "integer"


def choose_scale(image: Decoded, preprocessing: Preprocessing, notify: Notify) -> Scale:
    """The model's ranges if they are meant for such an image, or else the image's own. Raises ImageError."""
    channels, kind = len(preprocessing.mean), value_type_of(image)
    if not fits_channels(image.bands, channels):
        advice = "; choose among them with --bands" * (image.bands > channels)
        raise ImageError(f"it has {image.bands} band{'s' * (image.bands > 1)}, and the model takes {channels}{advice}")
    ranges, trained_on = preprocessing.ranges, preprocessing.value_type
    if other := (preprocessing.other_ranges or {}).get(kind):
        return Scale(other)
    if ranges and kind == trained_on:
        return Scale(ranges)
    if ranges and trained_on is None and (kind != "8-bit" or _suits_8_bits(ranges, image)):
        return Scale(_given_ranges(image, ranges))
    if ranges and trained_on not in (None, "8-bit") and kind not in ("8-bit", "windowed"):
        _check_same_unit(image, ranges)
        return Scale(ranges)
    if ranges is None or trained_on != "8-bit":
        if isinstance(image.pixels, Image.Image) and kind == "8-bit":
            return Scale(None)
        return Scale((_own_range(image, preprocessing, notify),) * channels, clip=image.metadata.display is not None)
    black, white = _own_range(image, preprocessing, notify)  # the model's 8-bit ranges are shares of this
    return Scale(tuple(map(tuple, (black + np.array(ranges) / 255 * (white - black)).tolist())))


def scaled_planes(image: Decoded, scale: Scale, preprocessing: Preprocessing) -> Iterator[Image.Image]:
    """The image in pieces that Pillow can resize: an 8-bit image whole, or else each band scaled to floats."""
    pixels, limits, channels = image.pixels, scale.ranges, len(preprocessing.mean)
    if limits is None:
        assert isinstance(pixels, Image.Image)
        yield pixels.convert("L") if channels == 1 else pixels
        return
    bands = np.atleast_3d(np.asarray(pixels))
    blank = _blanked(image, bands, preprocessing)
    if bands.shape[2] == 1 and len(set(limits)) == 1:
        limits = limits[:1]  # grey is repeated after it is resized
    to_grey = channels == 1 and bands.shape[2] == 3
    for channel, (low, high) in enumerate(limits):
        band = slice(None) if to_grey else channel % bands.shape[2]
        stored = bands[..., band] if blank is None else np.where(blank[..., band], np.float32(low), bands[..., band])
        plane = (stored @ np.array(_LUMA, np.float32) if to_grey else stored).astype(np.float32, order="C")
        plane -= low
        plane /= high - low
        scaled = Image.fromarray(plane.clip(0, 1, out=plane) if scale.clip else plane)
        scaled.info = getattr(pixels, "info", {})
        yield scaled


def is_same_unit(ranges: Ranges, largest: float) -> bool:
    """Whether values of up to this magnitude are about as large as those that the ranges are for."""
    return 1 / SCALE_TOLERANCE <= largest / np.abs(ranges).max() <= SCALE_TOLERANCE


def spans_8_bits(ranges: Ranges) -> bool:
    return bool(np.max(ranges) > 2 and max(np.max(ranges), np.ptp(ranges)) <= 2 * 255)


def white_of_depth(highest: float) -> float:
    """White in the smallest usual bit depth that holds this value."""
    return next((2.0**bits - 1 for bits in _DEPTHS if highest < 2**bits), 65535.0)


def _blanked(image: Decoded, bands: np.ndarray, preprocessing: Preprocessing) -> np.ndarray | None:
    """The no-data values to set to black. 8-bit images are left alone, since real colours also reach 0 and 255."""
    if image.nodata is None or bands.dtype == np.uint8:
        return None
    if preprocessing.raw_integers and (bands.dtype.kind == "u" or not image.metadata.nodata):
        return ~(np.abs(bands) < np.float32(HUGE)) if bands.dtype.kind == "f" else None
    return np.broadcast_to(image.nodata, bands.shape)


def _suits_8_bits(ranges: Ranges, image: Decoded) -> bool:
    """Whether ranges of no stated type can be meant for this 8-bit image, and not for deeper ones or floats."""
    return spans_8_bits(ranges) or (np.max(ranges) <= 2 and image.file_values().max(initial=0) <= SCALE_TOLERANCE)


def _given_ranges(image: Decoded, ranges: Ranges) -> Ranges:
    """Ranges from a user or a format 1 model refer to stored values, so they are inverted where the image was."""
    display = image.metadata.display
    if display and (total := display.inverted_from) is not None:
        return tuple((total - high, total - low) for low, high in ranges)
    if image.dtype.kind == "f" and np.min(ranges) > 2 and 0 < image.file_values().max(initial=0) <= 1.1:
        _check_same_unit(image, ranges)
    return ranges


def _check_same_unit(image: Decoded, ranges: Ranges) -> None:
    values = image.file_values()
    if not values.size:
        return
    low, high = np.quantile(values.ravel()[:: values.size // 2**16 | 1], (0.001, 0.999))
    if (largest := max(abs(low), abs(high))) and not is_same_unit(ranges, largest):
        raise ImageError(
            f"it holds {image.dtype.name} values from {values.min():g} to {values.max():g}, and the model takes values "
            f"from {np.min(ranges):g} to {np.max(ranges):g}; convert it, or say which are black and white with --range"
        )


def _own_range(image: Decoded, preprocessing: Preprocessing, notify: Notify) -> tuple[float, float]:
    """The stored values that mean black and white in this file."""
    metadata, dtype = image.metadata, image.dtype
    if metadata.display and metadata.display.window:
        return metadata.display.window
    if metadata.bits and not preprocessing.raw_integers:
        return 0.0, 2.0**metadata.bits - 1
    if dtype == np.uint8 or not (values := image.file_values()).size:
        return 0.0, white_level(dtype)
    low, high, white = float(values.min()), float(values.max()), white_level(dtype)
    if metadata.display:  # as a DICOM viewer shows a file with no window
        return low, high if high > low else low + 1
    found = f"{dtype.name} values from {low:g} to {high:g}"
    if (low < -0.1 or high > 1.1) if dtype.kind == "f" else dtype.itemsize > 2:
        raise ImageError(f"it holds {found}; say which are black and white with --range LO HI")
    if dtype.kind == "f" or dtype.itemsize == 1 or not 0 < high <= white / 4:
        return 0.0, white
    if preprocessing.raw_integers:
        notify(f"it uses little of the 16-bit range ({found}), so it looks dark; give --range LO HI")
    elif not _was_widened(values):
        white = white_of_depth(high)
        notify(f"it is read at the bit depth that it uses ({found}, so white is {white:g}); --range overrules that")
    return 0.0, white


def _was_widened(values: np.ndarray) -> bool:
    """Whether shallower values were shifted or multiplied up to 16 bits, so that a dark image is truly dark."""
    return not np.bitwise_or.reduce(values, axis=None) & 3 or not (values % 257).any()
