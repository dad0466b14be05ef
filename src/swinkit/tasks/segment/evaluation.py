"""A segmenter's scores on a data set."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.images import Source, UnreadableImage, name_of
from swinkit.data.layouts.choosing import read_data
from swinkit.data.masks.class_lists import ClassList
from swinkit.data.masks.coding import BINARY, IGNORED
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.masks.decoding import parse_code
from swinkit.data.options import DataOptions
from swinkit.data.samples import Samples, class_key
from swinkit.data.scenes import OpenImage, read_ahead
from swinkit.data.splits import choose_split, independent_groups, run_folder_of
from swinkit.data.stream import Input
from swinkit.inference.runner import Runner
from swinkit.models import Network
from swinkit.tasks.matching import match_classes
from swinkit.tasks.options import read_config
from swinkit.tasks.scale import InferenceError, scores_whole_scenes
from swinkit.tasks.segment.inference import Segmenter
from swinkit.tasks.segment.masks import NO_DATA
from swinkit.tasks.segment.metrics import Confusion, segmentation_intervals, segmentation_metrics
from swinkit.tasks.segment.results import Classes

_ADE20K = ["wall", "building", "sky"]  # its first classes, by which a model trained on it is recognised


def evaluate(
    runner: Runner,
    data: str,
    data_options: DataOptions,
    split: str | None,
    *,
    resize: int | None = None,
    tile: int | None = None,
    scales: float | Sequence[float] | None = None,
    flip: bool = False,
) -> dict[str, Any]:
    model = runner.model
    options: dict[str, Any] = {"resize": resize, "tile": tile, "scales": scales, "flip": flip}
    segmenter = Segmenter(model, runner.loader.preprocessing, batch_size=runner.batch_size, **options)
    names = Classes.of(model, segmenter.classes).names
    if data_options.ignore_index is None:
        data_options = replace(data_options, ignore_index=_ignore_index_of_run(model.source))
    dataset = read_data(
        data, "segment", data_options, model_classes=_class_list(model, names), whole_scenes=scores_whole_scenes(model)
    )
    split, samples = choose_split(dataset, split, model)
    to_model = _match_mask_classes(dataset, samples, model, names)

    rows = dict(zip(samples, samples.rows.tolist(), strict=True))

    def read(source: Source) -> tuple[Callable[[], AbstractContextManager[OpenImage]], np.ndarray]:
        return read_ahead(source, runner.loader), dataset.mask(rows[source])

    confusions, unreadable = {}, [error for part, error in dataset.skipped if split in (part, "all")]
    for index, (item,) in enumerate(with_progress(runner.read(read, map(Input, rows), 1), len(samples), "Evaluating")):
        name = name_of(item.input.source)
        try:
            open_image, truth = item.unwrap()
            with open_image() as image, runner.computing():
                found = _confusion(segmenter, image, truth, name)
            confusions[index] = found._replace(true=to_model[found.true])
        except (UnreadableImage, InferenceError) as error:
            unreadable.append(UnreadableImage(getattr(error, "name", name), error.reason))
            log.error(str(unreadable[-1]))
    if not confusions:
        raise SwinkitError(f"None of the images in {data} could be used.")
    groups = independent_groups(samples, dataset.multi_label)[list(confusions)]
    return {
        "split": split,
        "images": len(confusions),
        **segmentation_metrics(Confusion.pooled(confusions.values()), names),
        "intervals": segmentation_intervals(list(confusions.values()), names, groups),
        "unreadable": [{"path": error.name, "error": error.reason} for error in unreadable],
    }


def _confusion(segmenter: Segmenter, image: OpenImage, truth: np.ndarray, name: str) -> Confusion:
    """Pixels where the image has no data are left out."""
    if image.size != truth.shape:
        raise InferenceError("it no longer has the size of its mask")
    return Confusion.pooled(
        Confusion.of(np.where(classes == NO_DATA, IGNORED, truth[rows, columns]), classes.clip(min=0))
        for rows, columns, classes, _ in segmenter.windows(image, name)
    )


def _ignore_index_of_run(source: Path | None) -> int | str | None:
    run = run_folder_of(source)
    if run is None or not (run / "config.toml").is_file():
        return None
    if (ignored := read_config(run / "config.toml").ignore_index) is not None:
        log.info(f"The value {ignored} is ignored, as it was in training.")
    return ignored


def _class_list(model: Network, names: tuple[str, ...]) -> ClassList:
    """The model's classes and mask values, for a data set that has no class list of its own."""
    ids = model.label_ids if len(model.label_ids or ()) == len(names) else None
    if ids and all(re.fullmatch("#[0-9a-fA-F]{6}", each) for each in ids):
        return ClassList("the model", names, colours=tuple(map(parse_code, ids)))
    if ids and all(re.fullmatch("-?[0-9]+", each) for each in ids):
        return ClassList("the model", names, tuple(map(int, ids)))
    is_ade20k = len(names) == 150 and [class_key(name.split(",")[0]) for name in names[:3]] == _ADE20K
    return ClassList("the model", names, as_ade20k=is_ade20k)


def _match_mask_classes(data: MaskDataset, samples: Samples, model: Network, names: tuple[str, ...]) -> np.ndarray:
    """The model's class index for each of the data's classes. Classes that `samples` lacks need not match."""
    present, to_model = np.flatnonzero(samples.counts(len(data.classes))), np.zeros(len(data.classes), np.int64)
    ours, ids = [data.classes[index] for index in present], model.label_ids or tuple(map(str, range(len(names))))
    if set(ours) <= set(names):
        to_model[present] = [names.index(name) for name in ours]
    elif names in (ids, BINARY) and len(data.classes) == len(names) == 2:  # unnamed binary: lower value first
        to_model[np.argsort([parse_code(each) for each in data.coding.ids])] = 0, 1
    elif names == ids and {data.coding.ids[index] for index in present} <= set(ids):
        log.info("The model has no names for its classes, so they are matched by their values.")
        to_model[present] = [ids.index(data.coding.ids[index]) for index in present]
    elif len(names) == len(data.classes) and _same_up_to_spelling(data.classes, names):
        to_model = np.arange(len(names))
    else:
        to_model[present] = match_classes(ours, model)
    return to_model


def _same_up_to_spelling(classes: Sequence[str], names: Sequence[str]) -> bool:
    """Whether two class lists agree in order, with at most 5% of the names different. Warns of each difference."""
    ours, theirs = ([class_key(name.split(",")[0]) for name in each] for each in (classes, names))
    others = [index for index in range(len(ours)) if ours[index] != theirs[index]]
    if len(others) > len(ours) // 20 or any(ours[index] in theirs and ours.count(ours[index]) == 1 for index in others):
        return False
    for index in others:
        log.warning(f"The data's {classes[index]!r} is taken for the model's {names[index]!r}, which has its place.")
    return True
