"""`swinkit.predict`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from swinkit._errors import UsageError
from swinkit._files import expand_home
from swinkit.data.lists import with_list
from swinkit.data.stream import Images
from swinkit.inference.annotations import choose_writer, write_annotations
from swinkit.inference.jobs import Job, Work
from swinkit.inference.options import RunOptions
from swinkit.inference.runner import Model, Runner
from swinkit.inference.streams import Stream, streaming
from swinkit.inference.tables import table_path, write_table
from swinkit.tasks import TASKS
from swinkit.verbs.overrides import check_overrides


@streaming
def predict(
    model: Model,
    images: Images | None = None,
    *,
    list: str | os.PathLike[str] | None = None,
    top_k: int | None = None,
    scores: bool = False,
    min_score: float | None = None,
    max_detections: int | None = None,
    resize: int | None = None,
    tile: int | None = None,
    scales: float | Sequence[float] | None = None,
    flip: bool = False,
    probabilities: bool = False,
    csv: str | os.PathLike[str] | None = None,
    out: str | os.PathLike[str] | None = None,
    annotations: str | os.PathLike[str] | None = None,
    format: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    distributed: bool = False,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    runtime: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> Stream[Any]:
    """Give one result for each image, in order, as the batches are done.

    `model` is a model, or whatever `load` takes, with its `overrides`. `images` is a file, a folder, a file's bytes, an
    open binary file, a PIL image, an array, or an iterable of those. `list` names a text file of more paths, or is "-"
    for standard input. An image that cannot be read gives a result with an `error`.

    `top_k` and `scores` are for a classifier; `min_score` and `max_detections` for a detector; `scales`, `flip` and
    `probabilities` for a segmenter; and `resize` and `tile` for both of those.

    `csv` names a table to write, `out` a folder for pictures, and `annotations` labels in another tool's `format`.
    With any of them, all the work is done before returning, and `resume` continues a run that was stopped. With
    `distributed`, the processes that torchrun started share the images, and the first gets all the results.
    """
    check_overrides(predict, overrides)
    images = with_list(images, list)
    table = None if csv is None else table_path(csv, "csv")
    folder, labels = (None if path is None else Path(expand_home(path)) for path in (out, annotations))
    if format is not None and labels is None:
        raise UsageError("format is that of the annotations, so name their path with --annotations too.")
    job = Job(
        {"csv": table, "annotations": labels}, folder, overwrite=overwrite, resume=resume, distributed=distributed
    )
    writer = job.team.on_main(lambda: labels and choose_writer(labels, format, job.overwrite))

    options = RunOptions(device, precision, batch_size, workers, runtime)
    runner = Runner(model, options, size=size, range=range, bands=bands, overrides=overrides)
    task = TASKS[runner.model.task]
    task_options = {
        "top_k": top_k,
        "scores": scores,
        "min_score": min_score,
        "max_detections": max_detections,
        "resize": resize,
        "tile": tile,
        "scales": scales,
        "flip": flip,
        "probabilities": probabilities,
    }
    predictor = task.call(task.prediction, runner, **task_options)
    classes = predictor.classes_to_annotate() if labels else ()

    def write(results: Iterable[Any]) -> None:
        if table:
            rows = (row for result in results for row in predictor.rows(result))
            write_table(table, predictor.header(), rows, job.overwrite)
        if labels and writer:
            annotated = (predictor.annotation(result) for result in results if result.error is None)
            write_annotations(writer, annotated, classes, labels, job.overwrite)

    work = Work(
        compute=lambda inputs: predictor.results(inputs, folder, job.overwrite),
        result_type=predictor.result_type,
        batch_size=predictor.images_per_batch,
        settings=lambda: runner.settings(**task_options),
        write=write,
    )
    return job.stream(work, images, "Predicting", predictor.lines)
