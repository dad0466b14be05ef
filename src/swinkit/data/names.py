"""What the names of folders say about their contents."""

import re
from collections.abc import Collection

from swinkit.data.samples import SPLIT_NAMES

IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "trainimages", "testimages"}
MASK_WORDS = {
    *("mask", "masks", "label", "labels", "gt", "groundtruth", "truth", "seg", "segs", "segmentation", "segmentations"),
    *("annotation", "annotations", "ann", "anno", "annot", "manual", "trimaps"),
}
_SUBJECT_WORDS = {"patient", "case", "subject", "study", "site", "scan", "sample", "video", "slide", "tile", "scene"}
_LABEL_FOLDERS = ("masks", "labels", "annotations", "gt", "groundtruth", "truth")
_BATCH_WORDS = {"batch", "shard", "chunk", "fold"}
_FILLER_WORDS = {*SPLIT_NAMES, "all", "raw", "data", "dataset", "set", "dir", "part", "jpg", "jpeg", "png", "resized"}
# Before a number, these name a class: c0, grade_2, or a WordNet id such as n01440764.
_CLASS_WORDS = {"c", "n", "class", "cls", "cat", "category", "label", "grade", "level", "stage", "type", "digit"}
# As cameras and photo importers name them: 100CANON, 101_PANA, 2024-05-17 or 20240517.
_CAMERA_FOLDER = re.compile(r"1\d\d[A-Z][A-Z\d_]{4}|1\d\d_[A-Z]{4}|(19|20)\d\d[-_.]?[01]\d[-_.]?[0-3]\d")


def words_of(name: str) -> list[str]:
    """In lower case, split at digits and punctuation."""
    return re.findall(r"[^\W\d_]+", name.lower())


def is_images_folder(name: str) -> bool:
    """Such as images, train_imgs or JPEGImages, but not cat_images."""
    words = set(words_of(name))
    return bool(words & IMAGE_WORDS) and words <= IMAGE_WORDS | _FILLER_WORDS


def are_containers(names: Collection[str]) -> bool:
    """Whether sibling folders only store files: one is called images or gt, or all are like batch2 or 100CANON."""
    if any(map(is_images_folder, names)) or all(map(_CAMERA_FOLDER.fullmatch, names)):
        return True
    words = [set(words_of(name)) for name in names]
    labels = [each for each in words if not each.isdisjoint(_LABEL_FOLDERS)]  # "masks" beside "no_masks" is a class
    if len(names) == 2 and len(labels) == 1 and labels[0] <= {*_LABEL_FOLDERS, "ground"}:
        return True
    plain = _BATCH_WORDS | _FILLER_WORDS
    return all(each <= plain and each & {*_BATCH_WORDS, *SPLIT_NAMES, "data", "dataset"} for each in words)


def are_splits(names: Collection[str]) -> bool:
    """Whether two sibling folders differ only in a split's name, as train_photos and test_photos do."""
    splits: dict[tuple[str, ...], set[str]] = {}
    for words in map(words_of, names):
        rest = tuple(word for word in words if word not in SPLIT_NAMES)
        splits.setdefault(rest, set()).update(SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES)
    return any(len(each) > 1 for each in splits.values())


def are_ids(names: Collection[str]) -> bool:
    """Whether sibling folders are numbered as patients or videos are, and not as classes."""
    if all(re.fullmatch(r"[0-9]{1,18}", name) for name in names):
        return max(map(int, names)) > 2 * len(names) + 10
    if all(re.fullmatch(r"[0-9a-fA-F.-]{8,}", name) for name in names):
        return True
    starts = {re.split(r"[\W\d_]", name.lower())[0] for name in names}
    are_numbered = not starts & {"", *_CLASS_WORDS} and all(re.search(r"\d", name) for name in names)
    return len(starts) == 1 and (are_numbered or starts <= _SUBJECT_WORDS)
