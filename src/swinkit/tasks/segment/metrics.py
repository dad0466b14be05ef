"""Scores of masks, from how many pixels of each true class were given each class."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from swinkit._numbers import ratio
from swinkit.data.masks.coding import IGNORED
from swinkit.data.masks.decoding import histogram
from swinkit.tasks.intervals import Intervals, intervals_of

_ROWS = 1024  # of a mask at a time


class Confusion(NamedTuple):
    """The cells of a confusion matrix that are not empty. A cell may come more than once."""

    true: np.ndarray
    predicted: np.ndarray
    pixels: np.ndarray

    @staticmethod
    def of(truth: np.ndarray, prediction: np.ndarray) -> "Confusion":
        parts = []
        for top in range(0, len(truth), _ROWS):
            rows = slice(top, top + _ROWS)
            cells, pixels = histogram(truth[rows].astype(np.int32) << 16 | prediction[rows])
            labelled = cells >> 16 != IGNORED
            parts.append(Confusion(cells[labelled] >> 16, cells[labelled] & 0xFFFF, pixels[labelled]))
        return Confusion.pooled(parts)

    @staticmethod
    def pooled(parts: Iterable["Confusion"]) -> "Confusion":
        true, predicted, pixels = map(np.concatenate, zip(*parts, strict=True))
        cells, inverse = np.unique(true << 16 | predicted, return_inverse=True)
        return Confusion(cells >> 16, cells & 0xFFFF, np.bincount(inverse, pixels, len(cells)).astype(np.int64))

    def totals(self, classes: int) -> tuple[np.ndarray, ...]:
        """For each class, its true pixels, those predicted as it, and those that are both."""
        right = self.pixels * (self.true == self.predicted)
        columns = (self.true, self.pixels), (self.predicted, self.pixels), (self.true, right)
        return tuple(np.bincount(index, pixels, classes).astype(np.int64) for index, pixels in columns)

    def image_score(self) -> float | None:
        """The mean IoU of the classes that are truly there."""
        if not len(self.pixels):
            return None
        true, predicted, right = self.totals(1 + max(self.true.max(), self.predicted.max()))
        return float(np.mean(right[true > 0] / (true + predicted - right)[true > 0]))


def segmentation_metrics(confusion: Confusion, classes: Sequence[str]) -> dict[str, Any]:
    """A class that is neither there nor predicted has no IoU, and does not count in the means."""
    totals = confusion.totals(len(classes))
    per_class: dict[str, dict[str, Any]] = {
        name: {
            "pixels": true,
            "iou": ratio(right, true + predicted - right),
            "dice": ratio(2 * right, true + predicted),
            "precision": ratio(right, predicted),
            "recall": ratio(right, true),
        }
        for name, true, predicted, right in zip(classes, *(column.tolist() for column in totals), strict=True)
    }
    scored = [row for row in per_class.values() if row["iou"] is not None]
    return {
        "miou": ratio(sum(row["iou"] for row in scored), len(scored)),
        "mean_dice": ratio(sum(row["dice"] for row in scored), len(scored)),
        "pixel_accuracy": ratio(int(totals[2].sum()), int(totals[0].sum())),
        "per_class": per_class,
    }


def segmentation_intervals(confusions: Sequence[Confusion], classes: Sequence[str], groups: np.ndarray) -> Intervals:
    """There is one confusion for each image."""
    columns = [np.concatenate(column) for column in zip(*confusions, strict=True)]
    image_of = np.repeat(np.arange(len(confusions)), [len(each.pixels) for each in confusions])

    def measure(kept: np.ndarray) -> dict[str, Any]:
        figures = segmentation_metrics(Confusion(*(column[kept[image_of]] for column in columns)), classes)
        return {name: value for name, value in figures.items() if name != "per_class"}

    return intervals_of(measure, groups, len(image_of) + 100 * len(classes))
