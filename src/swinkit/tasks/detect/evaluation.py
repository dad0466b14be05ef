"""A detector's scores on a data set, and its detections as a COCO results file."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import atomic_path, expand_home, refuse_existing
from swinkit._progress import with_progress
from swinkit.data.layouts.choosing import read_data
from swinkit.data.objects.annotations import Annotations
from swinkit.data.options import DataOptions
from swinkit.data.samples import Samples
from swinkit.data.splits import choose_split, independent_groups
from swinkit.data.stream import Input
from swinkit.inference.runner import Runner
from swinkit.models import Network
from swinkit.tasks.detect.examples import AnnotatedImages
from swinkit.tasks.detect.finder import ObjectFinder
from swinkit.tasks.detect.inference import Detections
from swinkit.tasks.detect.intervals import detection_intervals
from swinkit.tasks.detect.metrics import COCO_LIMIT, coco_results, score
from swinkit.tasks.matching import match_classes
from swinkit.tasks.scale import scores_whole_scenes
from swinkit.weights.transfer_classes import match_names


def evaluate(
    runner: Runner,
    data: str,
    data_options: DataOptions,
    split: str | None,
    *,
    resize: int | None = None,
    tile: int | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    file = None if out is None else _results_file(out, overwrite)
    dataset = read_data(data, "detect", data_options, whole_scenes=scores_whole_scenes(runner.model))
    split, samples = choose_split(dataset, split, runner.model)
    annotations = dataset.annotations
    if file and samples.windows is not None:
        raise UsageError(
            "These scenes are scored in blocks, which a COCO results file cannot name. Use predict instead."
        )
    if file and len(set(map(annotations.image_id, samples.rows))) < len(samples):
        raise UsageError("These images come from several files whose ids overlap. Write results for one at a time.")
    to_data = _data_classes(runner.model, dataset.classes, samples)

    # COCO's protocol limits the detections of an image. That limit is kept unless it could lower the score.
    limit = getattr(runner.model.config, "max_detections", COCO_LIMIT)
    has_room = np.diff(annotations.starts)[samples.rows].max() <= 2 / 3 * limit
    finder = ObjectFinder(runner, resize=resize, tile=tile, keeps_limit=has_room)
    images, index_of = AnnotatedImages(samples, annotations, runner.loader), {p: i for i, p in enumerate(samples)}
    outcomes = finder.run(map(Input, samples), lambda source: images.open(index_of[source]))
    found, unreadable = {}, []
    for index, outcome in enumerate(with_progress(outcomes, len(samples), "Evaluating")):
        if (detections := outcome.value) is not None:
            labels = to_data[detections.labels]
            found[index] = replace(detections, labels=labels).select(labels >= 0)
        else:
            unreadable.append({"path": outcome.input.path, "error": outcome.reason})
    if not found:
        raise SwinkitError(f"None of the images in {data} could be used.")
    if file:
        _write(file, overwrite, annotations, {samples.rows[index]: each for index, each in found.items()})
    scores = score(list(map(images.objects, found)), list(found.values()), dataset.classes)
    intervals = detection_intervals(scores, independent_groups(samples, dataset.multi_label)[list(found)])
    return {"split": split, "images": len(found), **scores.figures, "intervals": intervals, "unreadable": unreadable}


def _results_file(out: str | os.PathLike[str], overwrite: bool) -> Path:
    file = Path(expand_home(out))
    if file.suffix.lower() != ".json" or file.is_dir():
        raise UsageError(f"out names a COCO results file, such as results.json, not {file}.")
    refuse_existing(file, overwrite)
    return file


def _data_classes(model: Network, classes: Sequence[str], samples: Samples) -> np.ndarray:
    """For each of the model's classes, the data's index or -1. The model must know each class that has an object."""
    to_data = np.array(
        [-1 if row is None else row for row in match_names(model.labels, classes)]
        if model.labels
        else [-1] * model.config.num_classes
    )
    if len(present := np.flatnonzero(samples.counts(len(classes)))):
        to_data[match_classes([classes[index] for index in present.tolist()], model)] = present
    return to_data


def _write(file: Path, overwrite: bool, annotations: Annotations, found: dict[int, Detections]) -> None:
    entries = []
    for row, each in found.items():
        categories = [annotations.category_id(row, label) for label in each.labels]
        entries += coco_results(each, annotations.image_id(row), categories)
    with atomic_path(file, overwrite) as draft:
        draft.write_text(json.dumps(entries, separators=(",", ":")), encoding="utf-8")
