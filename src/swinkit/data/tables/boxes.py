"""Where a table keeps its boxes: in four columns, or written out in one cell."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from swinkit.data.objects import values
from swinkit.data.tables import columns
from swinkit.data.tables.cells import is_missing, parse_number
from swinkit.data.text import header_key

FORMATS: tuple[str, ...] = ("xyxy", "xywh", "cxcywh")
LABELS = ("classname", "categoryname", "labelname", *columns.LABELS, *columns.OTHER_LABELS, "cls", "name")

_LEFT, _TOP = ("xmin", "x1", "minx", "left", "xtl", "x0"), ("ymin", "y1", "miny", "top", "ytl", "y0")
_RIGHT, _BOTTOM = ("xmax", "x2", "maxx", "right", "xbr", "x1"), ("ymax", "y2", "maxy", "bottom", "ybr", "y1")
_X_CENTRE, _Y_CENTRE = ((f"c{a}", f"{a}c", f"{a}center", f"center{a}", f"{a}centre", f"centre{a}") for a in "xy")
_WIDTH, _HEIGHT = ("w", "width"), ("h", "height")
_SCHEMES = (  # the keys of each of the four numbers, and the formats that those allow
    ((("x0",), ("y0",), ("x1",), ("y1",)), ("xyxy",)),
    ((_LEFT, _TOP, _RIGHT[:-1], _BOTTOM[:-1]), ("xyxy",)),
    ((_LEFT, _TOP, _WIDTH, _HEIGHT), ("xywh",)),
    ((_X_CENTRE, _Y_CENTRE, _WIDTH, _HEIGHT), ("cxcywh",)),
    ((("x",), ("y",), _WIDTH, _HEIGHT), ("xywh", "cxcywh")),
)
_CELLS = ("bbox", "bboxes", "box", "boxes", "boxesstring", "boundingbox", "boundingboxes", "objects", "annotations")
_NUMBER = re.compile(r"(?<![\w.])[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_NO_BOX = ("", "nobox", "none")
_MAX_CELL = 2**22  # characters


class WrittenBox(NamedTuple):
    numbers: tuple[float, ...]  # four, in the table's format
    label: Any = None  # if the cell gives one


class BoxColumns(NamedTuple):
    indices: tuple[int, ...]  # four, or one
    formats: tuple[str, ...]  # those that the headers allow
    decimal_comma: bool

    def boxes(self, cells: Sequence[str]) -> list[WrittenBox]:
        """Empty for a row that says that its image has no objects. Raises ValueError."""
        texts = [cells[index] for index in self.indices]
        if all(not text or is_missing(text) for text in texts):
            return []
        if len(texts) == 1:
            return [box for box in _in_cell(texts[0])[0] if any(box.numbers)]
        numbers = [parse_number(text, self.decimal_comma) for text in texts]
        if None in numbers:
            raise ValueError(f"its box has {values.short_repr(texts[numbers.index(None)])} in place of a number")
        return [WrittenBox(tuple(number or 0.0 for number in numbers))] if any(numbers) else []


def find_box_columns(header: Sequence[str], sample: Sequence[Sequence[str]], decimal_comma: bool) -> BoxColumns | None:
    keys = list(map(header_key, header))
    if "x3" in keys:  # x1, y1, x2, y2 are then two of several corners or landmarks
        return None
    if found := _match(keys):
        return BoxColumns(*found, decimal_comma)
    for index in (keys.index(key) for key in _CELLS if key in keys):
        for cells in sample:
            with suppress(ValueError):
                if (read := _in_cell(cells[index]))[0]:
                    return BoxColumns((index,), read[1], decimal_comma)
    return None


def _match(keys: Sequence[str]) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """Which keys hold the four numbers. bbox_width comes before width, which may be the image's."""
    for scheme, formats in _SCHEMES:
        choices = ([prefix + name for prefix in ("bbox", "box", "") for name in names] for names in scheme)
        found = [keys.index(key) for each in choices if (key := next(filter(keys.__contains__, each), None))]
        if len(found) == 4:
            return tuple(found), formats
    return None


def _in_cell(text: str) -> tuple[list[WrittenBox], tuple[str, ...]]:
    """The boxes, and the formats that their keys allow."""
    if "{" not in text:
        numbers = tuple(values.parse_number(number, "box") for number in _NUMBER.findall(text))
        if len(numbers) % 4 or (not numbers and header_key(text) not in _NO_BOX):
            raise ValueError(f"its box is {values.short_repr(text)}, not four numbers")
        return [WrittenBox(numbers[start : start + 4]) for start in range(0, len(numbers), 4)], FORMATS
    document = _parse_literal(text)
    boxes, formats = list[WrittenBox](), FORMATS
    for written in document if isinstance(document, list) else [document]:
        record = {header_key(str(key)): value for key, value in values.parse_object(written).items()}
        label = _first(record, LABELS)
        if found := _match(list(record)):
            fields, formats = list(record.values()), found[1]
            boxes.append(WrittenBox(tuple(values.parse_number(fields[index], "box") for index in found[0]), label))
        else:
            boxes += _listed(_first(record, _CELLS), label)
    return boxes, formats


def _listed(boxes: Any, labels: Any) -> list[WrittenBox]:
    """One box with its label, or a list of each, as Hugging Face's `objects` has."""
    boxes = values.parse_list(boxes, "boxes")
    if boxes and not isinstance(boxes[0], list):
        boxes = [boxes]
    labels = labels if isinstance(labels, list) else [labels] * len(boxes)
    if len(labels) != len(boxes) or not all(isinstance(box, list) and len(box) == 4 for box in boxes):
        raise ValueError("its boxes are not lists of four numbers, with a label for each")
    numbers = (tuple(values.parse_number(number, "box") for number in box) for box in boxes)
    return list(map(WrittenBox, numbers, labels))


def _first(record: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if key in record), None)


def _parse_literal(text: str) -> Any:
    """JSON, or a Python value as pandas writes it."""
    for parse in (json.loads, ast.literal_eval) if len(text) <= _MAX_CELL else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    raise ValueError(f"its boxes are {values.short_repr(text)}, which is neither JSON nor a Python list")
