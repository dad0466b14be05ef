"""What the annotation formats share: gathering objects into arrays, and mending or dropping the odd ones."""

import json
import posixpath
import unicodedata
from array import array
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.files import natural_order
from swinkit.data.images import UnreadableImage, read_size
from swinkit.data.objects import rle
from swinkit.data.objects.annotations import Annotations, ObjectDataset, Region
from swinkit.data.objects.faults import Faults
from swinkit.data.objects.figures import Box, Drawn, join_groups
from swinkit.data.objects.image_finder import ImageFinder
from swinkit.data.objects.loading import also_ignored, ignored_rotation
from swinkit.data.objects.values import parse_name
from swinkit.data.readers.base import Size, Window
from swinkit.data.samples import SPLITS, Samples, class_key, stable_hash

MAX_CLASSES = 100_000
Id: TypeAlias = int | str


class _Image(NamedTuple):
    name: str
    split: str
    size: Size
    id: Id
    numbering: int
    window: Window | None
    group: str


class Builder:
    """Gathers classes, images and objects, in any order."""

    def __init__(self, root: Path, images: Path | None = None, *, as_released: bool = False) -> None:
        """`images` is a folder that holds the images. `as_released` reads as version 0.1 did, for its runs."""
        self.root, self.as_released = root, as_released
        self.finder, self.faults = ImageFinder(root, images), Faults()
        self.warn = self.faults.warn
        self.numberings: list[dict[int, Id]] = []  # for each file that numbers the classes, their ids by label
        self.complete: dict[int, tuple[int, ...]] = {}  # see Annotations; for formats that number their classes
        self.regions: dict[int, list[Region]] = {}
        self._classes: list[str] = []
        self._label_of: dict[str, int] = {}  # by spelling and by key
        self._images: list[_Image] = []
        self._row_of: dict[tuple[str, str, Window | None], int] = {}
        self._rows, self._labels, self._flags = array("i"), array("i"), array("b")
        self._boxes, self._areas, self._mask_ends = array("d"), array("d"), array("q", [0])
        self._packed, self._hashes = bytearray(), array("q")
        self._unusable: dict[int, str] = {}
        self._ignored_rotations: dict[int, int] = {}
        self._dropped = self._clipped = 0

    def skipping_object(self, row: int, where: str) -> AbstractContextManager[None]:
        """Around the reading of one object, which is left out with a count if that raises a ValueError."""
        return self.faults.skipping("objects", where, self._images[row].split)

    def label(self, name: Any) -> int:
        """A class's index. Names that differ only in case or spacing are one class."""
        if (name := parse_name(name)) not in self._label_of:
            label = self._label_of.setdefault(f" {class_key(name)}", len(self._classes))
            if label < len(self._classes):
                log.warning(f"{name!r} and {self._classes[label]!r} are read as one class.")
            elif label < MAX_CLASSES:
                self._classes.append(unicodedata.normalize("NFC", name))
            else:
                raise SwinkitError(f"{self.root} has more than {MAX_CLASSES:,} classes, which is the limit.")
            self._label_of[name] = label
        return self._label_of[name]

    def add_image(
        self,
        name: str,
        split: str,
        where: object,
        size: Size | None = None,
        id: Id | None = None,
        *,
        scalable: bool = False,
        window: Window | None = None,
        group: str = "",
    ) -> int:
        """Returns the image's row. An unusable image is kept, so that it is reported with the other unreadable ones.

        `size` is the annotated one. With `scalable`, coordinates are fractions, so only its proportions must hold.
        """
        row = len(self._images)
        if (first := self._row_of.setdefault((name, split, window), row)) != row and not self.as_released:
            self.warn("Images that are listed twice are read once, with the objects of both", where)
            return first
        size = (window.height, window.width) if window else self._checked_size(name, where, size, scalable)
        numbering = max(len(self.numberings) - 1, 0)
        self._images.append(_Image(name, split, size, row + 1 if id is None else id, numbering, window, group))
        return row

    def _checked_size(self, name: str, where: object, size: Size | None, scalable: bool) -> Size:
        path = str(self.root / name)
        try:
            upright = read_size(path)
            if not size or (scalable and abs(upright[0] * size[1] / size[0] - upright[1]) <= 1 + upright[1] / 100):
                size = upright
            if size != upright:
                self._ignored_rotations[len(self._images)] = ignored_rotation(path, upright, size)
        except UnreadableImage as error:
            self._unusable[len(self._images)] = error.reason
            self.warn("Images that cannot be used are skipped", f"{where} ({error})")
        return size or (0, 0)

    def is_usable(self, row: int) -> bool:
        return row not in self._unusable

    def size(self, row: int) -> Size:
        """Zeros if it is not stated and the image cannot be read."""
        return self._images[row].size

    def add_object(
        self,
        row: int,
        label: int,
        box: Box,
        where: str,
        *,
        mask: bytes = b"",
        area: float = 0.0,
        crowd: bool = False,
        difficult: bool = False,
    ) -> None:
        height, width = size = self.size(row)
        if not height:
            return
        if box[2] < box[0] or box[3] < box[1]:
            fault = f"{where}: its box is {box[2] - box[0]:g} wide and {box[3] - box[1]:g} high"
            self.faults.count("objects", fault, self._images[row].split)
            self.warn("Boxes whose corners are swapped are turned round", where)
            box = min(box[::2]), min(box[1::2]), max(box[::2]), max(box[1::2])
        left, top, right, bottom = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
        if not (left < right and top < bottom):
            self._dropped += 1
            self.warn("Boxes with no area inside their image are dropped", where)
            return
        if min(box[0], box[1], width - box[2], height - box[3]) < -1:  # less is rounding, or counting from 1
            self._clipped += 1
            self.warn("Boxes that reach past their image's edge are clipped", where)
        if area <= 0:
            area = (mask and rle.area_of(rle.unpack(mask, size))) or (right - left) * (bottom - top)
        self._rows.append(row)
        self._labels.append(label)
        self._flags.extend((crowd, difficult))
        self._boxes.extend((left, top, right, bottom))
        self._areas.append(area)
        self._packed += mask
        self._mask_ends.append(len(self._packed))
        self._hashes.append(hash(mask))

    def add_shapes(self, row: int, shapes: Sequence[Drawn]) -> None:
        """All that was drawn on one image."""
        for name, (box, mask), where, _, crowd, difficult in join_groups(shapes, self.size(row)):
            self.add_object(row, self.label(name), box, where, mask=mask, crowd=crowd, difficult=difficult)

    def warn_of_other_images(self, described: Collection[str], which: str) -> None:
        """Warn of unannotated images beside annotated ones. They are left out, since they may well hold objects."""
        folders = set(map(posixpath.dirname, described))
        for image in self.finder.images:
            if image not in described and posixpath.dirname(image) in folders:
                self.warn(f"Images {which} are left out", self.root / image)

    def finish(self, path: str, format: str) -> ObjectDataset:
        splits, order, spans = self._rows_by_split(), self._distinct_objects(), self._mask_spans()
        self._settle_rotations()
        notices = self.faults.report()
        if not self._rows:
            has_images = len(self._unusable) < len(self._images)
            advice = "" if has_images else " Export it with its images, or name their folder with --images DIR."
            raise SwinkitError(f"{path} has no object on any image that is there.{advice}")
        classes, labels, images = self._classes, np.asarray(self._labels), self._images
        if not self.numberings:  # the format has no class ids, so sort by name
            classes = sorted(classes, key=natural_order)
            labels = np.argsort([self.label(name) for name in classes]).astype(np.int32)[labels]
            self.numberings.append({label: label + 1 for label in range(len(classes))})
        crowd, difficult = np.asarray(self._flags, bool).reshape(-1, 2).T
        annotations = Annotations(
            boxes=np.asarray(self._boxes).reshape(-1, 4)[order],
            labels=labels[order],
            areas=np.asarray(self._areas)[order],
            crowd=crowd[order],
            difficult=difficult[order],
            mask_spans=spans[order],
            packed=self._packed,
            starts=np.r_[0, np.bincount(np.asarray(self._rows)[order], minlength=len(images)).cumsum()],
            sizes=np.array([image.size for image in images], np.int32).clip(min=1),
            image_ids=np.array([json.dumps(image.id) for image in images], "S"),
            numberings=np.array([image.numbering for image in images], np.int32),
            category_ids=tuple(_fill_missing_ids(ids, len(classes)) for ids in self.numberings),
            complete=self.complete,
            ignored_rotations=self._ignored_rotations,
        )
        samples = self._samples([part.tolist() for part in np.split(annotations.labels, annotations.starts[1:-1])])
        return ObjectDataset(
            path=path,
            classes=tuple(classes),
            multi_label=True,
            splits={split: samples.select(rows) for split, rows in splits.items()},
            annotations=annotations,
            format=format,
            dropped=self._dropped,
            clipped=self._clipped,
            unusable=self._unusable,
            notices=notices,
            regions=self.regions,
            images=samples,
        )

    def _settle_rotations(self) -> None:
        known = self._ignored_rotations
        if known and not self.as_released:
            rows = (row for row in range(len(self._images)) if row not in known and self.is_usable(row))
            known |= also_ignored((row, str(self._path(row)), self.size(row)) for row in rows)
        for row in known:
            self.warn("Photos annotated before their EXIF rotation are read without the rotation", self._path(row))

    def _samples(self, classes: list[list[int]]) -> Samples:
        names, windows = [image.name for image in self._images], [each.window for each in self._images if each.window]
        samples = Samples.of(str(self.root), names, classes, windows=windows or None)
        groups = [
            stable_hash(image.group.encode()) if image.group else own
            for image, own in zip(self._images, samples.groups.tolist(), strict=True)
        ]
        return replace(samples, groups=np.array(groups, np.uint64))

    def _distinct_objects(self) -> np.ndarray:
        """Their indices, image by image. A second copy of an object could never be found, and would lower recall."""
        order = np.argsort(self._rows, kind="stable")
        if self.as_released or not self._rows:
            return order
        boxes, flags = np.asarray(self._boxes).reshape(-1, 4), np.asarray(self._flags).reshape(-1, 2)
        keys = np.c_[self._rows, self._labels, flags, self._hashes, boxes.view(np.int64)]
        is_first = np.zeros(len(keys), bool)
        is_first[np.unique(keys.view(f"V{keys[0].nbytes}"), return_index=True)[1]] = True
        for index in np.flatnonzero(~is_first).tolist():
            self.warn("Objects that are annotated twice are read once", self._path(self._rows[index]))
        return order[is_first[order]]

    def _mask_spans(self) -> np.ndarray:
        """A stray polygon among boxes must not turn the task into finding masks."""
        ends = np.asarray(self._mask_ends)
        masked, objects = np.flatnonzero(np.diff(ends)).tolist(), len(self._rows)
        if len(masked) <= min(objects / 10, max(3, objects / 100)) and not self.as_released:
            for index in masked:
                self.warn("The few masks among boxes are read as boxes", self._path(self._rows[index]))
            return np.zeros((objects, 2), np.int64)
        return np.c_[ends[:-1], ends[1:]]

    def _path(self, row: int) -> Path:
        return self.root / self._images[row].name

    def _rows_by_split(self) -> dict[str, Sequence[int]]:
        """Drops training images that are also in val or test, and images with no split if others have one."""
        rows = {split: [row for row, image in enumerate(self._images) if image.split == split] for split in SPLITS}
        if len(rows["all"]) < len(self._images):
            for row in rows.pop("all"):
                self.warn("Images in none of the splits are left out", self._path(row))
        keys = [(image.name, image.window) for image in self._images]
        for split in "val", "test":
            scored = {keys[row] for row in rows[split]}
            if rows["train"] and all(keys[row] in scored for row in rows["train"]):
                log.warning(f"The {split} split holds every training image, so it is left out.")
                del rows[split]
                continue
            for row in (row for row in rows["train"] if keys[row] in scored):
                self.warn(f"Images in both train and {split} are kept for {split}", self._path(row))
            rows["train"] = [row for row in rows["train"] if keys[row] not in scored]
        return {split: part for split, part in rows.items() if part}


def _fill_missing_ids(ids: dict[int, Id], classes: int) -> tuple[Id, ...]:
    """One file's id for every class. A class that the file lacks gets an unused id."""
    spare = 1 + max((id for id in ids.values() if isinstance(id, int)), default=0)
    return tuple(ids.get(label, spare + label) for label in range(classes))
