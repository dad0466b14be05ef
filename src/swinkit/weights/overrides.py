"""The keywords of `load` that change a model or complete a bare file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import SkipValidation

from swinkit._errors import UsageError, suggest
from swinkit._validation import Validated, to_tuple

# One number, or one for each stage or channel. It is checked later, once the model says how many those are.
Numbers = Annotated[float | Sequence[float] | None, SkipValidation]

_NAMES_ELSEWHERE = {"img_size": "size", "image_size": "size", "in_chans": "in_channels", "num_labels": "num_classes"}


@dataclass(frozen=True, kw_only=True)
class Overrides(Validated):
    """None changes nothing."""

    num_classes: int | None = None
    new_head: bool | None = None
    keep_head: bool | None = None
    in_channels: int | None = None
    size: tuple[int, int] | None = None
    window: Numbers = None
    pretrained_window: Numbers = None
    heads: Numbers = None
    keep_shift: bool | None = None
    mean: Numbers = None
    std: Numbers = None
    dropout: float | None = None
    drop_path: float | None = None

    @staticmethod
    def of(given: dict[str, Any]) -> "Overrides":
        """Checked as far as they can be before anything is downloaded."""
        known = list(Overrides.__annotations__)
        for name in given.keys() - known:
            meant = f" Did you mean {_NAMES_ELSEWHERE[name]!r}?" if name in _NAMES_ELSEWHERE else suggest(name, known)
            raise UsageError(f"There is no override {name!r}.{meant or ' They are ' + ', '.join(known) + '.'}")
        if given.get("size") is not None:
            given = given | {"size": to_tuple("size", given["size"], 2)}
        return Overrides(**given)

    def for_backbone(self) -> dict[str, Any]:
        """Those that `BackboneConfig.adapt` applies, by the names of their config fields."""
        names = ("window", "pretrained_window", "heads", "keep_shift", "dropout", "drop_path")
        fields = {"image_size": self.size} | {name: getattr(self, name) for name in names}
        return {name: value for name, value in fields.items() if value is not None}
