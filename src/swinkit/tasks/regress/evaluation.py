"""A regressor's errors on a data set."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError, quote_some
from swinkit._progress import with_progress
from swinkit.data.images import name_of
from swinkit.data.layouts.choosing import read_data
from swinkit.data.options import DataOptions
from swinkit.data.samples import LabelledData, Samples
from swinkit.data.splits import choose_split, independent_groups
from swinkit.data.stream import Input
from swinkit.inference.runner import Runner
from swinkit.inference.tables import evaluation_table_path, write_table
from swinkit.tasks.regress.metrics import regression_intervals, regression_metrics
from swinkit.tasks.regress.results import columns_of
from swinkit.weights.transfer_classes import match_names


def evaluate(
    runner: Runner,
    data: str,
    data_options: DataOptions,
    split: str | None,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    table = None if out is None else evaluation_table_path(out, data, overwrite)
    columns = columns_of(runner.model)
    dataset = read_data(data, "regress", replace(data_options, label_column=data_options.label_column or columns))
    outputs = _match_columns(dataset, columns)
    split, samples = choose_split(dataset, split, runner.model)

    predicted, unreadable = np.full(samples.numbers.shape, np.nan), []
    for index, item in enumerate(
        with_progress(runner.run(runner.model, map(Input, samples)), len(samples), "Evaluating")
    ):
        if item.value is None:
            unreadable.append({"path": name_of(item.input.source), "error": item.reason})
        else:
            predicted[index] = item.value.values[outputs].numpy()
    readable = ~np.isnan(predicted[:, 0])
    samples, predicted = samples.select(readable), predicted[readable]
    if not samples:
        raise SwinkitError(f"None of the images in {data} could be used.")
    if table:
        header = ["path", *(f"{kind}_{name}" for name in dataset.classes for kind in ("true", "predicted"))]
        write_table(table, header, _rows(samples, predicted), overwrite)
    return {
        "split": split,
        "images": len(samples),
        **regression_metrics(predicted, samples.numbers, dataset.classes),
        "intervals": regression_intervals(predicted, samples.numbers, independent_groups(samples, False)),
        "unreadable": unreadable,
    }


def _match_columns(dataset: LabelledData, columns: Sequence[str]) -> list[int]:
    """The model's output for each of the data's columns. One column may go by another name."""
    matches = [0] if len(dataset.classes) == len(columns) == 1 else match_names(dataset.classes, columns)
    if unknown := [name for name, match in zip(dataset.classes, matches, strict=True) if match is None]:
        raise SwinkitError(f"The model does not predict {quote_some(unknown)}. Its columns are {quote_some(columns)}.")
    return [match for match in matches if match is not None]


def _rows(samples: Samples, predicted: np.ndarray) -> list[list[Any]]:
    pairs = np.dstack([samples.numbers, predicted]).reshape(len(samples), -1).tolist()
    return [[name_of(source), *(float(f"{x:.7g}") for x in row)] for source, row in zip(samples, pairs, strict=True)]
