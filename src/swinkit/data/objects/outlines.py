"""The outlines of masks, as polygons in pixel coordinates."""

import numpy as np
import shapely

from swinkit.data.objects import rle


def outline_of(mask: rle.Rle) -> shapely.MultiPolygon:
    """Along the pixels' edges, with holes. It comes from the runs, so its cost does not depend on the image's size."""
    columns, tops, bottoms = rle.strips_of(mask)
    merged = shapely.union_all(shapely.box(columns, tops, columns + 1, bottoms))
    return shapely.MultiPolygon(list(shapely.get_parts(merged.simplify(0))))


def single_ring(outline: shapely.Polygon | shapely.MultiPolygon) -> np.ndarray:
    """The corners, (N, 2), of one polygon that a person can edit, for formats that have neither holes nor parts.

    Steps of a pixel are smoothed, less so on a small object. Holes and parts are joined by seams with no width.
    """
    smoothed = outline.simplify(min(outline.area**0.5 / 30, 1.0))
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(smoothed)))
    corners, *others = (shapely.get_coordinates(ring)[:-1] for ring in sorted(rings, key=shapely.length, reverse=True))
    for ring in others:
        leave = np.square(corners - ring.mean(0)).sum(1).argmin()
        enter = np.square(ring - corners[leave]).sum(1).argmin()
        corners = np.concatenate([corners[: leave + 1], ring[enter:], ring[: enter + 1], corners[leave:]])
    return corners
