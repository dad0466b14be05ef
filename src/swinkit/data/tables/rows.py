"""The rows of a CSV or JSON Lines file, as lists of text."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.collector import are_few
from swinkit.data.text import open_text

Line: TypeAlias = tuple[int, list[str]]  # its number and its cells

SUFFIXES = (".csv", ".tsv", ".jsonl")
JSON_LINES = "json"  # in place of a separator
_SEPARATORS = ",;\t|"
_HEAD_LINES = 300
_MAX_CELL = 2**26  # characters; a mask's run lengths can pass the csv module's own limit
_ADVICE = "Give a folder, or a table saved as 'CSV UTF-8'."


def heads(path: Path) -> Iterator[tuple[str, list[Line]]]:
    """Each separator that the file may have, with the first lines split by it."""
    if path.suffix.lower() == ".jsonl":
        yield JSON_LINES, list(islice(read_lines(path, JSON_LINES), _HEAD_LINES))
        return
    with open_text(path, _ADVICE) as file:
        texts = list(islice(file, _HEAD_LINES))
    for separator in _SEPARATORS + " " * (path.suffix.lower() == ".txt"):
        if any(separator in text for text in texts):
            # One line at a time, so that a quotation mark in a title swallows nothing.
            rows: Iterator[list[str]] = (next(_reader([text[:_MAX_CELL]], separator), []) for text in texts)
            yield separator, [(number, _stripped(row)) for number, row in enumerate(rows, 1)]


def read_lines(path: Path, separator: str, skip: int = 0) -> Iterator[Line]:
    """The rows below the first `skip` lines. The keys of JSON records come first, as line 0."""
    with open_text(path, _ADVICE) as file:
        if separator == JSON_LINES:
            keys = list(dict.fromkeys(key for text in islice(file, _HEAD_LINES) for key in _record(text) or ()))
            file.seek(0)
            yield 0, keys
            for number, text in enumerate(file, 1):
                if (record := _record(text)) is not None:
                    yield number, [_as_cell(record.get(key)) for key in keys]
                elif text.strip():
                    yield number, [*[""] * len(keys), text.strip()]  # a cell with no header, and so a faulty row
            return
        rows, number = _reader(islice(file, skip, None), separator), skip + 1
        try:
            for row in rows:
                yield number, _stripped(row)
                number = skip + rows.line_num + 1
        except csv.Error as error:
            raise SwinkitError(f"{path}, line {number}: {error}.") from None


def _reader(texts: Any, separator: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL))
    return csv.reader(texts, delimiter=separator, skipinitialspace=True)


def _stripped(row: list[str]) -> list[str]:
    return [cell.rstrip("\0").strip() for cell in row]


def _record(text: str) -> dict[str, Any] | None:
    try:
        record = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def _as_cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return (value or "").strip()
    return json.dumps(value, ensure_ascii=False)


class MissingValue(ValueError):
    """A row lacks its label or its image. Any number of such rows may be left out."""


@dataclass
class DroppedRows:
    """Counts the rows that cannot be used. A few faulty ones are left out, and many refuse the table."""

    path: Path
    missing: dict[str, list[int]] = field(default_factory=dict)  # by reason: the count, and the first one's line
    faulty: int = 0
    first_fault: str = ""

    def add(self, line: int, error: ValueError) -> None:
        if isinstance(error, MissingValue):
            self.missing.setdefault(str(error), [0, line])[0] += 1
        else:
            self.faulty += 1
            self.first_fault = self.first_fault or f"line {line}: {error}"

    def report(self, rows: int) -> None:
        if self.faulty and not are_few(self.faulty, rows):
            raise SwinkitError(f"{self.path}, {self.first_fault} {self.faulty:,} of its {rows:,} rows are faulty.")
        for reason, (count, line) in self.missing.items():
            log.warning(f"{self.path}: left out {_rows(count)} {reason}, the first on line {line}.")
        if self.faulty:
            log.warning(f"{self.path}: left out {_rows(self.faulty)} with a fault, the first on {self.first_fault}")


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"
