"""`predict` for a detector."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from swinkit._files import NotWritten
from swinkit._log import log
from swinkit.data.images import Source, UnreadableImage, name_of
from swinkit.data.objects import rle
from swinkit.data.stream import Input
from swinkit.data.windows import WindowedImage
from swinkit.inference.annotations.base import AnnotatedImage, Shape
from swinkit.inference.runner import Runner
from swinkit.tasks.detect.drawing import PICTURE_SIDE, draw_objects
from swinkit.tasks.detect.finder import ObjectFinder
from swinkit.tasks.detect.inference import Detections
from swinkit.tasks.detect.results import Box, Detection
from swinkit.tasks.drawing import picture_of, save_picture
from swinkit.tasks.matching import class_names
from swinkit.tasks.predictor import Predictor
from swinkit.tasks.scale import scaled_size

DEFAULT_MIN_SCORE = 0.5
MAX_LINES = 100


class Prediction(Predictor[Detection]):
    def __init__(
        self,
        runner: Runner,
        *,
        min_score: float = DEFAULT_MIN_SCORE,
        max_detections: int | None = None,
        resize: int | None = None,
        tile: int | None = None,
    ) -> None:
        self.runner, self.min_score, self.names = runner, min_score, class_names(runner.model)
        self.finder = ObjectFinder(runner, min_score=min_score, max_detections=max_detections, resize=resize, tile=tile)

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Detection]:
        pictures: dict[str, Image.Image] = {}
        for outcome in self.finder.run(self._keep_thumbnails(inputs, pictures, out)):
            item, found = outcome.input, outcome.value
            picture = pictures.pop(item.name, None)
            if found is None:
                yield Detection(item.path, error=outcome.reason)
                continue
            result = Detection(item.path, tuple(self._boxes(found)))
            try:
                if out:
                    picture = picture or self._picture(item.source)
                    texts = [f"{box.label} {box.score:.0%}" for box in result.boxes]
                    classes: dict[str, Any] = {"names": self.names, "palette": self.runner.model.palette}
                    page = draw_objects(
                        picture, found.boxes, found.labels, texts, found.masks, size=found.size, **classes
                    )
                    save_picture(page, out / f"{item.name}.png", overwrite)
            except (UnreadableImage, NotWritten) as error:
                log.error(f"{name_of(item.source)}: {error.reason}")
                result = Detection(item.path, error=error.reason)
            yield result

    def _picture(self, source: Source) -> Image.Image:
        with WindowedImage(source, self.runner.loader) as image:
            if image.windowed and max(image.size) > PICTURE_SIDE:  # a scene is never held whole
                size = scaled_size(image.size, PICTURE_SIDE / max(image.size))
                return picture_of(image.load(size=size).pixels, PICTURE_SIDE)
        return self.runner.loader.thumbnail(source, PICTURE_SIDE)

    def _keep_thumbnails(
        self, inputs: Iterable[Input], pictures: dict[str, Image.Image], out: Path | None
    ) -> Iterator[Input]:
        """The caller may reuse the buffer of an image in memory, so its thumbnail is made at once."""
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
        shown = result.boxes[: MAX_LINES - 1] if len(result.boxes) > MAX_LINES else result.boxes
        width = max((len(box.label) for box in shown), default=0)
        lines = [
            f"{box.score:6.1%}  {box.label:{width}}  " + "({:.0f}, {:.0f}) to ({:.0f}, {:.0f})".format(*box.xyxy)
            for box in shown
        ]
        if len(shown) < len(result.boxes):
            counts = Counter(box.label for box in result.boxes).most_common()
            totals = ", ".join(f"{count:,} {label}" for label, count in counts)
            lines.append(f"and {len(result.boxes) - len(shown):,} more, which --csv and --json list. In all: {totals}")
        return lines or [f"nothing with a score of {self.min_score:g} or more"]

    def classes_to_annotate(self) -> Sequence[str]:
        return self.names

    def annotation(self, result: Detection) -> AnnotatedImage:
        """Some models' boxes leave the image or have no area, which labelling tools do not take."""
        image, shapes = AnnotatedImage.of(result.path, []), []
        for box in result.boxes:
            left, top, right, bottom = np.clip(box.xyxy, 0, image.size[::-1] * 2).tolist()
            if left < right and top < bottom:
                shapes.append(Shape(box.index, box.score, (left, top, right, bottom), box.mask))
        return image._replace(shapes=shapes)
