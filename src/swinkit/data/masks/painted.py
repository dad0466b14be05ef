"""Masks for a segmenter, painted from the polygons and masks of annotated objects. The rest is background."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from swinkit._errors import SwinkitError, quote_some
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.images import UnreadableImage
from swinkit.data.masks.coding import IGNORED, Coding
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.objects import rle
from swinkit.data.objects.annotations import ObjectDataset, is_background
from swinkit.data.objects.figures import Figure, filled
from swinkit.data.readers.orientation import make_upright
from swinkit.data.samples import Samples

_HIDDEN = 0.1  # an object with less than this share left visible is painted again, on top


class _Painter:
    def __init__(self, objects: ObjectDataset) -> None:
        self.objects, names, annotations = objects, objects.classes, objects.annotations
        things = [name for name in names if not is_background(name)]
        self.classes = (next(filter(is_background, names), "background"), *things)
        index_of = {name: index for index, name in enumerate(things, 1)}
        self._values = np.array([index_of.get(name, 0) for name in names])
        self.has_masks = np.bincount(annotations.labels[annotations.has_mask], minlength=len(names)) > 0

    def paint(self, row: int) -> np.ndarray:
        """(H, W) int16, upright. Later objects cover earlier ones, as they do in the tools."""
        objects = self.objects.annotations.objects(row)
        # In a class that has masks, an object with only a box is left unlabelled, since its outline is unknown.
        is_unsure = objects.difficult | (self.has_masks[objects.labels] & ~objects.has_mask)
        values = np.where(is_unsure, IGNORED, self._values[objects.labels]).tolist()
        layers = [
            (_Pixels(objects.rle(index) or rle.unpack(filled(Figure(box)), objects.size)), values[index])
            for index, box in sorted(enumerate(objects.boxes.tolist()), key=lambda each: not is_unsure[each[0]])
        ]
        for mask, is_ignored in self.objects.regions.get(row, ()):
            layers.append((_Pixels(rle.unpack(mask, objects.size)), IGNORED if is_ignored else 0))
        canvas = np.zeros(objects.size[0] * objects.size[1], np.int16)  # down the columns, as runs go
        for pixels, value in layers:
            canvas[pixels.span][pixels.inside] = value
        for pixels, value in sorted(layers, key=lambda layer: -layer[0].area):
            if value != IGNORED and (canvas[pixels.span][pixels.inside] == value).sum() < _HIDDEN * pixels.area:
                canvas[pixels.span][pixels.inside] = value
        annotated = canvas.reshape(objects.size[::-1]).T
        return np.ascontiguousarray(make_upright(annotated, self.objects.annotations.ignored_rotations.get(row, 1)))


class _Pixels:
    """A mask's pixels, from its first to its last, so that a small object costs little in a large image."""

    def __init__(self, mask: rle.Rle) -> None:
        first, *runs = rle.runs_of(mask).tolist()
        self._runs = np.array(runs[: len(runs) - (len(runs) % 2 == 0)], np.int64)
        self.span, self.area = slice(first, first + int(self._runs.sum())), int(self._runs[::2].sum())

    @property
    def inside(self) -> np.ndarray:
        return (np.arange(len(self._runs)) % 2 == 0).repeat(self._runs)


@dataclass(frozen=True)
class PaintedMasks(MaskDataset):
    painter: _Painter

    def mask(self, row: int) -> np.ndarray:
        return self.painter.paint(row)


def paint_masks(objects: ObjectDataset) -> MaskDataset:
    """Each mask is painted once now, to count its pixels, and again whenever it is used."""
    painter, samples = _Painter(objects), objects.images
    if not painter.has_masks.any():
        raise SwinkitError(f"{objects.path} has boxes, and a segmenter needs polygons or masks. Use --task detect.")
    if len(painter.classes) > np.iinfo(np.int16).max:
        raise SwinkitError(f"{objects.path} has {len(painter.classes):,} classes, and masks can have 32,767.")
    annotations = objects.annotations
    if boxed := sorted(set(annotations.labels[~painter.has_masks[annotations.labels]].tolist())):
        log.info(f"These classes have only boxes, which are filled: {quote_some([objects.classes[i] for i in boxed])}.")

    found, sizes, checksums = [], annotations.sizes.copy(), np.zeros(len(samples), np.uint32)
    for row in with_progress(range(len(samples)), len(samples), "Painting masks"):
        mask = np.empty((0, 0), np.int16) if row in objects.unusable else painter.paint(row)
        counts = np.bincount(mask[mask != IGNORED])
        found.append({label: counts[label] for label in np.flatnonzero(counts).tolist()})
        checksums[row] = zlib.crc32(mask.data)
        sizes[row] = mask.shape if mask.size else sizes[row]
    labelled = Samples.of(samples.root, list(map(samples.name, range(len(samples)))), found)
    areas = np.zeros(labelled.labels.shape, np.int64)
    areas[labelled.labels >= 0] = [pixels for each in found for pixels in each.values()]
    images = replace(samples, labels=labelled.labels)

    splits, skipped = {}, []
    for split, part in objects.splits.items():
        is_unusable = np.isin(part.rows, list(objects.unusable))
        skipped += [(split, UnreadableImage(images[row], objects.unusable[row])) for row in part.rows[is_unusable]]
        if not is_unusable.all():
            splits[split] = images.select(part.rows[~is_unusable])
    if not splits:
        raise SwinkitError(f"None of the images in {objects.path} can be used. {skipped[0][1]}.")
    ids = tuple(map(str, range(len(painter.classes))))
    return PaintedMasks(
        path=objects.path,
        classes=painter.classes,
        multi_label=True,
        splits=splits,
        coding=Coding(painter.classes, ids, {}),
        masks=images,
        sizes=sizes,
        orientations=np.ones(len(images), int),
        areas=areas,
        checksums=checksums,
        skipped=tuple(skipped),
        painter=painter,
    )
