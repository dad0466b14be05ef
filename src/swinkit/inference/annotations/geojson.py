"""One GeoJSON FeatureCollection, in the longitudes and latitudes that RFC 7946 requires."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import shapely
from shapely.affinity import translate

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.geo import Georeference, read_georeference
from swinkit.data.objects.outlines import outline_of
from swinkit.inference.annotations.base import AnnotatedImage, Destination, Shape, relative_path

SUFFIXES = (".geojson",)

_DECIMALS = 9  # a tenth of a millimetre
_LONGEST_EDGE = 256  # pixels. A straight edge of the image is a curve in longitude and latitude
_SHAPES_AT_ONCE = 1000


def write(images: Iterable[AnnotatedImage], classes: Sequence[str], destination: Destination) -> None:
    located, unlocated, features = 0, 0, 0
    with destination.draft.open("w", encoding="ascii") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for image in images:
            georeference = read_georeference(image.path)
            if georeference and georeference.is_located:
                located += 1
            else:
                georeference, unlocated, example = None, unlocated + 1, image.path
            name = relative_path(image.path, destination.path.parent)
            for shape, outline, geometry in _geometries(image.shapes, georeference):
                properties: dict[str, Any] = {
                    "label": classes[shape.label],
                    "image": name,
                    "xyxy": list(outline.bounds),
                }
                if shape.score is not None:
                    properties |= {"score": round(shape.score, 6), "xyxy": list(shape.xyxy)}
                feature = {"type": "Feature", "properties": properties, "geometry": geometry}
                file.write("," * (features > 0) + "\n" + json.dumps(feature))
                features += 1
        file.write("\n]}\n")
    if unlocated and not located:
        raise SwinkitError(
            f"GeoJSON needs map coordinates with their coordinate system, and {example} has none. "
            "For results in pixels, give --format coco."
        )
    if unlocated:
        log.warning(f"{unlocated:,} of the images, such as {example}, have no map coordinates, and so no geometries.")


def _geometries(shapes: Sequence[Shape], georeference: Georeference | None) -> Iterator[tuple[Shape, Any, Any]]:
    """Each feature's shape, its outline in pixels, and its geometry in GeoJSON's form."""
    outlines = ((shape, outline) for shape in shapes for outline in _outlines(shape))
    while batch := list(islice(outlines, _SHAPES_AT_ONCE)):
        on_map = [None] * len(batch)
        if georeference:
            on_map = georeference.to_map(shapely.segmentize([outline for _, outline in batch], _LONGEST_EDGE))
        for (shape, outline), geometry in zip(batch, on_map, strict=True):
            yield shape, outline, geometry and _as_geojson(geometry)


def _outlines(shape: Shape) -> list[Any]:
    """An object is one feature. A segmenter's class is one for each of its regions."""
    outline = shape.mask and outline_of(shape.mask)
    if shape.score is None and outline:
        return list(outline.geoms)
    if not outline:  # there is no mask, or it is empty
        return [shapely.box(*shape.xyxy)]
    return [outline if len(outline.geoms) > 1 else outline.geoms[0]]


def _as_geojson(geometry: Any) -> dict[str, Any]:
    """Cut at the antimeridian, and with outer rings running anticlockwise."""
    west, _, east, _ = geometry.bounds
    if east - west > 180 or east > 180:
        whole = shapely.transform(geometry, lambda points: np.c_[points[:, 0] % 360, points[:, 1]])
        halves = whole & shapely.box(0, -90, 180, 90), translate(whole & shapely.box(180, -90, 360, 90), -360)
        geometry = shapely.MultiPolygon([part for part in shapely.get_parts(halves) if part.area])
    rounded = shapely.transform(geometry, lambda points: points.round(_DECIMALS))
    return shapely.geometry.mapping(shapely.orient_polygons(rounded))
