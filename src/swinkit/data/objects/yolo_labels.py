"""The lines of YOLO's label files, and the names of the classes that they number."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.objects.builder import MAX_CLASSES, Builder
from swinkit.data.objects.faults import locate_errors
from swinkit.data.objects.figures import Figure, enclosing_box, polygon
from swinkit.data.objects.search import files_below, read_head
from swinkit.data.objects.values import parse_number, short_repr
from swinkit.data.text import read_lines

_ROW = re.compile(rb"^\W*\d+(\.0*)?([ \t,;]+-?\d*[.,]?\d+(e[-+]?\d+)?){4,}[ \t,;\r]*$", re.I | re.M)
_VISIBILITY = re.compile(r"[012](\.0*)?")
_FILES_SAMPLED = 200  # to tell keypoints from polygons
_NAME_FILES = ("classes.txt", "_darknet.labels", "labels.txt", ".names")


def has_rows(file: Path) -> bool:
    return bool(_ROW.search(read_head(file).replace(b"\r", b"\n")))


def is_label_file(file: Path) -> bool:
    """Whether a file such as test.txt or classes.txt holds the labels of an image of that name, and is not a list."""
    return has_rows(file) or not read_head(file).strip()


class Classes:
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
        """Refuse labels that count from 1 where the names count from 0: every class would get the wrong name."""
        past = max(self._labels, default=0) + 1
        if 0 in self._labels and not self._uses[0] and self._uses[past] > 1:
            raise SwinkitError(f"The labels use classes 1 to {past}, and {self._source} names 0 to {past - 1}.")

    def _add(self, id: int, name: Any) -> None:
        self._labels[id] = self._builder.label(name)
        self._builder.numberings[0].setdefault(self._labels[id], id)


def _names_file(root: Path) -> Path | None:
    files = sorted(files_below(root, _NAME_FILES), key=lambda file: len(file.parts))
    named = (file for file in files if file.suffix.lower() == ".names" or file.name.lower() in _NAME_FILES)
    return next((file for file in named if not is_label_file(file)), None)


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


def have_keypoints(files: Iterable[Path]) -> bool:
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


def add_lines(lines: list[str], file: Path, row: int, classes: Classes, keypoints: bool, builder: Builder) -> None:
    for index, line in enumerate(lines, 1):
        if line and not line.startswith("#"):
            with builder.skipping_object(row, where := f"{file}, line {index}"):
                id, (box, mask) = _parse_line(line, builder.size(row), keypoints=keypoints)
                builder.add_object(row, classes.label(id), box, where, mask=mask)
