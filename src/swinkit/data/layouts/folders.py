"""Data sets laid out as one folder per class, with or without a folder for each split above them."""
# Paths stay strings here, since a million Path objects would be slow.
# ruff: noqa: PTH118

import os
import re
from itertools import combinations

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.files import list_folder, subfolders, walk
from swinkit.data.samples import SPLIT_NAMES, Collector, LabelledData, class_key


def read_folders(path: str) -> LabelledData:
    root = _unwrap(path)
    collector, skip = Collector(root), len(os.path.join(root, ""))
    for folder, split in _split_folders(root):
        loose, classes = list_folder(folder)
        if loose and (classes or split != "all"):
            log.warning(f"{folder}: {len(loose):,} of its images lie outside any class folder and are left out.")
        ancestors = frozenset(map(os.path.realpath, (root, folder)))
        for name in classes:
            class_folder, image = os.path.join(folder, name), None
            for image in walk(class_folder, ancestors):
                collector.add(image[skip:].replace(os.sep, "/"), (name,), split)
            if image is None:
                log.warning(f"{class_folder} holds no images.")
    if not collector.has_labels:
        raise SwinkitError(
            f"{path} has no class folders with images in them. "
            "Put each class in a folder of its own, or give a CSV file of paths and labels."
        )
    return collector.finish(path)


def _unwrap(folder: str) -> str:
    """Step into the lone folders that unpacking an archive leaves around a data set."""
    images, folders = list_folder(folder)
    if not images and len(folders) == 1 and folders[0].lower() not in SPLIT_NAMES:
        inner = os.path.join(folder, folders[0])
        images, folders = list_folder(inner)
        if folders and not images:
            return _unwrap(inner)
    return folder


def _unwrap_split(folder: str) -> str:
    """An archive of one split unpacks to train/train/."""
    name = os.path.split(folder)[1]
    inner = os.path.join(folder, name)
    return inner if subfolders(folder) == [name] and subfolders(inner) else folder


def _splits_named_in_part(folders: dict[str, str]) -> dict[str, str]:
    """Folders such as training_set and test_set. They must share classes, which bullet_train and test_tube do not."""
    found = {}
    for name in folders:
        splits = {SPLIT_NAMES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES}
        if len(splits) == 1 and subfolders(folders[name]):
            found[name] = splits.pop()
    classes = [{class_key(inner) for inner in subfolders(folders[name])} for name in found]
    return found if any(len(one & other) > 1 for one, other in combinations(classes, 2)) else {}


def _split_folders(root: str) -> list[tuple[str, str]]:
    """The folders that hold class folders, each with its split. A class may be called "train", as a vehicle is."""
    folders = {name: _unwrap_split(os.path.join(root, name)) for name in list_folder(root)[1]}
    children = {name: subfolders(folder) for name, folder in folders.items()}
    named = {name: SPLIT_NAMES[name.lower()] for name in folders if name.lower() in SPLIT_NAMES}
    if len(named) < 2 and len(set((partly_named := _splits_named_in_part(folders)).values())) > 1:
        if len(set(partly_named.values())) < len(partly_named):
            raise SwinkitError(f"{root} holds {', '.join(partly_named)}. Rename those to use as train, val and test.")
        named |= partly_named
    others = [name for name in children if name not in named and next(walk(os.path.join(root, name)), None)]
    if others and len(named) < 2 and not any(children[name] for name in named):
        for name, inner in children.items():
            if len(inner) > 1 and all(folder.lower() in SPLIT_NAMES for folder in inner):
                raise SwinkitError(
                    f"{os.path.join(root, name)} holds splits ({', '.join(inner)}). "
                    "Splits go above classes, as in DATA/train/CLASS/image.jpg."
                )
        return [(root, "all")]
    if others and len(named) == 1:
        raise SwinkitError(
            f"{os.path.join(root, *named)} may be a split or a class, since {others[0]!r} lies beside it. "
            "If it is a split, give its own path. If it is a class, rename it."
        )
    for name in others:
        log.warning(f"{os.path.join(root, name)} is not named train, val or test, and is left out.")
    return [(folders[name], split) for name, split in named.items()]
