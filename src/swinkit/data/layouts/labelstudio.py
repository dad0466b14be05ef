"""Label Studio's own JSON, full or minimal: a list of tasks, with shapes in percent of each image's size."""

import posixpath
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from swinkit._progress import with_progress
from swinkit.data.files import IMAGE_SUFFIXES
from swinkit.data.objects import brush, figures
from swinkit.data.objects.builder import Builder
from swinkit.data.objects.documents import MAX_SPLIT_BYTES, parse_json
from swinkit.data.objects.faults import locate_errors
from swinkit.data.objects.figures import Drawn, Figure, parse_points
from swinkit.data.objects.search import contains, files_below, read_head, split_of
from swinkit.data.objects.values import parse_list, parse_name, parse_number, parse_object, short_repr, stated_size
from swinkit.data.readers.base import Size
from swinkit.data.samples import SPLIT_NAMES

NAME, SUFFIX, PER_IMAGE = "Label Studio", ".json", False
ENTRY_SUFFIXES: tuple[str, ...] = (".json",)

_SHAPES = ("rectangle", "polygon", "ellipse", "brush")
_LABEL_KEYS = (*(f"{shape}labels" for shape in _SHAPES), "labels")
_TASK_KEY = re.compile(rb'"(annotations|completions|predictions|annotation_id)"\s*:')
_FILE_NAME = re.compile("|".join([r"project-\d+-at-.*", *SPLIT_NAMES]), re.I)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


class _Answer(NamedTuple):
    """One person's work on an image, or a model's."""

    rank: tuple[bool, bool, str]  # whether it is a person's, whether it is marked as the truth, and its time
    results: list[Any]
    where: str


def recognises(file: Path) -> bool:
    head = read_head(file, 2**22)  # a painted mask may come before any of the keys
    shapes = (f'"{shape}{ending}"'.encode() for shape in _SHAPES for ending in ("", "labels"))
    return bool(re.match(rb"[^\[{]*\[\s*{", head) and _TASK_KEY.search(head)) and contains(file, *shapes)


def read(path: Path, builder: Builder) -> None:
    files = filter(_is_export, files_below(builder.root, SUFFIX)) if path.is_dir() else [path]
    images, answers = _Images(builder), dict[tuple[str, str], _Answer]()
    for file in files:
        name = builder.finder.name_of(file)
        split = split_of(name) if path.is_dir() else "all"
        with locate_errors(file):
            tasks = parse_list(parse_json(file, MAX_SPLIT_BYTES), "tasks")
        for index, task in enumerate(tasks, 1):
            with builder.faults.skipping("tasks", where := f"{file}, task number {index}", split):
                if not (found := _answers(parse_object(task), where)):
                    builder.warn("Tasks that were skipped or are not yet annotated are left out", where)
                elif not (image := images.find(_url_in(task), posixpath.dirname(name), split)):
                    builder.warn("Annotations whose image is not there are left out", f"{where} ({_url_in(task)})")
                else:
                    folder_tells_split = split == "all" and path.is_dir() and not image.startswith("../")
                    key = image, split_of(posixpath.dirname(image)) if folder_tells_split else split
                    found += [answers[key]] if key in answers else []
                    if sum(answer.rank[0] for answer in found) > 1:
                        builder.warn("Images with several annotations take the ground truth, else the newest", where)
                    answers[key] = max(found, key=lambda answer: answer.rank)
    _add_answers(answers, builder)


def _is_export(file: Path) -> bool:
    """By its name too, so that a damaged export is reported and not passed over."""
    is_named = _FILE_NAME.fullmatch(file.stem) and not re.match(rb"[^\[{]*{", read_head(file))
    return bool(is_named) or recognises(file)


def _add_answers(answers: dict[tuple[str, str], _Answer], builder: Builder) -> None:
    """A model's unchecked guesses are not mixed with people's work."""
    any_by_person = any(answer.rank[0] for answer in answers.values())
    for (image, split), (rank, results, where) in with_progress(answers.items(), len(answers), "Reading"):
        if not any_by_person:
            builder.warn("No task has been annotated by a person, so a model's predictions are read", where)
        elif not rank[0]:
            builder.warn("Tasks that were skipped or are not yet annotated are left out", where)
            continue
        sizes = (_original_size(result) for result in results if isinstance(result, dict))
        row = builder.add_image(image, split, where, next(filter(None, sizes), None), scalable=True)
        if builder.is_usable(row):
            _add_results(results, where, row, builder)


def _answers(task: dict[str, Any], where: str) -> list[_Answer]:
    if "data" not in task:  # the minimal form, with each control's values beside the task's data
        lists = (value for value in task.values() if isinstance(value, list))
        results = [{**each, "value": each} for values in lists for each in values if isinstance(each, dict)]
        is_done = results or task.get("annotation_id")
        return [_Answer((True, False, str(task.get("updated_at") or "")), results, where)] if is_done else []
    by_people = parse_list(task.get("annotations") or task.get("completions") or [], "annotations")
    answers = []
    for answer in by_people or parse_list(task.get("predictions") or [], "predictions"):
        if isinstance(answer, dict) and not (answer.get("was_cancelled") or answer.get("skipped")):
            time = str(answer.get("updated_at") or answer.get("created_at") or "")
            rank = bool(by_people), bool(answer.get("ground_truth")), time
            answers.append(_Answer(rank, parse_list(answer.get("result") or [], "results"), where))
    return answers[::-1]  # of two with no time, the later wins


def _url_in(task: dict[str, Any]) -> str:
    """The labelling interface chooses the key, which is usually "image"."""
    data = parse_object(task.get("data", task))
    texts = [value for value in (data.get("image"), *data.values()) if isinstance(value, str) and value]
    if url := next((text for text in texts if _path_in(text).lower().endswith(IMAGE_SUFFIXES)), None):
        return url
    if not isinstance(data.get("image"), str):
        raise ValueError("its data names no image")
    return data["image"]


def _path_in(url: str) -> str:
    if "/local-files" in url and (local := parse_qs(urlsplit(url).query, errors="surrogateescape").get("d")):
        return "/" + local[0].lstrip("/")  # from the document root, which is the file system's by default
    return urlsplit(url).path if "://" in url else url


class _Images:
    """Finds uploaded images too, whose names Label Studio gives a random prefix and strips of odd characters."""

    def __init__(self, builder: Builder) -> None:
        self._finder = builder.finder

    def find(self, url: str, near: str, split: str) -> str | None:
        path = _path_in(url)
        if image := self._finder.find(path, near, split):
            return image
        name = _UPLOAD_PREFIX.sub("", unquote(posixpath.basename(path)))
        return self._finder.find(self._original_names.get(name, name), near, split) if "upload" in path else None

    @cached_property
    def _original_names(self) -> dict[str, str]:
        names = set(map(posixpath.basename, self._finder.images))
        originals: dict[str, list[str]] = {}
        for name in names:
            originals.setdefault(re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_")), []).append(name)
        return {stored: found[0] for stored, found in originals.items() if len(found) == 1}


def _original_size(result: dict[str, Any]) -> Size | None:
    return stated_size(result.get("original_height"), result.get("original_width"))


def _add_results(results: list[Any], place: str, row: int, builder: Builder) -> None:
    """A region's shape and its label may be two results with one id."""
    regions: dict[str, dict[str, Any]] = {}
    for index, result in enumerate(results):
        if isinstance(result, dict) and isinstance(value := result.get("value"), dict):
            region = regions.setdefault(str(result.get("id") or f" {index}"), {})
            if any(region.get(key, value[key]) != value[key] for key in value):  # converters may reuse one id
                region = regions[f" {index}"] = {}
            region |= {"control": result.get("from_name"), **value}
    drawn = []
    for index, region in enumerate(regions.values(), 1):
        with builder.skipping_object(row, where := f"{place}, region {index}"):
            if figure := _figure(region, builder.size(row)):
                drawn.append(Drawn(_label(region), figure, where))
            else:
                builder.warn("Choices, text and keypoints are not read", where)
    builder.add_shapes(row, drawn)


def _label(region: dict[str, Any]) -> str:
    """For a control with no labels, such as Rectangle, the control's name is the class."""
    labels = next((region[key] for key in _LABEL_KEYS if key in region), [region["control"] or "object"])
    if not isinstance(labels, list) or len(labels) != 1:
        raise ValueError(f"its labels are {short_repr(labels)}, not one class")
    return parse_name(labels[0])


def _figure(value: dict[str, Any], size: Size) -> Figure | None:
    """None for what has no area."""
    scale, degrees = np.array(size[::-1]) / 100, parse_number(value.get("rotation") or 0, "rotation")

    def pixels(across: str, down: str) -> list[float]:
        return (scale * [parse_number(value.get(across), across), parse_number(value.get(down), down)]).tolist()

    if "rle" in value:
        return figures.bitmap(brush.decode(value["rle"], size), 0, 0, size)
    if "points" in value:
        return figures.polygon(scale * parse_points(value["points"]))
    if "radiusX" in value:
        (x, y), (x_radius, y_radius) = pixels("x", "y"), pixels("radiusX", "radiusY")
        return figures.ellipse(x, y, x_radius, y_radius, degrees)
    if "height" not in value and "rectanglelabels" not in value:
        return None
    # It turns about its first corner, and may have been dragged past that corner.
    offsets = np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * pixels("width", "height")
    return Figure(figures.box_around((pixels("x", "y") + figures.rotated(offsets, degrees)).round(9)))
