"""What the annotation formats share: checking values, gathering them into arrays, and reporting what was left out."""

import json
import math
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.files import natural_order
from swinkit.data.images import UnreadableImage, read_size
from swinkit.data.objects import rle
from swinkit.data.objects.annotations import Annotations, ObjectDataset
from swinkit.data.objects.image_finder import ImageFinder
from swinkit.data.objects.loading import ignored_rotation
from swinkit.data.readers.base import MAX_PIXELS, Size
from swinkit.data.samples import SPLITS, Samples, class_key

MAX_CLASSES = 100_000
Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom
Id: TypeAlias = int | str


@contextmanager
def locate_errors(file: Path, entry: str = "") -> Iterator[None]:
    """Turns a ValueError, which says what is wrong, into an error that also says where."""
    try:
        yield
    except ValueError as error:
        raise SwinkitError(f"{file}{', ' if entry else ''}{entry}: {error}.") from None


def short_repr(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def parse_number(value: Any, what: str) -> float:
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its {what} is missing" if value is None else f"its {what} is {short_repr(value)}, not a number")


def parse_flag(value: Any, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "1.0", "true", "yes", "0", "0.0", "false", "no", "", "none", "unspecified"):
        raise ValueError(f"its {what} is {short_repr(value)}, not 0 or 1")
    return word in ("1", "1.0", "true", "yes")


def stated_size(height: Any, width: Any) -> Size | None:
    """The annotated image size; None where a tool left it out or wrote zeros."""
    rows, columns = round(parse_number(height or 0, "height")), round(parse_number(width or 0, "width"))
    if min(rows, columns) < 0 or rows * columns > MAX_PIXELS:
        raise ValueError(
            f"its size is {short_repr(columns)} x {short_repr(rows)}; an image has from 1 to {MAX_PIXELS:,} pixels"
        )
    return (rows, columns) if rows and columns else None


def enclosing_box(left: float, top: float, width: float, height: float, degrees: float = 0.0) -> Box:
    """The axis-aligned box around a box that may be rotated about its centre, as CVAT allows."""
    if width < 0 or height < 0:
        raise ValueError(f"its box is {width:g} wide and {height:g} high, and neither can be negative")
    if degrees:
        cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
        across, down = width * cos + height * sin, width * sin + height * cos
        left, top, width, height = left + (width - across) / 2, top + (height - down) / 2, across, down
    return left, top, left + width, top + height


class Builder:
    """Gathers classes, images and objects, in any order."""

    def __init__(self, root: Path) -> None:
        self.root, self.finder = root, ImageFinder(root)
        self.numberings: list[dict[int, Id]] = []  # for each file that numbers the classes, their ids by label
        self._classes: list[str] = []
        self._label_of: dict[str, int] = {}  # by spelling and by key
        self._names: list[str] = []
        self._ids: list[str] = []
        self._sizes: list[Size] = []
        self._splits, self._numbering_of = array("b"), array("i")
        self._rows, self._labels, self._flags = array("i"), array("i"), array("b")
        self._boxes, self._areas, self._mask_ends = array("d"), array("d"), array("q", [0])
        self._packed = bytearray()
        self._warnings: dict[str, tuple[int, str]] = {}
        self._unusable: dict[int, str] = {}
        self._dropped = self._clipped = 0

    def warn(self, what: str, where: object) -> None:
        """`finish` logs each warning once, with its count and its first example."""
        count, first = self._warnings.get(what) or (0, str(where))
        self._warnings[what] = count + 1, first

    def label(self, name: Any) -> int:
        """A class's index. Names that differ only in case or spacing are one class."""
        if not isinstance(name, str | int | float) or not (name := " ".join(str(name).split())):
            raise ValueError("it has no class name")
        if name not in self._label_of:
            label = self._label_of.setdefault(f" {class_key(name)}", len(self._classes))
            if label < len(self._classes):
                log.warning(f"{name!r} and {self._classes[label]!r} are read as one class.")
            elif label < MAX_CLASSES:
                self._classes.append(unicodedata.normalize("NFC", name))
            else:
                raise ValueError(f"a data set may have {MAX_CLASSES:,} classes, and this is one more")
            self._label_of[name] = label
        return self._label_of[name]

    def add_image(self, name: str, split: str, where: object, size: Size | None = None, id: Id | None = None) -> int:
        """Returns the image's row. An unusable image is kept, so that it is reported with the other unreadable ones."""
        path = str(self.root / name)
        try:
            upright = read_size(path)
            size = size or upright
            if size != upright and ignored_rotation(path, upright, size):
                self.warn("Photos annotated at their size before EXIF rotation are read without the rotation", path)
        except UnreadableImage as error:
            self._unusable[len(self._names)] = error.reason
            self.warn("Images that cannot be used are skipped", f"{where} ({error})")
        self._names.append(name)
        self._ids.append(json.dumps(len(self._names) if id is None else id))
        self._sizes.append(size or (0, 0))
        self._splits.append(SPLITS.index(split))
        self._numbering_of.append(max(len(self.numberings) - 1, 0))
        return len(self._names) - 1

    def size(self, row: int) -> Size:
        """Zeros if it is not stated and the image cannot be read."""
        return self._sizes[row]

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
        height, width = size = self._sizes[row]
        if not height:
            return
        left, top, right, bottom = max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
        if right <= left or bottom <= top:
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

    def finish(self, path: str, format: str) -> ObjectDataset:
        splits = self._rows_by_split()
        for what, (count, first) in self._warnings.items():
            log.warning(f"{what}: {first}{f' and {count - 1:,} more' if count > 1 else ''}.")
        if not self._rows:
            raise SwinkitError(f"{path} has no object on any image that is there. Export it with its images.")
        classes, labels = self._classes, np.asarray(self._labels)
        if not self.numberings:  # the format has no class ids, so sort by name
            classes = sorted(classes, key=natural_order)
            labels = np.argsort([self.label(name) for name in classes]).astype(np.int32)[labels]
            self.numberings.append({label: label + 1 for label in range(len(classes))})
        order = np.argsort(self._rows, kind="stable")
        ends, (crowd, difficult) = np.asarray(self._mask_ends), np.asarray(self._flags, bool).reshape(-1, 2).T
        annotations = Annotations(
            boxes=np.asarray(self._boxes).reshape(-1, 4)[order],
            labels=labels[order],
            areas=np.asarray(self._areas)[order],
            crowd=crowd[order],
            difficult=difficult[order],
            mask_spans=np.c_[ends[:-1], ends[1:]][order],
            packed=self._packed,
            starts=np.r_[0, np.bincount(self._rows, minlength=len(self._names)).cumsum()],
            sizes=np.array(self._sizes, np.int32).clip(min=1),
            image_ids=np.array(self._ids, "S"),
            numberings=np.asarray(self._numbering_of),
            category_ids=tuple(_fill_missing_ids(ids, len(classes)) for ids in self.numberings),
        )
        present = [part.tolist() for part in np.split(annotations.labels, annotations.starts[1:-1])]
        samples = Samples.of(str(self.root), self._names, present)
        parts = {split: samples.select(rows) for split, rows in splits.items()}
        faults = self._dropped, self._clipped, self._unusable
        return ObjectDataset(path, tuple(classes), True, parts, annotations, format, *faults)

    def _rows_by_split(self) -> dict[str, Sequence[int]]:
        """Drops training images that are also in val or test, and images with no split if others have one."""
        rows = {split: np.flatnonzero(np.asarray(self._splits) == i).tolist() for i, split in enumerate(SPLITS)}
        if len(rows["all"]) < len(self._names):
            for row in rows.pop("all"):
                self.warn("Images in none of the splits are left out", self.root / self._names[row])
        for split in "val", "test":
            scored = {self._names[row] for row in rows[split]}
            if rows["train"] and all(self._names[row] in scored for row in rows["train"]):
                log.warning(f"The {split} split holds every training image, so it is left out.")
                del rows[split]
                continue
            for row in (row for row in rows["train"] if self._names[row] in scored):
                self.warn(f"Images in both train and {split} are kept for {split}", self.root / self._names[row])
            rows["train"] = [row for row in rows["train"] if self._names[row] not in scored]
        return {split: part for split, part in rows.items() if part}


def _fill_missing_ids(ids: dict[int, Id], classes: int) -> tuple[Id, ...]:
    """One file's id for every class. A class that the file lacks gets an unused id."""
    spare = 1 + max((id for id in ids.values() if isinstance(id, int)), default=0)
    return tuple(ids.get(label, spare + label) for label in range(classes))
