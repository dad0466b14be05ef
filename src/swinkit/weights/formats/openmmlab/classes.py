"""The names and colours of a checkpoint's classes.

coco.txt and ade20k.txt list the classes of COCO (Lin et al. 2014) and of ADE20K's scene parsing benchmark (Zhou et al.
2017), in the order of the published heads.
"""

from contextlib import suppress
from importlib.resources import files
from typing import Any

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit._validation import validate
from swinkit.models.network import Palette
from swinkit.weights.formats.base import counted_from_one
from swinkit.weights.formats.openmmlab.pipeline import listed_steps, test_data
from swinkit.weights.state_dicts.settings import Settings
from swinkit.weights.state_dicts.source import Source

_PUBLISHED = {("detect", 80): "COCO", ("segment", 150): "ADE20K"}


def read_labels(source: Source, config: Settings, task: str, count: int) -> tuple[str, ...] | None:
    stored = _stored(source, config, "classes")
    if isinstance(stored, str) and not stored.endswith(".txt"):  # ("balloon") lacks the comma of a tuple
        stored = (stored,)
    if not isinstance(stored, list | tuple) or not all(isinstance(name, str | int) for name in stored):
        if not (data := _PUBLISHED.get((task, count))):
            log.warning(f"{source.name} does not name its classes, so they are numbered (model.labels).")
            return None
        log.warning(f"{source.name} does not name its {count} classes. Assumed that they are {data}'s (model.labels).")
        return tuple(files(__package__).joinpath(f"{data.lower()}.txt").read_text(encoding="utf-8").splitlines())
    names = tuple(str(name).strip() for name in stored)
    if len(names) > count:  # those of the data set that it was adapted from
        log.warning(f"{source.name} has {len(names)} names for {count} classes, so they are numbered (model.labels).")
        return None
    if len(names) < count:  # its head was left at the size of another data set
        log.warning(f"{source.name} names only the first {len(names)} of its {count} classes. The rest are numbered.")
    return names + tuple(map(str, range(len(names), count)))


def read_mask_values(source: Source, config: Settings, count: int) -> tuple[str, ...] | None:
    """With `reduce_zero_label`, a segmenter's masks count its classes from 1. `eval` knows ADE20K's by their names."""
    data = test_data(config)
    places = Settings(source.meta)["dataset_meta"], data, *listed_steps(config["train_pipeline"])
    if data["type"].value == "ADE20KDataset" or not any(place["reduce_zero_label"].value is True for place in places):
        return None
    return counted_from_one(count)


def read_palette(source: Source, config: Settings, count: int) -> Palette | None:
    """None unless there is a colour for each class. A palette may also be a name, such as "random"."""
    with suppress(UsageError):
        palette = validate("palette", _stored(source, config, "palette"), Palette)
        return palette[:count] if len(palette) >= count else None
    return None


def _stored(source: Source, config: Settings, name: str) -> Any:
    meta, data = Settings(source.meta), test_data(config)
    places = meta[f"dataset_meta.{name}"], meta[f"dataset_meta.{name.upper()}"], meta[name.upper()]
    return next((place.value for place in (*places, data[f"metainfo.{name}"], data[name]) if place), None)
