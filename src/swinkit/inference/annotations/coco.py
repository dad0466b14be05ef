"""One COCO JSON file, with masks as run lengths."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from swinkit.data.objects import rle
from swinkit.inference.annotations.base import AnnotatedImage, Destination, Shape, relative_path

SUFFIXES = (".json",)


def write(images: Iterable[AnnotatedImage], classes: Sequence[str], destination: Destination) -> None:
    categories = [{"id": id, "name": name, "supercategory": ""} for id, name in enumerate(classes, 1)]
    # The annotations follow all the images, so they wait in a file and not in memory.
    with (
        destination.draft.open("w", encoding="ascii") as file,
        tempfile.TemporaryFile("w+", encoding="ascii", dir=destination.draft.parent) as annotations,
    ):
        file.write(f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n"images": [')
        objects = 0
        for id, image in enumerate(images, 1):
            name = relative_path(image.path, destination.path.parent)
            entry = {"id": id, "file_name": name, "height": image.size[0], "width": image.size[1]}
            file.write("," * (id > 1) + "\n" + json.dumps(entry))
            for shape in image.shapes:
                objects += 1
                entry = {"id": objects, "image_id": id, **_annotation(shape)}
                annotations.write("," * (objects > 1) + "\n" + json.dumps(entry))
        file.write('\n],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("\n]}\n")


def _annotation(shape: Shape) -> dict[str, Any]:
    left, top, right, bottom = shape.xyxy
    width, height = round(right - left, 2), round(bottom - top, 2)
    entry = {
        "category_id": shape.label + 1,
        "bbox": [left, top, width, height],
        "area": rle.area_of(shape.mask) if shape.mask else round(width * height, 2),
        "segmentation": shape.mask or [],
        "iscrowd": 0,
    }
    return entry if shape.score is None else {**entry, "score": round(shape.score, 6)}
