"""Data sets listed in a CSV file: a path and labels on each row, and perhaps a split and a group."""

import csv
import os
import posixpath
import re
from array import array
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from swinkit._errors import SwinkitError, suggest
from swinkit._log import log
from swinkit.data.collector import Collector
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.samples import SPLIT_NAMES, LabelledData, class_key
from swinkit.data.survey import Survey
from swinkit.data.text import header_key, open_text

_PLURALS = ("labels", "classes", "categories", "tags")
_COLUMNS = {  # the headers of each column, in order of preference, with no case, spaces or punctuation
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "imagefile", "imagename", "img"),
    "label": ("label", *_PLURALS, "class", "classname", "category", "target"),
    "split": ("split", "subset", "set"),
    "group": ("group", "groupid"),
}
_MISSING_MARKERS = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"}
_HEADER_WITHIN = 50  # lines


def find(survey: Survey) -> Iterator[Evidence]:
    path = Path(survey.path)
    if not survey.is_folder and path.suffix.lower() not in (".json", ".yaml", ".yml"):
        yield Evidence(
            task="classify",
            strength=Strength.GOOD,
            summary=f"the table {path.name}",
            root=path.parent,
            files=[path],
            add=lambda _: None,
            read=lambda survey, _: read_table(survey.path),
        )


def read_table(path: str) -> LabelledData:
    with open_text(Path(path), "Give a folder, or a table saved as 'CSV UTF-8'.") as file:
        return _read_rows(path, file)


def _find_header(path: str, file: TextIO) -> tuple[int, str, list[str], dict[str, int]]:
    """Read up to the first line that names a path and a label: its number, separator, cells and columns."""
    for number, line in enumerate(islice(file, _HEADER_WITHIN), 1):
        for separator in ",;\t|":
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])
            keys = [header_key(cell) for cell in cells]
            found = {role: next((name for name in names if name in keys), None) for role, names in _COLUMNS.items()}
            if found["path"] and found["label"]:
                for name in found.values():
                    if name and keys.count(name) > 1:
                        raise SwinkitError(f"{path}, line {number}: two columns are called {name!r}. Keep one.")
                return number, separator, cells, {role: keys.index(name) for role, name in found.items() if name}
    raise SwinkitError(f"{path} has no header with a 'path' and a 'label' column. Add one, as in: path,label")


def _read_rows(path: str, file: TextIO) -> LabelledData:
    header_line, separator, header, columns = _find_header(path, file)
    header = [cell.strip() for cell in header]
    if unused := [name for index, name in enumerate(header) if name and index not in columns.values()]:
        log.info(f"{path}: these columns are not used: {', '.join(unused)}.")
    # A class's name may hold a comma, so commas separate labels only under a header in the plural.
    plural = header[columns["label"]].lower() in _PLURALS
    label_separator = re.compile("[;|,]" if plural else "[;|]")
    collector, lines = Collector(os.path.split(path)[0]), array("i")
    rows = csv.reader(file, delimiter=separator, skipinitialspace=True)
    line = header_line + 1
    try:
        for row in rows:
            cells = [cell.rstrip("\0").strip() for cell in row]
            if any(cells) and cells != header:
                _check_cells(cells, header, separator, columns)
                cells += [""] * (len(header) - len(cells))
                _add_row(collector, {role: cells[index] for role, index in columns.items()}, label_separator)
                lines.append(line)
            line = header_line + rows.line_num + 1
    except UnicodeDecodeError:  # a ValueError, but `open_text` reports it
        raise
    except (ValueError, csv.Error) as error:
        raise SwinkitError(f"{path}, line {line}: {error}") from None
    if not collector.has_labels:
        raise SwinkitError(f"{path} has no labelled rows below its header.")
    if conflict := collector.conflict():
        raise SwinkitError(
            f"{path}, lines {lines[conflict[0]]} and {lines[conflict[1]]}: an image must lie in one split and "
            "one group, and a group in one split. Change one of the lines."
        )
    data = collector.finish(path)
    _check_labels(data, plural)
    return data


def _check_labels(data: LabelledData, plural: bool) -> None:
    known = set(data.classes)
    if data.multi_label and known == {"0", "1"}:
        raise SwinkitError(
            f"{data.path} has only 0 and 1 for labels, several to an image, as if each marked a class absent or "
            'present. Write the names of those that apply, as in "cat;dog".'
        )
    for name in sorted(known & _MISSING_MARKERS):
        log.warning(f"{data.path}: {name!r} is read as a class. If it marks a missing label, leave those cells empty.")
    for name in data.classes:
        if "," in name or (plural and not data.multi_label and " " in name and known.intersection(name.split())):
            log.warning(f"{data.path}: {name!r} is read as one class. For several, part them with ';'.")
            break
    if data.multi_label and not plural:  # one stray row is enough to change the task
        several = [samples.select(samples.labels[:, 1] >= 0) for samples in data.splits.values()]
        log.warning(
            f"{data.path} is read as multi-label, since {sum(map(len, several)):,} of its images have several labels, "
            f"such as {max(several, key=len).name(0)}. If that is meant, call the column 'labels'."
        )


def _check_cells(cells: list[str], header: list[str], separator: str, columns: dict[str, int]) -> None:
    for index, cell in enumerate(cells):
        if cell and index and not (index < len(header) and header[index]):  # pandas leaves the first one unnamed
            raise ValueError('a cell has no header. Put several labels in one cell, as in "cat;dog".')
        if "\n" in cell or "\r" in cell:  # fine in a free-text column, unless its later lines look like rows
            swallowed = any(line.count(separator) >= len(header) - 1 for line in cell.splitlines()[1:])
            if swallowed or index in columns.values():
                raise ValueError("a cell runs over several lines. Is a quotation mark left open?")


def _add_row(collector: Collector, cells: dict[str, str], label_separator: re.Pattern[str]) -> None:
    if not cells["path"]:
        raise ValueError("the path is empty.")
    split = SPLIT_NAMES.get(cells["split"].lower()) if "split" in cells else "all"
    if split is None:
        raise ValueError(
            f"the split is {cells['split']!r}, not train, val or test.{suggest(cells['split'], SPLIT_NAMES)}"
        )
    text = cells["label"]
    if re.fullmatch(r"""\[.*\]|[({]['"].*[)}]""", text):  # as pandas writes a list, an array, a tuple or a set
        quoted = [match[2] for match in re.finditer(r"""(?<!\w)(['"])(.*?)\1""", text)]
        numbers = re.fullmatch(r"\[[\d.\s]*\]", text)
        labels = [label.strip() for label in quoted or text[1:-1].split(None if numbers else ",")]
    else:
        labels = [label.strip() for label in label_separator.split(text)]
    name = posixpath.normpath(cells["path"].replace("\\", "/"))
    group = class_key(_strip_decimal_zero(cells.get("group", "")))
    collector.add(name, [_strip_decimal_zero(label) for label in labels if label], split, group)


def _strip_decimal_zero(text: str) -> str:
    """A column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    return text.partition(".")[0] if re.fullmatch(r"\d+\.0?", text) else text
