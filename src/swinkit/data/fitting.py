"""The channels, bands and ranges that suit a data set, judged from an evenly spread sample of its images."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from PIL import Image

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._numbers import evenly_spaced
from swinkit.data.decoding import Decoded, sample
from swinkit.data.images import Source, UnreadableImage
from swinkit.data.scaling import is_same_unit, spans_8_bits, value_type_of, white_of_depth
from swinkit.models.preprocessing import Preprocessing, Ranges, ValueType

SAMPLE = 200  # images


@dataclass(frozen=True)
class InputRule:
    """The part of a model's Preprocessing that depends on its data, and the number of channels that it gives."""

    channels: int
    bands: tuple[int, ...] | None = None
    ranges: Ranges | None = None
    value_type: ValueType | None = None
    other_ranges: dict[ValueType, Ranges] | None = None
    raw_integers: bool = False

    def apply_to(self, preprocessing: Preprocessing) -> Preprocessing:
        return replace(preprocessing, **{name: value for name, value in vars(self).items() if name != "channels"})


@dataclass(frozen=True)
class _Seen:
    """One sampled image."""

    bands: int
    value_type: ValueType
    limits: np.ndarray | None  # (2, bands): the low and the high end of each band, NaN if it has no values


def fit_input(
    sources: Sequence[Source], bands: Sequence[int] | None = None, known: Preprocessing | None = None
) -> InputRule:
    """`bands` are the user's. `known` is a trained model's preprocessing, which is kept if the data is of its kind."""
    bands = tuple(bands) if bands else None
    if known is None or not (known.bands or known.ranges or known.other_ranges or len(known.mean) != 3):
        return _measure(_look_at(sources, bands), bands)
    found = _measure_as_before(sources, known) if bands in (None, known.bands) else None
    if found and _is_same_kind(found, known):
        kept = InputRule(found.channels, known.bands, known.ranges, known.value_type, known.other_ranges)
        return replace(kept, raw_integers=known.raw_integers)
    if known.ranges or known.bands:
        log.info("The model was trained on another kind of images, so its ranges and bands are not kept.")
    return found if found and bands == known.bands else _measure(_look_at(sources, bands), bands)


def _look_at(sources: Sequence[Source], bands: tuple[int, ...] | None, channels: int | None = None) -> list[_Seen]:
    seen, failure = [], None
    for index in evenly_spaced(len(sources), SAMPLE):
        try:
            image = sample(sources[index], channels=channels, bands=bands)
        except UnreadableImage as error:
            failure = error
        else:
            seen.append(_Seen(image.bands, value_type_of(image), _limits(image)))
    if not seen:
        raise SwinkitError(f"None of the images tried could be read. {failure or 'There are none'}.")
    return seen


def _measure(seen: list[_Seen], bands: tuple[int, ...] | None, channels: int | None = None) -> InputRule:
    """Grey and colour count as three channels, unless `channels` says otherwise.

    A band's range spans every sampled image's limits, so that one bright class is not cut off.
    """
    channels = channels or Counter(3 if image.bands == 1 else image.bands for image in seen).most_common(1)[0][0]
    seen = [image for image in seen if _fits(image, channels)]
    types = [kind for kind, _ in Counter(image.value_type for image in seen).most_common()]
    measured: dict[ValueType, Ranges] = {}
    for kind in types:
        limits = [image.limits for image in seen if image.value_type == kind and image.limits is not None]
        if limits:
            every = [np.broadcast_to(each, (2, channels)) for each in limits]
            lows, highs = np.nan_to_num([np.fmin.reduce(every)[0], np.fmax.reduce(every)[1]]).tolist()
            ranges = tuple((low, high if high > low else low + 1) for low, high in zip(lows, highs, strict=True))
            measured[kind] = ranges if len(types) == 1 else _full_scale(kind, ranges)
    main = measured.pop(types[0], None)
    return InputRule(channels, bands, main, types[0] if main or types[0] != "8-bit" else None, measured or None)


def _limits(image: Decoded) -> np.ndarray | None:
    """A CT's window, or else the 0.1th and 99.9th percentiles, to ignore hot pixels. None if it needs no range."""
    display = image.metadata.display
    if display and display.window:
        return np.array(display.window)[:, None] if display.hounsfield else None
    if isinstance(image.pixels, Image.Image):
        return None
    step = math.isqrt(image.pixels.shape[0] * image.pixels.shape[1]) // 256 + 1
    pixels = image.pixels[::step, ::step]
    valid = np.broadcast_to(True if image.nodata is None else ~image.nodata[::step, ::step], pixels.shape)
    limits = []
    for band in range(image.bands):
        values = pixels[..., band][valid[..., band]].astype(np.float64)
        ends = np.quantile(values, (0.001, 0.999)) if values.size else np.full(2, np.nan)
        limits.append((values.min(), values.max()) if ends[0] == ends[1] else ends)  # a few spots on a flat background
    return np.transpose(limits)


def _full_scale(kind: ValueType, ranges: Ranges) -> Ranges:
    """The range of the whole bit depth. Data that mixes value types uses it, so that a picture looks alike in all."""
    low, high = np.min(ranges), np.max(ranges)
    if kind == "hounsfield" or low < -0.1 or high > 65535:
        return ranges
    return ((0.0, 1.0 if kind == "float" and high <= 1.1 else white_of_depth(high)),) * len(ranges)


def _measure_as_before(sources: Sequence[Source], known: Preprocessing) -> InputRule | None:
    """The data's ranges under a model's own bands and channels. None if most images do not have those."""
    channels = len(known.mean)
    try:
        seen = _look_at(sources, known.bands, None if channels in (1, 3) else channels)
    except SwinkitError:
        return None
    fitting = sum(_fits(image, channels) for image in seen)
    return _measure(seen, known.bands, channels) if 2 * fitting > min(len(sources), SAMPLE) else None


def _is_same_kind(found: InputRule, known: Preprocessing) -> bool:
    """Whether the model's ranges are for the data's type and unit of values."""
    is_for_any_type = known.ranges is not None and known.value_type is None
    if is_for_any_type or found.value_type == known.value_type:
        ranges = known.ranges
    else:
        ranges = (known.other_ranges or {}).get(found.value_type or "8-bit")
    if found.ranges is None:  # plain 8-bit images, or DICOM files with windows
        if is_for_any_type and ranges:
            return found.value_type == "windowed" or spans_8_bits(ranges)
        return found.value_type == known.value_type or bool(known.other_ranges)
    if ranges is None or found.value_type == known.value_type == "hounsfield":
        return ranges is not None
    largest = np.abs(found.ranges).max()
    overlaps = np.min(found.ranges) < np.max(ranges) and np.max(found.ranges) > np.min(ranges)
    is_narrow_by_choice = is_for_any_type and np.abs(ranges).max() > 2 and largest > np.abs(ranges).max()
    return bool(overlaps and (is_same_unit(ranges, largest) or is_narrow_by_choice))


def _fits(image: _Seen, channels: int) -> bool:
    return image.bands == channels or (image.bands, channels) == (1, 3)
