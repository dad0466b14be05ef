"""Streams of results: what `predict`, `embed` and `explain` share."""

import os
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from swinkit._progress import stderr, with_progress
from swinkit.data.stream import Images, expand

T = TypeVar("T")


def tracked(results: Iterable[T], images: Images, description: str, skip: Path | None = None) -> Iterator[T]:
    """The results, under a progress bar. Counting takes a pass over the folders, so only a terminal gets one."""
    countable = stderr.is_terminal and isinstance(images, str | os.PathLike | list | tuple)
    return with_progress(results, sum(1 for _ in expand(images, skip)) if countable else None, description)


def completed(results: Iterable[T]) -> Iterator[T]:
    """Do all the work now, so that files get written even if nobody iterates. The results wait on disk."""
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
