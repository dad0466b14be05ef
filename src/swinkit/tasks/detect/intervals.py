"""Intervals of a detector's scores. COCO's matches are made once, and AP is then computed for many subsets of them."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from swinkit.tasks.detect.metrics import Scores
from swinkit.tasks.intervals import Intervals, intervals_of

_RECALLS = np.linspace(0, 1, 101)
_SIZES = ("", "_small", "_medium", "_large")  # in the order of COCO's area ranges


class _Ranking(NamedTuple):
    """One class's detections, best first."""

    images: np.ndarray  # of each detection
    right: np.ndarray  # (IoUs, detections)
    wrong: np.ndarray
    object_images: np.ndarray  # of each object that counts


def detection_intervals(scores: Scores, groups: np.ndarray, wanted: Collection[str] | None = None) -> Intervals:
    """`groups` has an entry for each image that was scored."""
    wanted = scores.figures.keys() - {"per_class"} if wanted is None else wanted
    rankings = {
        (kind, size): _rankings(evaluation, area)
        for kind, evaluation in scores.evaluations.items()
        for size, area in zip(_SIZES, evaluation.params.areaRng, strict=True)
        if not size or f"{kind}_ap{size}" in wanted
    }

    def measure(kept: np.ndarray) -> dict[str, float | None]:
        figures: dict[str, float | None] = {}
        for (kind, size), classes in rankings.items():
            figures |= {f"{kind}_{name}{size}": value for name, value in _figures(classes, kept).items()}
        return {name: figures.get(name) for name in scores.figures if name in wanted}

    cost = sum(ranking.right.size + 10_000 for classes in rankings.values() for ranking in classes)
    return intervals_of(measure, groups, cost)


def _rankings(evaluation: Any, area: list[float]) -> list[_Ranking]:
    by_class = defaultdict(list)
    for entry in evaluation.evalImgs:
        if entry and entry["aRng"] == area:
            by_class[entry["category_id"]].append(entry)
    return list(map(_rank, by_class.values()))


def _rank(entries: list[dict[str, Any]]) -> _Ranking:
    images = [entry["image_id"] for entry in entries]
    order = np.argsort(-np.concatenate([entry["dtScores"] for entry in entries]), kind="stable")
    matched, ignored = (np.hstack([entry[key] for entry in entries])[:, order] > 0 for key in ("dtMatches", "dtIgnore"))
    return _Ranking(
        np.repeat(images, [len(entry["dtScores"]) for entry in entries])[order],
        matched & ~ignored,
        ~matched & ~ignored,
        np.repeat(images, [np.count_nonzero(entry["gtIgnore"] == 0) for entry in entries]),
    )


def _figures(classes: list[_Ranking], kept: np.ndarray) -> dict[str, float | None]:
    by_class = [_ap_and_recall(ranking, kept) for ranking in classes if kept[ranking.object_images].any()]
    if not by_class:
        return dict.fromkeys(("ap", "ap50", "ap75", "recall"))
    ap, recall = np.mean(by_class, 0)
    return {"ap": float(ap.mean()), "ap50": float(ap[0]), "ap75": float(ap[5]), "recall": float(recall.mean())}


def _ap_and_recall(ranking: _Ranking, kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each at every IoU. A recall that is never reached has a precision of 0."""
    objects = kept[ranking.object_images].sum()
    right, wrong = (each[:, kept[ranking.images]] for each in (ranking.right, ranking.wrong))
    hits = right.cumsum(1)
    precision = np.pad(hits / np.maximum(hits + wrong.cumsum(1), 1), ((0, 0), (0, 1)))
    envelope = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
    reached = np.array([np.searchsorted(row / objects, _RECALLS) for row in hits])
    return np.take_along_axis(envelope, reached, 1).mean(1), right.sum(1) / objects
