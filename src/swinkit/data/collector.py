"""Gathering images with their classes, from folders and tables."""

import os
import unicodedata
from array import array
from collections.abc import Iterable

import numpy as np

from swinkit._log import log
from swinkit.data.files import natural_order
from swinkit.data.samples import SPLITS, LabelledData, Samples, class_key, stable_hash


class Collector:
    """Builds a classification data set image by image. An image added twice is kept once, with the labels of both."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.other_splits: set[str] = set()  # those that another part of the data gives
        self._text = bytearray()
        self._ends, self._hashes, self._groups = array("q", [0]), array("Q"), array("Q")
        self._splits, self._label_rows, self._label_classes = array("b"), array("i"), array("i")
        self._class_of: dict[str, int] = {}  # by spelling
        self._first_spelling: dict[str, str] = {}  # by class_key

    def prefix_for(self, folder: str) -> str:
        """What turns a path from that folder into one from the root."""
        path = os.path.relpath(folder, self.root).replace(os.sep, "/")
        return "" if path == "." else path + "/"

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
