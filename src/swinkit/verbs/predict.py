"""`swinkit.predict`."""

import csv as csv_format
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from swinkit._errors import UsageError
from swinkit._files import atomic_path, check_folder, expand_home, refuse_existing
from swinkit.data.files import IMAGE_SUFFIXES
from swinkit.data.stream import Images, expand
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Model, Runner
from swinkit.inference.streams import Stream, streaming
from swinkit.tasks import TASKS
from swinkit.tasks.predictor import Predictor
from swinkit.verbs.overrides import check_overrides


@streaming
def predict(
    model: Model,
    images: Images,
    *,
    top_k: int | None = None,
    min_score: float | None = None,
    resize: int | None = None,
    tile: int | None = None,
    scales: float | Sequence[float] | None = None,
    flip: bool = False,
    csv: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    runtime: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> Stream[Any]:
    """Give one result for each image, in order, as the batches are done.

    `model` is a model, or whatever `load` takes, with its `overrides`. `images` is a file, a folder, a PIL image, an
    array, or an iterable of those. An image that cannot be read gives a result with an `error`.
    `top_k` is for a classifier, `min_score` for a detector, and `resize`, `tile`, `scales` and `flip` for a segmenter.
    `csv` names a table to write and `out` a folder for pictures. With either, all the work is done before returning.
    """
    table, folder = _check_destinations(csv, out, overwrite)
    check_overrides(predict, overrides)
    options = RunOptions(device, precision, batch_size, workers, runtime)
    runner = Runner(model, options, size=size, range=range, overrides=overrides)
    task = TASKS[runner.model.task]
    predictor = task.call(
        task.prediction, runner, top_k=top_k, min_score=min_score, resize=resize, tile=tile, scales=scales, flip=flip
    )
    results = predictor.results(expand(images, folder), folder, overwrite)
    if table:
        results = _write_table(results, predictor, table, overwrite)
    return Stream(results, images, "Predicting", bool(table or folder), folder, predictor.lines)


def _check_destinations(
    csv: str | os.PathLike[str] | None, out: str | os.PathLike[str] | None, overwrite: bool
) -> tuple[Path | None, Path | None]:
    table, folder = (Path(expand_home(path)) if path is not None else None for path in (csv, out))
    if table and (table.is_dir() or table.suffix.lower() in IMAGE_SUFFIXES):  # as `--csv *.jpg` would give
        raise UsageError(f"csv names the table to write, and {table} is a folder or an image.")
    if table:
        refuse_existing(table, overwrite)
    return table, folder and check_folder(folder, overwrite)


def _write_table(results: Iterator[Any], predictor: Predictor[Any], path: Path, overwrite: bool) -> Iterator[Any]:
    """Pass the results on, and write each one's rows."""
    # The byte-order mark tells Excel that this is UTF-8.
    with (
        atomic_path(path, overwrite) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv_format.writer(file)
        writer.writerow(predictor.header())
        for result in results:
            writer.writerows(map(_escape_formula, row) for row in predictor.rows(result))
            yield result


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if is_formula else cell
