"""Groups a data set's pictures into series with the same pattern of path, such as case*/scan_mask.png."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH118

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from swinkit._numbers import evenly_spaced
from swinkit.data.masks.pairing import Key, Names, tokens_of
from swinkit.data.names import MASK_WORDS, are_ids, are_splits, is_images_folder, words_of
from swinkit.data.objects.image_finder import stem_of
from swinkit.data.samples import SPLIT_NAMES
from swinkit.data.survey import Survey

ANY = "*"  # stands for each of many sibling folders, such as cases or classes
_FEW_FOLDERS = 12
_SAMPLE = 200  # names from each place


class Kind(NamedTuple):
    place: tuple[str, ...]  # the folders on the way to its files
    marker: str  # a word in their names that tells them from the other files there
    suffix: str


@dataclass(eq=False)
class Series:
    kind: Kind
    paths: list[str] = field(default_factory=list)
    cases: list[tuple[str, ...]] = field(default_factory=list)  # for each file, the folders that ANY stands for

    @cached_property
    def names(self) -> Names:
        return Names(self.paths, self.cases)

    @cached_property
    def words(self) -> set[str]:
        return {word for part in (*self.kind.place, self.kind.marker) for word in words_of(part)}

    @property
    def is_named_as_masks(self) -> bool:
        return any(word in MASK_WORDS or word.endswith(("mask", "masks")) for word in self.words)


class _Folder(NamedTuple):
    path: str
    case: tuple[str, ...]
    names: list[str]


def find_series(survey: Survey, *, sampled: bool) -> list[Series]:
    """`sampled` gives each only some of its files, which is enough to tell what they are."""
    found: dict[Kind, Series] = {}
    for place, folders in survey.once(_places).items():
        sample = _sample(folders)
        markers = _Markers([tokens_of(name) for folder in sample for name in folder.names])
        for path, case, names in sample if sampled else folders:
            for name in names:
                kind = Kind(place, markers.of(tokens_of(name)), name[len(stem_of(name)) + 1 :].lower())
                series = found.get(kind) or found.setdefault(kind, Series(kind))
                series.paths.append(os.path.join(path, name))
                series.cases.append(case)
    return list(found.values())


def _places(survey: Survey) -> dict[tuple[str, ...], list[_Folder]]:
    places: dict[tuple[str, ...], list[_Folder]] = {}
    place_of: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {survey.path: ((), ())}
    for folder, listing in survey.folders.items():
        place, case = place_of[folder]
        if listing.images:
            places.setdefault(place, []).append(_Folder(folder, case, listing.images))
        names = listing.folders
        are_many = len(names) > _FEW_FOLDERS or (len(names) > 2 and are_ids(names) and not are_splits(names))
        for name in names:
            is_one_of_many = are_many and not _has_a_role(name)
            inner = ((*place, ANY), (*case, name)) if is_one_of_many else ((*place, name), case)
            place_of[os.path.join(folder, name)] = inner
    return places


def _has_a_role(name: str) -> bool:
    is_numbered = any(map(str.isdecimal, name))
    return not is_numbered and (is_images_folder(name) or not {*MASK_WORDS, *SPLIT_NAMES}.isdisjoint(words_of(name)))


def _sample(folders: list[_Folder]) -> list[_Folder]:
    """Consecutive names are taken, since masks and images may alternate, and a stride could miss one kind."""
    chosen = [folders[index] for index in evenly_spaced(len(folders), _SAMPLE // 10)]
    runs = _SAMPLE // 10 // len(chosen)
    sample = []
    for folder in chosen:
        starts = evenly_spaced(max(len(folder.names) - 9, 1), runs)
        indices = sorted({index for start in starts for index in range(start, min(start + 10, len(folder.names)))})
        sample.append(folder._replace(names=[folder.names[index] for index in indices]))
    return sample


class _Markers:
    """The words that a good share of a place's names end with, or else start with, but not all."""

    def __init__(self, names: list[Key]) -> None:
        self._last = self._frequent([_last_word(name) for name in names])
        self._first = set() if self._last else self._frequent(["".join(name[:1]) for name in names])

    @staticmethod
    def _frequent(words: list[str]) -> set[str]:
        counts = Counter(word for word in words if word.isalpha())
        return {word for word, count in counts.items() if count > 1 and 0.15 <= count / len(words) <= 0.9}

    def of(self, name: Key) -> str:
        if (last := _last_word(name)) in self._last:
            return last
        if name and name[0] in self._first:
            return name[0]
        return next((token for token in reversed(name) if token in MASK_WORDS), "")


def _last_word(name: Key) -> str:
    """An annotator's number may follow it, as in 21_manual1."""
    is_numbered = len(name) > 2 and len(name[-1]) == 1 and name[-1].isdecimal() and name[-2].isalpha()
    return "".join(name[-2:-1] if is_numbered else name[-1:])
