"""Gathering images with their classes or numbers, from folders and tables."""

import os
import posixpath
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from swinkit._errors import SwinkitError, quote_some
from swinkit._log import log
from swinkit.data.files import natural_order
from swinkit.data.samples import SPLITS, LabelledData, Samples, class_key, stable_hash

MAX_CLASSES = 100_000
MAX_LABELS = 1_000  # on one image


def are_few(odd: int, total: int) -> bool:
    """Whether `odd` rows out of `total` are few enough to be mistakes, and not a sign of another format."""
    return odd <= min(max(3, total / 20), total / 5)


class _Images:
    """The names, splits and groups of the rows that were added. An image may have several rows."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.other_splits: set[str] = set()  # those that another part of the data gives
        self._text = bytearray()
        self._ends, self._hashes, self._groups, self._splits = array("q", [0]), array("Q"), array("Q"), array("b")

    def prefix_for(self, folder: str | os.PathLike[str]) -> str:
        """What turns a path from that folder into one from the root."""
        path = os.path.relpath(folder, self.root).replace(os.sep, "/")
        return "" if path == "." else path + "/"

    def name_from(self, prefix: str, path: str) -> str:
        if not prefix or posixpath.isabs(path):
            return path
        name = posixpath.normpath(prefix + path)
        # A path that leaves the root and comes back into it is the same image as one that stays inside.
        return self.prefix_for(posixpath.join(self.root, name))[:-1] if name.startswith("../") else name

    def _add_row(self, name: str, split: str, group: str) -> None:
        encoded = os.fsencode(name)
        self._text += encoded
        self._ends.append(len(self._text))
        self._hashes.append(stable_hash(encoded))
        self._groups.append(stable_hash(group.encode(errors="replace")) if group else self._hashes[-1])
        self._splits.append(SPLITS.index(split))

    def _first_rows(self) -> np.ndarray:
        """For each row, the first that has its image and its split."""
        keys = np.asarray(self._hashes) + np.asarray(self._splits).astype(np.uint64)
        _, first_rows, image_of = np.unique(keys, return_index=True, return_inverse=True)
        return first_rows[image_of]

    def _samples(self, labels: np.ndarray) -> Samples:
        spans = np.lib.stride_tricks.sliding_window_view(np.asarray(self._ends), 2)
        return Samples(self.root, bytes(self._text), spans, labels, np.asarray(self._groups), np.arange(len(spans)))

    def _by_split(self, samples: Samples, kept: np.ndarray) -> dict[str, Samples]:
        masks = {split: kept & (np.asarray(self._splits) == index) for index, split in enumerate(SPLITS)}
        return {split: samples.select(mask) for split, mask in masks.items() if mask.any()}

    def _name(self, row: int) -> str:
        return os.fsdecode(bytes(self._text[self._ends[row] : self._ends[row + 1]]))

    def _warn_left_out(self, path: str, rows: np.ndarray, why: str) -> None:
        if count := int(rows.sum()):
            images = f"{count:,} image{'s' * (count > 1)}"
            log.warning(f"{path}: left out {images} with {why}, such as {self._name(int(rows.argmax()))}.")


class Collector(_Images):
    """Builds a classification data set image by image. An image added twice is kept once, with the labels of both."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self.several_are_meant = False  # otherwise a few images with several labels are mistakes, and are left out
        self.multi_label = False  # even if no image has several labels
        self._label_rows, self._label_classes = array("i"), array("i")
        self._class_of: dict[str, int] = {}  # by spelling
        self._first_spelling: dict[str, str] = {}  # by class_key

    def add(self, name: str, labels: Iterable[str], split: str, group: str = "") -> None:
        self._add_row(name, split, group)
        for label in labels:
            if label not in self._class_of:
                self._add_class(label)
            self._label_rows.append(len(self._splits) - 1)
            self._label_classes.append(self._class_of[label])

    def _add_class(self, label: str) -> None:
        first = self._first_spelling.setdefault(class_key(label), label)
        if first != label:
            log.warning(f"{label!r} and {first!r} are read as one class.")
        self._class_of[label] = self._class_of.get(first, len(self._first_spelling) - 1)

    def finish(self, path: str) -> LabelledData:
        if not self._class_of:
            raise SwinkitError(f"{path} has no labelled rows or images.")
        if len(self._first_spelling) > MAX_CLASSES:
            raise SwinkitError(f"{path} has {len(self._first_spelling):,} classes, and the limit is {MAX_CLASSES:,}.")
        classes = sorted(self._first_spelling.values(), key=natural_order)
        ranks, first_rows = np.argsort([self._class_of[name] for name in classes]), self._first_rows()
        # Sorted, distinct (image, class) pairs, where an image is identified by its first row.
        pairs = first_rows[self._label_rows] * len(classes) + ranks[self._label_classes]
        pairs.sort()
        rows, indices = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], len(classes))
        counts = np.bincount(rows, minlength=len(first_rows))
        if counts.max() > MAX_LABELS:
            most = f"{self._name(int(counts.argmax()))} has {counts.max():,} labels"
            raise SwinkitError(f"{path}: {most}, and an image may have {MAX_LABELS:,}.")

        kept, several = first_rows == np.arange(len(first_rows)), int((counts > 1).sum())
        are_slips = not self.several_are_meant and are_few(several, int(kept.sum()))
        multi_label = self.multi_label or (several > 0 and not are_slips)
        if not multi_label:
            self._warn_left_out(path, kept & (counts == 0), "no label")
            self._warn_left_out(path, counts > 1, "conflicting labels")
            kept &= counts == 1
            rows, indices = rows[kept[rows]], indices[kept[rows]]
            present, indices = np.unique(indices, return_inverse=True)  # a dropped row adds no class
            classes = [classes[index] for index in present]
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        labels = np.full((len(kept), columns.max(initial=0) + 1), -1, np.int32)
        labels[rows, columns] = indices
        names = tuple(unicodedata.normalize("NFC", name) for name in classes)
        return LabelledData(path, names, multi_label, self._by_split(self._samples(labels), kept))


class NumberCollector(_Images):
    """Builds a regression data set. Its classes are the names of the numbers."""

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._names: list[str] = []
        self._values = array("d")

    def expect(self, names: Sequence[str], source: object) -> None:
        if self._names and list(map(class_key, names)) != list(map(class_key, self._names)):
            raise SwinkitError(f"{source} gives {quote_some(names)}, and another split {quote_some(self._names)}.")
        self._names = self._names or list(names)

    def add(self, name: str, values: Sequence[float], split: str, group: str = "") -> None:
        self._add_row(name, split, group)
        self._values.extend(values)

    def finish(self, path: str) -> LabelledData:
        if not self._values:
            raise SwinkitError(f"{path} has no rows with an image and a number.")
        values, first_rows = np.asarray(self._values).reshape(-1, len(self._names)), self._first_rows()
        kept, conflicting = first_rows == np.arange(len(values)), np.zeros(len(values), bool)
        conflicting[first_rows[(values != values[first_rows]).any(1)]] = True
        if not are_few(int(conflicting.sum()), int(kept.sum())):
            raise SwinkitError(
                f"{path} gives {conflicting.sum():,} images different numbers on different rows, such as "
                f"{self._name(int(conflicting.argmax()))}. Give each image one row, with a column for each number."
            )
        self._warn_left_out(path, conflicting, "conflicting numbers")
        samples = replace(self._samples(np.full((len(values), 1), -1, np.int32)), values=values)
        return LabelledData(path, tuple(self._names), False, self._by_split(samples, kept & ~conflicting))
