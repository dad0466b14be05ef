"""Folders of images and of masks that have the usual names, or that the user has named."""

import os
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit.data.files import list_folder, subfolders, walk
from swinkit.data.masks.dataset import Pair
from swinkit.data.masks.pairing import Names, pair_up
from swinkit.data.objects.image_finder import stem_of
from swinkit.data.samples import SPLIT_NAMES
from swinkit.data.text import read_lines

# Folder names without their punctuation, the preferred first.
_IMAGES = ("images", "jpegimages", "imgs", "img", "imgdir", "image")
_MASKS = ("masks", "segmentationclasspng", "segmentationclass", "annotations", "anndir", "labels", "gt", "mask")
_MASK_ENDING = re.compile(r"[-_. ](masks?|labels?|gt|seg|segmentation|annotation|ann|[lmp])$")
_IMAGE_ENDING = re.compile(r"[-_. ](image|img|rgb|sat)$")
_PREFIX = re.compile(r"(?<![^/])(mask|label|gt|seg|image|img)[-_. ]?(?=[^/]+$)")


class Folders(NamedTuple):
    split: str  # empty for a folder that lies beside the splits but is not named as one
    images: Path
    masks: Path | None

    def holds(self, image: str) -> bool:
        return Path(image).is_relative_to(self.images)


def add_pairs(root: Path, parts: list[Folders], pairs: list[Pair]) -> None:
    for split, images, masks in parts:
        if not split:
            log.warning(f"{images} is not named train, val or test, and is left out.")
        elif masks is None:
            log.warning(f"{images} has no folder of masks, and is left out.")
        elif masks.name.lower().startswith("segmentationclass") and split == "all":
            pairs += _split_by_image_sets(root, images, _pair_by_name(split, images, masks))
        else:
            pairs += _pair_by_name(split, images, masks)


def unwrap(folder: Path) -> Path:
    """Step into the lone folders that unpacking an archive leaves around a data set."""
    for _ in range(3):
        inner = _subfolders(folder) if folder.is_dir() else {}
        if len(inner) != 1 or inner.keys() & {*SPLIT_NAMES, *_IMAGES}:
            break
        (folder,) = inner.values()
    return folder


def _subfolders(folder: Path) -> dict[str, Path]:
    return {re.sub(r"[-_. ]", "", name.lower()): folder / name for name in subfolders(str(folder))}


def _first_with_images(folders: dict[str, Path], names: tuple[str, ...], split: str = "") -> Path | None:
    """The first folder that has one of these names, with the split's before or after it, and holds images."""
    found = (folders.get(key) for name in names for key in (split + name, name + split))
    return next((folder for folder in found if folder and next(walk(str(folder)), None)), None)


def find_folders(root: Path) -> list[Folders]:
    folders, parts = _subfolders(root), []
    if (images := _first_with_images(folders, _IMAGES)) and (masks := _first_with_images(folders, _MASKS)):
        return splits_inside(images, masks)
    for word, split in SPLIT_NAMES.items():
        if images := _first_with_images(folders, _IMAGES, word):
            parts.append(Folders(split, images, _first_with_images(folders, _MASKS, word)))
        elif folder := folders.get(word):
            inner = _subfolders(folder)
            if images := _first_with_images(inner, _IMAGES):
                parts.append(Folders(split, images, _first_with_images(inner, _MASKS)))
            elif os.access(folder, os.R_OK) and (loose := list_folder(str(folder))[0]):
                masks = (
                    folder
                    if any(map(_has_mask_ending, loose))
                    else _first_with_images(folders, (*_MASKS, "annot"), word)
                )
                parts.append(Folders(split, folder, masks))
    return parts


def images_folder(root: Path) -> Path | None:
    return _first_with_images(_subfolders(root), _IMAGES)


def splits_inside(images: Path, masks: Path) -> list[Folders]:
    inner = _subfolders(images)
    if not inner.keys() & SPLIT_NAMES.keys():
        return [Folders("all", images, masks)]
    beside = _subfolders(masks)
    by_split = {SPLIT_NAMES[word]: folder for word, folder in beside.items() if word in SPLIT_NAMES}
    splits = {word: SPLIT_NAMES.get(word, "") for word in inner}
    return [
        Folders(split, inner[word], beside.get(word, by_split.get(split)) if by_split else masks)
        for word, split in splits.items()
    ]


def _has_mask_ending(path: str) -> bool:
    """Where masks lie in the same folder as their images, only this ending marks them."""
    return Path(path).stem.lower().endswith("_mask")


def _pairing_key(path: str, folder: Path) -> str:
    """What an image's name and its mask's share: the path below the folder, in any case, with no extension."""
    name = path[len(str(folder)) + 1 :].replace(os.sep, "/")
    return unicodedata.normalize("NFC", stem_of(name)).casefold()


def _pair_by_name(split: str, images: Path, masks: Path) -> list[Pair]:
    image_paths, mask_paths = list(walk(str(images))), list(walk(str(masks)))
    if images == masks:
        image_paths = [path for path in image_paths if not _has_mask_ending(path)]
        mask_paths = list(filter(_has_mask_ending, mask_paths))
    elif masks.is_relative_to(images):
        image_paths = [path for path in image_paths if not path.startswith(f"{masks}{os.sep}")]
    elif images.is_relative_to(masks):
        mask_paths = [path for path in mask_paths if not path.startswith(f"{images}{os.sep}")]
    mask_of = _masks_by_usual_names(images, image_paths, masks, mask_paths)
    if 2 * len(mask_of) < min(len(image_paths), len(mask_paths)):
        names = (
            Names(paths, [os.path.dirname(path)[len(str(folder)) :] for path in paths])  # noqa: PTH120
            for folder, paths in ((images, image_paths), (masks, mask_paths))
        )
        mask_of = max(mask_of, pair_up(*names), key=len)
    is_shared = masks.parent == images.parent.parent  # one folder of masks for all splits
    if mask_of and not is_shared:
        warn_of_unpaired(mask_paths, set(mask_of.values()))
    return [Pair(split, path, mask_of.get(path)) for path in image_paths]


def warn_of_unpaired(masks: list[str], paired: set[str]) -> None:
    if unpaired := [path for path in masks if path not in paired]:
        more = f", nor with {len(unpaired) - 1:,} more masks" * (len(unpaired) > 1)
        log.warning(f"No image goes with {unpaired[0]}{more}.")


def _masks_by_usual_names(images: Path, image_paths: list[str], masks: Path, mask_paths: list[str]) -> dict[str, str]:
    """An equal name is preferred. Otherwise affixes such as _mask, and the image's extension, are ignored."""
    keys = [_pairing_key(path, images) for path in image_paths]
    taken, exact, loose = set(keys), defaultdict(list), defaultdict(list)
    for path in mask_paths:
        key = _pairing_key(path, masks)
        if key in taken:
            exact[key].append(path)
        else:
            loose[_PREFIX.sub("", _MASK_ENDING.sub("", key))].append(path)
    owners: dict[str, str] = {}
    for path, key in zip(image_paths, keys, strict=True):
        plain = _PREFIX.sub("", key)
        guesses = (plain, _IMAGE_ENDING.sub("", plain), plain + Path(path).suffix.lower())
        found = exact.get(key) or next((loose[guess] for guess in guesses if guess in loose), [])
        if len(found) > 1:  # names that differ only in case, or in their extension
            found = [mask for mask in found if Path(mask).stem == Path(path).stem] or found
        if len(found) > 1:
            raise SwinkitError(f"Both {found[0]} and {found[1]} could be the mask of {path}. Remove one.")
        if found and owners.setdefault(found[0], path) != path:
            raise SwinkitError(f"{found[0]} could be the mask of {owners[found[0]]} or of {path}. Rename one.")
    return {image: mask for mask, image in owners.items()}


def _split_by_image_sets(root: Path, images: Path, pairs: list[Pair]) -> list[Pair]:
    """Pascal VOC lists the images of each split, and has many more that are labelled only with boxes."""
    sets = _subfolders(root).get("imagesets")
    folder = sets and _subfolders(sets).get("segmentation")
    lists = [path for path in sorted(folder.iterdir()) if path.stem.lower() in SPLIT_NAMES] if folder else []
    if not lists:
        if maskless := [pair.image for pair in pairs if pair.mask is None]:
            log.warning(f"{len(maskless):,} images have no mask and are left out, such as {maskless[0]}.")
        return [pair for pair in pairs if pair.mask]
    by_key = {_pairing_key(pair.image, images): pair for pair in pairs}
    chosen: dict[str, Pair] = {}
    for path in lists:
        split, listed = SPLIT_NAMES[path.stem.lower()], []
        for line in filter(None, read_lines(path)):
            key = unicodedata.normalize("NFC", line).casefold()
            pair = by_key.get(key) or by_key.get(key.rpartition(".")[0]) or Pair(split, str(images / line), None)
            listed.append(pair._replace(split=split))
        if split == "test" and not any(pair.mask for pair in listed):
            continue
        for pair in listed:
            if (other := chosen.setdefault(pair.image, pair).split) != split:
                raise SwinkitError(f"{path} lists {pair.image}, which is also in the {other} split.")
    return list(chosen.values())
