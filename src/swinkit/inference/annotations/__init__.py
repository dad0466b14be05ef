"""Predictions as labels that other tools open. To add a format, write one module and list it in WRITERS."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from swinkit._errors import UsageError, suggest
from swinkit._files import atomic_path, refuse_existing
from swinkit.data.files import IMAGE_SUFFIXES
from swinkit.inference.annotations import coco, geojson, labelstudio, voc, yolo
from swinkit.inference.annotations.base import AnnotatedImage, Destination, Writer

# With no format given, the first that has the path's suffix is used.
WRITERS = {
    "coco": Writer(coco.write, coco.SUFFIXES),
    "yolo": Writer(yolo.write),
    "voc": Writer(voc.write),
    "labelstudio": Writer(labelstudio.write, labelstudio.SUFFIXES, companions=(labelstudio.CONFIG_SUFFIX,)),
    "geojson": Writer(geojson.write, geojson.SUFFIXES),
}


def choose_writer(path: Path, format: str | None, overwrite: bool) -> Writer:
    """The format's writer. What would stop it from writing to `path` is raised now, before any work is done."""
    suffix, formats = path.suffix.lower(), ", ".join(WRITERS)
    name = format or next((name for name, writer in WRITERS.items() if suffix in writer.suffixes), None)
    if name is None:
        raise UsageError(f"The name {path} does not tell the format. Choose one with --format: {formats}.")
    if (writer := WRITERS.get(name.lower())) is None:
        raise UsageError(f"format must be one of {formats}, not {name!r}.{suggest(name.lower(), WRITERS)}")
    if writer.suffixes and (path.is_dir() or suffix in IMAGE_SUFFIXES):  # as `--annotations *.jpg` would give
        raise UsageError(f"{name} is written as a file, such as labels{writer.suffixes[0]}, and not to {path}.")
    if not writer.suffixes and path.exists() and not path.is_dir():
        raise UsageError(f"{name} is written as a folder, and {path} is a file.")
    for each in path, *map(path.with_suffix, writer.companions):
        refuse_existing(each, overwrite)
    return writer


def write_annotations(
    writer: Writer, images: Iterable[AnnotatedImage], classes: Sequence[str], path: Path, overwrite: bool
) -> None:
    """In one pass over `images`. Nothing appears at `path` unless all of it is written."""
    with atomic_path(path, overwrite) as draft:
        writer.write(images, classes, Destination(path, draft, overwrite))
