"""How good a classifier's scores are. Every figure is a fraction, or None where the data does not define it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from swinkit._numbers import ratio
from swinkit.tasks.matching import unique_names

THRESHOLD = 0.5  # the score from which a multi-label model predicts a label
_ROWS = 1024  # at a time, since the scores may be a file larger than memory


def classification_metrics(scores: Any, targets: Any, classes: Sequence[str]) -> dict[str, Any]:
    """The figures that `eval` prints, ready for JSON.

    `scores` is (N, classes) probabilities. `targets` is (N,) class indices, or (N, classes) of 0 and 1 when an image
    can have several labels. `per_class` holds the classes that have an image or were predicted.
    """
    scores, targets = np.asarray(scores), np.asarray(targets)
    names = unique_names(classes)
    return _multi_label(scores, targets, names) if targets.ndim == 2 else _single_label(scores, targets, names)


def _single_label(scores: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    predicted, ranks = np.empty((2, len(targets)), int)
    for start in range(0, len(targets), _ROWS):
        rows = slice(start, start + _ROWS)
        block, truth = np.nan_to_num(scores[rows], nan=-1), targets[rows, None]
        own = np.take_along_axis(block, truth, axis=1)
        predicted[rows] = block.argmax(axis=1)
        ranks[rows] = ((block > own) | ((block == own) & (np.arange(len(names)) < truth))).sum(axis=1)
    per_class = {
        names[index]: _one_class(scores[:, index], targets == index, predicted == index)
        for index in np.union1d(targets, predicted)
    }
    confusion: dict[str, dict[str, int]] = {}
    for (true, guess), count in sorted(Counter(zip(targets.tolist(), predicted.tolist(), strict=True)).items()):
        confusion.setdefault(names[true], {})[names[guess]] = count
    return {
        "top1": _mean(ranks < 1),
        "top5": _mean(ranks < 5),
        "balanced_accuracy": _mean(row["recall"] for row in per_class.values()),
        "macro_f1": _mean(row["f1"] for row in per_class.values()),
        "auroc": _mean(row["auroc"] for row in per_class.values()),
        "per_class": per_class,
        "confusion": confusion,
    }


def _multi_label(scores: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    per_class, all_right = {}, np.ones(len(targets), bool)
    hits = total = 0
    for index, name in enumerate(names):
        actual, predicted = targets[:, index] > 0.5, scores[:, index] >= THRESHOLD
        all_right &= actual == predicted
        hits, total = hits + (actual & predicted).sum(), total + actual.sum() + predicted.sum()
        if actual.any() or predicted.any():
            per_class[name] = _one_class(scores[:, index], actual, predicted)
    return {
        "mean_ap": _mean(row["ap"] for row in per_class.values()),
        "micro_f1": ratio(2 * hits, total),
        "macro_f1": _mean(row["f1"] for row in per_class.values()),
        "exact_match": _mean(all_right),
        "auroc": _mean(row["auroc"] for row in per_class.values()),
        "per_class": per_class,
    }


def _one_class(scores: np.ndarray, actual: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
    scores = np.nan_to_num(scores, nan=-1)
    positives, negatives = np.sort(scores[actual]), np.sort(scores[~actual])
    hits = (actual & predicted).sum()
    # For each positive: the negatives that score less, and those that score no more. A tie counts half.
    below, up_to = np.searchsorted(negatives, positives, "left"), np.searchsorted(negatives, positives, "right")
    positives_from = len(positives) - np.searchsorted(positives, positives, "left")
    return {
        "images": len(positives),
        "precision": ratio(hits, predicted.sum()),
        "recall": ratio(hits, len(positives)),
        "f1": ratio(2 * hits, predicted.sum() + len(positives)),
        "auroc": ratio((below + up_to).sum() / 2, len(positives) * len(negatives)),
        "ap": _mean(positives_from / (positives_from + len(negatives) - below)),
    }


def _mean(values: Iterable[Any]) -> float | None:
    known = [float(value) for value in values if value is not None]
    return ratio(sum(known), len(known))
