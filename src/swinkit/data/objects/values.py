"""The numbers, flags and sizes in annotation files. Each function raises a ValueError that says what is wrong."""

import math
import reprlib
from typing import Any

from swinkit.data.readers.base import Size

_MAX_SIDE = 2**20
_MAX_PIXELS = 2**32 - 1  # pycocotools counts them in 32 bits


def short_repr(value: Any) -> str:
    text = repr(value) if isinstance(value, str) else reprlib.repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def parse_number(value: Any, what: str) -> float:
    try:
        if math.isfinite(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its {what} is missing" if value is None else f"its {what} is {short_repr(value)}, not a number")


def parse_flag(value: Any, what: str) -> bool:
    word = str(value).strip().lower()
    if word not in ("1", "1.0", "true", "yes", "0", "0.0", "false", "no", "", "none", "unspecified"):
        raise ValueError(f"its {what} is {short_repr(value)}, not 0 or 1")
    return word in ("1", "1.0", "true", "yes")


def parse_name(value: Any) -> str:
    """A class's name, with single spaces."""
    if not isinstance(value, str | int | float) or not (name := " ".join(str(value).split())):
        raise ValueError("it has no class name")
    return name.encode(errors="replace").decode()  # JSON allows lone surrogates


def parse_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"it is {short_repr(value)}, not an object")
    return value


def parse_list(value: Any, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"it has no list of {what}")
    return value


def stated_size(height: Any, width: Any) -> Size | None:
    """The annotated image size. None where a tool left it out, or wrote what no image's size could be."""
    try:
        rows, columns = round(parse_number(height, "height")), round(parse_number(width, "width"))
    except ValueError:
        return None
    return (rows, columns) if 0 < rows <= _MAX_SIDE and 0 < columns <= min(_MAX_SIDE, _MAX_PIXELS // rows) else None
