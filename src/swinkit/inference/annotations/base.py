"""What a writer of annotations is given, and what the writers share."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple

from swinkit._errors import UsageError
from swinkit.data.images import open_image
from swinkit.data.objects.image_finder import path_key, stem_of
from swinkit.data.objects.rle import Rle
from swinkit.data.readers.dicom import is_unnamed_dicom


class Shape(NamedTuple):
    """One object, or all the pixels that a segmenter gave to one class."""

    label: int
    score: float | None  # None for a segmenter's class
    xyxy: tuple[float, float, float, float]  # left, top, right and bottom, in the upright image's pixels
    mask: Rle | None = None  # of the whole image


class AnnotatedImage(NamedTuple):
    path: str
    size: tuple[int, int]  # the upright height and width
    shapes: Sequence[Shape]

    @classmethod
    def of(cls, path: str | None, shapes: Sequence[Shape]) -> "AnnotatedImage":
        """With the size in the file's header."""
        if path is None:
            raise UsageError("Annotations refer to their images by path, so give files, and not images in memory.")
        with open_image(path) as reader:
            return cls(path, reader.size, shapes)


class Destination(NamedTuple):
    path: Path  # where the file or folder will be
    draft: Path  # where to write it
    overwrite: bool


@dataclass(frozen=True)
class Writer:
    write: Callable[[Iterable[AnnotatedImage], Sequence[str], Destination], None]  # takes the classes' names second
    suffixes: tuple[str, ...] = ()  # of its file; none if it writes a folder
    companions: tuple[str, ...] = ()  # the suffixes of other files that it writes beside that one


def relative_path(image: str, folder: Path) -> str:
    """The path that leads from a folder to an image, with forward slashes."""
    path = Path(os.path.abspath(image))  # noqa: PTH100 - an image that is a link keeps its own name
    if path.is_relative_to(folder.absolute()):
        return path.relative_to(folder.absolute()).as_posix()
    if path.drive != folder.resolve().drive:
        return path.as_posix()
    return Path(os.path.relpath(path, folder.resolve())).as_posix()  # ".." leaves the real folder, not a link to it


def copy_images(images: Iterable[AnnotatedImage], folder: Path) -> Iterator[tuple[AnnotatedImage, Path]]:
    """Each image with its copy, for formats that pair files by name. A name that is taken gets a number."""
    folder.mkdir(parents=True)
    numbers: dict[str, Iterator[int]] = {}
    for image in images:
        source = Path(image.path)
        stem = original = stem_of(source.name)
        while path_key(stem) in numbers:
            stem = f"{original}-{next(numbers[path_key(original)])}"
        numbers[path_key(stem)] = count(2)
        suffix = source.name.removeprefix(original) or ".dcm" * is_unnamed_dicom(image.path)
        yield image, shutil.copyfile(source, folder / (stem + suffix))
