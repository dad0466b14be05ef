"""Labelled images, held in a few flat arrays: a million take tens of megabytes, and forked workers share them."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH118

import os
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from swinkit._log import log
from swinkit.data.files import natural_order
from swinkit.data.images import DatasetItem, SceneWindow, Source, name_of
from swinkit.data.readers.base import Window

SPLITS = ("train", "val", "test", "all")  # "all" is data that comes unsplit
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_COLUMNS = ("spans", "labels", "groups", "rows", "values", "windows")  # the fields with one entry per sample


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


def class_key(name: str) -> str:
    """Equal for spellings of one class. Single letters keep their case, since "a" and "A" may be two classes."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    return name.casefold() if len(name) > 1 else name


def stable_hash(text: bytes) -> int:
    return int.from_bytes(blake2b(text, digest_size=8).digest())


class Collector:
    """Builds a classification data set image by image. An image added twice is kept once, with the labels of both."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._text = bytearray()
        self._ends, self._hashes, self._groups = array("q", [0]), array("Q"), array("Q")
        self._splits, self._label_rows, self._label_classes = array("b"), array("i"), array("i")
        self._class_of: dict[str, int] = {}  # by spelling
        self._first_spelling: dict[str, str] = {}  # by class_key

    def add(self, name: str, labels: Iterable[str], split: str, group: str = "") -> None:
        for label in labels:
            if label not in self._class_of:
                self._add_class(label)
            self._label_rows.append(len(self._splits))
            self._label_classes.append(self._class_of[label])
        encoded = os.fsencode(name)
        self._text += encoded
        self._ends.append(len(self._text))
        self._hashes.append(stable_hash(encoded))
        self._groups.append(stable_hash(group.encode()) if group else self._hashes[-1])
        self._splits.append(SPLITS.index(split))

    def _add_class(self, label: str) -> None:
        first = self._first_spelling.setdefault(class_key(label), label)
        if first != label:
            log.warning(f"{label!r} and {first!r} are read as one class.")
        self._class_of[label] = self._class_of.get(first, len(self._first_spelling) - 1)

    def conflict(self) -> tuple[int, int] | None:
        """Two rows that put one image or one group in different splits, or one image in different groups."""
        hashes, groups, splits = map(np.asarray, (self._hashes, self._groups, self._splits))
        for keys, values in (hashes, splits), (groups, splits), (hashes, groups):
            order = np.argsort(keys, kind="stable")
            clashes = np.flatnonzero((np.diff(keys[order]) == 0) & (np.diff(values[order]) != 0))
            if clashes.size:
                return int(order[clashes[0]]), int(order[clashes[0] + 1])
        return None

    def finish(self, path: str) -> LabelledData:
        classes = sorted(self._first_spelling.values(), key=natural_order)
        ranks = np.argsort([self._class_of[name] for name in classes])
        _, first_rows, image_of = np.unique(np.asarray(self._hashes), return_index=True, return_inverse=True)
        # Sorted, distinct (image, class) pairs, where an image is identified by its first row.
        pairs = first_rows[image_of[self._label_rows]] * len(classes) + ranks[self._label_classes]
        pairs.sort()
        rows, indices = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], len(classes))
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        labels = np.full((len(self._splits), columns.max(initial=0) + 1), -1, np.int32)
        labels[rows, columns] = indices
        multi_label = labels.shape[1] > 1

        kept = np.zeros(len(labels), bool)
        kept[first_rows] = True
        if not multi_label and (unlabelled := kept & (labels[:, 0] < 0)).any():
            log.warning(f"{path}: {unlabelled.sum():,} of its images have no label and are left out.")
            kept &= ~unlabelled
        spans = np.lib.stride_tricks.sliding_window_view(np.asarray(self._ends), 2)
        samples = Samples(self.root, bytes(self._text), spans, labels, np.asarray(self._groups), np.arange(len(spans)))
        masks = {split: kept & (np.asarray(self._splits) == index) for index, split in enumerate(SPLITS)}
        splits = {split: samples.select(mask) for split, mask in masks.items() if mask.any()}
        names = tuple(unicodedata.normalize("NFC", name) for name in classes)
        return LabelledData(path, names, multi_label, splits)

    @property
    def has_labels(self) -> bool:
        return bool(self._class_of)
