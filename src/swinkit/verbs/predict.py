"""`swinkit.predict`."""

import csv as csv_format
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from swinkit import tasks
from swinkit._errors import UsageError
from swinkit._files import atomic_path, check_folder, expand_home, refuse_existing
from swinkit.data.files import IMAGE_SUFFIXES
from swinkit.data.stream import Images, expand
from swinkit.inference.runner import Model, Runner
from swinkit.inference.streams import completed, tracked
from swinkit.tasks.predictor import Predictor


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
) -> Iterator[Any]:
    """Give one result for each image, in order, as the batches are done.

    `model` is a model, or whatever `load` takes, with its `overrides`. `images` is a file, a folder, a PIL image, an
    array, or an iterable of those. An image that cannot be read gives a result with an `error`.
    `top_k` is for a classifier, `min_score` for a detector, and `resize`, `tile`, `scales` and `flip` for a segmenter.
    `csv` names a table to write and `out` a folder for pictures. With either, all the work is done before returning.
    """
    table, folder = check_destinations(csv, out, overwrite)
    runner = Runner(
        model,
        size=size,
        range=range,
        batch_size=batch_size,
        device=device,
        precision=precision,
        runtime=runtime,
        workers=workers,
        **overrides,
    )
    predictor = predictor_for(
        runner, top_k=top_k, min_score=min_score, resize=resize, tile=tile, scales=scales, flip=flip
    )
    results = predictions(predictor, images, table, folder, overwrite)
    return completed(tracked(results, images, "Predicting", folder)) if table or folder else results


def check_destinations(
    csv: str | os.PathLike[str] | None, out: str | os.PathLike[str] | None, overwrite: bool
) -> tuple[Path | None, Path | None]:
    table, folder = (Path(expand_home(path)) if path is not None else None for path in (csv, out))
    if table and (table.is_dir() or table.suffix.lower() in IMAGE_SUFFIXES):  # as `--csv *.jpg` would give
        raise UsageError(f"csv names the table to write, and {table} is a folder or an image.")
    if table:
        refuse_existing(table, overwrite)
    return table, folder and check_folder(folder, overwrite)


def predictor_for(runner: Runner, **options: Any) -> Predictor[Any]:
    kind = tasks.part(runner.model.task, "prediction").Prediction
    return kind(runner, **tasks.own_options(kind, runner.model.task, **options))


def predictions(
    predictor: Predictor[Any], images: Images, csv: Path | None, out: Path | None, overwrite: bool
) -> Iterator[Any]:
    with ExitStack() as files:
        write_row = files.enter_context(_table(csv, predictor.header(), overwrite)) if csv else None
        for result in predictor.results(expand(images, out), out, overwrite):
            if write_row:
                for row in predictor.rows(result):
                    write_row(row)
            yield result


@contextmanager
def _table(path: Path, header: list[str], overwrite: bool) -> Iterator[Callable[[list[Any]], None]]:
    # The byte-order mark tells Excel that this is UTF-8.
    with (
        atomic_path(path, overwrite) as draft,
        draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file,
    ):
        writer = csv_format.writer(file)
        writer.writerow(header)
        yield lambda row: writer.writerow(map(_escape_formula, row))


def _escape_formula(cell: Any) -> Any:
    is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-][\d.]+", cell)
    return f"'{cell}" if is_formula else cell
