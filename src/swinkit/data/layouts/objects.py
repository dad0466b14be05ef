"""The formats that annotate objects. To add one, follow AnnotationFormat and list it in ANNOTATION_FORMATS."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Protocol

from swinkit._errors import SwinkitError
from swinkit._files import expand_home
from swinkit._log import log
from swinkit.data.files import report_os_errors
from swinkit.data.layouts import coco, voc, yolo
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.objects.annotations import ObjectDataset
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.search import candidate_files, read_head, root_of
from swinkit.data.survey import Survey

_FILES_TRIED = 20  # for each format in each folder


class AnnotationFormat(Protocol):
    NAME: str  # as `check` reports it
    SUFFIX: str  # of its annotation files
    ENTRY_SUFFIXES: tuple[str, ...]  # of a file that a user may give in place of the data's folder

    def recognises(self, file: Path) -> bool:
        """Whether a file with its suffix is in this format. It must be quick."""

    def read(self, path: Path, builder: Builder) -> None:
        """Add the classes, images and objects of the folder or file that the user gave."""


# Of several formats in one folder, the first is read.
ANNOTATION_FORMATS: tuple[AnnotationFormat, ...] = (
    coco,
    voc,
    yolo,
)


def formats_in(path: Path) -> list[AnnotationFormat]:
    """The annotation formats in a file or a folder. Only the folders where tools put annotations are searched."""
    if not path.is_dir():
        return [format for format in ANNOTATION_FORMATS if path.suffix.lower() in format.ENTRY_SUFFIXES]
    found = []
    for folder, names in candidate_files(root_of(path)):
        for format in ANNOTATION_FORMATS:
            files = (folder / name for name in names if name.lower().endswith(format.SUFFIX))
            non_empty = islice(filter(read_head, files), _FILES_TRIED)
            if format not in found and any(map(format.recognises, non_empty)):
                found.append(format)
    return sorted(found, key=ANNOTATION_FORMATS.index)


def _find(format: AnnotationFormat, survey: Survey) -> Iterator[Evidence]:
    path = Path(survey.path)
    if format in survey.once(_formats_in):
        yield Evidence(
            task="detect",
            strength=Strength.STRONG,
            summary=f"{format.NAME} annotations",
            root=root_of(path),
            files=[path],
            add=partial(format.read, path),
            read=partial(_read, format.NAME),
        )


def _formats_in(survey: Survey) -> list[AnnotationFormat]:
    return formats_in(Path(survey.path))


def _read(format: str, survey: Survey, parts: Sequence[Evidence]) -> ObjectDataset:
    builder = Builder(parts[0].root)
    for part in parts:
        part.add(builder)
    return builder.finish(survey.path, format)


LAYOUTS = {name: partial(_find, format) for name, format in {"coco": coco, "voc": voc, "yolo": yolo}.items()}


def holds_objects(path: str | os.PathLike[str]) -> bool:
    """Whether a folder or a file looks like annotated objects. It is quick, and opens no image."""
    return bool(formats_in(Path(expand_home(path))))


def read_objects(path: str | os.PathLike[str]) -> ObjectDataset:
    """Read a data set's folder, one COCO file or one data.yaml. Of the images, only the headers are read."""
    path = Path(expand_home(path))
    if not path.exists():
        raise SwinkitError(f"{path} does not exist.")
    formats = formats_in(path)
    if not formats:
        raise SwinkitError(
            f"{path} holds no boxes or masks in COCO JSON, Pascal VOC XML or YOLO text. "
            "Export the data in one of those, and give its folder, its JSON file or its data.yaml."
        )
    format, names = formats[0], " and ".join(format.NAME for format in formats)
    if len(formats) > 1:
        log.warning(f"{path} holds {names} annotations. Those in {format.NAME} format are read.")
    builder = Builder(root_of(path))
    with report_os_errors(path):
        format.read(path, builder)
    return builder.finish(str(path), format.NAME)
