"""Cityscapes: photos in leftImg8bit and masks in gtFine, with the 19 classes that its benchmark scores."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH119

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from swinkit._log import log
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.masks.class_lists import ClassList
from swinkit.data.masks.dataset import MaskDataset, Pair, scan_pairs
from swinkit.data.objects.search import split_of
from swinkit.data.survey import Survey

# By the value in *_labelIds.png. In *_labelTrainIds.png, they are numbered in this order from 0.
_CLASSES = {
    7: "road",
    8: "sidewalk",
    11: "building",
    12: "wall",
    13: "fence",
    17: "pole",
    19: "traffic light",
    20: "traffic sign",
    21: "vegetation",
    22: "terrain",
    23: "sky",
    24: "person",
    25: "rider",
    26: "car",
    27: "truck",
    28: "bus",
    31: "train",
    32: "motorcycle",
    33: "bicycle",
}
_NAMES = tuple(_CLASSES.values())
_CLASS_LISTS = {  # by the ending of the masks' names
    "labelIds": ClassList("Cityscapes", _NAMES, tuple(_CLASSES), ignored=tuple({*range(34), 255} - _CLASSES.keys())),
    "labelTrainIds": ClassList("Cityscapes", _NAMES, tuple(range(len(_NAMES))), ignored=(255,)),
}


def find(survey: Survey) -> Iterator[Evidence]:
    named = {os.path.basename(folder): folder for folder in reversed(survey.folders)}
    kind = next((name for name in ("gtFine", "gtCoarse") if name in named), None)
    if not kind or "leftImg8bit" not in named:
        return
    masks = list(survey.walk(named[kind]))
    for ending, classes in _CLASS_LISTS.items():
        suffix = f"_{kind}_{ending}.png"
        if mask_of := {os.path.basename(path).removesuffix(suffix): path for path in masks if path.endswith(suffix)}:
            yield Evidence(
                task="segment",
                strength=Strength.STRONG,
                summary=f"Cityscapes' masks, {kind}/*{suffix}",
                root=Path(survey.path),
                files=[Path(named[kind])],
                add=partial(_add, survey, named["leftImg8bit"], mask_of),
                read=partial(_read, classes),
            )
            return


def _add(survey: Survey, folder: str, mask_of: dict[str, str], pairs: list[Pair]) -> None:
    for path in survey.walk(folder):
        split = split_of(path[len(folder) + 1 :].partition(os.sep)[0])
        if split != "test":
            pairs.append(Pair(split, path, mask_of.get(os.path.basename(path).rpartition("_leftImg8bit")[0])))
    if "test" in survey.listing(folder).folders:
        log.info("Cityscapes withholds the labels of its test split, so that is left out.")


def _read(classes: ClassList, survey: Survey, parts: Sequence[Evidence]) -> MaskDataset:
    pairs: list[Pair] = []
    parts[0].add(pairs)
    return scan_pairs(survey.path, parts[0].root, pairs, classes, survey.options.ignore_index)
