"""Finding annotation files, and telling from their paths which split they belong to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from swinkit.data.files import IMAGE_SUFFIXES, natural_order, subfolders
from swinkit.data.samples import SPLIT_NAMES

_SPLIT_WORDS = {**SPLIT_NAMES, "trainval": "train", "minival": "val"}
_ANNOTATION_FOLDER = re.compile(r"(annotation|label|xml)s?([^a-z].*)?", re.I)
_OTHER_FOLDER = re.compile(r"(jpeg)?images?|data|obj|obj_.*_data|voc.*|export", re.I)


def candidate_files(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder where tools put annotations, with the names of the files in it that may be annotations."""
    for folder, is_label_folder in _likely_folders(root):
        names = _file_names(folder)
        if not is_label_folder:  # any table of numbers looks like YOLO's, so here it must be named after an image
            texts = {name.rpartition(".")[0] + ".txt" for name in names if name.lower().endswith(IMAGE_SUFFIXES)}
            names = [name for name in names if name in texts or not name.lower().endswith(".txt")]
        yield folder, names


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


def files_below(
    root: Path, suffixes: str | tuple[str, ...], ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """In natural order. Links are followed, except back to one of `ancestors`."""
    if (real := root.resolve()) not in ancestors:
        names = [name for name in _file_names(root) if name.lower().endswith(suffixes)]
        yield from (root / name for name in sorted(names, key=natural_order))
        for folder in _subfolders(root):
            yield from files_below(folder, suffixes, ancestors | {real})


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


def _likely_folders(folder: Path, depth: int = 0, in_labels: bool = False) -> Iterator[tuple[Path, bool]]:
    """Each with whether it is in a folder of labels. Class folders are not entered, since there may be thousands."""
    yield folder, in_labels
    for index, inner in enumerate(_subfolders(folder) if depth < 4 else ()):
        if _is_likely(inner.name) or (in_labels and index < 5):
            holds_labels = in_labels or bool(_ANNOTATION_FOLDER.fullmatch(inner.name)) or inner.name.startswith("obj_")
            yield from _likely_folders(inner, depth + 1, holds_labels)


def _is_likely(name: str) -> bool:
    return bool(_ANNOTATION_FOLDER.fullmatch(name) or _OTHER_FOLDER.fullmatch(name)) or split_of(name) != "all"


def _is_data(name: str) -> bool:
    return name.lower().endswith((".json", ".xml", ".txt", ".yaml", ".yml", ".names")) and "readme" not in name.lower()


def _subfolders(folder: Path) -> list[Path]:
    return [folder / name for name in subfolders(str(folder))]


def _file_names(folder: Path) -> list[str]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entry.name for entry in entries if not entry.name.startswith(".") and _is_file(entry))
    except OSError:
        return []


def _is_file(entry: os.DirEntry[str]) -> bool:
    """A broken or looping link counts, so that reading it says what is wrong."""
    if entry.is_symlink():  # unlike the entry's own methods, these never raise
        return os.path.isfile(entry) or not os.path.exists(entry)  # noqa: PTH110, PTH113
    return entry.is_file()


def read_chunks(file: Path, size: int) -> Iterator[bytes]:
    """For recognising a format. Zero bytes are dropped, so that a UTF-16 file is recognised too."""
    try:
        with file.open("rb") as handle:
            while chunk := handle.read(size):
                yield chunk.replace(b"\0", b"")
    except OSError:
        return


def contains(file: Path, *words: bytes) -> bool:
    """Whether any of these is in the file. One that occurs only once may be missed, where two chunks meet."""
    return any(word in chunk for chunk in read_chunks(file, 2**22) for word in words)


def read_head(file: Path, size: int = 2**14) -> bytes:
    return next(read_chunks(file, size), b"")
