"""What every layout reports: a way to read the data, how well the files support it, and which files it would use."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeAlias

from swinkit.data.samples import LabelledData
from swinkit.data.survey import Survey


class Strength(IntEnum):
    WEAK = 1  # possible but unlikely, such as taking folders named like ids for classes
    FAIR = 2  # it rests on a guess, such as which column holds the labels
    GOOD = 3  # the usual reading of such files
    STRONG = 4  # the files are made for this, and lie where tools put them


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """One reading of the data, or of some of its splits. Finding it opens few files and logs nothing."""

    task: str
    strength: Strength
    summary: str  # a noun phrase, such as "the table train.csv"
    root: Path  # images are named from this folder
    files: Sequence[Path]  # the files of labels that it would use, or the folders that hold them
    splits: Collection[str] = ("all",)  # "all" is also for splits that are not known until it is read
    add: Callable[[Any], None]  # adds its images and labels to the collector that `read` passes in
    # Reads one or more parts, each with splits of its own. Parts can be joined if they have the same `read`.
    read: Callable[[Survey, Sequence["Evidence"]], LabelledData]
    takes: Collection[str] = ()  # the data options that it follows, besides layout and ignore_index
    options: Mapping[str, Any] = field(default_factory=dict)  # the values that it chose for those


# A layout is one such function. If it raises a SwinkitError, that is reported unless another layout fits well.
Layout: TypeAlias = Callable[[Survey], Iterable[Evidence]]
