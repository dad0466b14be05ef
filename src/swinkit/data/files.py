"""Finding the images in folders."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH112, PTH113, PTH118

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from swinkit._errors import SwinkitError
from swinkit.data.readers import READERS
from swinkit.data.readers.dicom import is_unnamed_dicom

IMAGE_SUFFIXES = tuple(dict.fromkeys(suffix for reader in READERS for suffix in reader.suffixes))
_NUMBERED = re.compile(r"[^.]*|.*\.[0-9]+")  # IM0001, or a UID such as 1.2.840.1
_SYSTEM_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found"}


@contextmanager
def report_os_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SwinkitError(f"Could not read {error.filename or path}: {error.strerror}.") from error


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


class Listing(NamedTuple):
    """The sorted names in a folder, without hidden and system ones."""

    images: list[str]
    folders: list[str]
    others: list[str]  # files


def scan_folder(folder: str) -> Listing:
    images, folders, others = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name.lower()
            if name.startswith(".") or name in _SYSTEM_NAMES:
                continue
            # Unlike the entry's own methods, isdir and isfile do not raise on a link that loops.
            is_link = entry.is_symlink()
            if os.path.isdir(entry) if is_link else entry.is_dir():
                folders.append(entry.name)
            elif name.endswith(IMAGE_SUFFIXES) and (is_link or entry.is_file()):  # reading a broken link reports it
                images.append(entry.name)
            elif os.path.isfile(entry) if is_link else entry.is_file():
                others.append(entry.name)
    if unnamed := _unnamed_dicoms(folder, sorted(others)):
        images, others = [*images, *unnamed], list(set(others) - unnamed)
    return Listing(sorted(images), sorted(folders), sorted(others))


def _unnamed_dicoms(folder: str, names: list[str]) -> set[str]:
    """The DICOM files that have no suffix. Of numbered files, as scanners write them, only three are opened."""
    numbered = [name for name in names if name[-1].isdecimal() and _NUMBERED.fullmatch(name)]
    tried = dict.fromkeys(numbered[:1] + numbered[len(numbered) // 2 :][:1] + numbered[-1:])
    found = set(numbered) if any(is_unnamed_dicom(os.path.join(folder, name)) for name in tried) else set()
    others = (name for name in names if "." not in name and not name[-1].isdecimal())
    return found | {name for name in others if is_unnamed_dicom(os.path.join(folder, name))}


def list_folder(folder: str) -> tuple[list[str], list[str]]:
    """The names of a folder's images and of its subfolders."""
    return scan_folder(folder)[:2]


def subfolders(folder: str) -> list[str]:
    """Empty if the folder cannot be listed, which `walk` reports."""
    try:
        return list_folder(folder)[1]
    except OSError:
        return []


def walk(folder: str, excluded: frozenset[str] = frozenset()) -> Iterator[str]:
    """The paths of the images in a folder and below it. Links are followed, except to the real paths in `excluded`.

    A folder that cannot be listed is itself yielded, so that reading it reports why.
    """
    real = os.path.realpath(folder)
    if real in excluded:
        return
    try:
        images, folders = list_folder(folder)
    except OSError:
        yield folder
        return
    prefix = os.path.join(folder, "")
    for name in images:
        yield prefix + name
    for name in folders:
        yield from walk(prefix + name, excluded | {real})
