"""Opening a data set, and holding part of it out for validation."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np

from swinkit._errors import SwinkitError, UsageError, quote_some
from swinkit._files import atomic_path
from swinkit._log import log
from swinkit._numbers import round_to_two_digits
from swinkit.data.images import SceneWindow, Source
from swinkit.data.samples import LabelledData, Samples

D = TypeVar("D", bound=LabelledData)

HELD_OUT = "held_out.json"  # in a run folder


def default_val_fraction(data: LabelledData) -> float:
    """A fifth, capped at 2,500 images or 25 per class. That many give accuracy to about one percentage point."""
    images = len(data.splits.get("train") or data.splits.get("all") or ())
    return min(round_to_two_digits(max(2_500, 25 * len(data.classes)) / max(images, 1)), 0.2)


def training_splits(data: D, *, val_fraction: float | None = None, seed: int = 0) -> D:
    """The data with a train and a val split. Where it has no val, that is drawn from train, and never from test."""
    if val_fraction is None:
        val_fraction = default_val_fraction(data)
    if not 0 < val_fraction < 1:
        raise UsageError(f"val_fraction must be above 0 and below 1, not {val_fraction}.")
    splits = dict(data.splits)
    train = splits.pop("train", None) or splits.pop("all", None)
    if train is None:
        raise SwinkitError(f"{data.path} has no train split, only {' and '.join(splits)}.")
    if len(data.classes) < 2 and not data.multi_label and train.values is None:
        raise SwinkitError(f"{data.path} has one class, {data.classes[0]!r}, and training needs two or more.")
    if "val" not in splits:
        held = _stratified_holdout(train, val_fraction, seed)
        if not held.any():
            raise SwinkitError(f"{data.path} has too few images or groups to hold any out. Add some, or a val split.")
        train, splits = train.select(~held), {"val": train.select(held), **splits}
    for split, samples in ("train", train), ("val", splits["val"]):
        absent = [data.classes[index] for index in np.flatnonzero(samples.counts(len(data.classes)) == 0)]
        if absent:
            log.warning(f"The {split} split has no image of {quote_some(absent)}.")
    return replace(data, splits={"train": train, **splits})


def _stratified_holdout(samples: Samples, fraction: float, seed: int) -> np.ndarray:
    """A boolean mask of about `fraction` of each class, in whole groups, whatever the order of the samples.

    Classes are handled from the rarest up. Each holds out undecided groups, in a random order, until it has its
    share. A class gets at least one group in each split if it can; a class with one group trains on it.
    """
    distinct, group_of = np.unique(samples.groups, return_inverse=True)
    group_of = np.random.default_rng(seed % 2**64).permutation(len(distinct))[group_of]
    labelled = samples.labels >= 0
    labelled[:, 0] = True  # images with no label are a class of their own here
    classes = samples.labels[labelled].astype(np.int64) + 1
    pairs, sizes = np.unique(classes * len(distinct) + group_of[labelled.nonzero()[0]], return_counts=True)
    starts = np.flatnonzero(np.diff(pairs // len(distinct))) + 1
    members = zip(np.split(pairs % len(distinct), starts), np.split(sizes, starts), strict=True)

    held, decided = np.zeros((2, len(distinct)), bool)
    for groups, counts in sorted(members, key=lambda member: len(member[0])):
        free, held_count = ~decided[groups], counts[held[groups]].sum()
        take = int((counts[free].cumsum() - counts[free] / 2 <= fraction * counts.sum() - held_count).sum())
        if not held_count:
            take = max(take, 1)
        if held[groups[~free]].all():
            take = min(take, max(int(free.sum()) - 1, 0))
        held[groups[free][:take]] = True
        decided[groups] = True
    return held[group_of]


def save_held_out(samples: Samples, run: Path) -> None:
    """Record the images that a run holds out, so that `eval` finds them after the data has moved or grown."""
    sizes = {samples.name(index): file_size(source) for index, source in enumerate(samples)}
    with atomic_path(run / HELD_OUT, overwrite=True) as draft:
        draft.write_text(json.dumps({"format": 1, "sizes": sizes}, indent=0), encoding="utf-8")


def find_held_out(samples: Samples, run: Path) -> np.ndarray | None:
    """A boolean mask of the samples that the run held out; None if most of what it held out is not among them.

    Names alone would confuse two data sets whose files are numbered alike, so the sizes must match too.
    """
    record = run / HELD_OUT
    try:
        sizes = dict(json.loads(record.read_text(encoding="utf-8"))["sizes"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SwinkitError(f"{record} cannot be read ({error}). Use --split all to evaluate every image.") from error
    named = np.array([samples.name(index) in sizes for index in range(len(samples))])
    same = sum(file_size(samples[index]) == sizes[samples.name(index)] for index in named.nonzero()[0].tolist())
    return named if same > len(sizes) / 2 else None


def file_size(source: Source) -> int | None:
    """In bytes. None for an image that is in no file, or whose file cannot be reached."""
    path = source.path if isinstance(source, SceneWindow) else source
    try:
        return Path(path).stat().st_size if isinstance(path, str) else None
    except (OSError, ValueError):
        return None


def choose_split(data: LabelledData, split: str | None, source: Path | None) -> tuple[str, Samples]:
    """The split to score a model on, by its name and its images. `source` is where the model was loaded from."""
    splits, run = dict(data.splits), run_folder_of(source)
    if split == "all":
        return split, Samples.joined(*splits.values())
    whole = splits.get("train") or splits.get("all")
    has_record = run is not None and (run / HELD_OUT).is_file()
    if whole and run and has_record and "val" not in splits and (held := find_held_out(whole, run)) is not None:
        splits |= {"val": whole.select(held), "train": whole.select(~held)}
    if split is None:
        split = next((name for name in ("val", "test") if name in data.splits), "val" if "val" in splits else None)
        if split is None:
            split = next(iter(splits))
            log.info("The data has no val or test split, and no part is known to be held out, so all of it is used.")
    if not splits.get(split):
        raise UsageError(f"{data.path} has no {split} split. Choose from: {', '.join({**splits, 'all': None})}.")
    return split, splits[split]


def run_folder_of(source: Path | None) -> Path | None:
    """The folder that holds the run's records, if a model with this source came from a run."""
    if source is None:
        return None
    folder = source.parent if source.is_file() else source
    return folder.parent if folder.name in ("best", "last") else folder
