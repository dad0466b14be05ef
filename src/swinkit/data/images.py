"""The sources that an image may come from, and opening one."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
import torch
from PIL import Image

from swinkit._errors import SwinkitError, UsageError
from swinkit.data.files import list_folder
from swinkit.data.readers import open_file
from swinkit.data.readers.array import ArrayReader
from swinkit.data.readers.base import ImageError, ImageReader, Size, Window, check_size, is_large
from swinkit.data.readers.pillow import PillowReader


@dataclass(frozen=True)
class SceneWindow:
    """One window of a large image file."""

    path: str
    window: Window


@dataclass(frozen=True)
class DatasetItem:
    """The image of one `(image, target)` pair in a map-style dataset. It is fetched only when it is read."""

    dataset: Any
    index: int


@runtime_checkable
class BinaryFile(Protocol):
    """An open file, an upload or a response."""

    def read(self) -> bytes: ...


Encoded: TypeAlias = bytes | bytearray | memoryview | BinaryFile  # the content of an image file
WholeImage: TypeAlias = str | os.PathLike[str] | Encoded | Image.Image | np.ndarray | torch.Tensor
Source: TypeAlias = WholeImage | SceneWindow | DatasetItem


class UnreadableImage(SwinkitError):
    """One image cannot be used. Code that reads many images reports it and continues."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


def name_of(source: Source) -> str:
    match source:
        case str() | os.PathLike():
            return os.fspath(source)
        case SceneWindow(path, (top, left, height, width)):
            return f"{path}[{top}:{top + height}, {left}:{left + width}]"
        case DatasetItem(dataset, index):
            return f"{type(dataset).__name__}[{index}]"
    return "an image in memory"


def read_bytes(source: Encoded) -> bytes:
    """A file that can seek is read from its start, and is left open."""
    if not isinstance(source, BinaryFile):
        return bytes(source)
    if isinstance(source, io.TextIOBase):
        raise UsageError("An image file must be opened in binary mode, with open(path, 'rb').")
    with suppress(AttributeError, OSError):
        source.seek(0)  # type: ignore[attr-defined]
    return source.read()


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Raise any error inside the block as UnreadableImage."""
    try:
        yield
    except SwinkitError:
        raise
    except ImageError as error:
        raise UnreadableImage(name, str(error)) from None
    except MemoryError:
        raise UnreadableImage(name, "there is not enough memory to decode it") from None
    except Exception as error:  # each decoder has exceptions of its own for a damaged file
        reason = getattr(error, "strerror", None) or f"the file is damaged or cut off ({error.__cause__ or error})"
        raise UnreadableImage(name, " ".join(reason.split())) from error


@contextmanager
def open_reader(image: WholeImage, channels: int | None = None) -> Iterator[ImageReader]:
    """The image's reader. Call this and the reader inside `reading`."""
    if isinstance(image, Image.Image):
        yield PillowReader(image)
    elif isinstance(image, np.ndarray | torch.Tensor):
        yield ArrayReader(image, channels)
    elif isinstance(image, str | os.PathLike):
        if Path(image).is_dir():
            list_folder(os.fspath(image))  # raises if the folder is unreadable rather than empty
            raise ImageError("the folder holds no images")
        with Path(image).open("rb") as file, open_file(file) as reader:
            yield reader
    elif isinstance(image, Encoded):
        with open_file(io.BytesIO(read_bytes(image))) as reader:
            yield reader
    else:
        raise UsageError(f"An image is a path, bytes, a binary file, a PIL image or an array, not {image!r:.60}.")


@contextmanager
def open_image(image: WholeImage, channels: int | None = None, name: str | None = None) -> Iterator[ImageReader]:
    """The image's reader. Any error inside the block is raised as UnreadableImage."""
    with reading(name or name_of(image)), open_reader(image, channels) as reader:
        yield reader


def locate(source: Source) -> tuple[WholeImage, Window | None]:
    """A source's whole image and its window. Call it outside `reading`, so a dataset's bug keeps its traceback."""
    if isinstance(source, SceneWindow):
        return source.path, source.window
    return source.dataset[source.index][0] if isinstance(source, DatasetItem) else source, None


def read_size(path: str) -> Size:
    """The upright height and width, from the header. Raises UnreadableImage, also if it is too large to decode."""
    with open_image(path) as reader:
        if not (is_large(reader.size) and reader.windowed):
            check_size(reader.size)
        return reader.size


def read_orientation(path: str) -> int:
    """The EXIF orientation, or 1 if the file is damaged, which reading its pixels will report."""
    try:
        with open_image(path) as reader:
            return reader.orientation
    except UnreadableImage:
        return 1
