"""One folder per class, with or without a folder for each split above them."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH118, PTH119

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations, islice
from pathlib import Path

from swinkit._errors import SwinkitError, quote_some
from swinkit._log import log
from swinkit.data.collector import Collector
from swinkit.data.layouts.classes import read_classes
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.masks.discovery import discover
from swinkit.data.names import MASK_WORDS, are_containers, are_ids, are_splits, is_images_folder
from swinkit.data.objects.search import split_of
from swinkit.data.samples import SPLIT_NAMES, class_key
from swinkit.data.survey import Survey

_NO_CLASS = ("unknown", "unlabeled", "unlabelled")  # loaders that need a class folder get test images in one of these


def find(survey: Survey) -> Iterator[Evidence]:
    if not survey.is_folder:
        return
    root = outer = _unwrap(survey, survey.path)
    if not survey.as_released:
        root = _inside_images_folder(survey, outer)
    try:
        splits, left_out = _split_folders(survey, root)
    except SwinkitError:
        if survey.task in (None, "classify"):
            raise
        return
    classes = {folder: _class_folders(survey, folder) for folder in splits}
    names = sorted({name for each in classes.values() for name in each})
    if names:
        masks, has_class_of_masks = _masks_among(survey, classes)
        if not (masks or survey.as_released or survey.options.layout):
            _refuse_unpaired_masks(survey, classes)
        is_doubtful = len(names) < 2 or are_containers(names) or are_ids(names) or has_class_of_masks
        # Below a folder called images, the folders may as well be places or days.
        is_doubtful |= any(is_images_folder(os.path.basename(folder)) for folder in splits if folder != outer)
        yield Evidence(
            task="classify",
            strength=Strength.WEAK if is_doubtful else Strength.GOOD,
            summary=f"the class folders {quote_some(names)}",
            root=Path(root),
            files=[],
            splits={splits[folder] for folder in splits if classes[folder]},
            add=partial(_add, survey, root, splits, left_out, masks),
            read=read_classes,
        )


def _class_folders(survey: Survey, folder: str) -> list[str]:
    """The folders in this one that hold images, unless their names show that they are not classes."""
    names = [name for name in survey.listing(folder).folders if next(survey.walk(os.path.join(folder, name)), None)]
    if survey.as_released or survey.options.layout:
        return names
    if len(names) == 1 and names[0].lower() in _NO_CLASS:
        return []
    is_asked_for = survey.task == "classify" and len(names) > 1
    return [] if are_splits(names) or (are_containers(names) and not is_asked_for) else names


def _masks_among(survey: Survey, classes: dict[str, list[str]]) -> tuple[set[str], bool]:
    """The masks that lie among a class's images, and whether some folder holds only masks."""
    links = [] if survey.as_released else discover(survey).links
    sure = [link for link in links if link.masks.is_named_as_masks or not link.is_doubtful]
    masks, has_class_of_masks = {path for link in sure for path in link.masks.paths}, False
    for folder, names in classes.items() if masks else ():
        for name in names:
            if masks.issuperset(images := list(survey.walk(os.path.join(folder, name)))):
                has_class_of_masks = True
                masks.difference_update(images)  # if this is read at all, the user wants it as a class
    return masks, has_class_of_masks


def _refuse_unpaired_masks(survey: Survey, classes: dict[str, list[str]]) -> None:
    """A folder with images/ and masks/ in it is a case, and its masks are not photos of a class."""
    for case in (os.path.join(folder, name) for folder, names in classes.items() for name in names):
        inner = survey.listing(case).folders
        for masks in (os.path.join(case, name) for name in inner if name.lower() in MASK_WORDS):
            if survey.listing(masks).images and any(map(is_images_folder, inner)):
                raise SwinkitError(
                    f"The masks in {masks} cannot be matched to images. Give each image one mask, with its name "
                    "and size. --layout folders takes the folders for classes instead."
                )


def _add(
    survey: Survey, root: str, splits: dict[str, str], left_out: Sequence[str], masks: set[str], collector: Collector
) -> None:
    skip, prefix = len(os.path.join(root, "")), collector.prefix_for(root)
    for folder in left_out:
        if split_of(os.path.basename(folder)) not in collector.other_splits:
            log.warning(f"{folder} is not named train, val or test, and is left out.")
    for folder, split in splits.items():
        loose, classes, _ = survey.listing(folder)
        if not _class_folders(survey, folder):
            loose, classes = list(survey.walk(folder)), []
        if loose and (classes or split not in collector.other_splits):
            log.warning(f"{folder}: {len(loose):,} of its images lie outside any class folder and are left out.")
        ancestors = frozenset(map(os.path.realpath, (root, folder)))
        for name in classes:
            class_folder, image = os.path.join(folder, name), None
            for image in survey.walk(class_folder, ancestors):
                if image not in masks:
                    collector.add(prefix + image[skip:].replace(os.sep, "/"), (name,), split)
            if image is None:
                log.warning(f"{class_folder} holds no images.")


def _unwrap(survey: Survey, folder: str) -> str:
    """Step into the lone folders that unpacking an archive leaves around a data set."""
    images, folders, _ = survey.listing(folder)
    if not images and len(folders) == 1 and folders[0].lower() not in SPLIT_NAMES:
        inner = os.path.join(folder, folders[0])
        images, folders, _ = survey.listing(inner)
        if folders and not images and inner in survey.folders:  # a link back up is not among those
            return _unwrap(survey, inner)
    return folder


def _inside_images_folder(survey: Survey, root: str) -> str:
    """Step into images/ if it has folders, and nothing beside it holds an image."""
    folders = (os.path.join(root, name) for name in survey.listing(root).folders)
    filled = list(islice((folder for folder in folders if next(survey.walk(folder), None)), 2))
    is_lone = len(filled) == 1 and is_images_folder(name := os.path.basename(filled[0])) and split_of(name) == "all"
    return filled[0] if is_lone and len(survey.listing(filled[0]).folders) > 1 else root


def _unwrap_split(survey: Survey, folder: str) -> str:
    """An archive of one split unpacks to train/train/."""
    name = os.path.split(folder)[1]
    inner = os.path.join(folder, name)
    return inner if survey.listing(folder).folders == [name] and survey.listing(inner).folders else folder


def _splits_named_in_part(children: dict[str, list[str]]) -> dict[str, str]:
    """Folders such as training_set and test_set. They must share classes, which bullet_train and test_tube do not."""
    found = {}
    for name in children:
        splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES}
        if len(splits) == 1 and children[name]:
            found[name] = splits.pop()
    classes = [set(map(class_key, children[name])) for name in found]
    return found if any(len(one & other) > 1 for one, other in combinations(classes, 2)) else {}


def _split_folders(survey: Survey, root: str) -> tuple[dict[str, str], list[str]]:
    """The split of each folder that holds class folders, and the other folders, which are left out.

    A class may be called "train", as a vehicle is.
    """
    folders = {name: _unwrap_split(survey, os.path.join(root, name)) for name in survey.listing(root).folders}
    children = {name: survey.listing(folder).folders for name, folder in folders.items()}
    named = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
    if len(named) < 2 and len(set((partly_named := _splits_named_in_part(children)).values())) > 1:
        if len(set(partly_named.values())) < len(partly_named):
            raise SwinkitError(f"{root} holds {', '.join(partly_named)}. Rename those to use as train, val and test.")
        named |= partly_named
    if not named and not survey.as_released and any(children.values()):  # such as train_images/cat and test_images
        stores = {name: split_of(name) for name in folders if is_images_folder(name) and split_of(name) != "all"}
        named = stores if len(set(stores.values())) == len(stores) and any(map(children.get, stores)) else {}
    others = [name for name in children if name not in named and next(survey.walk(os.path.join(root, name)), None)]
    if others and len(named) < 2 and not any(children[name] for name in named):
        for name, inner in children.items():
            if len(inner) > 1 and all(folder.lower() in SPLIT_NAMES for folder in inner) and not are_containers([name]):
                raise SwinkitError(
                    f"{os.path.join(root, name)} holds splits ({', '.join(inner)}). "
                    "Splits go above classes, as in DATA/train/CLASS/image.jpg."
                )
        return {root: "all"}, []
    if others and len(named) == 1 and not are_containers(others):
        raise SwinkitError(
            f"{os.path.join(root, *named)} may be a split or a class, since {others[0]!r} lies beside it. "
            "If it is a split, give its own path. If it is a class, rename it."
        )
    return {folders[name]: split for name, split in named.items()}, [os.path.join(root, name) for name in others]
