"""Finding a table's separator and its header, which may lie below a title, or be missing."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from swinkit.data.files import IMAGE_SUFFIXES
from swinkit.data.tables import columns
from swinkit.data.tables.rows import JSON_LINES, Line, heads
from swinkit.data.text import header_key

_HEADER_WITHIN = 50  # lines
_IMAGE_HEADERS = {*columns.PATHS, *columns.IMAGE_IDS}


class Header(NamedTuple):
    separator: str
    line: int  # the rows start below it
    cells: list[str]


def find_header(path: Path, names_an_image: Callable[[str], bool], image_column: str | None) -> Header | None:
    """By the usual names of the columns, or else as the line above the first that names an image."""
    candidates = list(heads(path))
    if candidates and candidates[0][0] == JSON_LINES:
        return Header(JSON_LINES, *candidates[0][1][0])
    lines = [
        Header(separator, *line) for separator, head in candidates for line in head[:_HEADER_WITHIN] if len(line[1]) > 1
    ]
    keys = [(header, set(map(header_key, header.cells))) for header in sorted(lines, key=lambda header: header.line)]
    for header, own in keys:
        if not own.isdisjoint(columns.PATHS) and not own.isdisjoint(columns.LABELS):
            return header

    wanted = {header_key(image_column)} if image_column else _IMAGE_HEADERS
    named = [header for header, own in keys if own & wanted and not any(map(_is_a_file, header.cells))]
    if named:  # a title may hold such a word too, but has fewer cells, and comes first
        return max(named, key=lambda header: (sum(map(bool, header.cells)), header.line))
    matches = {separator: _rows_with_images(head, names_an_image) for separator, head in candidates}
    separator, head = max(candidates, key=lambda each: len(matches[each[0]]), default=("", []))
    return _above(separator, head, *matches[separator][0]) if head and matches[separator] else None


def _is_a_file(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _rows_with_images(head: list[Line], names_an_image: Callable[[str], bool]) -> list[Line]:
    return [(number, cells) for number, cells in head if len(cells) > 1 and any(map(names_an_image, cells))]


def _above(separator: str, head: list[Line], first: int, first_cells: list[str]) -> Header:
    """Rows whose images are missing may lie between the header and the first that has one."""
    above = [(number, cells) for number, cells in head if number < first and sum(map(bool, cells)) > 1]
    for number, cells in reversed(above):
        if not any(_is_a_file(cell) or cell.replace(".", "").isdecimal() for cell in cells):
            return Header(separator, number, cells)
    start = above[0][0] if above else first
    return Header(separator, start - 1, [f"column {index + 1}" for index in range(len(first_cells))])
