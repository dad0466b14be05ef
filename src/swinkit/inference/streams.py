"""Streams of results: what `predict`, `embed` and `explain` share."""

import inspect
import os
import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from swinkit._progress import stderr, with_progress
from swinkit.data.stream import Images, expand

T = TypeVar("T")
P = ParamSpec("P")


@dataclass(frozen=True)
class Stream(Generic[T]):
    """A verb's results, which are computed as they are taken. Its options have been checked already."""

    results: Iterator[T]
    images: Images
    description: str  # on the progress bar
    writes_files: bool
    folder: Path | None = None  # of results, which are not read back as inputs
    lines: Callable[[T], list[str]] = lambda result: []  # what a terminal shows under an image's path

    def with_progress(self) -> Iterator[T]:
        """Counting the images takes a pass over the folders, so only a terminal gets a total."""
        countable = stderr.is_terminal and isinstance(self.images, str | os.PathLike | list | tuple)
        total = sum(1 for _ in expand(self.images, self.folder)) if countable else None
        return with_progress(self.results, total, self.description)


def streaming(function: Callable[P, Stream[T]]) -> Callable[P, Iterator[T]]:
    """Make a verb of a function that returns a Stream. One that writes files does all its work before it returns."""

    @wraps(function)
    def verb(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        stream = function(*args, **kwargs)
        return _compute_now(stream.with_progress()) if stream.writes_files else stream.results

    return verb


def start(verb: Callable[..., Iterator[T]], *args: Any, **kwargs: Any) -> Stream[T]:
    """Call a `streaming` verb and get its Stream, to show each result as it comes even when files are written."""
    return inspect.unwrap(verb)(*args, **kwargs)


def _compute_now(results: Iterable[T]) -> Iterator[T]:
    """Files get written even if nobody iterates. The results wait on disk."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (the replay closes it)

    def replay() -> Iterator[Any]:
        with spool:
            yield None  # once started, a generator cleans up when it is dropped
            spool.seek(0)
            while spool.peek():
                yield pickle.load(spool)

    replayed = replay()
    next(replayed)
    for result in results:
        pickle.dump(result, spool)
    return replayed
