"""COCO JSON: one file a split, with boxes and with masks as polygons or run lengths."""

import os
import posixpath
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.objects import rle
from swinkit.data.objects.annotations import is_background
from swinkit.data.objects.builder import Builder, Id
from swinkit.data.objects.coco_entries import Entry, compact, parse_entry, parse_id
from swinkit.data.objects.documents import MAX_SPLIT_BYTES, parse_json
from swinkit.data.objects.faults import locate_errors
from swinkit.data.objects.search import candidate_files, contains, files_below, read_head, split_of
from swinkit.data.objects.values import parse_name, parse_object, short_repr, stated_size
from swinkit.data.samples import SPLIT_NAMES

NAME, SUFFIX, PER_IMAGE = "COCO", ".json", False
ENTRY_SUFFIXES: tuple[str, ...] = (".json",)

_FILE_NAME = re.compile("|".join([*SPLIT_NAMES, "instances.*", r".*\.coco"]), re.I)
_KEY = re.compile(rb'"(images|annotations|categories|file_name|coco_url|image_id|category_id)"\s*:')
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info", "labels_")


def recognises(file: Path) -> bool:
    """Some classification sets describe their class folders in COCO's form, but with no boxes."""
    return has_coco_keys(file) and contains(file, b'"bbox"', b'"segmentation"') and not is_lvis(file)


def has_coco_keys(file: Path) -> bool:
    head = read_head(file, 2**20)
    return bool(re.match(rb"[^\[{]*{", head)) and len(set(_KEY.findall(head))) > 1


def is_lvis(file: Path) -> bool:
    return contains(file, b'"not_exhaustive_category_ids"')


def read(path: Path, builder: Builder) -> None:
    CocoFile.read_all(path, builder)


class CocoFile:
    """Reads one file. LVIS subclasses it, since its image entries differ."""

    def __init__(self, file: Path, split: str, builder: Builder) -> None:
        self.file, self.split, self.builder = file, split, builder
        self.images, self.entries, self.categories = _parse(file)
        self.labels: dict[str, int] = {}  # by category id
        self.rows: dict[str, int | None] = {}  # by image id; None for an image that is left out

    @classmethod
    def read_all(cls, path: Path, builder: Builder) -> None:
        if not path.is_dir():
            cls(path, "all", builder).add({})
            return
        files = {file: split_of(builder.finder.name_of(file)) for file in cls.files_in(builder.root)}
        listed_in: dict[tuple[str, str], Path] = {}
        for file, split in sorted(files.items(), key=lambda item: item[1] != "train"):  # train sets the class order
            if split == "all" and set(files.values()) != {"all"}:
                builder.warn("Files that are not named for train, val or test are left out", file)
            else:
                cls(file, split, builder).add(listed_in)

    @staticmethod
    def files_in(root: Path) -> list[Path]:
        """COCO's own download has captions and keypoints beside the instances. A damaged file is known by its name."""
        files = json_files(root)
        if any(file.name.startswith("instances") for file in files):
            files = [file for file in files if not file.name.startswith(_OTHER_TASKS)]
        return [
            file for file in files if (_FILE_NAME.fullmatch(file.stem) or has_coco_keys(file)) and not is_lvis(file)
        ]

    def file_name(self, image: dict[str, Any]) -> Any:
        return image.get("file_name")

    def add(self, listed_in: dict[tuple[str, str], Path]) -> None:
        """`listed_in` has the file that lists each image of each split so far."""
        if self.split == "test" and not self.entries:
            log.warning(f"{self.file} is left out: it has no annotations.")
            return
        found = self._find_images()
        if found and not any(name for _, _, name in found):
            log.warning(f"{self.file} is left out: none of its images, such as {found[0][1]!r}, is there.")
            return
        self._add_classes()
        for image, written, name in with_progress(found, len(found), "Reading"):
            where = f"{self.file}, image id {short_repr(image['id'])}"
            if name and (other := listed_in.setdefault((self.split, name), self.file)) != self.file:
                raise SwinkitError(
                    f"{where}: {other} lists {name} too. Move one of the two files away, or give the path of one."
                )
            size = stated_size(image.get("height"), image.get("width"))
            name = name or written.replace("\\", "/")
            self.rows[str(image["id"])] = self.builder.add_image(name, self.split, where, size, image["id"])
        self._check_units()
        for index, entry in enumerate(self.entries):
            where = f"{self.file}, {_describe('annotation', index, entry)}"
            with self.builder.faults.skipping("objects", where, self.split):
                self._add_object(parse_entry(entry), where)
            self.entries[index] = None

    def _find_images(self) -> list[tuple[dict[str, Any], str, str | None]]:
        """Each sound entry, with the path that is written in it and the name of that image, if it is there."""
        builder, name = self.builder, self.builder.finder.name_of(self.file)
        near, split = posixpath.dirname(name), split_of(name)
        subset = self.file.stem.partition("_")[2]  # instances_val2017.json describes val2017/ or images/val2017/
        near = next((each for each in (subset, f"images/{subset}") if subset and (builder.root / each).is_dir()), near)
        found: dict[str, tuple[dict[str, Any], str, str | None]] = {}
        for index, image in enumerate(self.images):
            with builder.faults.skipping(
                "image entries", f"{self.file}, {_describe('image', index, image)}", self.split
            ):
                image["id"] = parse_id(parse_object(image).get("id"), "id")
                id, written = str(image["id"]), self.file_name(image)
                if id in self.rows and (id not in found or found[id][1] != written):
                    found.pop(id, None)  # both are dropped, since the id's objects could belong to either
                    raise ValueError("another image has the same id")
                self.rows[id] = None
                if not isinstance(written, str) or not written:
                    raise ValueError("it has no file_name")
                os.fsencode(written)  # refuses what no file can be called
                found[id] = image, written, builder.finder.find(written, near, split)
        return list(found.values())

    def _named_categories(self) -> dict[str, tuple[Id, dict[str, Any]]]:
        """By id. The objects of a category that is left out are then faulty themselves."""
        by_id: dict[str, tuple[Id, dict[str, Any]]] = {}
        names: dict[str, str] = {}
        for index, category in enumerate(self.categories):
            where = f"{self.file}, {_describe('category', index, category)}"
            with self.builder.faults.skipping("categories", where, self.split):
                id, name = parse_id(parse_object(category).get("id"), "id"), parse_name(category.get("name"))
                if (first := names.setdefault(str(id), name)) != name:
                    by_id.pop(str(id), None)
                    names[str(id)] = f"{first} or {name}"
                    raise ValueError(f"it is both {short_repr(first)} and {short_repr(name)}")
                by_id.setdefault(str(id), (id, category))
        return dict(sorted(by_id.items(), key=lambda item: (len(item[0]), item[0])))

    def _add_classes(self) -> None:
        """Classes are matched by name, since each file may number them in its own way."""
        by_id, used = self._named_categories(), Counter(str(e.category) for e in self.entries if isinstance(e, Entry))
        # If the ids are off by one, every class would get the wrong name.
        if used["0"] > 1 and by_id and "0" not in by_id and not used[list(by_id)[-1]]:
            raise SwinkitError(f"{self.file}: its annotations count the categories from 0, and their list does not.")
        children = Counter(str(category.get("supercategory")) for _, category in by_id.values())
        ids: dict[int, Id] = {}
        for key, (id, category) in by_id.items():
            # Roboflow lists the project itself as a category above the real ones, and some tools list the background.
            name = str(category["name"])
            is_parent = children[name] > 0 and category.get("supercategory") != name
            if key in used or not (is_parent or is_background(name)):
                self.labels[key] = self.builder.label(name)
                if key in used or self.labels[key] not in ids:
                    ids[self.labels[key]] = id
        self.builder.numberings.append(ids)

    def _check_units(self) -> None:
        """Refuse a bbox in fractions or as corners, which some converters write and which would be silently misread."""
        placed = [
            (*entry.box, *self.builder.size(row)[::-1])
            for entry in self.entries[:10_000]
            if isinstance(entry, Entry) and entry.box and (row := self.rows.get(str(entry.image))) is not None
        ]
        starts, ends, sides = np.reshape(placed, (-1, 3, 2)).swapaxes(0, 1)
        advice = "COCO's are x, y, width, height in pixels."
        if len(placed) > 1 and 0 < ends.max() <= 1.5:
            raise SwinkitError(f"{self.file}: its boxes are fractions of the image. {advice}")
        as_corners = ends - starts
        fit_as_corners = ((starts < as_corners) & (as_corners <= sides + 1)).all(1)
        if len(placed) >= 20 and fit_as_corners.mean() > 0.98 and (ends > 1.1 * sides).any(1).mean() > 0.25:
            raise SwinkitError(f"{self.file}: its boxes are left, top, right, bottom. {advice}")

    def _add_object(self, entry: Entry, where: str) -> None:
        if str(entry.image) not in self.rows:
            raise ValueError(f"its image_id, {entry.image!r}, is not among the images")
        if (label := self.labels.get(str(entry.category))) is None:
            raise ValueError(f"its category_id, {entry.category!r}, is not among the categories")
        builder, row, mask, fault = self.builder, self.rows[str(entry.image)], entry.mask, entry.fault
        if row is None or not all(size := builder.size(row)):
            return
        if entry.mask_size and entry.mask_size != size:
            mask, fault = b"", "its mask is {1} x {0}, and its image {3} x {2}".format(*entry.mask_size, *size)
        if not mask and not entry.box:
            raise ValueError(fault)
        if fault:
            builder.warn("Objects with a faulty box or mask are read from the other", f"{where}: {fault}")
            builder.faults.count("objects", f"{where}: {fault}", self.split)
        if entry.cvat_painted:
            builder.warn("Masks that CVAT marked as crowds, as it does all painted ones, are read as objects", where)
        box = entry.box or rle.box_of(rle.unpack(mask, size))
        ignore = entry.ignore and not builder.as_released
        builder.add_object(row, label, box, where, mask=mask, area=entry.area, crowd=entry.crowd, difficult=ignore)


def json_files(root: Path) -> list[Path]:
    """The JSON files in the usual places if any of those looks like COCO's, or else every one below `root`."""
    usual = [
        folder / name for folder, names in candidate_files(root) for name in names if name.lower().endswith(SUFFIX)
    ]
    return usual if any(map(has_coco_keys, usual)) else list(files_below(root, SUFFIX))


def _parse(file: Path) -> list[list[Any]]:
    with locate_errors(file):
        document = parse_json(file, MAX_SPLIT_BYTES, compact)
    if isinstance(document, dict):
        document.setdefault("annotations", [])  # as in a competition's test split
    for key in "images", "annotations", "categories":
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise SwinkitError(f"{file} is not a COCO annotation file: it has no list of {key!r}.")
    return [document["images"], document["annotations"], document["categories"]]


def _describe(kind: str, index: int, entry: Any) -> str:
    id = entry.get("id") if isinstance(entry, dict) else getattr(entry, "id", None)
    return f"{kind} number {index + 1}" if id is None else f"{kind} id {short_repr(id)}"
