"""CVAT's XML for images: one file for a job, a task or a project, with boxes, polygons, ellipses and masks."""

import posixpath
import re
from pathlib import Path

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._progress import with_progress
from swinkit.data.objects import figures
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.documents import Element, text_of, xml_children
from swinkit.data.objects.faults import locate_errors
from swinkit.data.objects.figures import Drawn, Figure, parse_points
from swinkit.data.objects.search import contains, files_below, read_head, split_of
from swinkit.data.objects.values import parse_flag, parse_name, parse_number, stated_size
from swinkit.data.readers.base import Size

NAME, SUFFIX, PER_IMAGE = "CVAT", ".xml", False
ENTRY_SUFFIXES: tuple[str, ...] = (".xml",)

_SHAPES = ("box", "polygon", "ellipse", "mask")


def recognises(file: Path) -> bool:
    return _is_cvat(file) and contains(file, *(f"<{shape} ".encode() for shape in _SHAPES))


def read(path: Path, builder: Builder) -> None:
    files = files_below(builder.root, SUFFIX) if path.is_dir() else [path]
    listed_in: dict[str, Path] = {}
    for file in files:
        if file == path or file.name.lower() == "annotations.xml" or _is_cvat(file):  # by name too, if damaged
            with locate_errors(file):
                _read_file(file, builder, listed_in, in_folder=file != path)


def _is_cvat(file: Path) -> bool:
    head = read_head(file)
    return bool(re.search(rb"<annotations[\s>]", head) and re.search(rb"<(meta|image|track)[\s>/]", head))


def _read_file(file: Path, builder: Builder, listed_in: dict[str, Path], in_folder: bool) -> None:
    name, task_subset = builder.finder.name_of(file), ""
    near, file_split = posixpath.dirname(name), split_of(name) if in_folder else "all"
    for element in with_progress(xml_children(file), None, "Reading"):
        if element.tag == "meta":
            task_subset = text_of(element, "task/subset") or text_of(element, "job/subset") or ""
        elif element.tag == "track":
            raise ValueError("it has the tracks of a video. Export it as 'CVAT for images', with its images")
        elif element.tag == "image":
            subset, written = element.get("subset") or task_subset, element.get("name", "")
            split = file_split if split_of(subset) == "all" else split_of(subset)
            where, image = f"{file}, image {written!r}", None
            with builder.faults.skipping("image entries", where, split):
                image = _find_image(written, near, subset, split, builder)
            if image is None:
                continue
            if (other := listed_in.setdefault(f"{split}/{image}", file)) != file:
                raise SwinkitError(f"{where}: {other} lists it too. Move one of the two away, or give the path of one.")
            size = stated_size(element.get("height"), element.get("width"))
            _add_shapes(element, where, builder.add_image(image, split, where, size), builder)


def _find_image(written: str, near: str, subset: str, split: str, builder: Builder) -> str | None:
    """A task's images are in images/, and a project's in images/SUBSET/."""
    if not written:
        raise ValueError("it has no name")
    in_subset = posixpath.join(near, "images", subset)
    folder = in_subset if (builder.root / in_subset).is_dir() else posixpath.join(near, "images")
    if not (image := builder.finder.find(written, folder, split)):
        builder.warn("Annotations whose image is not there are left out", builder.root / folder / written)
    return image


def _add_shapes(image: Element, place: str, row: int, builder: Builder) -> None:
    layers = []
    for index, shape in enumerate(image if builder.is_usable(row) else (), 1):
        where = f"{place}, shape {index}"
        if shape.tag not in _SHAPES:
            builder.warn("Tags, points, lines, skeletons and cuboids are not read", where)
            continue
        with builder.skipping_object(row, where):
            flags = {each.get("name"): each.text for each in shape}
            crowd, difficult = (parse_flag(flags.get(flag), flag) for flag in ("is_crowd", "difficult"))
            group = None if shape.get("group_id") in (None, "", "0") else shape.get("group_id")
            drawn = Drawn(
                parse_name(shape.get("label")), _figure(shape, builder.size(row)), where, group, crowd, difficult
            )
            layers.append((parse_number(shape.get("z_order") or 0, "z_order"), drawn))
    builder.add_shapes(row, [drawn for _, drawn in sorted(layers, key=lambda layer: layer[0])])


def _figure(shape: Element, size: Size) -> Figure:
    def numbers(*names: str) -> list[float]:
        return [parse_number(shape.get(name), name) for name in names]

    degrees = parse_number(shape.get("rotation") or 0, "rotation")
    match shape.tag:
        case "box":
            left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
            return Figure(figures.enclosing_box(left, top, right - left, bottom - top, degrees))
        case "polygon":
            return figures.polygon(
                parse_points([pair.split(",") for pair in shape.get("points", "").strip(" ;").split(";")])
            )
        case "ellipse":
            x, y, x_radius, y_radius = numbers("cx", "cy", "rx", "ry")
            return figures.ellipse(x, y, x_radius, y_radius, degrees)
    left, top, width, height = map(round, numbers("left", "top", "width", "height"))
    return figures.bitmap(_decode_mask(shape.get("rle", ""), height, width, size), left, top, size)


def _decode_mask(text: str, height: int, width: int, size: Size) -> np.ndarray:
    """The runs go along the rows of the mask's own box, and start with zeros."""
    runs = [round(parse_number(run, "rle")) for run in text.split(",")]
    if not (0 < height <= 2 * size[0] and 0 < width <= 2 * size[1]) or min(runs) < 0 or sum(runs) != height * width:
        raise ValueError(f"its rle does not fill {width} x {height} pixels of its image")
    return (np.arange(len(runs)) % 2 == 1).repeat(runs).reshape(height, width)
