"""Map-style datasets of `(image, label)` pairs, as labelled data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from swinkit._errors import SwinkitError, UsageError
from swinkit._log import log
from swinkit._numbers import evenly_spaced
from swinkit._progress import with_progress
from swinkit.data.files import natural_order
from swinkit.data.samples import SPLIT_NAMES, LabelledData, Samples, stable_hash
from swinkit.data.splits.contents import UNKNOWN, file_key
from swinkit.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD

NAME = "(a dataset passed in Python)"

_MAX_CLASSES = 100_000
_PROBES = 8
# The means and deviations that transforms usually normalise 8-bit pixels by. The first is ToTensor alone.
_NORMALISATIONS = (((0.0,), (1.0,)), (IMAGENET_MEAN, IMAGENET_STD), ((0.5,), (0.5,)))

Normalisation = tuple[Sequence[float], Sequence[float]]


class Dataset:
    """The user's datasets, end to end. ToTensor and Normalize are undone, to give 8-bit pixels."""

    def __init__(self, parts: list[Any], normalisation: Normalisation | None) -> None:
        self.pairs: ConcatDataset[Any] = ConcatDataset(parts)
        self.normalisation = normalisation

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        image, label = _pair(self.pairs, index)
        if self.normalisation and _is_float_picture(image):
            image = _grey_levels(image, self.normalisation).round().clamp(0, 255).byte()
        return image, label


def read_items(given: Any, keep_values: bool = False) -> LabelledData:
    """`given` is one dataset, or several by the names of their splits. `keep_values` undoes no normalisation."""
    parts = _by_split(given)
    probes = [image for part in parts.values() for image in _probe(part)]
    items = Dataset(list(parts.values()), None if keep_values else _find_normalisation(probes))
    labels, keys = zip(*with_progress(_scan(items), len(items), "Reading labels"), strict=True)

    listed = [name for part in parts.values() for name in _class_names(_innermost(part, 0)[0]) or ()]
    classes = _in_order({name for names in labels for name in names}, listed)
    index_of = {name: index for index, name in enumerate(classes)}
    samples = Samples.of_items(items, [[index_of[name] for name in names] for names in labels])
    samples = replace(samples, contents=np.array(keys, np.uint64))
    ends = [0, *items.pairs.cumulative_sizes]
    splits = {split: samples.select(slice(ends[at], ends[at + 1])) for at, split in enumerate(parts)}
    return LabelledData(NAME, classes, any(len(names) != 1 for names in labels), splits)


def _by_split(given: Any) -> dict[str, Any]:
    parts = {"all": given}
    if isinstance(given, Mapping):
        parts = {SPLIT_NAMES.get(str(name).lower(), ""): part for name, part in given.items()}
        if "" in parts or not parts or len(parts) < len(given):
            raise UsageError(f"Datasets go by the names train, val and test, not {list(given)!r:.80}.")
    for part in parts.values():
        is_map_style = hasattr(part, "__len__") and hasattr(part, "__getitem__")
        if not is_map_style or isinstance(part, IterableDataset | str | bytes):
            raise UsageError(
                "data is a folder, a file, or a map-style Dataset of (image, label) pairs, "
                f"not a {type(part).__name__}.{' Give its .dataset.' * hasattr(part, 'dataset')}"
            )
        if not len(part):
            raise SwinkitError(f"The {type(part).__name__} has no items.")
    return parts


def _pair(dataset: Any, index: int) -> Sequence[Any]:
    item = dataset[index]
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise SwinkitError(f"Each item of a dataset is a pair (image, label), but item {index} is {item!r:.60}.")
    return item


def _probe(dataset: Any) -> list[Any]:
    first, again = ([_pair(dataset, at)[0] for at in evenly_spaced(len(dataset), _PROBES)] for _ in range(2))
    if list(map(_key, first)) != list(map(_key, again)):
        log.warning(
            "The dataset's images differ at each fetch, so it is scored on altered images and copies go unnoticed. "
            "Leave its random transforms out: training does its own augmenting."
        )
    return first


def _scan(items: Dataset) -> Iterator[tuple[list[str], int]]:
    """Each item's class names and content key. For torchvision's ImageFolder, no image is decoded."""
    for index in range(len(items)):
        dataset, position = _innermost(items.pairs, index)
        is_plain_folder = type(dataset).__getitem__.__qualname__ == "DatasetFolder.__getitem__"
        image, label = dataset.samples[position] if is_plain_folder else items[index]
        if is_plain_folder and dataset.target_transform:
            label = dataset.target_transform(label)
        yield _names_in(label, _class_names(dataset), index), _key(image)


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that really holds an item, and the item's index there."""
    if type(dataset) is Subset:
        return _innermost(dataset.dataset, int(dataset.indices[index]))
    if type(dataset) is ConcatDataset:
        part = int(np.searchsorted(dataset.cumulative_sizes, index, "right"))
        return _innermost(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _class_names(dataset: Any) -> Sequence[Any] | None:
    """A `target_transform` may renumber the labels, and then the list no longer fits them."""
    return None if getattr(dataset, "target_transform", None) else getattr(dataset, "classes", None)


def _names_in(label: Any, classes: Sequence[Any] | None, index: int) -> list[str]:
    value = label.tolist() if hasattr(label, "tolist") else label
    parts = list(value) if isinstance(value, list | tuple) else [value]
    if all(isinstance(part, str) for part in parts):
        return parts
    if len(parts) > 1 and all(part in (0, 1) for part in parts):
        parts = [at for at, part in enumerate(parts) if part]
    elif len(parts) > 1 or parts[0] not in range(_MAX_CLASSES if classes is None else len(classes)):
        raise SwinkitError(
            f"Item {index} has the label {value!r:.60}. A dataset's label is a class's index or name, a list of names, "
            "or a vector of 0 and 1. For numbers, masks or boxes, give the data's files."
        )
    return [str(int(part) if classes is None else classes[int(part)]) for part in parts]


def _in_order(found: set[str], listed: Sequence[Any]) -> tuple[str, ...]:
    """The class names, ordered so that the model's output indices equal the dataset's labels."""
    if not listed and all(name.isdecimal() and int(name) < _MAX_CLASSES for name in found):
        listed = range(max(map(int, found), default=-1) + 1)
    return tuple(dict.fromkeys([*map(str, listed), *sorted(found, key=natural_order)]))


def _key(image: Any) -> int:
    if isinstance(image, str | os.PathLike):
        try:
            return file_key(os.fspath(image))
        except OSError:  # reading it will report that
            return UNKNOWN
    pixels = np.asarray(image.detach().cpu().float() if isinstance(image, torch.Tensor) else image)
    return stable_hash(repr(pixels.shape).encode() + pixels.tobytes())


def _is_float_picture(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and image.is_floating_point() and image.ndim == 3 and len(image) in (1, 3)


def _grey_levels(image: torch.Tensor, normalisation: Normalisation) -> torch.Tensor:
    mean, std = (torch.tensor(each)[:, None, None] for each in normalisation)
    return (image.detach().cpu().float() * std + mean) * 255


def _find_normalisation(images: list[Any]) -> Normalisation | None:
    """The normalisation that the dataset applied. It must be undone, or the saved model would misread image files."""
    pictures = list(filter(_is_float_picture, images))
    if not pictures:
        return None
    for normalisation in _NORMALISATIONS:
        levels = torch.cat([_grey_levels(picture, normalisation).flatten() for picture in pictures])
        if (levels - levels.round().clamp(0, 255)).abs().max() < 0.01:
            return normalisation
    low, high = min(map(torch.min, pictures)), max(map(torch.max, pictures))
    if low > -0.1 and 0.5 < high < 1.1:  # resized after ToTensor
        return _NORMALISATIONS[0]
    if -10 < low < 0 < high < 10:
        raise SwinkitError(
            f"The dataset's images run from {low:.2f} to {high:.2f}, so they seem to be normalised already. Leave "
            "Normalize out, since training applies the model's own. If those are the true values, give range=(LO, HI)."
        )
    return None
