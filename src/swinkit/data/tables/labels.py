"""The classes or the number that a row gives, in the way that its table as a whole writes them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

from swinkit._errors import SwinkitError
from swinkit.data.collector import are_few
from swinkit.data.tables import columns
from swinkit.data.tables.cells import is_list, is_missing, parse_flag, parse_number, parts_labels, split_labels
from swinkit.data.tables.image_tables import ImageTable
from swinkit.data.tables.rows import MissingValue
from swinkit.data.text import header_key


class LabelColumn:
    """Gives the labels in a row's cell."""

    none_is_meant = False

    def __init__(self, tables: Sequence[ImageTable], chosen: Sequence[int], as_released: bool) -> None:
        (self._column,), self._as_released = chosen, as_released
        name, cells = tables[0].header[self._column], [cell for each in tables for cell in each.values(self._column)]
        is_plural = name.lower() in columns.PLURAL_LABELS
        separators = ";|" + "," * is_plural  # a class's name may hold a comma
        if not as_released and not any(is_list(cell) or re.search(f"[{separators}]", cell) for cell in cells):
            separators += next((each for each in ", " if parts_labels(each, cells, header_key(name))), "")
        self._separator = re.compile(f"[{separators}]")
        lists = [split_labels(cell, self._separator) for cell in cells if not is_missing(cell)]
        several, known = sum(len(set(each)) > 1 for each in lists), {label for each in lists for label in each}
        self.several_are_meant = as_released or is_plural or several > max(1, len(lists) / 100)
        # NA may be North America or sodium, where the other classes are written alike.
        self._na_is_a_class = len(known) > 1 and all(re.fullmatch("[A-Z]{1,3}", label) for label in known)
        plain = {label: unicodedata.normalize("NFKC", label).rstrip(".\0") for label in known if not as_released}
        uses = Counter(label for each in lists for label in each)
        self._mended = {odd: name for odd, name in plain.items() if odd != name and are_few(uses[odd], uses[name])}
        fractions = sum(bool(re.fullmatch(r"\d+\.\d+", label)) for each in lists for label in each)
        are_numbers = all(parse_number(label, False) is not None for label in known)
        self._are_whole_numbers = are_numbers and are_few(fractions, len(lists)) and not as_released
        if known == {"0", "1"} and not are_few(several, len(lists)):
            raise SwinkitError(
                f"{tables[0].path} has only 0 and 1 for labels, several to an image, as if each marked a class absent "
                'or present. Give each class a column, or write the names of those that apply, as in "cat;dog".'
            )

    def __call__(self, cells: list[str]) -> list[str]:
        cell = cells[self._column]
        if is_missing(cell) and not self._as_released and not (cell == "NA" and self._na_is_a_class):
            raise MissingValue(f"whose label is {cell}")
        if "\n" in cell or "\r" in cell:
            raise ValueError("the label runs over several lines. Is a quotation mark left open?")
        labels = [self._mended.get(label, label) for label in split_labels(cell, self._separator)]
        if self._are_whole_numbers and any(re.fullmatch(r"\d+\.\d+", label) for label in labels):
            raise ValueError(f"the label is {cell}, and the others are whole numbers.")
        return labels


class OneHotColumns:
    """Gives the headers of the columns that a row marks."""

    several_are_meant = False

    def __init__(self, tables: Sequence[ImageTable], chosen: Sequence[int], as_released: bool) -> None:
        self._names = {index: tables[0].header[index] for index in chosen}
        rows = [cells for table in tables for cells in table.sample]
        unmarked = sum(not any(parse_flag(cells[index]) for index in chosen) for cells in rows)
        self.none_is_meant = not are_few(unmarked, len(rows))
        signs = {cells[index].partition(".")[0] for cells in rows for index in chosen}
        self._uncertain = ("-1", "-1.0") if "0" in signs else ()

    def __call__(self, cells: list[str]) -> list[str]:
        flags = {index: parse_flag(cells[index]) for index in self._names}
        for index, flag in flags.items():
            if is_missing(cells[index]):
                raise MissingValue(f"with {cells[index]} for a class")
            if flag is None or cells[index] in self._uncertain:
                raise ValueError(f"{self._names[index]} is {cells[index]!r}, not 0 or 1.")
        return [name for index, name in self._names.items() if flags[index]]


def number_in(table: ImageTable, cells: list[str], column: int) -> float:
    if not (cell := cells[column]) or is_missing(cell):
        raise MissingValue(f"with no number for {table.header[column]}")
    if (number := table.number(cell, column)) is None:
        raise ValueError(f"{table.header[column]} is {cell!r}, not a number.")
    return number
