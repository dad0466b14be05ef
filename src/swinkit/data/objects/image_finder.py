"""Finding the image that an annotation refers to, wherever below the data's folder an export has put it."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH113, PTH118

import os
import posixpath
import unicodedata
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote

from swinkit.data.files import IMAGE_SUFFIXES, walk
from swinkit.data.objects.search import split_of

_FEW, _MOST_RANKED = 8, 64  # images of one name
_split_of_folder = lru_cache(4096)(split_of)


def stem_of(name: str) -> str:
    """Without an image's suffix. Any other dot is part of the name, as in Roboflow's photo_jpg.rf.0a1b."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def path_key(name: str) -> str:
    """Equal for the spellings of one path on Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


class ImageFinder:
    """An image's name is its path from the root, with forward slashes."""

    def __init__(self, root: Path, folder: Path | None = None) -> None:
        """`folder` holds the images, if the user has said which does."""
        self.root = str(root)
        self.folder = self.name_of(folder) if folder and self.name_of(folder) != "." else ""
        self._namesakes: dict[str, _Namesakes] = {}

    def name_of(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    @cached_property
    def images(self) -> list[str]:
        folder = os.path.join(self.root, self.folder)
        skip = len(os.path.join(self.root, ""))
        return [path[skip:].replace(os.sep, "/") for path in walk(folder) if len(path) > len(folder)]

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self.images:
            index.setdefault(stem_of(path_key(name).rpartition("/")[2]), []).append(name)
        return index

    @cached_property
    def _folders(self) -> set[str]:
        return {path_key(folder) for folder in set(map(posixpath.dirname, self.images))}

    @cached_property
    def _folder_names(self) -> set[str]:
        return set(map(posixpath.basename, self._folders)) - {""}

    @cached_property
    def _splits(self) -> set[str]:
        return set(map(split_of, self._folders)) - {"all"}

    def find(self, written: str, near: str, split: str = "all") -> str | None:
        """The image that a file in the folder `near` calls `written`. Raises ValueError if that could be either of two.

        A path that leads to a file is taken. Otherwise its last part is looked up, since the rest is often from the
        annotator's machine, and the best match is the one that shares the most with it, its split and that folder.
        """
        written = written.strip().replace("\\", "/")
        for base in (self.folder,) if self.folder else (near, "") if "/" in written else (near,):
            name = posixpath.normpath(posixpath.join(base, written))
            if name.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(os.path.join(self.root, name)):
                return self.name_of(name) if posixpath.isabs(name) else name
        return self._look_up(written, near, split) or self._look_up(unquote(written), near, split)

    def _look_up(self, written: str, near: str, split: str) -> str | None:
        *folders, file = path_key(written).split("/")
        near_parts, stem = path_key(near).split("/"), stem_of(file)
        names = self._by_stem.get(stem, [])
        if len(names) > _FEW:
            if stem not in self._namesakes:
                self._namesakes[stem] = _Namesakes(names)
            names = self._namesakes[stem].likeliest(folders, near_parts)
        ranked = []
        for name in names[:_MOST_RANKED]:
            folder, candidate_file = posixpath.split(path_key(name))
            parts, candidate_split = folder.split("/"), _split_of_folder(folder)
            shared = _common_prefix_length(folders[::-1], parts[::-1])
            if not shared and folders and folders[-1] in self._folder_names:
                continue  # the folder that is meant exists, so a file of the same name in another is a different image
            if not shared and split in self._splits and candidate_split not in (split, "all"):
                continue  # likewise, a file of the same name in another split is a different image
            rank = (
                shared,
                candidate_file == file,
                candidate_split == split,
                _common_prefix_length(near_parts, parts),
                any(part.endswith("images") for part in parts),
                posixpath.basename(name) == posixpath.basename(written),
                _common_prefix_length(near_parts[::-1], parts[::-1]),  # as labels/case1 mirrors images/case1
            )
            ranked.append((rank, name))
        ranked.sort(reverse=True)
        if len(ranked) > 1 and (ranked[0][0] == ranked[1][0] or len(names) > _MOST_RANKED):
            raise ValueError(f"{written!r} could be {ranked[1][1]} or {ranked[0][1]}")
        return ranked[0][1] if ranked else None


class _Namesakes:
    """Many images of one name, such as case1/0.png and case2/0.png, indexed so that no look-up visits them all."""

    def __init__(self, names: list[str]) -> None:
        self._by_start: dict[tuple[str, ...], list[str]] = {}  # by the first folders of the path
        self._by_end: dict[tuple[str, ...], list[str]] = {}  # by its last folders, backwards
        for name in names:
            folders = tuple(path_key(name).split("/")[:-1])
            for length in range(len(folders) + 1):
                self._by_start.setdefault(folders[:length], []).append(name)
                self._by_end.setdefault(folders[::-1][:length], []).append(name)

    def likeliest(self, written: list[str], near: list[str]) -> list[str]:
        """Those that end as the written folders do, or else that start or end as the annotation's folder does."""
        keys = (self._by_end, written[::-1]), (self._by_start, near), (self._by_end, near[::-1])
        choices = [_longest_match(index, tuple(folders)) for index, folders in keys]
        return next((names for names in choices if len(names) <= _FEW), min(choices, key=len))


def _longest_match(index: dict[tuple[str, ...], list[str]], folders: tuple[str, ...]) -> list[str]:
    return next(index[folders[:length]] for length in range(len(folders), -1, -1) if folders[:length] in index)


def _common_prefix_length(one: list[str], other: list[str]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
