"""The options that say how to read a data set. `train`, `check` and `eval` all take them. Imports no torch."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from swinkit._errors import UsageError
from swinkit._files import expand_home
from swinkit._validation import validate


def _mask_value(value: Any) -> int | str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"-?[0-9]{1,10}|#[0-9a-f]{6}", text):
        raise ValueError("a whole number, or a colour as #rrggbb")
    return text if text.startswith("#") else int(text)


_LOWER_CASE = BeforeValidator(lambda value: str(value).lower())
Folder = Annotated[str, BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value)]
Columns = Annotated[
    tuple[str, ...], Field(min_length=1), BeforeValidator(lambda value: value if isinstance(value, tuple) else (value,))
]
MaskValue = Annotated[int | str, BeforeValidator(_mask_value)]


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """Each type hint ends with its help text. What is left as None is worked out from the files."""

    title = "Data"

    layout: Annotated[str | None, _LOWER_CASE, "How the labels are stored, such as folders, table, masks or coco."] = (
        None
    )
    images: Annotated[Folder | None, "The folder of images, inside DATA or anywhere else."] = None
    masks: Annotated[Folder | None, "The folder of masks, or its name where each split has one."] = None
    image_column: Annotated[str | None, "The table's column that names the images."] = None
    label_column: Annotated[Columns | None, "The table's column of labels or numbers, or several as in a,b."] = None
    group_column: Annotated[str | None, "The table's column of ids that keep images in one split, or none."] = None
    rle_order: Annotated[
        Literal["columns", "rows"] | None, _LOWER_CASE, "Which way a table's run lengths go through the pixels."
    ] = None
    box_format: Annotated[
        Literal["xyxy", "xywh", "cxcywh"] | None, _LOWER_CASE, "What the four numbers of a table's boxes are."
    ] = None
    ignore_index: Annotated[MaskValue | None, "The mask value, or colour as #rrggbb, of unlabelled pixels."] = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> "DataOptions":
        """Validate those of `values` that are data options."""
        given = {name: values[name] for name in DATA_OPTIONS if values.get(name) is not None}
        return cls(**{name: validate(name, value, DATA_OPTIONS[name]) for name, value in given.items()})

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


DATA_OPTIONS: dict[str, Any] = {field.name: field.type for field in fields(DataOptions)}  # their type hints


def data_path(data: str | os.PathLike[str] | None, options: DataOptions) -> str:
    """The data's folder or file. Given only images and masks, it is the folder that holds both."""
    if data is not None:
        return expand_home(data)
    if not (options.images and options.masks):
        raise UsageError("Give the data's folder or file, or both --images and --masks.")
    return os.path.commonpath([Path(expand_home(folder)).absolute() for folder in (options.images, options.masks)])


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
