"""Which columns of a table hold what is to be learnt, and whether that is classes or numbers."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from swinkit._errors import UsageError
from swinkit.data.collector import are_few
from swinkit.data.files import IMAGE_SUFFIXES
from swinkit.data.names import words_of
from swinkit.data.survey import Survey
from swinkit.data.tables import columns
from swinkit.data.tables.cells import is_list, is_missing, parse_flag, parse_number
from swinkit.data.tables.image_tables import ImageTable
from swinkit.data.tables.runs import find_run_column
from swinkit.data.text import header_key

CLASSIFY, REGRESS, EITHER = ("classify",), ("regress",), ("classify", "regress")
_CLASS_WORDS = {"class", "classname", "category", "species", "breed", "digit", *columns.PLURAL_LABELS}
_MEASURE_WORDS = {
    *("age", "boneage", "years", "year", "months", "days", "count", "counts", "num", "total", "score", "price"),
    *("weight", "mass", "bmi", "length", "height", "width", "depth", "area", "volume", "diameter", "distance"),
    *("angle", "speed", "temperature", "yield", "percent", "kg", "cm", "mm"),
}
_FEW_CLASSES = 10


class Targets(NamedTuple):
    columns: tuple[int, ...]
    tasks: tuple[str, ...]  # both, where the numbers could be classes or quantities
    is_named: bool  # by an option or by a usual header, and not found by elimination


def find_targets(survey: Survey, tables: Sequence[ImageTable]) -> Targets | None:
    """For tables with one header. None if they hold no labels; a UsageError if several columns could."""
    table = tables[0]
    if survey.as_released:
        index = table.column(*columns.LABELS)
        return None if index is None else Targets((index,), CLASSIFY, True)
    if asked := survey.options.label_column:
        names = [name for each in asked for name in ([each] if each in table.header else each.split(","))]
        chosen = [columns.named_column(table.header, name.strip(), "--label-column", table.path) for name in names]
        return Targets(tuple(dict.fromkeys(chosen)), _tasks(survey, tables, chosen), True)

    roles = table.image_column, table.split_column, table.group_column
    runs = find_run_column(table.header, table.sample)
    free = [index for index, name in enumerate(table.header) if name and index not in (*roles, runs and runs.index)]
    free = [index for index in free if not any(value.lower().endswith(IMAGE_SUFFIXES) for value in table.values(index))]
    if survey.task == "regress":
        free = [index for index in free if _numbers(tables, index)]
    keys = {index: header_key(table.header[index]) for index in free}
    for key in columns.LABELS:
        if usual := [index for index in free if keys[index] == key]:
            if len(usual) > 1:
                raise UsageError(f"{table.path}: two columns are called {key!r}. Keep one.")
            return Targets((usual[0],), _tasks(survey, tables, usual), True)

    candidates = [index for index in free if _may_be_a_target(tables, index)]
    named = [index for index in candidates if keys[index] in columns.OTHER_LABELS]
    one_hot = [index for index in candidates if _holds_flags(tables, index)]
    varied = [index for index in candidates if len(set(_values(tables, index)) - {""}) > 1]
    others = [index for index in varied if index not in one_hot]
    if survey.task == "regress" and others:
        varied = others
    elif len(one_hot) > 1 and not named and (not others or _mark_one_each(tables, one_hot)):
        return Targets(tuple(one_hot), _tasks(survey, tables, one_hot), _mark_one_each(tables, one_hot))
    if not (chosen := named or varied or [index for index in candidates if len(free) == 1]):
        return None
    are_numbers = survey.task == "regress" or all(_tasks_of_column(tables, index) == REGRESS for index in chosen)
    if len(chosen) > 1 and (survey.task == "classify" or not are_numbers):
        choices = [table.header[index] for index in (named or others)[:10]]
        if one_hot and not named:
            choices.append(",".join(table.header[index] for index in one_hot))
        flags = " or ".join(f"--label-column {choice!r}" for choice in choices)
        raise UsageError(f"{table.path} has several columns that could hold the labels. Choose with {flags}.")
    return Targets(tuple(chosen), _tasks(survey, tables, chosen), bool(named))


def _values(tables: Sequence[ImageTable], column: int) -> list[str]:
    return [value for table in tables for value in table.values(column) if not is_missing(value)]


def _may_be_a_target(tables: Sequence[ImageTable], column: int) -> bool:
    """Not a fact about the file, an id or free text."""
    name, values = tables[0].header[column], list(filter(None, _values(tables, column)))
    key = header_key(name)
    if key in columns.OTHER_LABELS or (key == "height" and tables[0].column("width") is None):
        return bool(values)
    if not values or columns.TECHNICAL.fullmatch(key) or columns.is_id(name) or key in columns.SUBJECTS:
        return False
    if any(value.startswith('{"') for value in values):
        return False
    own = list(filter(None, _values(tables[:1], column)))
    is_unique = len(own) >= 4 and len(set(own)) > 0.9 * len(own)
    return not is_unique or bool(_numbers(tables, column)) or all(map(is_list, values))


def _holds_flags(tables: Sequence[ImageTable], column: int) -> bool:
    """Beside 0, a -1 means uncertain and not absent."""
    values = _values(tables, column)
    signs = {value.partition(".")[0] for value in values}
    return are_few(sum(parse_flag(value) is None for value in values), len(values)) and not {"0", "-1"} <= signs


def _mark_one_each(tables: Sequence[ImageTable], chosen: Sequence[int]) -> bool:
    marks = [sum(bool(parse_flag(cells[index])) for index in chosen) for table in tables for cells in table.sample]
    return are_few(len(marks) - marks.count(1), len(marks))


def _numbers(tables: Sequence[ImageTable], column: int) -> list[float]:
    """Empty unless all of the sample's values but a few are numbers."""
    cells = [table.number(cell, column) for table in tables for cell in _values([table], column) if cell]
    numbers = [number for number in cells if number is not None]
    return numbers if are_few(len(cells) - len(numbers), len(cells)) else []


def _tasks(survey: Survey, tables: Sequence[ImageTable], chosen: Sequence[int]) -> tuple[str, ...]:
    if survey.task:
        return (survey.task,)
    if len(chosen) == 1:
        return _tasks_of_column(tables, chosen[0])
    values = [value for index in chosen for value in _values(tables, index)]
    return CLASSIFY if are_few(sum(parse_flag(value) is None for value in values), len(values)) else REGRESS


def _tasks_of_column(tables: Sequence[ImageTable], column: int) -> tuple[str, ...]:
    name, numbers = tables[0].header[column], _numbers(tables, column)
    words = set(words_of(re.sub(r"([a-z])([A-Z])", r"\1_\2", name)))
    if not numbers or words & _CLASS_WORDS or columns.is_id(name):
        return CLASSIFY
    if not are_few(sum(not number.is_integer() for number in numbers), len(numbers)):
        return REGRESS
    distinct = {number for number in numbers if number.is_integer()}
    if len(distinct) <= 2:
        return CLASSIFY
    if words & _MEASURE_WORDS:
        return EITHER if words & {"group", "bin", "range"} or len(distinct) <= _FEW_CLASSES else REGRESS
    is_label = header_key(name) in (*columns.LABELS, *columns.OTHER_LABELS)
    if len(distinct) <= _FEW_CLASSES:
        are_repeated = len(numbers) >= 2 * len(distinct)
        return CLASSIFY if max(distinct) <= _FEW_CLASSES or (is_label and are_repeated) else EITHER
    return CLASSIFY if is_label and _are_class_numbers(tables, column) else EITHER


def _are_class_numbers(tables: Sequence[ImageTable], column: int) -> bool:
    """Classes are numbered from 0 or 1 with hardly a gap. Counts may be too, but their histogram is a smooth hump."""
    cells = Counter(cells[column] for table in tables for _, cells in table.lines())
    counts: Counter[float] = Counter()
    for cell, count in cells.items():
        if (number := parse_number(cell, False)) is not None and number.is_integer():
            counts[number] += count
    if not -1 <= min(counts) <= 1 or len(counts) < 0.9 * (max(counts) - min(counts) + 1):
        return False
    histogram = np.array([counts[number] for number in sorted(counts)])
    centred = histogram - histogram.mean()
    return bool(centred[1:] @ centred[:-1] <= 0.5 * (centred @ centred) or histogram.std() < 0.5 * histogram.mean())
