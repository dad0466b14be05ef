"""Boxes and masks for images."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swinkit._errors import UsageError
from swinkit._files import atomic_path
from swinkit.data.images import UnreadableImage
from swinkit.data.objects import rle
from swinkit.data.stream import Input
from swinkit.inference.runner import Runner
from swinkit.tasks.detect.drawing import PICTURE_SIDE, draw_objects
from swinkit.tasks.detect.inference import Detections, detect_all
from swinkit.tasks.matching import class_names
from swinkit.tasks.predictor import Predictor

DEFAULT_MIN_SCORE = 0.5


@dataclass(frozen=True)
class Box:
    label: str
    index: int
    score: float
    xyxy: tuple[float, float, float, float]  # left, top, right and bottom, in the upright image's pixels
    mask: rle.Rle | None = field(default=None, repr=False)  # COCO's RLE of the whole image, if the model gives masks

    def mask_array(self) -> np.ndarray | None:
        """Booleans, of the image's height and width."""
        return None if self.mask is None else rle.decode(self.mask).view(bool)

    def to_dict(self) -> dict[str, Any]:
        box = {"label": self.label, "index": self.index, "score": self.score, "xyxy": list(self.xyxy)}
        return box if self.mask is None else {**box, "mask": self.mask}


@dataclass(frozen=True)
class Detection:
    path: str | None  # None for an image given in memory
    boxes: tuple[Box, ...] = ()  # best first
    error: str | None = None  # why the image could not be read

    def to_dict(self) -> dict[str, Any]:
        """The object that `predict --json` prints."""
        if self.error is not None:
            return {"path": self.path, "error": self.error}
        return {"path": self.path, "boxes": [box.to_dict() for box in self.boxes]}


class Prediction(Predictor[Detection]):
    def __init__(self, runner: Runner, *, min_score: float = DEFAULT_MIN_SCORE) -> None:
        if not 0 <= min_score <= 1:
            raise UsageError(f"min_score must be from 0 to 1, not {min_score}.")
        self.runner, self.min_score, self.names = runner, min_score, class_names(runner.model)

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Detection]:
        pictures: dict[str, Image.Image] = {}
        for item, found in detect_all(self.runner, self._keep(inputs, pictures, out), min_score=self.min_score):
            picture = pictures.pop(item.name, None)
            if isinstance(found, UnreadableImage):
                yield Detection(item.path, error=found.reason)
                continue
            boxes = tuple(self._boxes(found))
            if out:
                picture = picture or self.runner.loader.thumbnail(item.source, PICTURE_SIDE)
                texts = [f"{box.label} {box.score:.0%}" for box in boxes]
                page = draw_objects(picture, found.boxes, found.labels, texts, found.masks, size=found.size)
                with atomic_path(out / f"{item.name}.png", overwrite) as draft:
                    page.save(draft, compress_level=1)
            yield Detection(item.path, boxes)

    def _keep(self, inputs: Iterable[Input], pictures: dict[str, Image.Image], out: Path | None) -> Iterator[Input]:
        """Whoever supplies an image in memory may reuse its buffer, so the picture to draw on is taken at once."""
        for item in inputs:
            if out and item.path is None:
                with suppress(UnreadableImage):
                    pictures[item.name] = self.runner.loader.thumbnail(item.source, PICTURE_SIDE)
            yield item

    def _boxes(self, found: Detections) -> Iterator[Box]:
        corners = found.boxes.astype(float).round(2).tolist()
        for row, (index, score) in enumerate(zip(found.labels.tolist(), found.scores.tolist(), strict=True)):
            mask = None if found.masks is None else found.masks[row]
            yield Box(self.names[index], index, score, tuple(corners[row]), mask)

    def header(self) -> list[str]:
        return ["path", "label", "score", "x_min", "y_min", "x_max", "y_max", "mask_area", "error"]

    def rows(self, result: Detection) -> list[list[Any]]:
        """One for each object. An image with none has a row of its own, with no label."""
        objects = [
            [box.label, round(box.score, 6), *box.xyxy, box.mask and int(rle.area_of(box.mask))] for box in result.boxes
        ]
        return [[result.path, *cells, result.error] for cells in objects or [[None] * 7]]

    def lines(self, result: Detection) -> list[str]:
        width = max((len(box.label) for box in result.boxes), default=0)
        lines = [
            f"{box.score:6.1%}  {box.label:{width}}  " + "({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*box.xyxy)
            for box in result.boxes
        ]
        return lines or [f"nothing with a score of {self.min_score:g} or more"]
