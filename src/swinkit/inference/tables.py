"""Results as a CSV table that is safe to open in a spreadsheet."""

import csv
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from swinkit._errors import UsageError
from swinkit._files import atomic_path, expand_home, is_pipe_or_device, refuse_existing, write_errors
from swinkit.data.files import IMAGE_SUFFIXES

_FORMULA, _SIGNED_NUMBER = re.compile(r"\s*[=+\-@]"), re.compile(r"[+-][\d.]+")


def table_path(given: str | os.PathLike[str], option: str) -> Path:
    path = Path(expand_home(given))
    with write_errors(path):
        if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:  # as `--csv *.jpg` would give
            raise UsageError(f"{option} names the table to write, and {path} is a folder or an image.")
    return path


def evaluation_table_path(given: str | os.PathLike[str], data: str, overwrite: bool) -> Path:
    """For `eval --out`, checked before the work."""
    path = table_path(given, "out")
    if path.suffix.lower() != ".csv" and not is_pipe_or_device(path):
        raise UsageError(f"out names a table of each image's prediction, such as predictions.csv, not {path}.")
    if path.exists() and path.samefile(data):
        raise UsageError(f"{path} holds the labels that are being scored. Choose another name.")
    refuse_existing(path, overwrite)
    return path


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[Any]], overwrite: bool) -> None:
    # The byte-order mark tells Excel that this is UTF-8.
    with (
        atomic_path(path, overwrite) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
