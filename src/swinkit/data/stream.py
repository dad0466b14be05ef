"""Reading many images: expanding folders to files, and reading them in order on threads, with bounded prefetch."""

import os
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar, cast

import numpy as np
from PIL import Image
from torch import Tensor

from swinkit._device import usable_cores
from swinkit._errors import UsageError
from swinkit._files import expand_home, shorten_name
from swinkit.data.files import walk
from swinkit.data.images import Encoded, SceneWindow, Source, UnreadableImage, read_bytes

T = TypeVar("T")
Images: TypeAlias = Source | Iterable[Source]


@dataclass(frozen=True)
class Input:
    source: Source
    name: str = ""  # a relative path, unique within the call, from which output files are named

    @property
    def path(self) -> str | None:
        return self.source if isinstance(self.source, str) else None


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What became of one input: a value or an error."""

    input: Input
    value: T | None = None
    error: UnreadableImage | None = None

    @property
    def reason(self) -> str | None:
        return self.error.reason if self.error else None

    def unwrap(self) -> T:
        """The value. Raises the error, if there is one."""
        if self.error:
            raise self.error
        return cast(T, self.value)


def _is_single_image(images: Any) -> bool:
    is_array = isinstance(images, np.ndarray | Tensor) and images.ndim not in (1, 4)
    is_file = isinstance(images, bytes | bytearray | memoryview) or hasattr(images, "read")
    return is_array or is_file or isinstance(images, str | os.PathLike | Image.Image)


def sources_of(images: Any) -> Iterable[Any]:
    return [images] if _is_single_image(images) or not isinstance(images, Iterable) else images


def expand(images: Images, skip: Path | None = None) -> Iterator[Input]:
    """Each image in turn, those in folders included. `skip` is a folder of results, which is not read back."""
    excluded = frozenset([os.path.realpath(skip)] if skip else [])
    taken: Counter[str] = Counter()
    for number, source in enumerate(sources_of(images), 1):
        if not _is_single_image(source):
            raise UsageError(
                f"An image is a path, a file's bytes, a PIL image, or an array of 2 or 3 axes, not {source!r:.60}."
            )
        name, path = f"image-{number}", None
        if isinstance(source, str | os.PathLike):
            source = path = expand_home(source)
            name = shorten_name(os.path.basename(os.path.abspath(path))) or name  # noqa: PTH100, PTH119
        elif isinstance(source, Encoded):  # it may be read twice, and a stream cannot
            with suppress(OSError, ValueError):  # reading it again fails for this image alone
                source = read_bytes(source)
        if skip:  # only results on disk need distinct names, and remembering them takes memory
            name = _unique_name(name, taken)
        if path and os.path.isdir(path):  # noqa: PTH112 (Path.is_dir can raise)
            if skip and os.path.realpath(path) in (*excluded, os.path.realpath(skip / name)):
                raise UsageError(f"The results would go into {path}, which is an input. Choose another folder.")
            found = None
            for found in walk(path, excluded):
                folders, separator, file = found[len(path) :].lstrip(os.sep).rpartition(os.sep)
                yield Input(found, f"{name}/{folders}{separator}{shorten_name(file)}")
            if found is not None:
                continue
        yield Input(source, name)  # a folder with no images is passed on, so that reading it reports the error


def _unique_name(name: str, taken: Counter[str]) -> str:
    candidate = name
    while taken[candidate.casefold()]:
        taken[name.casefold()] += 1
        candidate = f"{name}-{taken[name.casefold()]}"
    taken[candidate.casefold()] += 1
    return candidate


def pick_workers(workers: int | None) -> int:
    if workers is not None and workers < 0:
        raise UsageError(f"workers must be 0 or more, not {workers}.")
    return min(usable_cores(), 8) if workers is None else workers


def read_batches(
    read: Callable[[Source], T], inputs: Iterable[Input], *, batch_size: int, workers: int, ahead: int = 0
) -> Iterator[list[Outcome[T]]]:
    """Apply `read` to each input, and give the outcomes in order. `ahead` batches are read while the caller works."""

    def attempt(item: Input) -> Outcome[T]:
        try:
            return Outcome(item, read(item.source))
        except UnreadableImage as error:
            # A copy of the error, since its traceback would keep the pixels alive.
            return Outcome(item, error=UnreadableImage(error.name, error.reason))

    def start(item: Input) -> Future[Outcome[T]] | Outcome[T]:
        # An image in memory is read at once, since the caller may close it or reuse its buffer.
        return pool.submit(attempt, item) if workers and isinstance(item.source, str | SceneWindow) else attempt(item)

    pool = ThreadPoolExecutor(max(workers, 1), thread_name_prefix="swinkit-reader")
    started, pending = map(start, inputs), deque[Future[Outcome[T]] | Outcome[T]]()
    try:
        while True:
            pending.extend(islice(started, batch_size * (1 + ahead) - len(pending)))
            if not pending:
                return
            batch = [pending.popleft() for _ in range(min(batch_size, len(pending)))]
            yield [task.result() if isinstance(task, Future) else task for task in batch]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
