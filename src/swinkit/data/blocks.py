"""Cuts large scenes into blocks, which are then trained on and held out as if each were an image.

A crop never leaves its block, so none touches a block that is held out. A scene's grid depends only on its size,
so a model recognises the blocks that it has seen, whatever data has since been added.
"""

import math
from collections import Counter
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import shapely

from swinkit._log import log
from swinkit.data.geo import has_data, read_georeference
from swinkit.data.images import UnreadableImage, read_size
from swinkit.data.readers.base import MAX_PIXELS, Size, Window

MAP_SUFFIXES = (".tif", ".tiff", ".jp2", ".j2k", ".vrt")  # of files that can be read by window
FEW_IMAGES = 5  # with fewer, no whole image can be spared for validation

_LARGE_PIXELS = 4096**2  # a map with more is always cut
_LEAST_SIDE = 512  # with fewer than FEW_IMAGES, an image is cut from this size up
_BLOCKS, _BLOCK_SIDES = 25, (128, 1024)  # blocks to aim for in a scene, and the limits on their side
_LEAST_SHOWN = 0.25  # the share of an object that must lie in a block for it to count there
_SHARED_GROUND = 0.01  # blocks that have this share of their ground in common stay in one split


class Candidate(NamedTuple):
    path: str
    size: Size
    split: str


class Block(NamedTuple):
    image: int  # its index among the candidates
    window: Window
    group: str


def cut_scenes(images: Sequence[Candidate], only_if_huge: bool = False) -> list[Block] | None:
    """None if no image is a scene. Otherwise every image is covered, a small one by a single block.

    Blocks that hold no data are left out. With `only_if_huge`, only images over MAX_PIXELS are cut.
    """
    lacks_val = len(images) < FEW_IMAGES and all(image.split in ("train", "all") for image in images)
    is_scene = [_is_scene(image, len(images) if lacks_val else None) for image in images]
    if only_if_huge:
        is_scene = [math.prod(image.size) > MAX_PIXELS for image in images]
    if not any(is_scene):
        return None
    parts = [
        (index, window)
        for index, image in enumerate(images)
        for window in (_windows_with_data(image) if is_scene[index] else [Window(0, 0, *image.size)])
    ]
    owners = np.array([index for index, _ in parts])
    links = _on_shared_ground(images, parts)
    # Scenes differ more than their blocks do, so whole ones give the more honest score where there are enough.
    groups = _components(len(images), owners[links])[owners]
    if len(set(groups.tolist())) < FEW_IMAGES:
        groups = _components(len(parts), links)
    sides = Counter(f"{window.width:,} x {window.height:,}" for index, window in parts if is_scene[index])
    log.info(
        f"{sum(is_scene):,} of the images {'is a scene, and is' if sum(is_scene) == 1 else 'are scenes, and are'} cut "
        f"into {sides.total():,} blocks of about {max(sides, key=sides.__getitem__, default='no')} pixels. "
        "From here on, each block counts as an image."
    )
    return [Block(index, window, str(group)) for (index, window), group in zip(parts, groups.tolist(), strict=True)]


def grid_of(size: Size) -> list[Window]:
    """Even blocks that cover an image."""
    side = np.clip(math.sqrt(math.prod(size) / _BLOCKS), *_BLOCK_SIDES)
    counts = [max(round(length / side), 1) for length in size]
    down, across = (
        pairwise([length * step // count for step in range(count + 1)])
        for length, count in zip(size, counts, strict=True)
    )
    return [Window(top, left, bottom - top, right - left) for (top, bottom), (left, right) in product(down, across)]


def is_sliver(area: float, whole_area: float, block: Window) -> bool:
    """Whether a block shows too little of an object for a detector to be trained or scored on it there."""
    return area < _LEAST_SHOWN * min(whole_area, block.height * block.width)


def check_same_ground(mask: str, image: str, size: Size) -> None:
    """Raise UnreadableImage unless each of a mask's pixels lies on its image's, as far as the files show."""
    if (own := read_size(mask)) != size:
        reason = f"it is {own[1]} x {own[0]} pixels, and its image, {image}, is {size[1]} x {size[0]}"
        raise UnreadableImage(mask, reason)
    first, second = read_georeference(mask), read_georeference(image)
    if first and second and first.is_located and second.is_located:
        corners = shapely.points([(0, 0), (size[1], 0), (0, size[0])])
        moved = second.to_pixels(first.to_map(corners, second.crs), None)
        if not (distance := shapely.distance(corners, moved).max()) <= 1:
            raise UnreadableImage(mask, f"its map coordinates put it {distance:,.0f} pixels off its image, {image}")


def _is_scene(image: Candidate, few: int | None) -> bool:
    """`few` is the number of images, if they are too few to hold one out."""
    is_map = image.path.lower().endswith(MAP_SUFFIXES) and _can_read_windows()
    if few == 1:
        return max(image.size) >= (_LEAST_SIDE // 2 if is_map else _LEAST_SIDE)
    return is_map and (math.prod(image.size) > _LARGE_PIXELS or (bool(few) and min(image.size) >= _LEAST_SIDE))


@cache
def _can_read_windows() -> bool:
    return find_spec("rasterio") is not None


def _windows_with_data(image: Candidate) -> list[Window]:
    windows = grid_of(image.size)
    return [window for window, is_used in zip(windows, has_data(image.path, windows), strict=True) if is_used]


def _on_shared_ground(images: Sequence[Candidate], parts: Sequence[tuple[int, Window]]) -> np.ndarray:
    """(N, 2): the pairs of parts that show the same ground, as scenes of two dates or overlapping sheets do."""
    corners = np.reshape([(left, top, left + width, top + height) for _, (top, left, height, width) in parts], (-1, 4))
    boxes, owners = shapely.box(*corners.T), np.array([index for index, _ in parts])
    footprints, crs = np.full(len(parts), None), None
    for index, image in enumerate(images):
        if (georeference := read_georeference(image.path)) and georeference.is_located:
            crs, own = crs or georeference.crs, slice(*owners.searchsorted((index, index + 1)))
            footprints[own] = shapely.make_valid(georeference.to_map(boxes[own], crs))
    first, second = shapely.STRtree(footprints).query(footprints, "intersects")
    first, second = (each[owners[first] < owners[second]] for each in (first, second))
    areas, shared = shapely.area(footprints), shapely.area(shapely.intersection(footprints[first], footprints[second]))
    return np.c_[first, second][shared > _SHARED_GROUND * np.minimum(areas[first], areas[second])]


def _components(count: int, links: np.ndarray) -> np.ndarray:
    """Connected components: for each node, the lowest node in its component."""
    least = np.arange(count)
    while (least[links[:, 0]] != least[links[:, 1]]).any():
        np.minimum.at(least, least[links], least[links].min(1, keepdims=True))
        while (least != least[least]).any():
            least = least[least]
    return least
