"""What `predict` needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from swinkit._errors import UsageError
from swinkit.data.stream import Input
from swinkit.inference.annotations.base import AnnotatedImage


class Result(Protocol):
    """The answer for one image. It can be pickled."""

    @property
    def path(self) -> str | None: ...  # None for an image given in memory

    @property
    def error(self) -> str | None: ...  # why there is no answer

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""


R = TypeVar("R", bound=Result)


class Predictor(ABC, Generic[R]):
    """Its constructor takes a Runner and the task's own options as keywords, and validates them."""

    @abstractmethod
    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[R]:
        """A result for each input, in order. Failures are logged. Files go into `out`, named after `Input.name`."""

    @abstractmethod
    def header(self) -> list[str]:
        """The CSV table's column names."""

    @abstractmethod
    def rows(self, result: R) -> list[list[Any]]:
        """A result's CSV rows: at least one, also for a failure."""

    @abstractmethod
    def lines(self, result: R) -> list[str]:
        """What a terminal shows under the image's path."""

    def classes_to_annotate(self) -> Sequence[str]:
        """The names of the labels in `annotation`."""
        raise UsageError("annotations are boxes or masks, so they need a detector or a segmenter. Use --csv instead.")

    def annotation(self, result: R) -> AnnotatedImage:
        """A result that has no error, as the writers of annotations take it."""
        raise NotImplementedError
