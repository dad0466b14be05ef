"""A YOLO data set: data.yaml, copies of the images, and a text file of boxes or polygons for each."""

from collections.abc import Iterable, Sequence

import numpy as np

from swinkit.data.objects.outlines import outline_of, single_ring
from swinkit.inference.annotations.base import AnnotatedImage, Destination, Shape, copy_images


def write(images: Iterable[AnnotatedImage], classes: Sequence[str], destination: Destination) -> None:
    import yaml

    labels = destination.draft / "labels"
    labels.mkdir(parents=True)
    for image, copy in copy_images(images, destination.draft / "images"):
        lines = [
            " ".join([str(shape.label), *(f"{value:.8f}" for value in (points / image.size[::-1]).ravel())]) + "\n"
            for shape in image.shapes
            for points in _coordinates(shape)
        ]
        (labels / f"{copy.stem}.txt").write_text("".join(lines), encoding="ascii")
    settings = {"train": "images", "val": None, "names": dict(enumerate(classes))}  # Ultralytics requires both keys
    (destination.draft / "data.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), encoding="utf-8")


def _coordinates(shape: Shape) -> list[np.ndarray]:
    """For each line, pairs of x and y in pixels: a box's centre and size, or a polygon's corners."""
    left, top, right, bottom = shape.xyxy
    if shape.mask is None:
        return [np.array([((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top)])]
    outline = outline_of(shape.mask)
    if outline.is_empty:  # Ultralytics misreads a box among polygons
        return [np.array([(left, top), (right, top), (right, bottom), (left, bottom)])]
    return [single_ring(part) for part in (outline.geoms if shape.score is None else [outline])]
