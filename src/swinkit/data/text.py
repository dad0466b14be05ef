"""Text files are UTF-8, with or without a byte order mark. No bad byte is replaced.

JSON, YAML and XML define their own encodings, so their parsers are given the bytes.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from swinkit._errors import SwinkitError

MAX_BYTES = 256 * 2**20


@contextmanager
def open_text(path: Path, advice: str = "Save it as UTF-8.") -> Iterator[TextIO]:
    """Line endings are left as they are, which the csv module needs."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        context = error.object[max(error.start - 20, 0) : error.end + 10]
        cause = f"it has the byte {error.object[error.start]:#04x}, in {context!r}"
        raise SwinkitError(f"{path} is not UTF-8 text: {cause}. {advice}") from None


def read_bytes(path: Path, limit: int = MAX_BYTES) -> bytes:
    _check_size(path, limit)
    return path.read_bytes()


def read_text(path: Path) -> str:
    _check_size(path, MAX_BYTES)
    with open_text(path) as file:
        return file.read()


def read_lines(path: Path) -> list[str]:
    """Every line, blank ones too, stripped of surrounding spaces."""
    return [line.strip() for line in read_text(path).splitlines()]


def header_key(cell: str) -> str:
    """A table's header without case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", cell).lower()


def _check_size(path: Path, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        raise SwinkitError(f"{path} takes {size / 2**20:,.0f} MiB, and the limit is {limit // 2**20:,} MiB.")
