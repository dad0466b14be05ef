"""A regressor's part of the training report."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL.Image import Image

from swinkit.data.images import UnreadableImage
from swinkit.tasks.drawing import font, truncate_text
from swinkit.tasks.regress.results import format_value
from swinkit.tasks.trainable import Picture, Section

_MAX_PLOTS = 12
_WORST = 24


class Predictions(NamedTuple):
    columns: Sequence[str]
    predicted: np.ndarray  # (N, columns)
    true: np.ndarray
    mean: np.ndarray  # (columns,), of the training images
    std: np.ndarray


def sections(figures: dict[str, Any], found: Predictions, look_up: Callable[[int], tuple[str, Image]]) -> list[Section]:
    """`figures` is `regression_metrics` of the predictions. `look_up` gives a row's name and thumbnail."""
    guesses = np.abs(found.true - found.mean).mean(0).tolist()
    rows = [
        [name, row["mae"], guess, row["rmse"], row["r2"]]
        for (name, row), guess in zip(figures["per_column"].items(), guesses, strict=True)
    ]
    header = ["Column", "MAE", "MAE of guessing the mean", "RMSE", "R²"]
    table = Section("Columns", "The guess is the training images' mean, whatever the image.", header=header, rows=rows)
    return [_predicted_against_true(found), table, _largest_errors(found, look_up)]


def _predicted_against_true(found: Predictions) -> Section:
    shown = min(len(found.columns), _MAX_PLOTS)
    across, side = min(shown, 3), 4.5 if shown == 1 else 3.5
    down = -(-shown // across)
    figure = Figure(figsize=(side * across, side * down), layout="constrained")
    for index in range(shown):
        axes, true, predicted = (
            figure.add_subplot(down, across, index + 1),
            found.true[:, index],
            found.predicted[:, index],
        )
        axes.scatter(true, predicted, 14, alpha=float(np.clip(200 / len(true), 0.1, 0.7)), linewidths=0)
        limits = min(*axes.get_xlim(), *axes.get_ylim()), max(*axes.get_xlim(), *axes.get_ylim())
        axes.plot(limits, limits, color="0.6", linestyle=":", zorder=0)
        axes.set(xlim=limits, ylim=limits, aspect="equal", xlabel="true", ylabel="predicted")
        axes.set_title(truncate_text(found.columns[index], font(), 250), parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    note = "A perfect model's points would lie on the dotted line."
    if shown < len(found.columns):
        note += f" Of {len(found.columns):,} columns, the first {shown} are shown."
    return Section("Predicted against true", note, figure)


def _largest_errors(found: Predictions, look_up: Callable[[int], tuple[str, Image]]) -> Section:
    errors, pictures = np.abs(found.predicted - found.true) / found.std, []
    for row in np.argsort(-errors.max(1), kind="stable")[:_WORST].tolist():
        try:
            name, image = look_up(row)
        except UnreadableImage:  # it has changed since it was scored
            continue
        column = errors[row].argmax()
        predicted, true = (format_value(values[row, column]) for values in (found.predicted, found.true))
        pictures.append(Picture(image, [f"{found.columns[column]}: {predicted}", f"true: {true}", name]))
    return Section("Largest errors", "Wrong values in the data tend to show up here.", pictures=pictures)
