"""The `**overrides` that verbs pass on to `load`."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from swinkit._errors import UsageError, suggest
from swinkit.weights.overrides import Overrides


def check_overrides(verb: Callable[..., Any], overrides: dict[str, Any]) -> None:
    """A mistyped option of the verb lands among the overrides too, so the suggestion may be either."""
    known = {field.name for field in fields(Overrides)}
    for name in overrides.keys() - known:
        raise UsageError(
            f"There is no option {name!r} here.{suggest(name, [*known, *inspect.signature(verb).parameters])}"
        )
