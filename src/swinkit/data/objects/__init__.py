"""Data sets of objects, as boxes and masks, read from COCO JSON, Pascal VOC XML or YOLO text."""

import logging
import os
from pathlib import Path

from swinkit._errors import SwinkitError
from swinkit.data import layouts
from swinkit.data.files import at_home, report_os_errors
from swinkit.data.objects.annotations import Annotations, ObjectDataset, Objects
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.loading import load_example
from swinkit.data.objects.search import root_of

__all__ = ["Annotations", "ObjectDataset", "Objects", "holds_objects", "load_example", "read_objects"]

log = logging.getLogger("swinkit")


def holds_objects(path: str | os.PathLike[str]) -> bool:
    """Whether a folder or a file looks like annotated objects. It is quick, and opens no image."""
    return bool(layouts.formats_in(Path(at_home(path))))


def read_objects(path: str | os.PathLike[str]) -> ObjectDataset:
    """Read a data set's folder, one COCO file or one data.yaml. Of the images, only the headers are read."""
    path = Path(at_home(path))
    if not path.exists():
        raise SwinkitError(f"{path} does not exist.")
    formats = layouts.formats_in(path)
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
