"""What `predict` needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, get_args

from swinkit._errors import UsageError
from swinkit.data.stream import Input
from swinkit.inference.annotations.base import AnnotatedImage
from swinkit.inference.runner import Runner


class Result(Protocol):
    """The answer for one image: a dataclass of plain values and arrays, which a journal can hold."""

    @property
    def path(self) -> str | None: ...  # None for an image given in memory

    @property
    def error(self) -> str | None: ...  # why there is no answer

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""


R = TypeVar("R", bound=Result)


class Predictor(ABC, Generic[R]):
    """Its constructor takes a Runner and the task's own options as keywords, and validates them."""

    runner: Runner

    @property
    def result_type(self) -> type[R]:
        return get_args(self.__orig_bases__[0])[0]  # type: ignore[attr-defined]

    @property
    def images_per_batch(self) -> int:
        """How many run together. A batch is the unit that is resumed, and that is shared among processes."""
        return self.runner.batch_size

    @abstractmethod
    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[R]:
        """A result for each input, in order. Files go into `out`, named after `Input.name`. It may be called again.

        An image that cannot be read, or whose file is `NotWritten`, is logged and gets a result with an error.
        """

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
