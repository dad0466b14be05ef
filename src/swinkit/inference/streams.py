"""Streams of results: what `predict`, `embed` and `explain` share."""

import inspect
import os
import pickle
import tempfile
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, wraps
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from swinkit._files import write_errors
from swinkit._progress import stderr, with_progress
from swinkit.data.lists import PathList
from swinkit.data.stream import Images, expand

T = TypeVar("T")
P = ParamSpec("P")

_REPEATABLE = (str, os.PathLike, list, tuple)


@dataclass(frozen=True)
class Stream(Generic[T]):
    """A verb's results, which are computed as they are taken. Its options have been checked already."""

    results: Iterator[T]
    images: Images | None  # None in a process that only helps another, and shows no progress
    description: str  # on the progress bar
    is_eager: bool  # it writes files, or other processes wait for it, so the work cannot wait for the caller
    folder: Path | None = None  # of results, which are not read back as inputs
    lines: Callable[[T], list[str]] = lambda result: []  # what a terminal shows under an image's path

    def with_progress(self) -> Iterator[T]:
        """Counting the images takes a pass over the folders, so only a terminal gets a total."""
        if (images := self.images) is None:
            return self.results
        can_repeat = images.can_repeat if isinstance(images, PathList) else isinstance(images, _REPEATABLE)
        total = sum(1 for _ in expand(images, self.folder)) if stderr.is_terminal and can_repeat else None
        return with_progress(self.results, total, self.description)


def streaming(function: Callable[P, Stream[T]]) -> Callable[P, Iterator[T]]:
    """Turn a function that returns a Stream into one that returns an iterator. An eager Stream is computed at once."""

    @wraps(function)
    def verb(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        stream = function(*args, **kwargs)
        return _compute_now(stream) if stream.is_eager else stream.results

    return verb


def start(verb: Callable[..., Iterator[T]], *args: Any, **kwargs: Any) -> Stream[T]:
    """Call a `streaming` verb and get its Stream, to show each result as it comes even when files are written."""
    return inspect.unwrap(verb)(*args, **kwargs)


def _compute_now(stream: Stream[T]) -> Iterator[T]:
    """Files get written even if nobody iterates. The results wait on disk."""
    spooling = partial(write_errors, "the results to the temporary folder (TMPDIR)")
    with spooling():
        spool = tempfile.TemporaryFile()  # noqa: SIM115 (the replay closes it)

    def replay() -> Iterator[Any]:
        try:
            yield None  # once started, a generator cleans up when it is dropped
            spool.seek(0)
            while spool.peek():
                yield pickle.load(spool)
        finally:
            with suppress(OSError):  # on a full disk, closing tries the failed write again
                spool.close()

    replayed = replay()
    next(replayed)
    try:
        for result in stream.with_progress():
            with spooling():
                pickle.dump(result, spool)
                spool.flush()
    finally:
        # A notebook keeps the traceback, and so would keep the journal locked.
        if isinstance(stream.results, Generator):
            stream.results.close()
    return replayed
