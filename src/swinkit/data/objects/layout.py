"""Recognising annotation files, and telling from their paths which split they belong to."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from swinkit._errors import SwinkitError
from swinkit.data.files import IMAGE_SUFFIXES, list_folder, natural_order
from swinkit.data.samples import SPLIT_NAMES

COCO, VOC, YOLO = "COCO", "Pascal VOC", "YOLO"
MAX_JSON_BYTES = 4 * 2**30
MAX_TEXT_BYTES = 256 * 2**20  # of any other annotation file

_SPLIT_WORDS = {**SPLIT_NAMES, "trainval": "train", "minival": "val"}
_ANNOTATION_FOLDER = re.compile(r"(annotation|label|xml)s?([^a-z].*)?", re.I)
_OTHER_FOLDER = re.compile(r"(jpeg)?images?|data|obj|obj_.*_data|voc.*|export", re.I)
_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info", "labels_")
_COCO_NAME = re.compile("|".join([*SPLIT_NAMES, "instances.*", r".*\.coco"]), re.I)
_COCO_KEY = re.compile(rb'"(images|annotations|categories|file_name|image_id|category_id)"\s*:')
_YOLO_ROW = re.compile(rb"^\W*\d+(\.0*)?([ \t,;]+-?\d*[.,]?\d+(e[-+]?\d+)?){4,}[ \t,;\r]*$", re.I | re.M)


def formats_in(path: Path) -> list[str]:
    """The formats of annotation in a file or a folder. Only the folders that tools put them in are searched."""
    if not path.is_dir():
        return {".json": [COCO], ".yaml": [YOLO], ".yml": [YOLO]}.get(path.suffix.lower(), [])
    found = set()
    for folder, for_labels in _likely_folders(root_of(path)):
        names = _file_names(folder)
        if not for_labels:  # any table of numbers looks like YOLO's, so elsewhere it must be named after an image
            images = {name.rpartition(".")[0] + ".txt" for name in names if name.lower().endswith(IMAGE_SUFFIXES)}
            names = [name for name in names if name in images or not name.lower().endswith(".txt")]
        for format, suffix, matches in (COCO, ".json", _has_objects), (VOC, ".xml", _is_voc), (YOLO, ".txt", _is_yolo):
            files = (folder / name for name in names if name.lower().endswith(suffix))
            if format not in found and any(map(matches, islice(filter(_head, files), 20))):
                found.add(format)
    return [format for format in (COCO, VOC, YOLO) if format in found]


def root_of(path: Path) -> Path:
    """The folder that holds both the annotations and the images, inside any lone folders that an archive left."""
    if not path.is_dir():
        folder = path.parent
        return Path(os.path.normpath(folder / "..")) if _ANNOTATION_FOLDER.fullmatch(folder.absolute().name) else folder
    for _ in range(4):
        inner = _subfolders(path)
        if len(inner) != 1 or any(map(_is_data, _file_names(path))):
            break
        path = inner[0]
    return path


def coco_files(root: Path) -> list[Path]:
    """COCO's own download has captions and keypoints beside the instances. A damaged file is known by its name."""
    folders = [folder for folder, _ in _likely_folders(root)]
    files = [folder / name for folder in folders for name in _file_names(folder) if name.lower().endswith(".json")]
    if any(file.name.startswith("instances") for file in files):
        files = [file for file in files if not file.name.startswith(_OTHER_TASKS)]
    return [file for file in files if _COCO_NAME.fullmatch(file.stem) or _is_coco(file)]


def files_below(root: Path, suffixes: str | tuple[str, ...], above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In natural order. Links are followed, except back to a folder `above`."""
    if (real := root.resolve()) not in above:
        names = [name for name in _file_names(root) if name.lower().endswith(suffixes)]
        yield from (root / name for name in sorted(names, key=natural_order))
        for folder in _subfolders(root):
            yield from files_below(folder, suffixes, above | {real})


def split_of(name: str) -> str:
    """The split that the innermost part of a path names, as instances_val2017 or obj_train_data does; else "all"."""
    for part in reversed(name.split("/")):
        splits = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", part.lower()) if word in _SPLIT_WORDS}
        if len(splits) == 1:
            return splits.pop()
    return "all"


def split_lists(folder: Path) -> dict[str, Path]:
    """A folder's train.txt, val.txt and test.txt, by split. A trainval.txt stands in for a missing train.txt."""
    files = {name.lower().removesuffix(".txt"): folder / name for name in _file_names(folder)}
    lists = {"train": files["trainval"]} if "trainval" in files else {}
    return lists | {SPLIT_NAMES[stem]: file for stem, file in files.items() if stem in SPLIT_NAMES}


def read_bytes(file: Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    if (size := file.stat().st_size) > limit:
        raise SwinkitError(f"{file} takes {size / 2**20:,.0f} MiB, and the limit is {limit // 2**20:,} MiB.")
    return file.read_bytes()


def read_lines(file: Path) -> list[str]:
    """Every line, blank ones too, without the spaces around it."""
    try:
        return [line.strip() for line in read_bytes(file).decode("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise SwinkitError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _likely_folders(folder: Path, depth: int = 0, inside: bool = False) -> Iterator[tuple[Path, bool]]:
    """Each with whether it is `inside` a folder of labels. Class folders are not entered: there may be thousands."""
    yield folder, inside
    for index, inner in enumerate(_subfolders(folder) if depth < 4 else ()):
        if _is_likely(inner.name) or (inside and index < 5):
            for_labels = inside or bool(_ANNOTATION_FOLDER.fullmatch(inner.name)) or inner.name.startswith("obj_")
            yield from _likely_folders(inner, depth + 1, for_labels)


def _is_likely(name: str) -> bool:
    return bool(_ANNOTATION_FOLDER.fullmatch(name) or _OTHER_FOLDER.fullmatch(name)) or split_of(name) != "all"


def _is_data(name: str) -> bool:
    return name.lower().endswith((".json", ".xml", ".txt", ".yaml", ".yml", ".names")) and "readme" not in name.lower()


def _subfolders(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in list_folder(str(folder))[1]]
    except OSError:
        return []


def _file_names(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if not entry.name.startswith(".") and entry.is_file())
    except OSError:
        return []


def _chunks(file: Path, size: int) -> Iterator[bytes]:
    """Without zero bytes, so that a file in UTF-16 is recognised too. Whoever reads it reports what is wrong."""
    try:
        with file.open("rb") as handle:
            while chunk := handle.read(size):
                yield chunk.replace(b"\0", b"")
    except OSError:
        return


def _head(file: Path, size: int = 2**14) -> bytes:
    return next(_chunks(file, size), b"")


def _is_coco(file: Path) -> bool:
    head = _head(file, 2**20)
    return bool(re.match(rb"[^\[{]*{", head)) and len(set(_COCO_KEY.findall(head))) > 1


def _has_objects(file: Path) -> bool:
    """Some sets for classification describe their class folders in COCO's form, but with no boxes."""
    return _is_coco(file) and any(b'"bbox"' in part or b'"segmentation"' in part for part in _chunks(file, 2**22))


def _is_voc(file: Path) -> bool:
    return bool(re.search(rb"<annotation[\s>]", _head(file), re.I))


def _is_yolo(file: Path) -> bool:
    return bool(_YOLO_ROW.search(_head(file).replace(b"\r", b"\n")))
