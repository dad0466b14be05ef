"""How good a classifier's scores are. Every figure is a fraction, or None where the data does not define it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from swinkit._numbers import ratio
from swinkit.tasks.intervals import Intervals, intervals_of
from swinkit.tasks.matching import unique_names

THRESHOLD = 0.5  # the score from which a multi-label model predicts a label
_RANKING = ("auroc", "mean_ap")
_ROWS = 1024  # at a time, since the scores may be a file larger than memory


def classification_metrics(scores: Any, targets: Any, classes: Sequence[str]) -> dict[str, Any]:
    """The figures that `eval` prints, ready for JSON.

    `scores` is (N, classes) probabilities. `targets` is (N,) class indices, or (N, classes) of 0 and 1 when an image
    can have several labels. `per_class` holds the classes that have an image or were predicted.
    """
    scores, targets = np.asarray(scores), np.asarray(targets)
    names = unique_names(classes)
    return _multi_label(scores, targets, names) if targets.ndim == 2 else _single_label(scores, targets, names)


def classification_intervals(
    scores: Any, targets: Any, groups: np.ndarray, wanted: Collection[str] = _RANKING
) -> Intervals:
    """Intervals for `classification_metrics`. AUROC and AP are slow, and are left out unless `wanted`."""
    scores, targets = np.asarray(scores), np.asarray(targets)
    cost = (len(targets) + 1000) * scores.shape[1]
    if targets.ndim == 2:
        said, actual = scores >= THRESHOLD, targets > 0.5
        intervals = intervals_of(lambda kept: _label_figures(said[kept], actual[kept]), groups, cost)
    else:
        predicted, ranks = _rank(scores, targets)
        intervals = intervals_of(lambda kept: _class_figures(predicted[kept], ranks[kept], targets[kept]), groups)
    if any(name in wanted for name in _RANKING):
        intervals |= intervals_of(lambda kept: _ranking_figures(scores, targets, kept), groups, cost)
    return intervals


def _single_label(scores: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    predicted, ranks = _rank(scores, targets)
    per_class = {
        names[index]: _one_class(scores[:, index], targets == index, predicted == index)
        for index in np.union1d(targets, predicted)
    }
    confusion: dict[str, dict[str, int]] = {}
    for (true, guess), count in sorted(Counter(zip(targets.tolist(), predicted.tolist(), strict=True)).items()):
        confusion.setdefault(names[true], {})[names[guess]] = count
    return {
        **_class_figures(predicted, ranks, targets),
        "auroc": _mean(row["auroc"] for row in per_class.values()),
        "per_class": per_class,
        "confusion": confusion,
    }


def _rank(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each image's predicted class, and its true class's place from 0."""
    predicted, ranks = np.empty((2, len(targets)), int)
    for start in range(0, len(targets), _ROWS):
        rows = slice(start, start + _ROWS)
        block, truth = np.nan_to_num(scores[rows], nan=-1), targets[rows, None]
        own = np.take_along_axis(block, truth, axis=1)
        predicted[rows] = block.argmax(axis=1)
        ranks[rows] = ((block > own) | ((block == own) & (np.arange(scores.shape[1]) < truth))).sum(axis=1)
    return predicted, ranks


def _class_figures(predicted: np.ndarray, ranks: np.ndarray, targets: np.ndarray) -> dict[str, float | None]:
    classes = max(predicted.max(initial=0), targets.max(initial=0)) + 1
    hits, actual, said = (np.bincount(each, minlength=classes) for each in (targets[ranks == 0], targets, predicted))
    return {
        "top1": ratio((ranks < 1).sum(), len(ranks)),
        "top5": ratio((ranks < 5).sum(), len(ranks)),
        "balanced_accuracy": _mean_ratio(hits, actual),
        "macro_f1": _mean_ratio(2 * hits, actual + said),
    }


def _multi_label(scores: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> dict[str, Any]:
    said, actual = scores >= THRESHOLD, targets > 0.5
    per_class = {
        names[index]: _one_class(scores[:, index], actual[:, index], said[:, index])
        for index in np.flatnonzero(actual.any(0) | said.any(0)).tolist()
    }
    return {
        "mean_ap": _mean(row["ap"] for row in per_class.values()),
        **_label_figures(said, actual),
        "auroc": _mean(row["auroc"] for row in per_class.values()),
        "per_class": per_class,
    }


def _label_figures(said: np.ndarray, actual: np.ndarray) -> dict[str, float | None]:
    hits, total = (said & actual).sum(0), said.sum(0) + actual.sum(0)
    return {
        "micro_f1": ratio(2 * hits.sum(), total.sum()),
        "macro_f1": _mean_ratio(2 * hits, total),
        "exact_match": ratio((said == actual).all(1).sum(), len(said)),
    }


def _ranking_figures(scores: np.ndarray, targets: np.ndarray, kept: np.ndarray) -> dict[str, float | None]:
    multi_label, rows = targets.ndim == 2, []
    for index in np.flatnonzero(targets.any(0)) if multi_label else np.unique(targets):
        actual = targets[kept, index] > 0.5 if multi_label else targets[kept] == index
        rows.append(_one_class(scores[kept, index], actual, actual))
    auroc = {"auroc": _mean(row["auroc"] for row in rows)}
    return auroc | {"mean_ap": _mean(row["ap"] for row in rows)} if multi_label else auroc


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


def _mean_ratio(parts: np.ndarray, wholes: np.ndarray) -> float | None:
    """Over the classes for which it is defined."""
    return ratio((parts[wholes > 0] / wholes[wholes > 0]).sum(), (wholes > 0).sum())
