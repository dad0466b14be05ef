"""One entry in a COCO file's list of annotations. What cannot be mended raises ValueError."""

from typing import Any, NamedTuple

from swinkit.data.objects import rle
from swinkit.data.objects.builder import Id
from swinkit.data.objects.figures import Box, enclosing_box
from swinkit.data.objects.values import parse_flag, parse_number, parse_object, short_repr, stated_size
from swinkit.data.readers.base import Size


class Entry(NamedTuple):
    """What is kept of an annotation while its file is parsed: a fifth of the memory of its lists and dicts."""

    id: Any
    image: Id
    category: Id
    box: Box | None
    area: float
    crowd: bool
    ignore: bool
    cvat_painted: bool  # marked as a crowd only because CVAT marks every painted mask so
    mask: bytes
    mask_size: Size | None
    fault: str  # what is wrong with its box or its mask, if the other one is usable


def compact(entry: dict[str, Any]) -> Any:
    """JSON's object hook. A faulty annotation stays a dict, and is reported later, when its position is known."""
    try:
        return parse_entry(entry) if "category_id" in entry and "file_name" not in entry else entry
    except ValueError:
        return entry


def parse_entry(entry: Any) -> Entry:
    if isinstance(entry, Entry):
        return entry
    entry = parse_object(entry)
    image, category = parse_id(entry.get("image_id"), "image_id"), parse_id(entry.get("category_id"), "category_id")
    attributes = entry["attributes"] if isinstance(entry.get("attributes"), dict) else {}
    box, mask, mask_size, fault = None, b"", None, ""
    try:
        mask, mask_size = _parse_mask(entry.get("segmentation"))
    except ValueError as error:
        fault = str(error)
    try:
        box = _parse_box(entry.get("bbox"), 0 if mask else attributes.get("rotation"))
    except ValueError as error:
        fault = str(error)
    if not box and not mask:
        raise ValueError(fault or "it has no bbox")
    crowd, ignore = parse_flag(entry.get("iscrowd"), "iscrowd"), entry.get("ignore") in (1, "1")
    painted = crowd and bool(mask_size) and "occluded" in attributes and not attributes.get("is_crowd")
    try:
        area = parse_number(entry.get("area") or 0, "area")
    except ValueError:
        area = 0  # it is then measured
    crowd = crowd and not painted
    return Entry(entry.get("id"), image, category, box, area, crowd, ignore, painted, mask, mask_size, fault)


def parse_id(value: Any, what: str) -> Id:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) is int or (isinstance(value, str) and len(value) <= 255):
        return value
    raise ValueError(
        f"it has no {what}" if value is None else f"its {what} is {short_repr(value)}, not a number or a name"
    )


def _parse_box(bbox: Any, degrees: Any) -> Box | None:
    if not bbox:
        return None
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise ValueError(f"its bbox is {short_repr(bbox)}, not [x, y, width, height]")
    left, top, width, height = (parse_number(value, "bbox") for value in bbox)
    return enclosing_box(left, top, width, height, parse_number(degrees or 0, "rotation"))


def _parse_mask(segmentation: Any) -> tuple[bytes, Size | None]:
    """The packed mask, and its stated size if it is run-length encoded."""
    if not segmentation:
        return b"", None
    if isinstance(segmentation, list):
        return rle.pack_polygons(segmentation if isinstance(segmentation[0], list) else [segmentation]), None
    match segmentation:
        case {"size": [height, width], "counts": str() | list() as counts} if size := stated_size(height, width):
            return rle.pack_runs(counts, size), size
    raise ValueError("its segmentation is neither a list of polygons nor a size with counts")
