"""One file for each way of laying out a data set.

`folders` and `table` give images with classes, and `masks` pairs images with masks. The others annotate objects: to
add one of those, write a module that follows AnnotationFormat and list it in ANNOTATION_FORMATS.
"""

from itertools import islice
from pathlib import Path
from typing import Protocol

from swinkit.data.layouts import coco, voc, yolo
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.search import candidate_files, read_head, root_of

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
