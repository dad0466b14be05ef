"""A classifier's scores on a data set."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._files import write_errors
from swinkit._progress import with_progress
from swinkit.data.images import name_of
from swinkit.data.layouts.choosing import read_data
from swinkit.data.options import DataOptions
from swinkit.data.samples import LabelledData, Samples
from swinkit.data.splits import choose_split, independent_groups
from swinkit.data.stream import Input
from swinkit.inference.runner import Runner
from swinkit.inference.tables import evaluation_table_path, write_table
from swinkit.tasks.classify.metrics import THRESHOLD, classification_intervals, classification_metrics
from swinkit.tasks.classify.results import scores_of
from swinkit.tasks.matching import class_names, match_classes, unique_names

_HEADER = ("path", "true", "predicted", "score", "true_score", "correct", "error")


def evaluate(
    runner: Runner,
    data: str,
    data_options: DataOptions,
    split: str | None,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """`out` names a table of each image's prediction."""
    table = None if out is None else evaluation_table_path(out, data, overwrite)
    dataset = read_data(data, "classify", data_options)
    split, samples = choose_split(dataset, split, runner.model)
    return {"split": split, **_score(runner, dataset, samples, table, overwrite)}


def _score(runner: Runner, data: LabelledData, samples: Samples, table: Path | None, overwrite: bool) -> dict[str, Any]:
    model, names = runner.model, class_names(runner.model)
    if not model.multi_label and (samples.labels[:, 0] < 0).any() | (samples.labels[:, 1:] >= 0).any():
        raise SwinkitError(f"{data.path} gives some images several labels or none, but the model gives each one.")
    present = np.flatnonzero(samples.counts(len(data.classes)))
    to_model = np.full(len(data.classes) + 1, -1)  # the spare last entry maps the labels' padding to itself
    to_model[present] = match_classes([data.classes[index] for index in present], model)
    samples = replace(samples, labels=to_model[samples.labels])

    unreadable, readable = [], np.ones(len(samples), bool)
    # AUROC needs every score, and those can outgrow memory.
    with write_errors("the scores to the temporary folder (TMPDIR)"), tempfile.TemporaryFile() as spool:
        outputs = with_progress(runner.run(model, map(Input, samples)), len(samples), "Evaluating")
        for index, output in enumerate(outputs):
            if output.value is None:
                readable[index] = False
                unreadable.append({"path": name_of(output.input.source), "error": output.reason})
            else:
                spool.write(scores_of(output.value.values, model.multi_label).numpy().tobytes())
        samples = samples.select(readable)
        if not samples:
            raise SwinkitError(f"None of the images in {data.path} could be used.")
        spool.flush()
        scores = np.memmap(spool, np.float32, "r", shape=(len(samples), len(names)))
        targets = samples.multi_hot(len(names)) if model.multi_label else samples.labels[:, 0]
        if table:
            rows = _rows(samples, scores, targets, unique_names(names))
            failures = ([each["path"], *[None] * (len(_HEADER) - 2), each["error"]] for each in unreadable)
            write_table(table, _HEADER, chain(rows, failures), overwrite)
        figures = classification_metrics(scores, targets, names)
        intervals = classification_intervals(scores, targets, independent_groups(samples, data.multi_label))
        return {"images": len(samples), **figures, "intervals": intervals, "unreadable": unreadable}


def _rows(samples: Samples, scores: np.ndarray, targets: np.ndarray, names: Sequence[str]) -> Iterator[list[Any]]:
    """A multi-label model's labels, and their scores, share a cell."""
    for source, row, target in zip(samples, scores, targets, strict=True):
        true, predicted = [target], [row.argmax()]
        if targets.ndim == 2:
            true, predicted = np.flatnonzero(target).tolist(), np.flatnonzero(row >= THRESHOLD).tolist()
        cells = [
            [names[index] for index in true],
            [names[index] for index in predicted],
            [f"{row[index]:.6g}" for index in predicted],
            [f"{row[index]:.6g}" for index in true],
        ]
        yield [name_of(source), *map(";".join, cells), int(true == predicted), None]
