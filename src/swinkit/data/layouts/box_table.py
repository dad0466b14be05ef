"""Boxes in a table, as competitions publish them: a row for each box, or for each image with its boxes in one cell."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from swinkit._errors import SwinkitError, UsageError, quote_some
from swinkit._log import log
from swinkit.data.images import UnreadableImage, read_size
from swinkit.data.layouts import folders
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.layouts.objects import gather_objects
from swinkit.data.objects import values
from swinkit.data.objects.builder import Builder
from swinkit.data.readers.base import Size
from swinkit.data.survey import Survey
from swinkit.data.tables import columns
from swinkit.data.tables.boxes import LABELS, BoxColumns, WrittenBox, find_box_columns
from swinkit.data.tables.cells import is_list, is_missing, parse_flag, parse_number, split_labels
from swinkit.data.tables.image_tables import TAKES, ImageTable, Row, image_tables, table_sets
from swinkit.data.tables.locating import strip_decimal_zero
from swinkit.data.text import header_key

T = TypeVar("T", float, np.ndarray)

NAME = "box table"

_UNNAMED = "object"  # the class in a table with no labels
_IMAGES_MEASURED = 100  # to tell which format the boxes are in
_MEANINGS = {"xyxy": "left, top, right, bottom", "xywh": "left, top, width, height", "cxcywh": "centre, width, height"}
_read = partial(gather_objects, NAME)


def find(survey: Survey) -> Iterator[Evidence]:
    for tables in table_sets(image_tables(survey).found):
        sample = [cells for table in tables for cells in table.sample]
        if boxes := find_box_columns(tables[0].header, sample, tables[0].separator == ";"):
            files = quote_some([table.name for table in tables]).replace("'", "")
            yield Evidence(
                task="detect",
                strength=_strength(survey, tables),
                summary=f"the boxes in {files}",
                root=Path(survey.path) if survey.is_folder else tables[0].root,
                files=[table.path for table in tables],
                splits={split for table in tables for split in table.splits},
                add=partial(_add, survey, tables, boxes),
                read=_read,
                takes=(*TAKES, "label_column", "box_format"),
                options=tables[0].options,
            )


def _strength(survey: Survey, tables: Sequence[ImageTable]) -> Strength:
    """Weaker for a table with scores, which may be a model's output, or beside class folders or a far longer table."""
    table, score = tables[0], tables[0].column("score", "confidence", "probability")
    if score is not None and len(set(table.values(score))) > 2:
        return Strength.FAIR if survey.is_folder else Strength.GOOD
    if 5 * sum(each.row_count for each in tables) < max(each.row_count for each in image_tables(survey).found):
        return Strength.FAIR
    with suppress(SwinkitError):
        if any(each.strength >= Strength.GOOD for each in folders.find(survey)):
            names = table.values(table.image_column)
            return Strength.FAIR if len(set(names)) == len(names) else Strength.GOOD
    return Strength.STRONG


def _add(survey: Survey, tables: Sequence[ImageTable], boxes: BoxColumns, builder: Builder) -> None:
    reader = _BoxReader(survey, tables, boxes, builder)
    for table in tables:
        table.read(partial(reader.add, table.path, builder.finder.name_of(table.root)))
    builder.warn_of_other_images({name for name, _ in reader.rows}, "that the table does not list")


class _BoxReader:
    def __init__(self, survey: Survey, tables: Sequence[ImageTable], boxes: BoxColumns, builder: Builder) -> None:
        self._boxes, self._builder, table = boxes, builder, tables[0]
        self.rows: dict[tuple[str, str], int] = {}  # by image and split
        self._label = _label_column(survey, table, boxes)
        self._crowd, self._difficult = table.column("iscrowd", "isgroupof"), table.column("difficult", "ignore")
        self._size = _size_columns(table, boxes)
        numbers, sides = _measure(tables, boxes)
        self._are_fractions = bool(len(numbers) and np.mean(np.abs(numbers).max(1) <= 1.5) > 0.9)
        allowed = (survey.options.box_format,) if survey.options.box_format else boxes.formats
        self._format = _choose_format(
            table.path, allowed, numbers, np.ones_like(sides) if self._are_fractions else sides
        )
        units = "fractions of the image" if self._are_fractions else "pixels"
        classes = "" if self._label is None else f", and their classes are in {table.header[self._label]!r}"
        log.info(f"{table.path}: the boxes are read as {_MEANINGS[self._format]}, in {units}{classes}.")

    def add(self, file: Path, folder: str, row: Row) -> None:
        """`folder` is where the row's image is named from."""
        builder, where, cells = self._builder, f"{file}, line {row.line}", row.cells
        key = posixpath.normpath(posixpath.join(folder, row.image)), row.split
        with builder.faults.skipping("objects", where, row.split):
            boxes = self._labelled(cells)
            if key not in self.rows:  # only now, so that an image whose one row is faulty is not taken for empty
                size = self._size and values.stated_size(*(cells[index].replace(",", ".") for index in self._size))
                self.rows[key] = builder.add_image(*key, where, size, scalable=self._are_fractions, group=row.group)
            image = self.rows[key]
            crowd, difficult = (
                index is not None and bool(parse_flag(cells[index])) for index in (self._crowd, self._difficult)
            )
            height, width = builder.size(image) if self._are_fractions else (1, 1)
            for numbers, name in boxes:
                left, top, right, bottom = _corners(self._format, *numbers)
                box = left * width, top * height, right * width, bottom * height
                builder.add_object(image, builder.label(name), box, where, crowd=crowd, difficult=difficult)

    def _labelled(self, cells: list[str]) -> list[WrittenBox]:
        cell = _UNNAMED if self._label is None else cells[self._label]
        if header_key(cell) == "nofinding":  # such rows of chest X-ray sets may hold a dummy box
            return []
        boxes = self._boxes.boxes(cells)
        names = split_labels(cell, re.compile(";")) if is_list(cell) or len(boxes) > 1 else [strip_decimal_zero(cell)]
        names *= len(boxes) if len(names) == 1 else 1
        if boxes and (is_missing(cell) or len(names) != len(boxes)):
            raise ValueError(f"its label is {values.short_repr(cell)}, which does not give each box a class")
        return [
            box._replace(label=values.parse_name(name if box.label is None else box.label))
            for box, name in zip(boxes, names, strict=False)
        ]


def _label_column(survey: Survey, table: ImageTable, boxes: BoxColumns) -> int | None:
    """By its header, or else as the one column of words that recur."""
    if asked := survey.options.label_column:
        is_off = asked[0].lower() == "none"
        return None if is_off else columns.named_column(table.header, asked[0], "--label-column", table.path)
    taken = (table.image_column, table.split_column, table.group_column, *boxes.indices)
    if (named := next((i for i in map(table.column, LABELS) if i is not None and i not in taken), None)) is not None:
        return named
    wordy = []
    for index, name in enumerate(table.header):
        cells = list(filter(None, table.values(index)))
        has_words = any(parse_number(cell, True) is None and parse_flag(cell) is None for cell in cells)
        is_other = index in taken or columns.is_id(name) or columns.TECHNICAL.fullmatch(header_key(name))
        if has_words and not is_other and len(set(cells)) < len(cells):
            wordy.append(index)
    if len(wordy) > 1:
        flags = " or ".join(f"--label-column {name!r}" for name in (*(table.header[i] for i in wordy), "none"))
        raise UsageError(f"{table.path} has several columns that could hold the classes. Choose with {flags}.")
    return wordy[0] if wordy else None


def _size_columns(table: ImageTable, boxes: BoxColumns) -> tuple[int, int] | None:
    """The columns of the image's height and width. Those headers may repeat the box's own size instead."""
    height, width = (table.column(f"image{side}", f"img{side}", side) for side in ("height", "width"))
    if height is None or width is None or width in boxes.indices:
        return None
    repeats = []
    for cells in table.sample:
        with suppress(ValueError):
            stated = values.parse_number(cells[width].replace(",", "."), "width")
            repeats += [min(abs(stated - c), abs(stated - c + a)) <= 1 for (a, _, c, _), _ in boxes.boxes(cells)]
    return None if sum(repeats) > len(repeats) / 2 else (height, width)


def _measure(tables: Sequence[ImageTable], boxes: BoxColumns) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, (N, 4), of the boxes on some images, and for each its image's width and height."""
    sizes: dict[Path, Size] = {}
    found = []
    for table in tables:
        limit = len(sizes) + _IMAGES_MEASURED
        for cells in table.sample:
            with suppress(ValueError, UnreadableImage):
                if (written := boxes.boxes(cells)) and (name := table.image_or_none(cells[table.image_column])):
                    if (path := table.root / name) not in sizes and len(sizes) < limit:
                        sizes[path] = read_size(str(path))
                    found += [(*box.numbers, *sizes[path][::-1]) for box in written if path in sizes]
    measured = np.reshape(found, (-1, 6))
    return measured[:, :4], measured[:, 4:]


def _choose_format(file: Path, allowed: Sequence[str], numbers: np.ndarray, sides: np.ndarray) -> str:
    """The format in which the boxes lie inside their images."""
    misfits = {}
    for format in allowed:
        starts, ends = np.stack(_corners(format, *numbers.T), 1).reshape(-1, 2, 2).swapaxes(0, 1)
        misfits[format] = int((~((starts >= -0.01 * sides) & (starts < ends) & (ends <= 1.01 * sides))).any(1).sum())
    if (fewest := min(misfits.values())) > max(1, len(numbers) / 2):
        raise SwinkitError(
            f"{file}: read as {_MEANINGS[min(misfits, key=misfits.__getitem__)]}, most boxes do not lie inside their "
            "images. If the images were resized, resize the boxes too. For another format, give --box-format."
        )
    tolerated = 5 * fewest + max(min(1, len(numbers) / 10), len(numbers) / 100)  # odd rows among many do not decide
    fitting = [format for format in allowed if misfits[format] <= tolerated]
    if misfits.get("xywh", np.inf) <= max(tolerated, 1) and "xyxy" not in fitting and sides.max(initial=2) > 1:
        return "xywh"  # centres in pixels are rare, unless the headers name them
    if len(fitting) > 1:
        flags = " or ".join(f"--box-format {format} ({_MEANINGS[format]})" for format in fitting)
        raise UsageError(f"The boxes in {file} fit their images in several ways. Choose with {flags}.")
    return fitting[0]


def _corners(format: str, a: T, b: T, c: T, d: T) -> tuple[T, T, T, T]:
    if format == "xyxy":
        return a, b, c, d
    return (a, b, a + c, b + d) if format == "xywh" else (a - c / 2, b - d / 2, a + c / 2, b + d / 2)
