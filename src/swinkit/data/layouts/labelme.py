"""LabelMe JSON, which AnyLabeling writes too: one file an image, with rectangles, polygons, circles and masks."""

import base64
import io
import math
import posixpath
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swinkit._progress import with_progress
from swinkit.data.objects import figures
from swinkit.data.objects.annotations import Region
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.documents import parse_json
from swinkit.data.objects.figures import Drawn, Figure, parse_points
from swinkit.data.objects.search import contains, files_below, read_head, split_of
from swinkit.data.objects.sidecars import Sidecars
from swinkit.data.objects.values import parse_flag, parse_list, parse_name, parse_object, short_repr, stated_size
from swinkit.data.readers.base import Size

NAME, SUFFIX, PER_IMAGE = "LabelMe", ".json", True
ENTRY_SUFFIXES: tuple[str, ...] = ()

_IGNORED, _BACKGROUND = "__ignore__", "_background_"  # LabelMe's own names for regions that are no objects
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def recognises(file: Path) -> bool:
    """A file with no shapes may classify its image with flags. An embedded image can come before the shapes."""
    head = read_head(file)
    is_labelme = re.match(rb"[^\[{]*{", head) and re.search(rb'"(shapes|imageData|imagePath)"\s*:', head)
    return bool(is_labelme) and contains(file, b'"points"')


def read(path: Path, builder: Builder) -> None:
    sidecars = Sidecars(list(files_below(builder.root, SUFFIX)), builder)
    for name, file in with_progress(sidecars.files.items(), len(sidecars.files), "Reading"):
        split = split_of(posixpath.dirname(name))
        with builder.faults.skipping("annotation files", file, split):
            document = parse_json(file)
            if not isinstance(document, dict) or "shapes" not in document:
                builder.warn("JSON files that are not LabelMe annotations are left out", file)
                continue
            shapes, written = parse_list(document["shapes"], "shapes"), document.get("imagePath")
            if image := sidecars.claim_image(name, written if isinstance(written, str) else ""):
                size = stated_size(document.get("imageHeight"), document.get("imageWidth"))
                _add_shapes(shapes, file, builder.add_image(image, split, file, size), builder)
    builder.warn_of_other_images(sidecars.described, "with no usable JSON file")


def _add_shapes(shapes: list[Any], file: Path, row: int, builder: Builder) -> None:
    drawn = []
    for index, shape in enumerate(shapes if builder.is_usable(row) else (), 1):
        with builder.skipping_object(row, where := f"{file}, shape {index}"):
            if parse_object(shape).get("shape_type") in _WITHOUT_AREA:
                builder.warn("Points and lines are not read", where)
                continue
            name, figure, group = (
                parse_name(shape.get("label")),
                _figure(shape, builder.size(row)),
                shape.get("group_id"),
            )
            if name in (_IGNORED, _BACKGROUND):
                builder.regions.setdefault(row, []).append(Region(figures.filled(figure), name == _IGNORED))
            else:
                difficult = parse_flag(shape.get("difficult"), "difficult")
                drawn.append(Drawn(name, figure, where, None if group is None else str(group), difficult=difficult))
    builder.add_shapes(row, drawn)


def _figure(shape: dict[str, Any], size: Size) -> Figure:
    points = shape.get("points")
    match shape.get("shape_type") or "polygon":
        case "polygon":
            return figures.polygon(parse_points(points))
        case "rectangle" | "oriented_rectangle" | "rotation":  # any two opposite corners, or all four
            return Figure(figures.box_around(parse_points(points)))
        case "circle":
            centre, on_edge = parse_points(points, 2).tolist()
            return figures.ellipse(centre[0], centre[1], radius := math.dist(centre, on_edge), radius)
        case "mask":
            left, top = parse_points(points, 2)[0].astype(int).tolist()
            return figures.bitmap(_decode_mask(shape.get("mask"), size), left, top, size)
        case other:
            raise ValueError(f"its shape_type is {short_repr(other)}")


def _decode_mask(text: Any, size: Size) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            if image.height * image.width <= 4 * size[0] * size[1]:
                return np.asarray(image.convert("L")) > 0
    except (TypeError, ValueError, OSError, SyntaxError, Image.DecompressionBombError):
        pass
    raise ValueError("its mask is not a PNG that fits its image")
