"""Maps with their objects as GeoJSON polygons. Ground that no polygon covers is background."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import shapely

from swinkit._errors import SwinkitError, UsageError
from swinkit._progress import with_progress
from swinkit.data.blocks import Candidate, cut_scenes, is_sliver
from swinkit.data.images import UnreadableImage, read_size
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.layouts.objects import gather_objects
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.masks.painted import paint_masks
from swinkit.data.objects import rle
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.feature_index import Feature, FeatureIndex, file_stem
from swinkit.data.objects.features import class_names, polygons_in, read_layer
from swinkit.data.objects.search import read_head, split_of
from swinkit.data.objects.values import parse_name
from swinkit.data.readers.base import Size, Window
from swinkit.data.survey import Survey

NAME = "GeoJSON"

_MASK_NAME = re.compile(r"(?<![a-z])(masks?|labels?|gt|overlay|probabilities)(?![a-z])", re.I)
_BOX_FILLED = 0.98  # a polygon that fills this share of its box was drawn as a box
_JSON_TRIED = 20  # files that end in .json, and are opened to see whether they are GeoJSON


class _Image(NamedTuple):
    path: str
    size: Size
    objects: list[Feature]  # in its pixels


def find(survey: Survey) -> Iterator[Evidence]:
    if not (files := _geojson_files(survey)):
        return
    root = Path(survey.path) if survey.is_folder else Path(survey.path).parent
    images = [
        path
        for path in survey.walk(survey.images or root)
        if survey.images or not _MASK_NAME.search(os.path.relpath(path, root))
    ]
    stems = set(map(file_stem, images))
    is_meant = (
        not survey.is_folder or any(file_stem(file) in stems for file in files) or b'"image"' in read_head(files[0])
    )
    if is_meant or images:
        evidence = partial(
            Evidence,
            strength=Strength.GOOD if is_meant else Strength.FAIR,  # it may only outline where other data lies
            summary=f"{NAME} annotations",
            root=root,
            files=files,
            add=partial(_add, files, images, survey),
            takes=("images", "label_column"),
        )
        yield evidence(task="detect", read=partial(gather_objects, NAME))
        if survey.task == "segment":
            yield evidence(task="segment", read=_paint)


def _paint(survey: Survey, parts: Sequence[Evidence]) -> MaskDataset:
    return paint_masks(gather_objects(NAME, survey, parts))


def _geojson_files(survey: Survey) -> list[Path]:
    listed = (Path(folder, name) for folder, listing in survey.folders.items() for name in listing.others)
    by_suffix = defaultdict(list)
    for file in listed if survey.is_folder else [Path(survey.path)]:
        by_suffix[file.suffix.lower()].append(file)
    is_used = any(map(_is_collection, by_suffix[".json"][:_JSON_TRIED]))
    return by_suffix[".geojson"] + (list(filter(_is_collection, by_suffix[".json"])) if is_used else [])


def _is_collection(file: Path) -> bool:
    return b'"FeatureCollection"' in read_head(file)


def _add(files: Sequence[Path], paths: Sequence[str], survey: Survey, builder: Builder) -> None:
    layers = [read_layer(file, builder.faults) for file in with_progress(files, len(files), "Reading")]
    if len(columns := survey.options.label_column or [None]) > 1:
        raise UsageError("A feature has one class, so label_column takes one property.")
    labels = FeatureIndex(layers, class_names(layers, columns[0], set(map(file_stem, paths))), paths)
    images = list(_labelled_images(labels, builder))
    if not any(image.objects for image in images):
        raise SwinkitError(
            f"No polygon in {files[0]}{' and the other files' * (len(files) > 1)} lies on an image. An image needs "
            "map coordinates, or a file of its own name with coordinates in its pixels. --images names their folder."
        )
    names = [Path(os.path.relpath(image.path, builder.root)).as_posix() for image in images]
    splits = [split_of(name) for name in names]
    if "train" not in splits:  # a lone test_site.tif is no test split
        splits = [split_of(name.rpartition("/")[0]) for name in names]
    candidates = [Candidate(each.path, each.size, split) for each, split in zip(images, splits, strict=True)]
    blocks = cut_scenes(candidates, survey.whole_scenes)

    shapes = [each.shape for image in images for each in image.objects]
    are_boxes = (shapely.area(shapes) >= _BOX_FILLED * shapely.area(shapely.envelope(shapes))).mean() > 0.9
    trees = [shapely.STRtree([each.shape for each in image.objects]) for image in images]
    parts: Sequence[tuple[int, Window | None, str]] = blocks or [(index, None, "") for index in range(len(images))]
    for index, window, group in parts:
        image = images[index]
        row = builder.add_image(names[index], splits[index], image.path, window=window, group=group)
        top, left, height, width = window = window or Window(0, 0, *image.size)
        for at in sorted(trees[index].query(shapely.box(left, top, left + width, top + height))):
            _add_object(builder, row, image.objects[at], window, survey.task == "segment", are_boxes)


def _add_object(builder: Builder, row: int, whole: Feature, window: Window, to_paint: bool, is_box: bool) -> None:
    top, left, height, width = window
    part = polygons_in(shapely.transform(whole.shape, lambda xy: xy - (left, top)) & shapely.box(0, 0, width, height))
    if part.area < min(whole.shape.area / 2, 0.5):  # only rounding brings it into this block
        return
    difficult = is_sliver(part.area, whole.shape.area, window) and not to_paint
    mask = _packed(part) if to_paint or not is_box else b""
    builder.add_object(row, builder.label(whole.name), part.bounds, whole.where, mask=mask, difficult=difficult)


def _packed(shape: Any) -> bytes:
    """COCO's polygons have no holes, so a shape with any is given as triangles."""
    parts = shapely.get_parts(shape)
    if shapely.get_num_interior_rings(parts).any():
        parts = shapely.get_parts(shapely.constrained_delaunay_triangles(shape))
    return rle.pack_polygons(shapely.get_coordinates(part)[:-1] for part in parts)


def _labelled_images(labels: FeatureIndex, builder: Builder) -> Iterator[_Image]:
    for path in with_progress(labels.paths, len(labels.paths), "Placing features"):
        try:
            objects = labels.on(path, size := read_size(path))
        except UnreadableImage as error:
            builder.warn("Images that cannot be used are skipped", error)
            continue
        if objects is None:
            builder.warn("Images on which no feature lies are left out", path)
            continue
        named = []
        for each in objects:
            with builder.faults.skipping("objects", each.where, "all"):
                named.append(each._replace(name=parse_name(each.name)))
        yield _Image(path, size, named)
