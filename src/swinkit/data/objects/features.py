"""The polygons of a GeoJSON file, and the property that names their classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from swinkit._errors import UsageError, quote_some, suggest
from swinkit._log import log
from swinkit.data.geo import LONGITUDE_LATITUDE
from swinkit.data.objects.documents import MAX_SPLIT_BYTES, parse_json
from swinkit.data.objects.faults import Faults, locate_errors
from swinkit.data.objects.search import split_of
from swinkit.data.objects.values import parse_list, parse_object, short_repr

# Without their punctuation, the preferred first.
_CLASS_PROPERTIES = (
    *("label", "classname", "class", "categoryname", "category", "classification", "labelname"),
    *("classid", "categoryid", "classvalue", "typeid"),
)
_NOT_CLASSES = re.compile(r"image|file|path|source|date|time|^objecttype$|^layer$|id$")
_GENERIC_NAME = re.compile(r"label|annotation|truth|polygon|feature|object|shape|vector|output|\d|^gt$|^data$")
_MOST_CLASSES = 100  # a property with more distinct values is not guessed to be the class


@dataclass(frozen=True)
class Layer:
    file: Path
    crs: str | None  # None if the coordinates can only be an image's own
    shapes: np.ndarray  # valid polygons and multipolygons
    properties: list[dict[str, Any]]
    numbers: list[int]  # each one's place in the file, from 1

    def where(self, index: int) -> str:
        return f"{self.file}, feature {self.numbers[index]}"


def read_layer(file: Path, faults: Faults) -> Layer:
    """A feature that cannot be read is counted in `faults`. A fault of the whole file raises."""
    with locate_errors(file):
        document = parse_json(file, MAX_SPLIT_BYTES)
        if isinstance(document, list):  # QuPath can write the features alone
            document = {"features": document}
        is_one = parse_object(document).get("type") == "Feature"
        features, crs = [document] if is_one else parse_list(document.get("features"), "features"), _crs_of(document)
    shapes, properties, numbers = [], [], []
    for number, feature in enumerate(features, 1):
        with faults.skipping("features", where := f"{file}, feature {number}", "all"):
            if (shape := _polygons_of(parse_object(feature).get("geometry"))).is_empty:
                faults.warn("Points, lines and features with no area are not read", where)
                continue
            properties.append(parse_object(feature.get("properties") or {}))
            shapes.append(shape)
            numbers.append(number)
    is_in_degrees = not shapes or (np.abs(shapely.total_bounds(shapes)) <= (360, 90, 360, 90)).all()
    return Layer(file, crs or (LONGITUDE_LATITUDE if is_in_degrees else None), np.array(shapes), properties, numbers)


def _crs_of(document: dict[str, Any]) -> str | None:
    """The member that GeoJSON had before RFC 7946, which QGIS and GDAL still write."""
    if not (member := document.get("crs")):
        return None
    name = str(parse_object(parse_object(member).get("properties")).get("name"))
    if name.upper().endswith("CRS84"):
        return LONGITUDE_LATITUDE
    if not (match := re.search(r"EPSG\b.*?(\d{4,6})$", name, re.I)):
        raise ValueError(f"its crs is {short_repr(name)}; save it with an EPSG code, or in longitude and latitude")
    return f"EPSG:{match[1]}"


def _polygons_of(geometry: Any) -> Any:
    if geometry is None:
        return shapely.Polygon()
    try:
        shape = shapely.force_2d(shapely.geometry.shape(geometry))
    except (shapely.errors.ShapelyError, AttributeError, KeyError, IndexError, TypeError, OverflowError):
        raise ValueError(f"its geometry is {short_repr(geometry)}") from None
    if not np.isfinite(shapely.get_coordinates(shape)).all():
        raise ValueError("its coordinates are not all numbers")
    return polygons_in(shape)


def polygons_in(shape: Any) -> Any:
    """The parts of a shape that have an area, with self-intersections repaired."""
    if isinstance(shape, shapely.Polygon) and shape.is_valid:
        return shape
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(shape)))
    return shapely.union_all(parts[shapely.area(parts) > 0])


def class_names(layers: Sequence[Layer], column: str | None, image_stems: set[str]) -> list[list[Any]]:
    """Each layer's class for each feature. With no property to tell, it is the file's name, or else "object"."""
    values: dict[str, list[Any]] = defaultdict(list)  # by the property's key
    spellings: dict[str, str] = {}
    for properties in (each for layer in layers for each in layer.properties):
        for name, value in properties.items():
            if _name_in(value) is not None:
                values[_key(name)].append(_name_in(value))
                spellings.setdefault(_key(name), name)
    if column and _key(column) not in (*values, "none"):
        raise UsageError(f"No feature has the property {column!r}.{suggest(column, spellings.values())}")
    key = _key(column) if column else _class_property(values, spellings, sum(len(layer.shapes) for layer in layers))
    if key not in values:
        return [[_class_of_file(layer.file, image_stems)] * len(layer.shapes) for layer in layers]
    log.info(f"Each feature's class is its property {spellings[key]!r}. --label-column chooses another.")
    return [
        [
            next((_name_in(value) for name, value in each.items() if _key(name) == key), None)
            for each in layer.properties
        ]
        for layer in layers
    ]


def _class_property(values: dict[str, list[Any]], spellings: dict[str, str], features: int) -> str | None:
    """One with a usual name, or else the only one whose few values repeat."""
    if usual := next((key for key in _CLASS_PROPERTIES if key in values), None):
        return usual
    likely = [
        key
        for key, found in values.items()
        if not _NOT_CLASSES.search(key)
        and 2 * len(found) > features
        and not any(isinstance(value, float) for value in found)
        and 1 < len(set(found)) <= min(len(found) / 2, _MOST_CLASSES)
    ]
    if len(likely) > 1 or (likely and not isinstance(values[likely[0]][0], str)):
        raise UsageError(
            f"The features' classes may be in {quote_some([spellings[key] for key in likely])}. "
            "Name the property with --label-column, or give --label-column none if they are all of one class."
        )
    return next(iter(likely), None)


def _class_of_file(file: Path, image_stems: set[str]) -> str:
    stem = file.name.partition(".")[0]
    is_generic = _GENERIC_NAME.search(stem.lower()) or split_of(stem) != "all" or stem.casefold() in image_stems
    return "object" if is_generic else stem


def _key(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.casefold())


def _name_in(value: Any) -> str | int | float | None:
    value = value.get("name") if isinstance(value, dict) else value  # QuPath's classification
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float) and str(value).strip() else None
