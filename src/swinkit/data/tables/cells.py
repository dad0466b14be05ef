"""What a table's cell says: a number, some labels, or nothing."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from swinkit.data.tables.columns import LABELS
from swinkit.data.tables.locating import strip_decimal_zero

# What spreadsheets, pandas and databases write for a missing value.
_MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_MISSING |= {"#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!"}
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}((,[0-9]{3})+(\.[0-9]*)?|( [0-9]{3})+\.[0-9]+)")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False, "-1": False}


def is_missing(cell: str) -> bool:
    return cell in _MISSING


def parse_number(cell: str, decimal_comma: bool) -> float | None:
    """With `decimal_comma`, "1,5" is 1.5 and "1.000,5" is 1000.5."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if "," in cell and decimal_comma:
        cell = cell.translate({ord(","): ".", ord("."): ","})
    if _THOUSANDS.fullmatch(cell):
        cell = cell.replace(",", "").replace(" ", "")
    return number if _NUMBER.fullmatch(cell) and math.isfinite(number := float(cell)) else None


def parse_flag(cell: str) -> bool | None:
    if (flag := _FLAGS.get(cell.lower())) is not None:
        return flag
    return {1.0: True, 0.0: False, -1.0: False}.get(parse_number(cell, True))  # type: ignore[arg-type]


def has_decimal_commas(cells: Iterable[str], separator: str, key: str) -> bool:
    """Always so in a table separated by semicolons. Elsewhere, under a header such as "label", 1,5 is two labels."""
    with_comma = [cell for cell in cells if "," in cell]
    is_clear = key not in LABELS and not all(map(_THOUSANDS.fullmatch, with_comma))
    return separator == ";" or is_clear


def is_list(cell: str) -> bool:
    """As pandas writes a list, an array, a tuple or a set."""
    return cell.startswith(("[", "(", "{")) and bool(re.fullmatch(r"""\[.*\]|[({]['"].*[)}]""", cell))


def split_labels(cell: str, separator: re.Pattern[str]) -> list[str]:
    if is_list(cell):
        quoted = [match[2] for match in re.finditer(r"""(?<!\w)(['"])(.*?)\1""", cell)]
        numbers = re.fullmatch(r"\[[\d.\s]*\]", cell)
        labels = quoted or cell[1:-1].split(None if numbers else ",")
    else:
        labels = separator.split(cell)
    return [strip_decimal_zero(label) for label in map(str.strip, labels) if label]


def parts_labels(separator: str, cells: Iterable[str], key: str) -> bool:
    """Whether a space or a comma separates labels, as in "haze road", or lies inside one, as in "hot dog".

    Real labels recur, both alone and in several combinations. `key` is the column's header.
    """
    distinct = {tuple(part.strip() for part in cell.split(separator) if part.strip()) for cell in cells}
    alone, combined = {each[0] for each in distinct if len(each) == 1}, [each for each in distinct if len(each) > 1]
    uses = Counter(part for each in distinct for part in set(each))
    if combined and all(part.isdecimal() for part in uses):
        return True
    if alone.isdisjoint(part for each in combined for part in each):
        return key == "tags" and len(distinct) > len(uses)
    recurring = sum(all(uses[part] > 1 for part in each) for each in combined)
    is_hinted = key in ("labels", "findings") or separator == ","
    return key == "tags" or (recurring > len(combined) / 2 and (is_hinted or len(distinct) > len(uses)))
