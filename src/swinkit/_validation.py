"""Checks values from callers and config files against type hints, with pydantic, and rewords its errors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from functools import cache
from numbers import Real
from typing import Annotated, Any, ClassVar, TypeVar, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from swinkit._errors import UsageError, suggest

T = TypeVar("T")

Positive = Annotated[int, Field(ge=1)]
Rate = Annotated[float, Field(ge=0, lt=1)]
# Upper limits are far above any published model's values. They refuse an absurd config before it is built.
Width = Annotated[int, Field(ge=1, le=16_384)]

_MESSAGES = {  # by pydantic's error type
    "bool_type": "takes true or false",
    "int_type": "takes whole numbers",
    "float_type": "takes finite numbers",
    "finite_number": "takes finite numbers",
    "string_type": "takes text",
    "dict_type": "takes named values",
    "tuple_type": "takes a list",
    "literal_error": "must be one of {expected}",
    "value_error": "must be {error}",
    "missing": "needs more values",
    "too_short": "needs more values",
    "too_long": "takes at most {max_length} values",
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than": "must be below {lt:,.15g}",
    "less_than_equal": "is at most {le:.0f}",
}


@dataclass(frozen=True, kw_only=True)
class Validated:
    """A dataclass that checks each field against its type hint. Subclasses add the rules that span several fields."""

    error_prefix: ClassVar[str] = ""  # goes before a field's name in messages, as in "The head's "

    def __post_init__(self) -> None:
        hints = _hints(type(self))
        for name, value in vars(self).items():
            if not is_dataclass(hints[name]):  # a nested config has checked itself
                object.__setattr__(self, name, validate(self.error_prefix + name, value, hints[name]))


def validate(name: str, value: Any, hint: Any) -> Any:
    """`value` as the type `hint`, or a UsageError. Lists and arrays become tuples, but text never becomes a number."""
    try:
        return _adapter(hint).validate_python(_to_builtin(value))
    except ValidationError as errors:
        error = errors.errors()[0]
    limits = error.get("ctx", {})
    problem = _MESSAGES.get(error["type"], "is not valid").format(**limits)
    if error["type"] == "literal_error":
        problem = problem.replace("'", "").replace(" or ", ", ")
    elif type(limits.get("ge")) is int:
        problem = f"takes whole numbers from {limits['ge']}"
    raise UsageError(f"{name} {problem}, not {value!r:.60}.")


def from_fields(kind: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass from checked values. A mistyped name gets a suggestion."""
    hints = _hints(kind)
    for name in values.keys() - hints.keys():
        raise UsageError(f"{kind.__name__} has no field {name!r:.60}.{suggest(name, hints)}")
    if not issubclass(kind, Validated):
        values = {name: validate(name, value, hints[name]) for name, value in values.items()}
    return kind(**values)


def to_tuple(name: str, value: Any, count: int, hint: Any = Positive) -> tuple:
    """A tuple of `count` numbers. A single number is repeated."""
    numbers = validate(name, (value,) if isinstance(value, Real | str) else value, tuple[hint, ...])
    if len(numbers) not in (1, count):
        raise UsageError(f"{name} takes one number{f' or {count}' * (count > 1)}, not {numbers}.")
    return numbers * (count // len(numbers))


def require(condition: bool, message: str) -> None:
    if not condition:
        raise UsageError(f"{message}.")


def _field_hints(kind: Any) -> dict[str, Any]:
    hints = get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in fields(kind)}


_hints: Callable[[type], dict[str, Any]] = cache(_field_hints)


@cache
def _adapter(hint: Any) -> TypeAdapter:
    return TypeAdapter(hint, config=ConfigDict(strict=True, allow_inf_nan=False))


def _to_builtin(value: Any, depth: int = 3) -> Any:
    """Convert NumPy and torch values to Python's, and lists to tuples, down to `depth` levels: no hint nests deeper."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if depth and isinstance(value, dict):
        return {key: _to_builtin(item, depth - 1) for key, item in value.items()}
    return tuple(_to_builtin(item, depth - 1) for item in value) if depth and isinstance(value, list | tuple) else value
