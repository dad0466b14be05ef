"""A classifier's part of the training report."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from PIL.Image import Image

from swinkit.data.images import UnreadableImage
from swinkit.tasks.classify.metrics import THRESHOLD
from swinkit.tasks.classify.roc import roc_sections
from swinkit.tasks.trainable import Picture, Section

_MAX_NAMED = 24  # classes in a confusion matrix with names and counts
_MISTAKES = 24
_COLUMNS = {"images": "Images", "precision": "Precision", "recall": "Recall", "f1": "F1", "auroc": "AUROC", "ap": "AP"}


def sections(
    figures: dict[str, Any],
    scores: np.ndarray,
    targets: np.ndarray,
    classes: Sequence[str],
    look_up: Callable[[int], tuple[str, Image]],
) -> list[Section]:
    """`figures` is `classification_metrics` of the scores and targets. `look_up` gives a row's name and thumbnail."""
    per_class = [[name, *(row[key] for key in _COLUMNS)] for name, row in figures["per_class"].items()]
    per_class.sort(key=lambda row: row[4] or 0)
    multi_label = targets.ndim == 2
    return [
        *(roc_sections(scores, targets, classes) if len(classes) == 2 and not multi_label else []),
        *([_label_confusion(scores, targets, classes)] if multi_label else _confusion(figures["confusion"], classes)),
        Section("Classes", "The lowest F1 first.", header=["Class", *_COLUMNS.values()], rows=per_class),
        _mistakes(scores, targets, classes, look_up),
    ]


def _confusion(confusion: dict[str, dict[str, int]], classes: Sequence[str]) -> list[Section]:
    matrix = np.zeros((len(classes), len(classes)), int)
    index_of = {name: index for index, name in enumerate(classes)}
    for true, row in confusion.items():
        matrix[index_of[true], [index_of[guess] for guess in row]] = list(row.values())
    if len(classes) <= _MAX_NAMED:
        rows = [[name, *counts] for name, counts in zip(classes, matrix.tolist(), strict=True)]
        note = "A row is the true class, and a column the predicted one."
        return [Section("Confusion matrix", note, header=["", *classes], rows=rows, shaded=True)]

    # A scatter plot, since an image of a thousand rows would lose single cells when scaled.
    ys, xs = matrix.nonzero()
    figure = Figure(figsize=(6.6, 5.6), layout="constrained")
    axes = figure.subplots()
    shares, side = matrix[ys, xs] / matrix.sum(1)[ys], max(340 / len(classes), 1.5)
    dots = axes.scatter(xs, ys, side**2, shares, marker="s", linewidths=0, cmap="viridis_r", vmin=0, vmax=1)
    limits = (-0.5, len(classes) - 0.5)
    axes.set(xlim=limits, ylim=limits[::-1], aspect="equal", xlabel="predicted class", ylabel="true class")
    figure.colorbar(dots, label="share of the true class", shrink=0.8)
    pairs = [(true, guess, n) for true, row in confusion.items() for guess, n in row.items() if guess != true]
    pairs.sort(key=lambda pair: -pair[2])
    plot = Section("Confusion matrix", "Classes are numbered in the order of the model's labels.", figure)
    table = Section("Most frequent confusions", header=["True", "Predicted", "Images"], rows=pairs[:15])
    return [plot, table] if pairs else [plot]


def _label_confusion(scores: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> Section:
    said = scores >= THRESHOLD
    counts = [(a & b).sum(0).tolist() for a in (targets, ~targets) for b in (said, ~said)]
    header = ["Class", "Found", "Missed", "False alarms", "Rightly absent"]
    note = f"A label counts as predicted from a score of {THRESHOLD}."
    return Section("Confusion matrix of each label", note, header=header, rows=list(zip(classes, *counts, strict=True)))


def _mistakes(
    scores: np.ndarray, targets: np.ndarray, classes: Sequence[str], look_up: Callable[[int], tuple[str, Image]]
) -> Section:
    pictures = []
    for row, caption in _worst_first(scores, targets, classes):
        try:
            name, image = look_up(row)
        except UnreadableImage:  # it has changed since it was scored
            continue
        pictures.append(Picture(image, [*caption, name]))
        if len(pictures) == _MISTAKES:
            break
    note = "Wrong labels in the data tend to show up here." if pictures else "There are none."
    return Section("Most confident mistakes", note, pictures=pictures)


def _worst_first(scores: np.ndarray, targets: np.ndarray, classes: Sequence[str]) -> Iterator[tuple[int, list[str]]]:
    multi_label = targets.ndim == 2
    if multi_label:
        confidence = np.abs(scores - targets) * ((scores >= THRESHOLD) != targets)
    else:
        confidence = scores * (scores.argmax(1) != targets)[:, None]
    worst = confidence.max(1)
    for row in np.argsort(-worst, kind="stable")[: np.count_nonzero(worst)].tolist():
        column = confidence[row].argmax()
        verb = "missed" if multi_label and targets[row, column] else "predicted"
        truth = [classes[index] for index in (np.flatnonzero(targets[row]).tolist() if multi_label else [targets[row]])]
        yield row, [f"{verb}: {classes[column]} ({scores[row, column]:.2f})", f"true: {', '.join(truth) or 'no label'}"]
