"""`swinkit.check`."""

import os
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._files import check_folder, expand_home
from swinkit._numbers import evenly_spaced
from swinkit._progress import with_progress
from swinkit.data.fitting import fit_input
from swinkit.data.images import Source, name_of
from swinkit.data.layouts.choosing import choose_layout
from swinkit.data.options import DataOptions
from swinkit.data.preprocess import ImageLoader, override_preprocessing, parse_bands
from swinkit.data.samples import LabelledData, Samples
from swinkit.data.splits import training_splits
from swinkit.data.stream import Input, pick_workers, read_batches
from swinkit.models import Preprocessing
from swinkit.tasks import DataModule, task_named
from swinkit.tasks.drawing import save_picture

PICTURES = 12  # of each split


def check(
    data: str | os.PathLike[str],
    *,
    task: str | None = None,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    val_fraction: float | None = None,
    seed: int = 0,
    range: Sequence[float] | None = None,
    bands: int | Sequence[int] | None = None,
    workers: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Decode every image of a data set, and report what training would use and skip, as `check --json` prints it.

    `out` names a folder for some images of each split, drawn with their labels as training reads them.
    """
    workers, folder = pick_workers(workers), None if out is None else check_folder(Path(expand_home(out)), overwrite)
    reading = choose_layout(data, task and task_named(task).name, DataOptions.parse(options))
    chosen, given = task_named(reading.task), reading.read()
    dataset = training_splits(given, val_fraction=val_fraction, seed=seed)
    rule = fit_input(dataset.splits["train"], parse_bands(bands))
    preprocessing = override_preprocessing(rule.apply_to(Preprocessing().for_new_channels(rule.channels)), range=range)
    loader = ImageLoader(preprocessing)
    read = partial(_fingerprint, loader)

    own = chosen.data.describe(dataset)
    unreadable = {row["path"]: row["error"] for row in own.pop("unreadable", ())}  # images whose labels do not fit them
    counts, usable = {}, {}
    for split, samples in dataset.splits.items():
        fingerprints = np.zeros(len(samples), np.uint64)  # stays 0 for an unreadable image
        batches = read_batches(read, map(Input, samples), batch_size=32, workers=workers, ahead=1)
        for index, item in enumerate(with_progress(chain.from_iterable(batches), len(samples), f"Checking {split}")):
            if item.error:
                unreadable[name_of(item.input.source)] = item.error.reason
            elif item.value is not None and name_of(item.input.source) not in unreadable:
                fingerprints[index] = item.value
        readable = samples.select(fingerprints != 0)
        usable[split] = readable, fingerprints[fingerprints != 0]
        per_class = dict(zip(dataset.classes, readable.counts(len(dataset.classes)).tolist(), strict=True))
        counts[split] = {"images": len(readable), "per_class": per_class}
        if folder:
            _draw_samples(chosen.data, dataset, readable, loader, folder / split, overwrite)
    return {
        "task": chosen.name,
        "classes": list(dataset.classes),
        "multi_label": dataset.multi_label,
        "channels": rule.channels,
        "ranges": preprocessing.ranges and [list(limits) for limits in preprocessing.ranges],
        "val_held_out": "val" not in given.splits,
        "splits": counts,
        "unreadable": [{"path": path, "error": error} for path, error in unreadable.items()],
        "duplicates": _duplicates_across_splits(usable),
        **own,
    }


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


def _duplicates_across_splits(usable: dict[str, tuple[Samples, np.ndarray]]) -> list[list[dict[str, str]]]:
    """The sets of identical images that lie in more than one split."""
    distinct = np.concatenate([np.unique(fingerprints) for _, fingerprints in usable.values()])
    values, splits = np.unique(distinct, return_counts=True)
    sets: dict[int, list[dict[str, str]]] = {}
    for split, (samples, fingerprints) in usable.items():
        for index in np.flatnonzero(np.isin(fingerprints, values[splits > 1])):
            sets.setdefault(int(fingerprints[index]), []).append({"path": name_of(samples[index]), "split": split})
    return list(sets.values())
