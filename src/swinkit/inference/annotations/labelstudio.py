"""Label Studio's tasks, with the results as predictions to correct, and the labelling interface that shows them."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from lxml import etree
from lxml.builder import E

from swinkit._files import atomic_path
from swinkit.data.objects import brush, rle
from swinkit.data.objects.outlines import outline_of, single_ring
from swinkit.inference.annotations.base import AnnotatedImage, Destination, Shape
from swinkit.inference.annotations.voc import xml_text

SUFFIXES = (".json",)
CONFIG_SUFFIX = ".label_config.xml"

# For each type of result, the tag and the name of the control that edits it.
_CONTROLS = {
    "rectanglelabels": ("RectangleLabels", "label"),
    "polygonlabels": ("PolygonLabels", "polygon"),
    "brushlabels": ("BrushLabels", "brush"),
}


def write(images: Iterable[AnnotatedImage], classes: Sequence[str], destination: Destination) -> None:
    classes, types = list(map(xml_text, classes)), set()
    with destination.draft.open("w", encoding="ascii") as file:
        file.write("[")
        for index, image in enumerate(images):
            results = [_result(shape, number, classes, image.size) for number, shape in enumerate(image.shapes, 1)]
            types |= {result["type"] for result in results}
            task = {"data": {"image": _url(image.path)}, "predictions": [_prediction(results)]}
            file.write("," * (index > 0) + "\n" + json.dumps(task))
        file.write("\n]\n")
    with atomic_path(destination.path.with_suffix(CONFIG_SUFFIX), destination.overwrite) as draft:
        draft.write_bytes(_interface(sorted(types) or ["rectanglelabels"], classes))


def _url(image: str) -> str:
    """Label Studio serves a local file by its path from the document root, by default the file system's."""
    path = Path(os.path.abspath(image))  # noqa: PTH100 - an image that is a link keeps its own name
    return "/data/local-files/?d=" + quote(os.fsencode(path.relative_to(path.anchor).as_posix()))


def _prediction(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Label Studio sorts tasks by their score. Using the lowest object score puts doubtful images first."""
    scores = [result["score"] for result in results if "score" in result]
    return {"model_version": "swinkit", "result": results} | ({"score": min(scores)} if scores else {})


def _result(shape: Shape, number: int, classes: Sequence[str], size: tuple[int, int]) -> dict[str, Any]:
    type, value = _geometry(shape, size)
    result = {
        "id": f"shape{number}",
        "type": type,
        "from_name": _CONTROLS[type][1],
        "to_name": "image",
        "original_height": size[0],
        "original_width": size[1],
        "image_rotation": 0,
        "value": {**value, type: [classes[shape.label]]},
    }
    return result if shape.score is None else {**result, "score": round(shape.score, 6)}


def _geometry(shape: Shape, size: tuple[int, int]) -> tuple[str, dict[str, Any]]:
    """The type of result, and its value in percent of the image's sides."""
    height, width = size
    if shape.mask and shape.score is None:
        return "brushlabels", {"format": "rle", "rle": brush.encode(rle.decode(shape.mask))}
    if shape.mask and not (outline := outline_of(shape.mask)).is_empty:
        return "polygonlabels", {"points": (100 * single_ring(outline) / (width, height)).round(6).tolist()}
    left, top, right, bottom = shape.xyxy
    fractions = {
        "x": left / width,
        "y": top / height,
        "width": (right - left) / width,
        "height": (bottom - top) / height,
    }
    return "rectanglelabels", {**{key: round(100 * value, 6) for key, value in fractions.items()}, "rotation": 0}


def _interface(types: Sequence[str], classes: Sequence[str]) -> bytes:
    controls = [
        E(tag, *(E.Label(value=label) for label in classes), name=name, toName="image")
        for tag, name in (_CONTROLS[type] for type in types)
    ]
    view = E.View(E.Image(name="image", value="$image", zoom="true"), *controls)
    return etree.tostring(view, encoding="utf-8", pretty_print=True)
