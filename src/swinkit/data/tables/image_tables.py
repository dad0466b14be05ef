"""The tables in a data set that name its images, each with its columns of images, splits and groups."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from swinkit._errors import SwinkitError, UsageError, suggest
from swinkit._log import log
from swinkit._numbers import evenly_spaced
from swinkit.data.files import IMAGE_SUFFIXES, report_os_errors
from swinkit.data.objects.image_finder import path_key, stem_of
from swinkit.data.objects.search import split_of
from swinkit.data.samples import SPLIT_NAMES, class_key
from swinkit.data.survey import Survey
from swinkit.data.tables import columns
from swinkit.data.tables.cells import has_decimal_commas, is_missing, parse_number
from swinkit.data.tables.header import Header, find_header
from swinkit.data.tables.locating import Locator, strip_decimal_zero
from swinkit.data.tables.rows import JSON_LINES, SUFFIXES, DroppedRows, Line, MissingValue, read_lines
from swinkit.data.text import header_key

TAKES = ("images", "image_column", "group_column")  # the data options that every such table follows
MAX_TABLES = 200  # in one folder and below; the others are reported as unused
_SAMPLE = 2000  # rows
_NOT_TABLES = (".json", ".geojson", ".xml", ".yaml", ".yml")
_PREDICTIONS = re.compile(r"submission|submit|predict|(?<![a-z])(preds?|results?)(?![a-z])", re.I)
_SPLIT_VALUES = {**SPLIT_NAMES, "dev": "val"}
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fastai's column


class Row(NamedTuple):
    line: int
    cells: list[str]  # one for each of the header's
    image: str  # its path from the table's `root`
    split: str
    group: str  # empty if it has none


class Tables(NamedTuple):
    found: list["ImageTable"]
    errors: list[SwinkitError]  # of those that cannot be read


def image_tables(survey: Survey) -> Tables:
    return survey.once(_image_tables)


def _image_tables(survey: Survey) -> Tables:
    if survey.is_folder:
        paths = [
            Path(folder, name)
            for folder, listing in survey.folders.items()
            for name in listing.others
            if name.lower().endswith(SUFFIXES) and not _PREDICTIONS.search(name)
        ]
    else:
        paths = [] if survey.path.lower().endswith(_NOT_TABLES) else [Path(survey.path)]
    tables = Tables([], [])
    locator = Locator(survey) if paths else None
    for path in sorted(paths, key=lambda path: len(path.parts))[:MAX_TABLES]:
        assert locator
        try:
            with report_os_errors(path):
                if header := find_header(path, locator.may_name_an_image, survey.options.image_column):
                    tables.found.append(ImageTable(survey, locator, path, header))
                elif not survey.is_folder:
                    raise _NoImages(_no_images(path, locator))
        except SwinkitError as error:
            if not (isinstance(error, _NoImages) and survey.is_folder):
                tables.errors.append(error)
    return tables


class _NoImages(SwinkitError):
    pass


def _no_images(path: Path, locator: Locator) -> str:
    return (
        f"{path} has no header with a 'path' and a 'label' column, and no column that names images in "
        f"{locator.root}. If the images are elsewhere, give --images DIR."
    )


class ImageTable:
    """`sample` has rows from all over the table, from which the meaning of its columns is judged."""

    def __init__(self, survey: Survey, locator: Locator, path: Path, header: Header) -> None:
        self.path, self.root, self.header, self.separator = path, locator.root, header.cells, header.separator
        self.name = os.path.relpath(path, survey.path) if survey.is_folder else path.name
        self._survey, self._locator, self._header_line = survey, locator, header.line
        self._near = "" if survey.images else Path(os.path.relpath(path.parent, self.root)).as_posix().removesuffix(".")
        self._split_in_name = split_of(re.sub(r"([a-z])([A-Z])", r"\1_\2", Path(self.name).as_posix()))
        self._decimal_commas: dict[int, bool] = {}
        self.sample, self.row_count = self._sample()
        self.image_column, self._has_paths = self._find_image_column()
        self.split_column = self._find_split_column()
        self.group_column = self._find_group_column()

    def column(self, *keys: str) -> int | None:
        """The column for the first of these keys that the header has. Keys have no case, spaces or punctuation."""
        return columns.index_of(self.header, *keys)

    def values(self, column: int) -> list[str]:
        return [cells[column] for cells in self.sample]

    def number(self, cell: str, column: int) -> float | None:
        """In the way that the column as a whole writes its numbers."""
        if column not in self._decimal_commas:
            key = header_key(self.header[column])
            self._decimal_commas[column] = has_decimal_commas(self.values(column), self.separator, key)
        return parse_number(cell, self._decimal_commas[column])

    @property
    def options(self) -> dict[str, str]:
        """The options that would make the same choices."""
        group = "none" if self.group_column is None else self.header[self.group_column]
        return {"image_column": self.header[self.image_column], "group_column": group}

    @cached_property
    def splits(self) -> set[str]:
        if self.split_column is not None:
            return {"train", "val", "test"} & set(map(self._split_in_cell, self.values(self.split_column))) or {"all"}
        if not self._survey.is_folder:
            return {"all"}
        if self._split_in_name != "all":
            return {self._split_in_name}
        images = filter(None, map(self.image_or_none, self.values(self.image_column)))
        found = {split_of(posixpath.dirname(image)) for image in images}
        return found if found and "all" not in found else {"all"}

    def lines(self) -> Iterator[Line]:
        """The rows below the header, each with at least as many cells as it has."""
        for number, cells in read_lines(self.path, self.separator, self._header_line):
            if any(cells) and cells != self.header:
                yield number, cells + [""] * (len(self.header) - len(cells))

    def read(self, add: Callable[[Row], None]) -> None:
        """Call `add` with each row whose image is found. If it raises a ValueError, the row is dropped and counted."""
        if self.group_column is not None and header_key(self.header[self.group_column]) not in columns.GROUPS:
            name = self.header[self.group_column]
            log.info(f"{self.path}: images with the same {name} stay in one split. --group-column none turns that off.")
        dropped, count = DroppedRows(self.path), 0
        for count, (line, cells) in enumerate(self.lines(), 1):  # noqa: B007
            try:
                add(self._row(line, cells))
            except ValueError as error:
                dropped.add(line, error)
        dropped.report(count)

    def _row(self, line: int, cells: list[str]) -> Row:
        self._check_cells(line, cells)
        if not (cell := cells[self.image_column]):
            raise ValueError("the path is empty.")
        split = next(iter(self.splits))
        if self.split_column is not None:
            text = cells[self.split_column]
            if not (split := self._split_in_cell(text)):
                raise ValueError(f"the split is {text!r}, not train, val or test.{suggest(text, SPLIT_NAMES)}")
        try:
            image = self._image(cell, split if self.split_column is not None else self._split_in_name)
        except ValueError as error:
            raise ValueError(f"{error}. Say which folder is meant with --images DIR.") from None
        if image is None:
            raise MissingValue("whose image is not there")
        if self.split_column is None and len(self.splits) > 1:
            split = split_of(posixpath.dirname(image)).replace("all", "train")
        group = "" if self.group_column is None else cells[self.group_column]
        if is_missing(group) and not self._survey.as_released:
            group = ""
        return Row(line, cells, image, split, class_key(strip_decimal_zero(group)))

    def _check_cells(self, line: int, cells: list[str]) -> None:
        header, is_json = self.header, self.separator == JSON_LINES
        for index, cell in enumerate(cells):
            if cell and index and not (index < len(header) and header[index]):  # pandas leaves the first one unnamed
                advice = 'a cell has no header. Put several labels in one cell, as in "cat;dog".'
                raise ValueError("it is not a JSON record." if is_json else advice)
            if ("\n" in cell or "\r" in cell) and not is_json:  # fine in free text, unless its lines look like rows
                swallowed = any(text.count(self.separator) >= len(header) - 1 for text in cell.splitlines()[1:])
                if swallowed:
                    problem = "a cell runs over several lines. Is a quotation mark left open?"
                    raise SwinkitError(f"{self.path}, line {line}: {problem}")

    def _image(self, cell: str, split: str) -> str | None:
        """In a column of paths, a missing file's path is kept, so that it is reported as unreadable."""
        written = self._locator.as_written(cell, self._near)
        if self._has_paths and (self._survey.as_released or self._locator.exists(written)):
            return written
        # Competitions reuse ids between train and test, and label only train, so that is preferred.
        found = self._locator.look_up(cell, self._near, split.replace("all", "train"))
        if not self._has_paths:
            return found
        is_same = found and (not re.search(r"[/\\]", cell) or stem_of(path_key(found)) == stem_of(path_key(written)))
        return found if is_same else written

    def image_or_none(self, cell: str) -> str | None:
        try:
            return self._image(cell, self._split_in_name)
        except ValueError:
            return None

    def _split_in_cell(self, text: str) -> str:
        is_flag = self.split_column == self.column("isvalid")
        return (_IS_VALID if is_flag else _SPLIT_VALUES).get(text.lower(), "")

    def _sample(self) -> tuple[list[list[str]], int]:
        sample, step, count = [], 1, 0
        for count, (_, cells) in enumerate(self.lines(), 1):
            # Hashing the row's number, since every second row would miss a class that alternates.
            if (draw := count * 2654435761 % 2**32) * step < 2**32:
                sample.append((draw, cells))
            if len(sample) > 2 * _SAMPLE:
                step *= 2
                sample = [(draw, cells) for draw, cells in sample if draw * step < 2**32]
        return [cells for _, cells in sample], count

    def _find_image_column(self) -> tuple[int, bool]:
        """The column, and whether its cells are paths from the table's folder."""
        asked, by_name = self._survey.options.image_column, self.column(*columns.PATHS)
        if asked:
            by_name = columns.named_column(self.header, asked, "--image-column", self.path)
        if by_name is not None and (self._survey.as_released or self._holds_paths(by_name)):
            return by_name, True
        candidates = [by_name] if asked else [index for index, name in enumerate(self.header) if name]
        ranks = {index: rank for index in candidates if index is not None and (rank := self._rank_as_images(index))}
        if not ranks:
            if by_name is None or self._survey.is_folder:
                raise _NoImages(_no_images(self.path, self._locator))
            return by_name, True  # each image is reported as missing
        first, *others = (index for index, rank in ranks.items() if rank == max(ranks.values()))
        for other in others:
            if self.values(other) != self.values(first):
                flags = " or ".join(f"--image-column {self.header[index]}" for index in (first, other))
                raise UsageError(f"{self.path} has several columns that name images. Choose with {flags}.")
        return first, self._holds_paths(first)

    def _holds_paths(self, column: int) -> bool:
        cells = [self.sample[index][column] for index in evenly_spaced(len(self.sample), 50)]
        return sum(self._locator.exists(self._locator.as_written(cell, self._near)) for cell in cells) > len(cells) / 2

    def _rank_as_images(self, column: int) -> tuple[int, ...] | None:
        """Images named 1.png and 2.png match any column of small numbers, so those must be mostly distinct."""
        cells, key = self.values(column), header_key(self.header[column])
        is_usual = key in (*columns.PATHS, *columns.IMAGE_IDS) or bool(self._survey.options.image_column)
        distinct = set(cells)
        if not is_usual and len(distinct) < min(len(cells) / 2, 20) and all(map(str.isdecimal, filter(None, distinct))):
            return None
        matched = set(filter(self._locator.may_name_an_image, distinct))
        share = sum(cell in matched for cell in cells) / max(len(cells), 1)
        if not matched or (not is_usual and share < 0.5 and all(strip_decimal_zero(c).isdecimal() for c in matched)):
            return None
        has_suffix = any(cell.lower().endswith(IMAGE_SUFFIXES) for cell in matched)
        is_mask = bool(re.search("mask|label|seg|thumb", key))
        return share > 0.5, not is_mask, has_suffix, is_usual, key != "id", len(matched)

    def _find_split_column(self) -> int | None:
        by_name = self.column(*columns.SPLITS)
        if by_name is not None or self._survey.as_released:
            return by_name
        for index, name in enumerate(self.header):
            values = {value.lower() for value in self.values(index)}
            if header_key(name) not in columns.LABELS and len(values) > 1 and values <= SPLIT_NAMES.keys():
                return index
        return self.column("isvalid")

    def _find_group_column(self) -> int | None:
        if asked := self._survey.options.group_column:
            is_off = asked.lower() == "none"
            return None if is_off else columns.named_column(self.header, asked, "--group-column", self.path)
        labels = {header_key(name) for each in self._survey.options.label_column or () for name in each.split(",")}
        by_name = self.column(*(key for key in columns.GROUPS if key not in labels))
        if by_name is not None or self._survey.as_released:
            return by_name
        subjects = (self.column(key) for key in columns.SUBJECTS if key not in labels)
        others = (index for index in subjects if index not in (None, self.image_column))
        return next((index for index in others if index is not None and len(set(self.values(index))) > 1), None)


def table_sets(tables: list[ImageTable]) -> list[list[ImageTable]]:
    """Tables with one header are read together where each is for another split or folder, as train.csv and val.csv."""
    alike: dict[tuple[object, ...], list[ImageTable]] = {}
    for table in tables:
        key = (*map(header_key, table.header), table.image_column, "all" in table.splits)
        alike.setdefault(key, []).append(table)
    sets = []
    for each in alike.values():
        places = [(table.path.parent, split) for table in each for split in table.splits]
        sets += [each] if len(set(places)) == len(places) else [[table] for table in each]
    return sets
