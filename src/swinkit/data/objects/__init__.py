"""Data sets of objects, as boxes and masks, read from COCO JSON, Pascal VOC XML or YOLO text."""

import logging
import os
from pathlib import Path

from swinkit._errors import SwinkitError
from swinkit.data.files import at_home
from swinkit.data.objects.annotations import Annotations, ObjectDataset, Objects
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.coco import read_coco
from swinkit.data.objects.layout import COCO, VOC, YOLO, formats_in, root_of
from swinkit.data.objects.loading import load_example
from swinkit.data.objects.voc import read_voc
from swinkit.data.objects.yolo import read_yolo

__all__ = ["Annotations", "ObjectDataset", "Objects", "holds_objects", "load_example", "read_objects"]

log = logging.getLogger("swinkit")

_READERS = {COCO: read_coco, VOC: read_voc, YOLO: read_yolo}


def holds_objects(path: str | os.PathLike[str]) -> bool:
    """Whether a folder or a file looks like annotated objects. It is quick, and opens no image."""
    return bool(formats_in(Path(at_home(path))))


def read_objects(path: str | os.PathLike[str]) -> ObjectDataset:
    """Read a data set's folder, one COCO file or one data.yaml. Of the images, only the headers are read."""
    path = Path(at_home(path))
    if not path.exists():
        raise SwinkitError(f"{path} does not exist.")
    formats = formats_in(path)
    if not formats:
        raise SwinkitError(
            f"{path} holds no boxes or masks in COCO JSON, Pascal VOC XML or YOLO text. "
            "Export the data in one of those, and give its folder, its JSON file or its data.yaml."
        )
    if len(formats) > 1:
        log.warning(f"{path} holds {' and '.join(formats)} annotations. Those in {formats[0]} format are read.")
    builder = Builder(root_of(path))
    try:
        _READERS[formats[0]](path, builder)
    except OSError as error:
        raise SwinkitError(f"Could not read {error.filename or path}: {error.strerror}.") from error
    return builder.finish(str(path), formats[0])
