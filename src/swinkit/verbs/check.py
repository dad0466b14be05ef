"""`swinkit.check`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from inspect import signature
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from swinkit._errors import SwinkitError, UsageError, suggest
from swinkit._files import check_folder, expand_home
from swinkit._numbers import evenly_spaced
from swinkit._progress import with_progress
from swinkit.data.fitting import fit_input
from swinkit.data.images import Source, name_of
from swinkit.data.layouts.choosing import choose_layout
from swinkit.data.options import DATA_OPTIONS, DataOptions, data_path
from swinkit.data.preprocess import ImageLoader, override_preprocessing, parse_bands
from swinkit.data.samples import SPLITS, LabelledData, Samples
from swinkit.data.splits.seen import Memory
from swinkit.data.splits.training import HoldOut, divide
from swinkit.data.stream import Input, pick_workers, read_batches
from swinkit.models import Preprocessing
from swinkit.tasks import DataModule, task_named
from swinkit.tasks.drawing import save_picture
from swinkit.tasks.options import FlatOptions

PICTURES = 12  # of each split


class _Decoded(NamedTuple):
    """The readable images of a split."""

    samples: Samples
    fingerprints: np.ndarray


def check(
    data: str | os.PathLike[str] | None = None,
    *,
    task: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    ignore_index: int | str | None = None,
    val_fraction: float | None = None,
    folds: int | None = None,
    fold: int | None = None,
    seed: int = 0,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
    workers: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Decode every image of a data set, and report what training would use and skip, as `check --json` prints it.

    "problems" lists why training would refuse the data. `options` say how the data is read, as they do for `train`.
    `out` names a folder for some images of each split, drawn with their labels as training reads them.
    """
    for name in options.keys() - DATA_OPTIONS.keys():
        raise UsageError(f"check has no option {name!r}.{suggest(name, [*DATA_OPTIONS, *signature(check).parameters])}")
    asked = FlatOptions.parse(
        {"val_fraction": val_fraction, "seed": seed, "folds": folds, "fold": fold, "range": range}
    )
    how, picked_bands = HoldOut(asked.val_fraction, asked.seed, asked.folds, asked.fold), parse_bands(bands)
    workers, folder = pick_workers(workers), None if out is None else check_folder(Path(expand_home(out)), overwrite)
    data_options, problems = DataOptions.parse({**options, "ignore_index": ignore_index}), list[str]()
    reading = choose_layout(data_path(data, data_options), task and task_named(task).name, data_options)
    chosen, given = task_named(reading.task), reading.read()

    dataset = replace(given, splits={name.replace("all", "train"): each for name, each in given.splits.items()})
    is_held_out, preprocessing = False, Preprocessing()
    with _noting(problems):
        division = divide(given, how, Memory())
        dataset, is_held_out = division.apply(given), division.holds_out
        chosen.training(dataset)
    with _noting(problems):
        rule = fit_input(next(iter(dataset.splits.values())), picked_bands)
        preprocessing = rule.apply_to(preprocessing.for_new_channels(rule.channels))
    loader = ImageLoader(preprocessing := override_preprocessing(preprocessing, range=asked.range))

    own = chosen.data.describe(dataset)
    unreadable = {row["path"]: row["error"] for row in own.pop("unreadable", ())}  # images whose labels do not fit them
    used = {split: _decode(each, split, loader, workers, unreadable) for split, each in dataset.splits.items()}
    left_out = {split: _decode(each, split, loader, workers, unreadable) for split, each in dataset.left_out.items()}
    for split, (samples, _) in used.items():
        if not samples and split != "test" and not problems:
            problems.append(f"No image of the {split} split can be read.")
        if folder:
            _draw_samples(chosen.data, dataset, samples, loader, folder / split, overwrite)
    return {
        "task": chosen.name,
        "layout": "+".join(reading.layouts),
        "read": reading.summary,
        "unused": list(reading.unused),
        "problems": problems,
        "classes": list(dataset.classes),
        "multi_label": dataset.multi_label,
        "channels": len(preprocessing.mean),
        "ranges": preprocessing.ranges and [list(limits) for limits in preprocessing.ranges],
        "val_held_out": is_held_out,
        "splits": {split: _counts(samples, dataset.classes) for split, (samples, _) in used.items()},
        "unreadable": [{"path": path, "error": error} for path, error in unreadable.items()],
        "left_out": [{"path": name_of(s), "split": split} for split, each in dataset.left_out.items() for s in each],
        "duplicates": _duplicates_across_splits([*used.items(), *left_out.items()]),
        **own,
    }


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    """What would stop training does not stop the report."""
    try:
        yield
    except SwinkitError as error:
        problems.append(str(error))


def _decode(samples: Samples, split: str, loader: ImageLoader, workers: int, unreadable: dict[str, str]) -> _Decoded:
    """Adds to `unreadable` each image that fails, with the reason."""
    fingerprints = np.zeros(len(samples), np.uint64)  # stays 0 for an unreadable image
    batches = read_batches(partial(_fingerprint, loader), map(Input, samples), batch_size=32, workers=workers, ahead=1)
    for index, item in enumerate(with_progress(chain.from_iterable(batches), len(samples), f"Checking {split}")):
        if item.error:
            unreadable[name_of(item.input.source)] = item.error.reason
        elif item.value is not None and name_of(item.input.source) not in unreadable:
            fingerprints[index] = item.value
    return _Decoded(samples.select(fingerprints != 0), fingerprints[fingerprints != 0])


def _counts(samples: Samples, classes: Sequence[str]) -> dict[str, Any]:
    counts = samples.counts(len(classes)) if samples.values is None else np.full(len(classes), len(samples))
    return {"images": len(samples), "per_class": dict(zip(classes, counts.tolist(), strict=True))}


def _draw_samples(
    data: DataModule, dataset: LabelledData, samples: Samples, loader: ImageLoader, folder: Path, overwrite: bool
) -> None:
    """Draw samples from across the split. Files are numbered and use only the stem, so they stay inside `folder`."""
    for number, index in enumerate(evenly_spaced(len(samples), PICTURES), 1):
        path = folder / f"{number:02}-{Path(samples.name(index)).stem[:60]}.png"
        save_picture(data.draw(dataset, samples, index, loader), path, overwrite)


def _fingerprint(loader: ImageLoader, source: Source) -> int:
    """A hash of the upright pixels, so that a copy with another name, metadata or lossless format is found too."""
    digest = blake2b(digest_size=8)
    for plane in loader.planes(source):
        digest.update(repr(plane.size).encode())
        digest.update(plane.tobytes())
    return int.from_bytes(digest.digest())


def _duplicates_across_splits(parts: list[tuple[str, _Decoded]]) -> list[list[dict[str, str]]]:
    """The sets of identical images that the data puts in more than one split."""
    by_split = [[each.fingerprints for name, each in parts if name == split] for split in dict(parts)]
    values, splits = np.unique(
        np.concatenate([np.unique(np.concatenate(each)) for each in by_split]), return_counts=True
    )
    sets: dict[int, list[dict[str, str]]] = {}
    for split, (samples, fingerprints) in sorted(parts, key=lambda part: SPLITS.index(part[0])):
        for index in np.flatnonzero(np.isin(fingerprints, values[splits > 1])):
            sets.setdefault(int(fingerprints[index]), []).append({"path": name_of(samples[index]), "split": split})
    return list(sets.values())
