"""YOLO text: one file an image, with a line for each box or polygon, in fractions of the image's size."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._files import expand_home
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.files import IMAGE_SUFFIXES, walk
from swinkit.data.objects.builder import MAX_CLASSES, Builder
from swinkit.data.objects.faults import locate_errors
from swinkit.data.objects.figures import Figure, enclosing_box, polygon
from swinkit.data.objects.image_finder import path_key, stem_of
from swinkit.data.objects.search import files_below, read_head, split_lists, split_of
from swinkit.data.objects.values import parse_number, short_repr
from swinkit.data.samples import SPLIT_NAMES
from swinkit.data.text import read_bytes, read_lines

NAME, SUFFIX, PER_IMAGE = "YOLO", ".txt", True
ENTRY_SUFFIXES: tuple[str, ...] = (".yaml", ".yml")

_ROW = re.compile(rb"^\W*\d+(\.0*)?([ \t,;]+-?\d*[.,]?\d+(e[-+]?\d+)?){4,}[ \t,;\r]*$", re.I | re.M)
_VISIBILITY = re.compile(r"[012](\.0*)?")
_FILES_SAMPLED = 200  # to tell keypoints from polygons
_NAME_FILES = ("classes.txt", "_darknet.labels", "labels.txt", ".names")


def recognises(file: Path) -> bool:
    return file.suffix.lower() in ENTRY_SUFFIXES or bool(_ROW.search(read_head(file).replace(b"\r", b"\n")))


def read(path: Path, builder: Builder) -> None:
    file, settings = _read_data_yaml(path, builder.root)
    if sources := _split_sources(file, settings, builder.root):
        images = list(
            dict.fromkeys((name, split) for split, source in sources for name in _list_images(source, split, builder))
        )
    else:
        images = [(name, split_of(posixpath.dirname(name))) for name in builder.finder.images]
    label_files = _LabelFiles(builder.root)
    found = [(name, split, label_files.find(name)) for name, split in images]
    labelled = {split if sources else posixpath.dirname(name) for name, split, label_file in found if label_file}
    classes = _Classes(file, settings, builder)
    keypoints = "kpt_shape" in settings or _have_keypoints(label_file for _, _, label_file in found if label_file)
    for name, split, label_file in with_progress(found, len(found), "Reading"):
        if (split if sources else posixpath.dirname(name)) not in labelled:
            builder.warn("Images in splits or folders that have no label files are left out", builder.root / name)
        elif label_file is None:
            builder.add_image(name, split, file)
            builder.warn("Images with no label file are read as having no objects", builder.root / name)
        else:
            with builder.faults.skipping("annotation files", label_file, split):
                lines = read_lines(label_file)
                _add_lines(lines, label_file, builder.add_image(name, split, label_file), classes, keypoints, builder)
    classes.check_numbering()
    for label_file in label_files.unused():
        builder.warn("Label files whose image is not there, or not listed, are left out", label_file)


def _add_lines(lines: list[str], file: Path, row: int, classes: "_Classes", keypoints: bool, builder: Builder) -> None:
    for index, line in enumerate(lines, 1):
        if line and not line.startswith("#"):
            with builder.skipping_object(row, where := f"{file}, line {index}"):
                id, (box, mask) = _parse_line(line, builder.size(row), keypoints=keypoints)
                builder.add_object(row, classes.label(id), box, where, mask=mask)


def _is_label_file(file: Path) -> bool:
    """For a name such as test.txt or classes.txt, which is a list unless an image is named so too."""
    return recognises(file) or not read_head(file).strip()


def _read_data_yaml(path: Path, root: Path) -> tuple[Path, dict[str, Any]]:
    """The data.yaml, whatever it is called, with its keys in lower case. There may be none."""
    import yaml

    files = [file for file in sorted(root.glob("[!.]*")) if file.suffix.lower() in ENTRY_SUFFIXES]
    files = [file for file in files if file.stem.lower() == "data"] or files
    found = []
    for file in files if path.is_dir() else [path]:
        try:
            # BaseLoader keeps every value as text, so that the classes "no", "on" and "01" keep their names.
            document = yaml.load(read_bytes(file, 2**24), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            line = f", line {mark.line + 1}," if (mark := getattr(error, "problem_mark", None)) else ""
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise SwinkitError(f"{file}{line} is not valid YAML: {problem}.") from None
        settings = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
        if {"names", "nc", "train"} & set(settings):
            found.append((file, settings))
        elif not path.is_dir():
            raise SwinkitError(f"{file} does not describe a YOLO data set: it has neither 'names' nor 'train'.")
    if len(found) > 1:
        raise SwinkitError(f"{root} holds both {found[0][0].name} and {found[1][0].name}. Give the path of one.")
    return found[0] if found else (root, {})


def _split_sources(file: Path, settings: dict[str, Any], root: Path) -> list[tuple[str, Path]]:
    """Each split with a folder or a list of its images: from data.yaml, or else Darknet's train.txt and valid.txt."""
    keys = [key for key in SPLIT_NAMES if settings.get(key) and settings[key] not in ("null", "~")]
    sources = [] if keys else [(split, text) for split, text in split_lists(root).items() if not _is_label_file(text)]
    for key in keys:
        for written in settings[key] if isinstance(settings[key], list) else [settings[key]]:
            if not isinstance(written, str):
                raise SwinkitError(f"{file}: {key} must be a path or a list of paths.")
            if source := _locate(written, file.parent, settings.get("path")):
                sources.append((SPLIT_NAMES[key], source))
            else:  # Roboflow names all three splits, even those that it leaves out
                log.warning(f"{file}: {key} is {written!r}, which is not there, so it is left out.")
    if keys and not sources:
        raise SwinkitError(f"{file}: {keys[0]} is {short_repr(settings[keys[0]])}, which is not there.")
    return sources


def _list_images(source: Path, split: str, builder: Builder) -> list[str]:
    if source.is_dir():
        names = list(map(builder.finder.name_of, walk(str(source))))
    elif source.name.lower().endswith(IMAGE_SUFFIXES):
        names = [builder.finder.name_of(source)]
    else:
        names, near = [], builder.finder.name_of(source.parent)
        for index, line in enumerate(read_lines(source), 1):
            with builder.faults.skipping("listed names", f"{source}, line {index}", split):
                if line and (name := builder.finder.find(line, near, split)):
                    names.append(name)
                elif line:
                    builder.warn("Images that are listed, but not there, are left out", f"{source}, line {index}")
    if not names:
        log.warning(f"{source} gives no images for {split}.")
    return names


def _locate(written: str, yaml_folder: Path, base: Any) -> Path | None:
    """Where a path in data.yaml leads. It may start as on another machine, or with the "../" that Roboflow adds."""
    written = expand_home(written.replace("\\", "/"))
    base = expand_home(base.replace("\\", "/")) if isinstance(base, str) else ""
    parts = written.strip("/").split("/")
    inside = [yaml_folder.joinpath(*parts[start:]) for start in range(len(parts)) if ".." not in parts[start:]]
    if split_of(written) != "all":  # images/val must not shrink to images
        inside = [path for path in inside if split_of(path.relative_to(yaml_folder).as_posix()) != "all"]
    places = (
        [yaml_folder / base / written, *inside]
        if base or not written.startswith("..")
        else [*inside, yaml_folder / written]
    )
    return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)  # noqa: PTH110


class _LabelFiles:
    """An image's labels are in the folder that has `labels` in place of `images`, or beside it."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_folder: dict[str, dict[str, Path]] = {}
        self._used: set[Path] = set()

    def find(self, image: str) -> Path | None:
        folder, name = posixpath.split(image)
        if folder not in self._by_folder:
            self._by_folder[folder] = next(filter(None, map(self._texts_in, self._label_folders(folder))), {})
        texts = self._by_folder[folder]
        if text := texts.get(path_key(stem_of(name))) or texts.get(path_key(name)):
            self._used.add(text)
        return text

    def unused(self) -> list[Path]:
        return sorted({text for texts in self._by_folder.values() for text in texts.values()} - self._used)

    def _label_folders(self, folder: str) -> Iterator[Path]:
        parts = folder.split("/")
        for index in reversed(range(len(parts))):
            if re.fullmatch("(jpeg)?images?", parts[index], re.I):
                for labels in "labels", "Labels", "label", "annotations", "Annotations":
                    yield self._root.joinpath(*parts[:index], labels, *parts[index + 1 :])
        yield self._root / folder
        yield self._root / folder / "labels"

    @staticmethod
    def _texts_in(folder: Path) -> dict[str, Path]:
        texts = {path_key(file.stem): file for file in folder.glob("[!.]*.[tT][xX][tT]")}
        others = ("classes", "labels", *SPLIT_NAMES)
        return {
            stem: file
            for stem, file in texts.items()
            if not (stem in others or stem.startswith("readme")) or _is_label_file(file)
        }


class _Classes:
    """The names of the class numbers: from data.yaml, from a file with one a line, or else the numbers themselves."""

    def __init__(self, file: Path, settings: dict[str, Any], builder: Builder) -> None:
        self._builder, self._source = builder, file
        self._labels: dict[int, int] = {}
        builder.numberings.append({})
        self._uses: Counter[int] = Counter()
        names = settings.get("names")
        if not names and (listing := _names_file(builder.root)):
            self._source, names = listing, _read_names(listing)
        self._named = bool(names)
        if not names:
            log.warning(f"{builder.root} has no data.yaml, classes.txt or obj.names, so classes go by their numbers.")
            return
        with locate_errors(self._source):
            if not isinstance(names, list | dict):
                raise ValueError("names must be a list, or a mapping from numbers to names")
            pairs = enumerate(names) if isinstance(names, list) else ((_class_id(id), names[id]) for id in names)
            for id, name in sorted(pairs, key=lambda pair: pair[0]):
                self._add(id, name)

    def label(self, id: int) -> int:
        self._uses[id] += 1
        if id not in self._labels:
            if self._named:
                raise ValueError(f"its class is {id}, but {self._source} names only 0 to {max(self._labels)}")
            for missing in range(len(self._labels), id + 1):
                self._add(missing, missing)
        return self._labels[id]

    def check_numbering(self) -> None:
        """Dropping the objects past the last name would leave all the others under their neighbours' names."""
        past = max(self._labels, default=0) + 1
        if 0 in self._labels and not self._uses[0] and self._uses[past] > 1:
            raise SwinkitError(f"The labels use classes 1 to {past}, and {self._source} names 0 to {past - 1}.")

    def _add(self, id: int, name: Any) -> None:
        self._labels[id] = self._builder.label(name)
        self._builder.numberings[0].setdefault(self._labels[id], id)


def _names_file(root: Path) -> Path | None:
    files = sorted(files_below(root, _NAME_FILES), key=lambda file: len(file.parts))
    named = (file for file in files if file.suffix.lower() == ".names" or file.name.lower() in _NAME_FILES)
    return next((file for file in named if not _is_label_file(file)), None)


def _read_names(file: Path) -> list[str]:
    """Without comments. "#" and "#1" are names, and so is anything in a list of nothing but such lines."""
    lines = list(filter(None, read_lines(file)))
    return [line for line in lines if not re.match(r"#\D", line)] or lines


def _class_id(text: str) -> int:
    id = parse_number(text, "class")
    if not (id.is_integer() and 0 <= id < MAX_CLASSES):
        raise ValueError(f"its class is {short_repr(text)}, not a whole number from 0 to {MAX_CLASSES - 1:,}")
    return int(id)


def _fields(line: str) -> list[str]:
    return re.split(r"[\s,;]+", line.rstrip(",;") if "." in line else line.replace(",", "."))


def _have_keypoints(files: Iterable[Path]) -> bool:
    """Whether the long lines are a box and then x, y and a visibility of 0, 1 or 2 for each point, and no polygon."""
    lines = []
    for file in islice(files, _FILES_SAMPLED):
        with suppress(OSError, SwinkitError):  # it is reported when it is read
            lines += [fields[5:] for fields in map(_fields, read_lines(file)) if len(fields) > 7]
    poses = [each for each in lines if len(each) % 3 == 0 and all(map(_VISIBILITY.fullmatch, each[2::3]))]
    # A polygon along the image's edge has zeros and ones too, but no 2 and no odd count, and few polygons are like it.
    is_certain = any(len(pose) % 2 or any(flag.startswith("2") for flag in pose[2::3]) for pose in poses)
    return len(poses) > 0.9 * len(lines) and (is_certain or len(set(map(tuple, poses))) >= 10)


def _parse_line(line: str, size: tuple[int, int], *, keypoints: bool) -> tuple[int, Figure]:
    first, *fields = _fields(line)
    if len(fields) == 5 or (keypoints and len(fields) > 4):  # a score, a track or keypoints follow the box
        fields = fields[:4]
    if len(fields) < 4 or len(fields) % 2:
        raise ValueError(f"it is {short_repr(line)}, not a class and then x, y, width, height or a polygon's corners")
    values = [parse_number(field, "coordinate") for field in fields]
    if not -1 <= min(values) <= max(values) <= 2:
        raise ValueError(f"{max(values, key=abs):g} is not a fraction of the image's size, as YOLO's coordinates are")
    rows, columns = size
    if len(values) == 4:
        x, y, width, height = values
        left, top = (x - width / 2) * columns, (y - height / 2) * rows
        return _class_id(first), Figure(enclosing_box(left, top, width * columns, height * rows))
    return _class_id(first), polygon(np.reshape(values, (-1, 2)) * (columns, rows))
