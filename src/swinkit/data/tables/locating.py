"""Finding the image that a table's cell names, with or without its folder and its extension."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH113, PTH118

import os
import posixpath
import re
from functools import cached_property
from pathlib import Path

from swinkit.data.names import is_images_folder
from swinkit.data.objects.image_finder import ImageFinder, path_key, stem_of
from swinkit.data.survey import Survey

IMAGE_AND_CLASS = re.compile(r"(.+\.(?:jpe?g|png|tiff?))_([^./\\]+)", re.I)  # as in 0002cc93b.jpg_1
_TABLE_FOLDER = re.compile(r"(annotation|label|csv|meta|metadata|split|table|list)s?", re.I)


def image_root(survey: Survey) -> Path:
    """The folder below which a table's images are looked for."""
    if survey.images or survey.is_folder:
        return survey.images or Path(survey.path)
    folder = Path(survey.path).parent
    if survey.as_released or next(survey.walk(folder), None):
        return folder
    parent = Path(os.path.normpath(folder / ".."))
    has_sibling = any(map(is_images_folder, survey.listing(parent).folders))
    return parent if has_sibling or _TABLE_FOLDER.fullmatch(folder.absolute().name) else folder


def strip_decimal_zero(text: str) -> str:
    """A column of whole numbers with a gap in it is often saved as 1.0, 2.0."""
    return text.partition(".")[0] if text.endswith((".", ".0")) and re.fullmatch(r"\d+\.0?", text) else text


class Locator:
    """An image's name is its path from the root, with forward slashes. Folders are listed only if need be."""

    def __init__(self, survey: Survey) -> None:
        self.root = image_root(survey)
        self._finder, self._folder = ImageFinder(self.root), str(self.root)

    def as_written(self, cell: str, near: str) -> str:
        """The name of a path that starts at the folder `near`."""
        return posixpath.normpath(posixpath.join(near, cell.replace("\\", "/")))

    def exists(self, name: str) -> bool:
        return os.path.isfile(os.path.join(self._folder, name))

    def may_name_an_image(self, cell: str) -> bool:
        """Quick enough to ask of every cell in a table's first rows."""
        return any(stem_of(path_key(each)).rpartition("/")[2] in self._stems for each in self._spellings(cell))

    def look_up(self, cell: str, near: str, split: str) -> str | None:
        """Raises ValueError if it could be either of two."""
        return next(filter(None, (self._finder.find(each, near, split) for each in self._spellings(cell))), None)

    def _spellings(self, cell: str) -> list[str]:
        """Spreadsheets turn the id 007 into 7 or 7.0."""
        if joined := IMAGE_AND_CLASS.fullmatch(cell):
            return [cell, joined[1]]
        number = strip_decimal_zero(cell)
        if not number.isdecimal():
            return [cell]
        return list(dict.fromkeys([cell, number, *(number.zfill(width) for width in self._padded_widths)]))

    @cached_property
    def _stems(self) -> set[str]:
        return {stem_of(path_key(name.rpartition("/")[2])) for name in self._finder.images}

    @cached_property
    def _padded_widths(self) -> list[int]:
        return sorted({len(stem) for stem in self._stems if stem.startswith("0") and stem.isdecimal()})
