"""`swinkit.evaluate`."""

import logging
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from swinkit._errors import SwinkitError, UsageError, suggest
from swinkit._inference import Model, Runner
from swinkit._progress import with_progress
from swinkit.data.datasets import HELD_OUT, find_held_out, read_dataset
from swinkit.data.samples import SPLIT_NAMES, Dataset, Samples
from swinkit.data.stream import Input
from swinkit.tasks.classify.matching import match_classes
from swinkit.tasks.classify.metrics import classification_metrics
from swinkit.tasks.classify.results import class_names, scores_of

log = logging.getLogger("swinkit")


def evaluate(
    model: Model,
    data: str | os.PathLike[str],
    *,
    split: str | None = None,
    size: int | Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    precision: str | None = None,
    workers: int | None = None,
    **overrides: Any,
) -> dict[str, Any]:
    """Score a model on class folders or a CSV file. The result is the object that `eval --json` prints.

    `split` is train, val, test or all. By default it is val, else test; on unsplit data it is the part that the
    model's run held out, else all. Unreadable images are left out, and listed under "unreadable".
    """
    known = {**SPLIT_NAMES, "all": "all"}
    if split is not None and split.lower() not in known:
        raise UsageError(f"split must be train, val, test or all, not {split!r}.{suggest(split, known)}")
    dataset = read_dataset(data)
    runner = Runner(
        model,
        size=size,
        range=range,
        batch_size=batch_size,
        device=device,
        precision=precision,
        workers=workers,
        **overrides,
    )
    split, samples = _choose(dataset, split and known[split.lower()], _run_folder(runner.model.source))
    return {"split": split, **_score(runner, dataset, samples)}


def _run_folder(source: Path | None) -> Path | None:
    """The run that a model was loaded from, if it recorded the images it held out."""
    if source is None:
        return None
    folder = source.parent if source.is_file() else source
    run = folder.parent if folder.name in ("best", "last") else folder
    return run if (run / HELD_OUT).is_file() else None


def _choose(data: Dataset, split: str | None, run: Path | None) -> tuple[str, Samples]:
    splits = dict(data.splits)
    if split == "all":
        parts = [(part.spans, part.labels, part.groups) for part in splits.values()]
        spans, labels, groups = map(np.concatenate, zip(*parts, strict=True))
        return split, replace(next(iter(splits.values())), spans=spans, labels=labels, groups=groups)
    whole = splits.get("train") or splits.get("all")
    if whole and run and "val" not in splits and (held := find_held_out(whole, run)) is not None:
        splits |= {"val": whole.select(held), "train": whole.select(~held)}
    if split is None:
        split = next((name for name in ("val", "test") if name in data.splits), "val" if "val" in splits else None)
        if split is None:
            split = next(iter(splits))
            log.info("The data has no val or test split, and no part is known to be held out, so all of it is used.")
    if not splits.get(split):
        raise UsageError(f"{data.path} has no {split} split. Choose from: {', '.join({**splits, 'all': None})}.")
    return split, splits[split]


def _score(runner: Runner, data: Dataset, samples: Samples) -> dict[str, Any]:
    model, names = runner.model, class_names(runner.model)
    if not model.multi_label and (samples.labels[:, 0] < 0).any() | (samples.labels[:, 1:] >= 0).any():
        raise SwinkitError(f"{data.path} gives some images several labels or none, but the model gives each one.")
    present = np.flatnonzero(samples.counts(len(data.classes)))
    to_model = np.full(len(data.classes) + 1, -1)  # the spare last entry maps the labels' padding to itself
    to_model[present] = match_classes([data.classes[index] for index in present], model)
    samples = replace(samples, labels=to_model[samples.labels])

    unreadable, readable = [], np.ones(len(samples), bool)
    with tempfile.TemporaryFile() as spool:  # AUROC needs every score, and those can outgrow memory
        outputs = with_progress(runner.run(model, map(Input, samples)), len(samples), "Evaluating")
        for index, output in enumerate(outputs):
            if output.values is None:
                readable[index] = False
                unreadable.append({"path": output.input.path, "error": output.error})
            else:
                spool.write(scores_of(model, output.values).numpy().tobytes())
        samples = samples.select(readable)
        if not samples:
            raise SwinkitError(f"None of the images in {data.path} could be used.")
        spool.flush()
        scores = np.memmap(spool, np.float32, "r", shape=(len(samples), len(names)))
        targets = samples.multi_hot(len(names)) if model.multi_label else samples.labels[:, 0]
        return {"images": len(samples), **classification_metrics(scores, targets, names), "unreadable": unreadable}
