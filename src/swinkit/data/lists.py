"""A list of images in a text file or on standard input, one path a line."""

import codecs
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import expand_home
from swinkit.data.files import IMAGE_SUFFIXES, report_os_errors
from swinkit.data.images import Source
from swinkit.data.stream import Images, sources_of

_MAX_LINE_BYTES = 2**16  # far more than any system allows in a path


class PathList:
    """`images`, and then the paths in `file`, which is read as they are needed. "-" is standard input."""

    def __init__(self, images: Images | None, file: str | os.PathLike[str]) -> None:
        self._images = () if images is None else images
        self._path = None if os.fspath(file) == "-" else Path(expand_home(file))
        self._name = self._path or "standard input"
        if self._path and self._path.suffix.lower() in IMAGE_SUFFIXES:
            raise UsageError(f"list names a text file of paths, and {self._path} is an image.")

    @property
    def can_repeat(self) -> bool:
        return self._path is not None and self._path.is_file() and isinstance(self._images, str | list | tuple)

    def __iter__(self) -> Iterator[Source]:
        with (
            report_os_errors(self._name),
            self._path.open("rb") if self._path else nullcontext(sys.stdin.buffer) as file,
        ):
            yield from sources_of(self._images)
            yield from self._paths(iter(partial(file.readline, _MAX_LINE_BYTES), b""))

    def _paths(self, lines: Iterable[bytes]) -> Iterator[str]:
        is_empty = True
        for number, line in enumerate(lines, 1):
            if b"\0" in line or len(line) == _MAX_LINE_BYTES:
                raise SwinkitError(f"Line {number} of {self._name} is not a path. Give one a line, as UTF-8 text.")
            # Decoded as the system decodes file names, so that any name that `find` prints can be opened.
            for path in map(os.fsdecode, line.removeprefix(codecs.BOM_UTF8).splitlines()):
                tidy = path.strip().strip('"')  # Windows copies a path with quotes
                if tidy:
                    is_empty = False
                    yield path if tidy == path or os.path.lexists(path) else tidy
        if is_empty:
            raise SwinkitError(f"There are no paths in {self._name}.")


def with_list(images: Images | None, file: str | os.PathLike[str] | None) -> Images:
    """A verb's inputs, from its `images` and its `list`."""
    if file is not None:
        return PathList(images, file)
    if images is None:
        raise UsageError("Name the images or their folders, or give a file of paths with --list.")
    return images
