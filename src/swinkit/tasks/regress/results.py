"""A regressor's answer for one image."""

from dataclasses import dataclass, field
from typing import Any

from swinkit.tasks.matching import unique_names


@dataclass(frozen=True)
class Regression:
    path: str | None  # None for an image given in memory
    values: dict[str, float] = field(default_factory=dict)  # by column, in the targets' own units
    error: str | None = None  # why the image could not be read

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "values": self.values}


def columns_of(model: Any) -> tuple[str, ...]:
    return unique_names(model.labels or tuple(map(str, range(model.config.num_classes))))


def format_value(value: float) -> str:
    """Four significant digits, with no exponent for large values."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
