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

_split_of_folder = lru_cache(4096)(split_of)


def stem_of(name: str) -> str:
    """Without an image's suffix. Any other dot is part of the name, as in Roboflow's photo_jpg.rf.0a1b."""
    return name.rpartition(".")[0] if name.lower().endswith(IMAGE_SUFFIXES) else name


def path_key(name: str) -> str:
    """Equal for the spellings of one path on Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", name.replace("\\", "/")).casefold()


class ImageFinder:
    """An image's name is its path from the root, with forward slashes."""

    def __init__(self, root: Path) -> None:
        self.root = str(root)

    def name_of(self, path: str | Path) -> str:
        return os.path.relpath(path, self.root).replace(os.sep, "/")

    @cached_property
    def images(self) -> list[str]:
        skip = len(os.path.join(self.root, ""))
        return [path[skip:].replace(os.sep, "/") for path in walk(self.root)]

    @cached_property
    def _by_ending(self) -> dict[str, list[str]]:
        """Image names, keyed both by stem and by folder/stem."""
        index: dict[str, list[str]] = {}
        for name in self.images:
            parts = stem_of(path_key(name)).split("/")
            for ending in {parts[-1], "/".join(parts[-2:])}:
                index.setdefault(ending, []).append(name)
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
        for base in (near, "") if "/" in written else (near,):
            name = posixpath.normpath(posixpath.join(base, written))
            if name.lower().endswith(IMAGE_SUFFIXES) and os.path.isfile(os.path.join(self.root, name)):
                return self.name_of(name) if posixpath.isabs(name) else name
        return self._look_up(written, near, split) or self._look_up(unquote(written), near, split)

    def _look_up(self, written: str, near: str, split: str) -> str | None:
        *folders, file = path_key(written).split("/")
        # Where the folder that is meant exists, a file of the same name in another is a different image.
        ending = f"{folders[-1]}/{file}" if folders and folders[-1] in self._folder_names else file
        ranked = []
        for name in self._by_ending.get(stem_of(ending), ()):
            folder, candidate_file = posixpath.split(path_key(name))
            parts, candidate_split = folder.split("/"), _split_of_folder(folder)
            shared = _common_prefix_length(folders[::-1], parts[::-1])
            if not shared and split in self._splits and candidate_split not in (split, "all"):
                continue  # a file of the same name in another split is a different image too
            closeness = _common_prefix_length(path_key(near).split("/"), parts)
            among_images = any(part.endswith("images") for part in parts)
            exact = posixpath.basename(name) == posixpath.basename(written)
            ranked.append(
                ((shared, candidate_file == file, candidate_split == split, closeness, among_images, exact), name)
            )
        ranked.sort(reverse=True)
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise ValueError(f"{written!r} could be {ranked[1][1]} or {ranked[0][1]}")
        return ranked[0][1] if ranked else None


def _common_prefix_length(one: list[str], other: list[str]) -> int:
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
