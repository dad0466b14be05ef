"""Large maps that were annotated in pixels, as in COCO or YOLO files, with their objects shared out among blocks."""

from collections import Counter
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely

from swinkit.data.blocks import MAP_SUFFIXES, Candidate, cut_scenes, is_sliver
from swinkit.data.objects.annotations import ObjectDataset, Objects
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.figures import Figure, bitmap
from swinkit.data.objects.patches import patch_of
from swinkit.data.readers.base import Window


def in_blocks(data: ObjectDataset, *, only_if_huge: bool, to_paint: bool) -> ObjectDataset:
    """The data as it is, unless it has a scene. Regions, rotations and LVIS's lists hold for whole images only."""
    images, annotations = data.images, data.annotations
    has_maps = any(suffix.encode() in images.text.lower() for suffix in MAP_SUFFIXES)
    needs_whole_images = data.regions or annotations.ignored_rotations or annotations.complete
    if not has_maps or images.windows is not None or needs_whole_images:
        return data
    split_of = {row: split for split, samples in data.splits.items() for row in samples.rows.tolist()}
    rows = [row for row in split_of if row not in data.unusable]
    candidates = [Candidate(images[row], tuple(annotations.sizes[row].tolist()), split_of[row]) for row in rows]
    if (blocks := cut_scenes(candidates, only_if_huge)) is None:
        return data

    @lru_cache(maxsize=1)
    def objects_of(row: int) -> tuple[Objects, shapely.STRtree]:
        return (objects := annotations.objects(row)), shapely.STRtree(shapely.box(*objects.boxes.T))

    builder, members = Builder(Path(images.root)), Counter(images.groups.tolist())
    builder.numberings.append(dict(zip(map(builder.label, data.classes), annotations.category_ids[0], strict=True)))
    for index, window, group in blocks:
        row, (top, left, height, width) = rows[index], window
        group = f"given {images.groups[row]}" if members[images.groups[row]] > 1 else group
        block = builder.add_image(images.name(row), split_of[row], images[row], window=window, group=group)
        objects, tree = objects_of(row)
        for at in sorted(tree.query(shapely.box(left, top, left + width, top + height))):
            box, mask = _part_in(window, objects, at)
            if area := (box[2] - box[0]) * (box[3] - box[1]):
                whole = np.prod(objects.boxes[at, 2:] - objects.boxes[at, :2])
                difficult = objects.difficult[at] or (is_sliver(area, whole, window) and not to_paint)
                flags = {"crowd": bool(objects.crowd[at]), "difficult": bool(difficult)}
                builder.add_object(block, objects.labels[at], box, images[row], mask=mask, area=0, **flags)
    cut = builder.finish(data.path, data.format)
    return replace(cut, dropped=data.dropped, clipped=data.clipped, notices=data.notices)


def _part_in(window: Window, objects: Objects, index: int) -> Figure:
    top, left, height, width = window
    if mask := objects.rle(index):
        patch = patch_of(mask)
        return bitmap(patch.inside, patch.left - left, patch.top - top, (height, width))
    return Figure(tuple((objects.boxes[index] - (left, top) * 2).clip(0, (width, height) * 2).tolist()))
