"""Masks as COCO's run-length encoding, and the packed bytes in which they are stored until they are needed.

A packed mask is b"R" and compressed run lengths, or b"P" and polygons as float32, each after its count of numbers.
"""

import warnings
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

Rle: TypeAlias = dict[str, Any]  # {"size": [height, width], "counts": text}, down the columns


def _coco_mask() -> Any:
    from pycocotools import mask

    return mask


def _as_text(rle: Rle) -> Rle:
    return {"size": list(map(int, rle["size"])), "counts": rle["counts"].decode()}


def encode(mask: np.ndarray) -> Rle:
    return _as_text(_coco_mask().encode(np.asfortranarray(mask, np.uint8)))


def decode(rle: Rle) -> np.ndarray:
    """Zeros and ones, (H, W)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' arrays predate NumPy 2's `copy` argument
        return _coco_mask().decode(rle)


def area_of(rle: Rle) -> float:
    return float(_coco_mask().area(rle))


def share_inside(part: Rle, whole: Rle) -> float:
    return _coco_mask().iou([part], [whole], [True]).item()


def box_of(rle: Rle) -> tuple[float, float, float, float]:
    left, top, width, height = _coco_mask().toBbox(rle).tolist()
    return left, top, left + width, top + height


def runs_of(rle: Rle) -> np.ndarray:
    """The lengths of the runs of zeros and of ones, in turn."""
    return _decompress_runs(rle["counts"])


def from_runs(runs: np.ndarray, size: tuple[int, int]) -> Rle:
    return _as_text(_coco_mask().frPyObjects({"size": size, "counts": runs.tolist()}, *size))


def strips_of(rle: Rle) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The column, top and bottom of each run of ones. One that goes on down the next columns gives a strip for each."""
    height, ends = rle["size"][0], runs_of(rle).cumsum()
    starts, stops = ends[:-1:2], ends[1::2]
    starts, stops = starts[stops > starts], stops[stops > starts]
    first = starts // height
    counts = (stops - 1) // height - first + 1
    columns = np.arange(counts.sum()) + (first - counts.cumsum() + counts).repeat(counts)
    tops, bottoms = ((edges.repeat(counts) - columns * height).clip(0, height) for edges in (starts, stops))
    return columns, tops, bottoms


def pack_polygons(polygons: Iterable[Sequence[float] | np.ndarray]) -> bytes:
    """Polygons of x, y, x, y... A point or a line covers nothing, so it is passed over."""
    parts = []
    for polygon in polygons:
        try:
            values = np.array(polygon, float).ravel()
        except (TypeError, ValueError, OverflowError):
            raise ValueError("a polygon is not a list of numbers") from None
        if len(values) % 2 or not np.abs(values).max(initial=0) < 1e9:
            raise ValueError("a polygon is not a list of x and y pairs")
        if len(values) >= 6:
            # pycocotools rounds to fifths of a pixel like this. Storing what it will round to the same fifth lets
            # float32 give the very same mask.
            fifths = np.trunc(values * 5 + 0.5)
            parts += [np.float32(len(values)).tobytes(), ((fifths - (fifths < 0)) / 5).astype(np.float32).tobytes()]
    return b"".join([b"P", *parts]) if parts else b""


def pack_runs(counts: str | list[int], size: tuple[int, int]) -> bytes:
    """Run lengths, compressed or not. They are checked here, since pycocotools trusts them."""
    runs = _decompress_runs(counts) if isinstance(counts, str) else np.array(counts)
    if runs.ndim != 1 or runs.dtype.kind not in "if" or not ((runs >= 0) & (runs < 2**32) & (runs % 1 == 0)).all():
        raise ValueError("its mask's counts are not run lengths")
    if runs.sum() != size[0] * size[1]:
        raise ValueError(f"its mask's runs cover {runs.sum():,.0f} pixels, not {size[1]} x {size[0]}")
    if isinstance(counts, str):
        return b"R" + counts.encode()
    return b"R" + _coco_mask().frPyObjects({"size": size, "counts": runs.astype(int).tolist()}, *size)["counts"]


def join(masks: Sequence[bytes], size: tuple[int, int]) -> bytes:
    """The union of packed masks."""
    if all(mask.startswith(b"P") for mask in masks):
        return b"".join([b"P", *(mask[1:] for mask in masks)])
    return b"R" + _coco_mask().merge([unpack(mask, size) for mask in masks])["counts"]


def _decompress_runs(text: str) -> np.ndarray:
    """Each character holds five bits and a flag for more. From the fourth on, a run is relative to the last but one."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    if not len(ends) or ends[-1] != len(codes) or lengths.max() > 7 or (codes >> 6).any():
        raise ValueError("its mask's counts are not COCO's compressed run lengths")
    starts = ends - lengths
    runs = np.add.reduceat((codes & 31) << 5 * (np.arange(len(codes)) - starts.repeat(lengths)), starts)
    runs -= (codes[ends - 1] >> 4) << 5 * lengths  # the last bit is the sign
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return runs


def unpack(packed: bytes, size: tuple[int, int]) -> Rle:
    if packed.startswith(b"R"):
        return {"size": list(size), "counts": packed[1:].decode()}
    values, polygons = np.frombuffer(packed, np.float32, offset=1), []
    while len(values):
        polygon, values = np.split(values[1:], [int(values[0])])
        # An outline is traced pixel by pixel, so a corner far outside the image could take any amount of memory.
        polygons.append(polygon.clip(-2 * max(size), 3 * max(size)).tolist())
    return _as_text(_coco_mask().merge(_coco_mask().frPyObjects(polygons, *size)))
