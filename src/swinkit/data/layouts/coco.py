"""COCO JSON: one file a split, with boxes and with masks as polygons or run lengths."""

import json
import os
import posixpath
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.objects import rle
from swinkit.data.objects.builder import (
    Box,
    Builder,
    Id,
    enclosing_box,
    locate_errors,
    parse_flag,
    parse_number,
    short_repr,
    stated_size,
)
from swinkit.data.objects.search import candidate_files, read_chunks, read_head, split_of
from swinkit.data.samples import SPLIT_NAMES
from swinkit.data.text import read_bytes

NAME, SUFFIX = "COCO", ".json"
ENTRY_SUFFIXES: tuple[str, ...] = (".json",)
MAX_JSON_BYTES = 4 * 2**30

_FILE_NAME = re.compile("|".join([*SPLIT_NAMES, "instances.*", r".*\.coco"]), re.I)
_KEY = re.compile(rb'"(images|annotations|categories|file_name|image_id|category_id)"\s*:')
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info", "labels_")
_BACKGROUND = ("background", "_background_", "__background__")


class _Annotation(NamedTuple):
    """What is kept of an annotation while its file is parsed: a fifth of the memory of its lists and dicts."""

    id: Any
    image: Id
    category: Id
    box: Box | None
    area: float
    crowd: bool
    cvat_painted: bool  # marked as a crowd only because CVAT marks every painted mask so
    mask: bytes
    mask_size: tuple[int, int] | None


def recognises(file: Path) -> bool:
    """Some classification sets describe their class folders in COCO's form, but with no boxes."""
    chunks = read_chunks(file, 2**22)
    return _has_coco_keys(file) and any(b'"bbox"' in chunk or b'"segmentation"' in chunk for chunk in chunks)


def read(path: Path, builder: Builder) -> None:
    if not path.is_dir():
        _read_file(path, "all", builder, {})
        return
    files = {file: split_of(builder.finder.name_of(file)) for file in _find_files(builder.root)}
    listed_in: dict[tuple[str, str], Path] = {}
    for file, split in sorted(files.items(), key=lambda item: item[1] != "train"):  # train sets the class order
        if split == "all" and set(files.values()) != {"all"}:
            builder.warn("Files that are not named for train, val or test are left out", file)
        else:
            _read_file(file, split, builder, listed_in)


def _has_coco_keys(file: Path) -> bool:
    head = read_head(file, 2**20)
    return bool(re.match(rb"[^\[{]*{", head)) and len(set(_KEY.findall(head))) > 1


def _find_files(root: Path) -> list[Path]:
    """COCO's own download has captions and keypoints beside the instances. A damaged file is known by its name."""
    files = [
        folder / name for folder, names in candidate_files(root) for name in names if name.lower().endswith(SUFFIX)
    ]
    if any(file.name.startswith("instances") for file in files):
        files = [file for file in files if not file.name.startswith(_OTHER_TASKS)]
    return [file for file in files if _FILE_NAME.fullmatch(file.stem) or _has_coco_keys(file)]


def _read_file(file: Path, split: str, builder: Builder, listed_in: dict[tuple[str, str], Path]) -> None:
    images, entries, categories = _parse(file)
    if split == "test" and not entries:
        log.warning(f"{file} is left out: it has no annotations.")
        return
    names = _find_images(file, images, builder)
    if images and not any(names):
        log.warning(f"{file} is left out: none of its images, such as {images[0]['file_name']!r}, is there.")
        return
    for index, entry in enumerate(entries):
        if not isinstance(entry, _Annotation):
            with locate_errors(file, _describe("annotation", index, entry)):
                entries[index] = _parse_annotation(entry)
    labels = _add_classes(file, categories, {str(entry.category) for entry in entries}, builder)
    rows: dict[str, int] = {}
    for index, (image, name) in enumerate(zip(with_progress(images, len(images), "Reading"), names, strict=True)):
        with locate_errors(file, where := _describe("image", index, image)):
            if str(id := _parse_id(image.get("id"), "id")) in rows:
                raise ValueError("another image has the same id")
            if name is None:
                name = image["file_name"].replace("\\", "/")
            elif (other := listed_in.setdefault((split, name), file)) != file:
                raise ValueError(f"{other} lists {name} too. Move one of the two files away, or give the path of one")
            size = stated_size(image.get("height"), image.get("width"))
            rows[str(id)] = builder.add_image(name, split, f"{file}, {where}", size, id)
    if len(entries) > 1 and all(entry.box and 0 < max(entry.box) <= 1.5 for entry in entries):
        raise SwinkitError(f"{file}: its boxes are fractions of the image. COCO's are x, y, width, height in pixels.")
    for index, entry in enumerate(entries):
        with locate_errors(file, where := _describe("annotation", index, entry)):
            _add_object(entry, rows, labels, builder, f"{file}, {where}")
        entries[index] = None


def _parse(file: Path) -> list[list[Any]]:
    try:
        document = json.loads(read_bytes(file, MAX_JSON_BYTES), object_hook=_compact)
    except (ValueError, RecursionError) as error:
        raise SwinkitError(f"{file} is not valid JSON: {error}.") from None
    if isinstance(document, dict):
        document.setdefault("annotations", [])  # as in a competition's test split
    for key in "images", "annotations", "categories":
        if not isinstance(document, dict) or not isinstance(document.get(key), list):
            raise SwinkitError(f"{file} is not a COCO annotation file: it has no list of {key!r}.")
    return [document["images"], document["annotations"], document["categories"]]


def _compact(entry: dict[str, Any]) -> Any:
    """A faulty annotation stays a dict, and is reported later, when its position in the file is known."""
    try:
        return _parse_annotation(entry) if "category_id" in entry and "file_name" not in entry else entry
    except ValueError:
        return entry


def _parse_annotation(entry: Any) -> _Annotation:
    if not isinstance(entry, dict):
        raise ValueError(f"it is {short_repr(entry)}, not an object")
    image, category = _parse_id(entry.get("image_id"), "image_id"), _parse_id(entry.get("category_id"), "category_id")
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
    mask, mask_size = _parse_mask(entry.get("segmentation"))
    box, bbox = None, entry.get("bbox")
    if isinstance(bbox, list) and len(bbox) == 4:
        left, top, width, height = (parse_number(value, "bbox") for value in bbox)
        box = enclosing_box(
            left, top, width, height, 0 if mask else parse_number(attributes.get("rotation") or 0, "rotation")
        )
    elif bbox or not mask:
        raise ValueError(f"its bbox is {short_repr(bbox)}, not [x, y, width, height]" if bbox else "it has no bbox")
    crowd = parse_flag(entry.get("iscrowd"), "iscrowd")
    cvat_painted = crowd and bool(mask_size) and "occluded" in attributes and not attributes.get("is_crowd")
    area = parse_number(entry.get("area") or 0, "area")
    return _Annotation(
        entry.get("id"), image, category, box, area, crowd and not cvat_painted, cvat_painted, mask, mask_size
    )


def _parse_mask(segmentation: Any) -> tuple[bytes, tuple[int, int] | None]:
    """The packed mask, and its stated size if it is run-length encoded."""
    if not segmentation:
        return b"", None
    if isinstance(segmentation, list):
        return rle.pack_polygons(segmentation if isinstance(segmentation[0], list) else [segmentation]), None
    match segmentation:
        case {"size": [height, width], "counts": str() | list() as counts} if size := stated_size(height, width):
            return rle.pack_runs(counts, size), size
    raise ValueError("its segmentation is neither a list of polygons nor a size with counts")


def _parse_id(value: Any, what: str) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) is int or (isinstance(value, str) and len(value) <= 255):
        return value
    raise ValueError(
        f"it has no {what}" if value is None else f"its {what} is {short_repr(value)}, not a number or a name"
    )


def _describe(kind: str, index: int, entry: Any) -> str:
    id = entry.get("id") if isinstance(entry, dict) else getattr(entry, "id", None)
    return f"{kind} number {index + 1}" if id is None else f"{kind} id {short_repr(id)}"


def _find_images(file: Path, images: list[Any], builder: Builder) -> list[str | None]:
    name = builder.finder.name_of(file)
    near, split = posixpath.dirname(name), split_of(name)
    subset = file.stem.partition("_")[2]  # instances_val2017.json describes val2017/ or images/val2017/
    near = next(
        (folder for folder in (subset, f"images/{subset}") if subset and (builder.root / folder).is_dir()), near
    )
    names = []
    for index, image in enumerate(images):
        with locate_errors(file, _describe("image", index, image)):
            if not isinstance(image, dict) or not isinstance(image.get("file_name"), str) or not image["file_name"]:
                raise ValueError("it has no file_name")
            os.fsencode(image["file_name"])  # refuses what no file can be called
            names.append(builder.finder.find(image["file_name"], near, split))
    return names


def _add_classes(file: Path, categories: list[Any], used: set[str], builder: Builder) -> dict[str, int]:
    """Labels by category id. Classes are matched by name, since each file may number them in its own way."""
    by_id: dict[str, tuple[Id, dict[str, Any]]] = {}
    for index, category in enumerate(categories):
        with locate_errors(file, _describe("category", index, category)):
            id = _parse_id(category.get("id") if isinstance(category, dict) else None, "id")
            if (first := by_id.setdefault(str(id), (id, category))[1]).get("name") != category.get("name"):
                raise ValueError(f"it is both {short_repr(first.get('name'))} and {short_repr(category.get('name'))}")
    children = Counter(str(category.get("supercategory")) for _, category in by_id.values())
    labels: dict[str, int] = {}
    ids: dict[int, Id] = {}
    for key, (id, category) in sorted(by_id.items(), key=lambda item: (len(item[0]), item[0])):
        # Roboflow lists the project itself as a category above the real ones, and some tools list the background.
        name = str(category.get("name"))
        is_parent = children[name] > 0 and category.get("supercategory") != name
        if key in used or not (is_parent or name.lower() in _BACKGROUND):
            with locate_errors(file, f"category id {short_repr(id)}"):
                labels[key] = builder.label(category.get("name"))
            if key in used or labels[key] not in ids:
                ids[labels[key]] = id
    builder.numberings.append(ids)
    return labels


def _add_object(entry: _Annotation, rows: dict[str, int], labels: dict[str, int], builder: Builder, where: str) -> None:
    if (row := rows.get(str(entry.image))) is None:
        raise ValueError(f"its image_id, {entry.image!r}, is not among the images")
    if (label := labels.get(str(entry.category))) is None:
        raise ValueError(f"its category_id, {entry.category!r}, is not among the categories")
    height, width = size = builder.size(row)
    if not height:
        return
    if entry.mask_size and entry.mask_size != size:
        raise ValueError(f"its mask is {entry.mask_size[1]} x {entry.mask_size[0]}, and its image {width} x {height}")
    if entry.cvat_painted:
        builder.warn("Masks that CVAT marked as crowds, as it does all painted ones, are read as single objects", where)
    box = entry.box or rle.box_of(rle.unpack(entry.mask, size))
    builder.add_object(row, label, box, where, mask=entry.mask, area=entry.area, crowd=entry.crowd)
