"""A regressor's errors, in the targets' own units. Predictions and targets are (N, columns)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from swinkit._numbers import ratio
from swinkit.tasks.intervals import Intervals, intervals_of

METRICS = ("mae", "rmse", "r2")


def regression_metrics(predicted: np.ndarray, true: np.ndarray, columns: Sequence[str]) -> dict[str, Any]:
    """The figures that `eval` prints. Each is the mean of the columns' own."""
    rows = _by_column(predicted, true)
    return {**_means(rows), "per_column": dict(zip(columns, rows, strict=True))}


def regression_intervals(predicted: np.ndarray, true: np.ndarray, groups: np.ndarray) -> Intervals:
    cost = (len(true) + 100) * true.shape[1]
    return intervals_of(lambda kept: _means(_by_column(predicted[kept], true[kept])), groups, cost)


def _by_column(predicted: np.ndarray, true: np.ndarray) -> list[dict[str, Any]]:
    """R² is undefined for a column whose true values are all the same."""
    errors = predicted - true
    variances = np.where(np.ptp(true, axis=0) > 0, true.var(0), 0)
    columns = zip(np.abs(errors).mean(0).tolist(), (errors**2).mean(0).tolist(), variances.tolist(), strict=True)
    return [
        {"images": len(true), "mae": mae, "rmse": mse**0.5, "r2": 1 - mse / variance if variance else None}
        for mae, mse, variance in columns
    ]


def _means(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    known = {name: [row[name] for row in rows if row[name] is not None] for name in METRICS}
    return {name: ratio(sum(values), len(values)) for name, values in known.items()}
