"""YOLO text: one file an image, with a line for each box or polygon, in fractions of the image's size."""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from swinkit._errors import SwinkitError
from swinkit._files import expand_home
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.files import IMAGE_SUFFIXES, walk
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.image_finder import path_key, stem_of
from swinkit.data.objects.search import split_lists, split_of
from swinkit.data.objects.values import short_repr
from swinkit.data.objects.yolo_labels import Classes, add_lines, has_rows, have_keypoints, is_label_file
from swinkit.data.samples import SPLIT_NAMES
from swinkit.data.text import read_bytes, read_lines

NAME, SUFFIX, PER_IMAGE = "YOLO", ".txt", True
ENTRY_SUFFIXES: tuple[str, ...] = (".yaml", ".yml")


def recognises(file: Path) -> bool:
    return file.suffix.lower() in ENTRY_SUFFIXES or has_rows(file)


def read(path: Path, builder: Builder) -> None:
    file, settings = _read_data_yaml(path, builder.root)
    if sources := _split_sources(file, settings, builder.root):
        images = list(
            dict.fromkeys((name, split) for split, source in sources for name in _list_images(source, split, builder))
        )
    else:
        images = [(name, split_of(posixpath.dirname(name))) for name in builder.finder.images]
    label_files = _LabelFiles(builder.root, builder.finder.folder)
    found = [(name, split, label_files.find(name)) for name, split in images]
    labelled = {split if sources else posixpath.dirname(name) for name, split, label_file in found if label_file}
    classes = Classes(file, settings, builder)
    keypoints = "kpt_shape" in settings or have_keypoints(label_file for _, _, label_file in found if label_file)
    for name, split, label_file in with_progress(found, len(found), "Reading"):
        if (split if sources else posixpath.dirname(name)) not in labelled:
            builder.warn("Images in splits or folders that have no label files are left out", builder.root / name)
        elif label_file is None:
            builder.add_image(name, split, file)
            builder.warn("Images with no label file are read as having no objects", builder.root / name)
        else:
            with builder.faults.skipping("annotation files", label_file, split):
                lines = read_lines(label_file)
                add_lines(lines, label_file, builder.add_image(name, split, label_file), classes, keypoints, builder)
    classes.check_numbering()
    for label_file in label_files.unused():
        builder.warn("Label files whose image is not there, or not listed, are left out", label_file)


def _read_data_yaml(path: Path, root: Path) -> tuple[Path, dict[str, Any]]:
    """The data.yaml, whatever it is called, with its keys in lower case. There may be none."""
    import yaml

    files = [file for file in sorted(root.glob("[!.]*")) if file.suffix.lower() in ENTRY_SUFFIXES]
    files = [file for file in files if file.stem.lower() == "data"] or files
    found = []
    for file in files if path.is_dir() else [path]:
        try:
            # BaseLoader keeps every value as text, so that the classes "no", "on" and "01" keep their names.
            document = yaml.load(read_bytes(file, 2**24), yaml.BaseLoader)
        except (yaml.YAMLError, RecursionError) as error:
            line = f", line {mark.line + 1}," if (mark := getattr(error, "problem_mark", None)) else ""
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            raise SwinkitError(f"{file}{line} is not valid YAML: {problem}.") from None
        settings = {key.lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
        if {"names", "nc", "train"} & set(settings):
            found.append((file, settings))
        elif not path.is_dir():
            raise SwinkitError(f"{file} does not describe a YOLO data set: it has neither 'names' nor 'train'.")
    if len(found) > 1:
        raise SwinkitError(f"{root} holds both {found[0][0].name} and {found[1][0].name}. Give the path of one.")
    return found[0] if found else (root, {})


def _split_sources(file: Path, settings: dict[str, Any], root: Path) -> list[tuple[str, Path]]:
    """Each split with a folder or a list of its images: from data.yaml, or else Darknet's train.txt and valid.txt."""
    keys = [key for key in SPLIT_NAMES if settings.get(key) and settings[key] not in ("null", "~")]
    sources = [] if keys else [(split, text) for split, text in split_lists(root).items() if not is_label_file(text)]
    for key in keys:
        for written in settings[key] if isinstance(settings[key], list) else [settings[key]]:
            if not isinstance(written, str):
                raise SwinkitError(f"{file}: {key} must be a path or a list of paths.")
            if source := _locate(written, file.parent, settings.get("path")):
                sources.append((SPLIT_NAMES[key], source))
            else:  # Roboflow names all three splits, even those that it leaves out
                log.warning(f"{file}: {key} is {written!r}, which is not there, so it is left out.")
    if keys and not sources:
        raise SwinkitError(f"{file}: {keys[0]} is {short_repr(settings[keys[0]])}, which is not there.")
    return sources


def _list_images(source: Path, split: str, builder: Builder) -> list[str]:
    if source.is_dir():
        names = list(map(builder.finder.name_of, walk(str(source))))
    elif source.name.lower().endswith(IMAGE_SUFFIXES):
        names = [builder.finder.name_of(source)]
    else:
        names, near = [], builder.finder.name_of(source.parent)
        for index, line in enumerate(read_lines(source), 1):
            with builder.faults.skipping("listed names", f"{source}, line {index}", split):
                if line and (name := builder.finder.find(line, near, split)):
                    names.append(name)
                elif line:
                    builder.warn("Images that are listed, but not there, are left out", f"{source}, line {index}")
    if not names:
        log.warning(f"{source} gives no images for {split}.")
    return names


def _locate(written: str, yaml_folder: Path, base: Any) -> Path | None:
    """Where a path in data.yaml leads. It may start as on another machine, or with the "../" that Roboflow adds."""
    written = expand_home(written.replace("\\", "/"))
    base = expand_home(base.replace("\\", "/")) if isinstance(base, str) else ""
    parts = written.strip("/").split("/")
    inside = [yaml_folder.joinpath(*parts[start:]) for start in range(len(parts)) if ".." not in parts[start:]]
    if split_of(written) != "all":  # images/val must not shrink to images
        inside = [path for path in inside if split_of(path.relative_to(yaml_folder).as_posix()) != "all"]
    places = (
        [yaml_folder / base / written, *inside]
        if base or not written.startswith("..")
        else [*inside, yaml_folder / written]
    )
    return next((Path(os.path.normpath(place)) for place in places if os.path.exists(place)), None)  # noqa: PTH110


class _LabelFiles:
    """An image's labels are in the folder that has `labels` in place of `images`, or beside it."""

    def __init__(self, root: Path, images: str) -> None:
        """`images` is the folder that the user named, if any."""
        self._root, self._images = root, images
        self._by_folder: dict[str, dict[str, Path]] = {}
        self._used: set[Path] = set()

    def find(self, image: str) -> Path | None:
        folder, name = posixpath.split(image)
        if folder not in self._by_folder:
            self._by_folder[folder] = next(filter(None, map(self._texts_in, self._label_folders(folder))), {})
        texts = self._by_folder[folder]
        if text := texts.get(path_key(stem_of(name))) or texts.get(path_key(name)):
            self._used.add(text)
        return text

    def unused(self) -> list[Path]:
        return sorted({text for texts in self._by_folder.values() for text in texts.values()} - self._used)

    def _label_folders(self, folder: str) -> Iterator[Path]:
        parts = folder.split("/")
        for index in reversed(range(len(parts))):
            if re.fullmatch("(jpeg)?images?", parts[index], re.I):
                for labels in "labels", "Labels", "label", "annotations", "Annotations":
                    yield self._root.joinpath(*parts[:index], labels, *parts[index + 1 :])
        yield self._root / folder
        yield self._root / folder / "labels"
        if self._images:
            inner = folder.removeprefix(self._images).lstrip("/")
            yield from (self._root / "labels" / inner, self._root / inner)

    @staticmethod
    def _texts_in(folder: Path) -> dict[str, Path]:
        texts = {path_key(file.stem): file for file in folder.glob("[!.]*.[tT][xX][tT]")}
        others = ("classes", "labels", *SPLIT_NAMES)
        return {
            stem: file
            for stem, file in texts.items()
            if not (stem in others or stem.startswith("readme")) or is_label_file(file)
        }
