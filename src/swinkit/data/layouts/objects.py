"""The formats that annotate objects. To add one, follow AnnotationFormat and list it in ANNOTATION_FORMATS."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from swinkit._errors import UsageError
from swinkit._numbers import evenly_spaced
from swinkit.data.layouts import coco, cvat, labelme, labelstudio, lvis, voc, yolo
from swinkit.data.layouts.evidence import Evidence, Strength
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.masks.painted import paint_masks
from swinkit.data.objects.annotations import ObjectDataset
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.image_finder import stem_of
from swinkit.data.objects.in_blocks import in_blocks
from swinkit.data.objects.search import candidate_files, root_of
from swinkit.data.survey import Survey

_TRIED_IN_FOLDER, _TRIED_IN_ALL = 20, 40  # files, for each format


class AnnotationFormat(Protocol):
    NAME: str  # as `check` reports it
    SUFFIX: str  # of its annotation files
    PER_IMAGE: bool  # it has a file for each image
    ENTRY_SUFFIXES: tuple[str, ...]  # of a file that a user may give in place of the data's folder

    def recognises(self, file: Path) -> bool:
        """Whether a file with its suffix is in this format. It must be quick."""

    def read(self, path: Path, builder: Builder) -> None:
        """Add the classes, images and objects of the folder or file that the user gave."""


# By the name that --layout takes. Of several that hold the same objects, the first is read.
ANNOTATION_FORMATS: dict[str, AnnotationFormat] = {
    "coco": coco,
    "lvis": lvis,
    "voc": voc,
    "yolo": yolo,
    "labelme": labelme,
    "cvat": cvat,
    "labelstudio": labelstudio,
}


def find(format: AnnotationFormat, survey: Survey) -> Iterator[Evidence]:
    path = Path(survey.path)
    strength, files = _in_folder(format, survey) if survey.is_folder else _as_file(format, path)
    if files:
        evidence = partial(
            Evidence,
            summary=f"{format.NAME} annotations",
            root=root_of(path),
            files=files,
            add=partial(format.read, path),
            takes=("images",),
        )
        yield evidence(task="detect", strength=strength, read=partial(gather_objects, format.NAME))
        if survey.task == "segment":  # mask files come first
            yield evidence(task="segment", strength=min(strength, Strength.FAIR), read=partial(_paint, format.NAME))


LAYOUTS = {name: partial(find, format) for name, format in ANNOTATION_FORMATS.items()}


def gather_objects(format: str, survey: Survey, parts: Sequence[Evidence]) -> ObjectDataset:
    builder = Builder(parts[0].root, survey.images, as_released=survey.as_released)
    for folder, listing in survey.below(survey.path) if survey.is_folder else ():
        if listing is None:
            builder.warn("Folders that cannot be opened are left out", folder)
    for part in parts:
        part.add(builder)
    only_if_huge, to_paint = survey.whole_scenes or survey.as_released, survey.task == "segment"
    return in_blocks(builder.finish(survey.path, format), only_if_huge=only_if_huge, to_paint=to_paint)


def _paint(format: str, survey: Survey, parts: Sequence[Evidence]) -> MaskDataset:
    if survey.options.ignore_index is not None:
        raise UsageError(f"ignore_index is a value in mask files, and {survey.path} has {format} annotations.")
    return paint_masks(gather_objects(format, survey, parts))


def _as_file(format: AnnotationFormat, path: Path) -> tuple[Strength, list[Path]]:
    """An unrecognised file goes to the first format with its suffix, whose reader then reports what is wrong."""
    takers = [each for each in ANNOTATION_FORMATS.values() if path.suffix.lower() in each.ENTRY_SUFFIXES]
    if format in takers and format.recognises(path):
        return Strength.STRONG, [path]
    return Strength.WEAK, [path] if takers[:1] == [format] else []


def _in_folder(format: AnnotationFormat, survey: Survey) -> tuple[Strength, list[Path]]:
    """How surely the folder is in this format, and the files that would be read."""
    stems = survey.once(_image_stems)

    def is_named_for_image(name: str) -> bool:
        return stem_of(name.rpartition(".")[0]) in stems

    def with_suffix(names: Iterable[str]) -> list[str]:
        """Those that the format would use come first."""
        found = (name for name in names if name.lower().endswith(format.SUFFIX))
        return sorted(found, key=lambda name: is_named_for_image(name) != format.PER_IMAGE)

    def recognised(files: Iterable[Path]) -> list[Path]:
        found = filter(format.recognises, islice(files, _TRIED_IN_ALL))
        return list(islice(found, 1) if format.PER_IMAGE else found)

    usual = chain.from_iterable(
        islice(filter(_has_content, map(folder.joinpath, with_suffix(names))), _TRIED_IN_FOLDER)
        for folder, names in survey.once(_usual_places)
    )
    found = recognised(usual)
    if found and not format.PER_IMAGE:
        return Strength.STRONG, found
    anywhere = [
        Path(folder, name)
        for folder, listing in survey.folders.items()
        for name in with_suffix(listing.others)
        if is_named_for_image(name) == format.PER_IMAGE
    ]
    # A few files, or files outside the usual places, may be extras in a set of class folders.
    share = len(anywhere) / max(sum(len(listing.images) for listing in survey.folders.values()), 1)
    if found:
        return Strength.FAIR if 0 < share < 0.1 else Strength.STRONG, anywhere or found
    found = recognised(anywhere[index] for index in evenly_spaced(len(anywhere), _TRIED_IN_FOLDER))
    if not format.PER_IMAGE:
        return Strength.GOOD, found
    return Strength.GOOD if share >= 0.5 else Strength.FAIR, anywhere if found else []


def _has_content(file: Path) -> bool:
    return os.path.isfile(file) and file.stat().st_size > 0  # noqa: PTH113 - this never raises


def _usual_places(survey: Survey) -> list[tuple[Path, list[str]]]:
    return list(candidate_files(root_of(Path(survey.path))))


def _image_stems(survey: Survey) -> set[str]:
    """Empty if there are no annotation files, to save time on other data."""
    suffixes = tuple(format.SUFFIX for format in ANNOTATION_FORMATS.values())
    listings = survey.folders.values()
    if not any(name.lower().endswith(suffixes) for listing in listings for name in listing.others):
        return set()
    return {stem_of(name) for listing in listings for name in listing.images}
