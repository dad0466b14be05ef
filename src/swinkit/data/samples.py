"""Labelled images, held in a few flat arrays: a million take tens of megabytes, and forked workers share them."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH117, PTH118

import os
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from swinkit.data.images import DatasetItem, SceneWindow, Source, name_of
from swinkit.data.readers.base import Window

SPLITS = ("train", "val", "test", "all")  # "all" is data that comes unsplit
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_COLUMNS = (
    "spans",
    "labels",
    "groups",
    "rows",
    "values",
    "windows",
    "contents",
)  # the fields with one entry per sample


@dataclass(frozen=True, eq=False)
class Samples(Sequence[Source]):
    """A sequence of image sources with their targets.

    Each is a file's path; or, with `windows`, a SceneWindow; or, with `items`, a DatasetItem. The target is class
    indices in `labels`, or numbers in `values`.
    """

    root: str
    text: bytes  # all file names, concatenated
    spans: np.ndarray  # (N, 2): where each name starts and ends in `text`
    labels: np.ndarray  # (N, most labels on one image): class indices, padded with -1
    groups: np.ndarray  # (N,): equal for samples that must stay in one split
    rows: np.ndarray  # (N,): the index before any `select`, by which a sample's mask, objects or item is found
    values: np.ndarray | None = None  # (N, numbers per sample)
    windows: np.ndarray | None = None  # (N, 4): top, left, height and width
    items: Any = None  # a map-style dataset of (image, target) pairs
    contents: np.ndarray | None = None  # (N,): keys that are equal for identical images; 0 where not yet known

    @staticmethod
    def of(
        root: str,
        names: Sequence[str],
        classes: Sequence[Iterable[int]] = (),
        *,
        values: ArrayLike | None = None,
        windows: Sequence[Window] | None = None,
    ) -> "Samples":
        """Files by their paths from `root`, each with its classes or values. Windows of one file form one group."""
        encoded = [os.fsencode(name) for name in names]
        ends = np.cumsum([0, *map(len, encoded)])
        present = [sorted(set(indices)) for indices in classes] or [[]] * len(names)
        labels = np.full((len(names), max([1, *map(len, present)])), -1, np.int32)
        for row, indices in zip(labels, present, strict=True):
            row[: len(indices)] = indices
        return Samples(
            root,
            text=b"".join(encoded),
            spans=np.c_[ends[:-1], ends[1:]],
            labels=labels,
            groups=np.array(list(map(stable_hash, encoded)), np.uint64),
            rows=np.arange(len(names)),
            values=None if values is None else np.column_stack([np.asarray(values, np.float64)]),
            windows=None if windows is None else np.array(windows, np.int32),
        )

    @staticmethod
    def of_items(items: Any, classes: Sequence[Iterable[int]] = (), *, values: ArrayLike | None = None) -> "Samples":
        """The items of a map-style dataset, named by their indices. None of them is fetched."""
        names = [str(index) for index in range(len(items))]
        return replace(Samples.of("", names, classes, values=values), items=items)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        if self.items is not None:
            return DatasetItem(self.items, int(self.rows[index]))
        return self._source(os.path.join(self.root, self._file_name(index)), index)

    @property
    def numbers(self) -> np.ndarray:
        """`values`, of samples that are known to have them."""
        assert self.values is not None
        return self.values

    def paths(self) -> Iterator[str]:
        """Each sample's file. Several times as fast as indexing."""
        folder = os.path.join(self.root, "")
        starts, ends = self.spans.T.copy()
        for start, end in zip(starts.data, ends.data, strict=True):  # as Python's integers, with no list of them
            name = os.fsdecode(self.text[start:end])
            yield name if os.path.isabs(name) else folder + name

    def name(self, index: int) -> str:
        """Unique, and the same wherever the data is moved: the path from the root, with any window after it."""
        return name_of(self._source(self._file_name(index), index))

    def _file_name(self, index: int) -> str:
        start, end = self.spans[index].tolist()
        return os.fsdecode(self.text[start:end])

    def _source(self, path: str, index: int) -> str | SceneWindow:
        return path if self.windows is None else SceneWindow(path, Window(*self.windows[index].tolist()))

    def _columns(self) -> dict[str, Any]:
        return {name: column for name in _COLUMNS if (column := getattr(self, name)) is not None}

    def select(self, which: Any) -> "Samples":
        """The samples that a boolean mask, a slice or some indices pick."""
        return replace(self, **{name: column[which] for name, column in self._columns().items()})

    def joined(self, *others: "Samples") -> "Samples":
        """These samples, followed by others that were selected from the same data."""
        parts = [part._columns() for part in (self, *others)]
        columns: Any = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        return replace(self, **columns)

    def counts(self, classes: int) -> np.ndarray:
        """The number of samples in each class."""
        return np.bincount(self.labels[self.labels >= 0], minlength=classes)

    def multi_hot(self, classes: int, which: Any = slice(None)) -> np.ndarray:
        """Booleans, (..., classes), for one index or several."""
        labels = self.labels[which]
        hot = np.zeros((*labels.shape[:-1], classes + 1), bool)
        np.put_along_axis(hot, labels, True, axis=-1)  # the padding lands in the spare last column
        return hot[..., :-1]


@dataclass(frozen=True)
class LabelledData:
    """A data set's classes and splits. It lists the images, and loads none."""

    path: str
    classes: tuple[str, ...]
    multi_label: bool
    splits: dict[str, Samples]  # some of train, val and test, or else only "all"; none is empty
    left_out: dict[str, Samples] = field(default_factory=dict, kw_only=True)  # from each split, to prevent a leak


def class_key(name: str) -> str:
    """Equal for spellings of one class. Single letters keep their case, since "a" and "A" may be two classes."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    return name.casefold() if len(name) > 1 else name


def stable_hash(text: bytes) -> int:
    return int.from_bytes(blake2b(text, digest_size=8).digest())
