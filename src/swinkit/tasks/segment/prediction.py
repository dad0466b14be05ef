"""`predict` for a segmenter."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from swinkit._files import atomic_path
from swinkit._log import log
from swinkit.data.geo import read_georeference
from swinkit.data.images import UnreadableImage, name_of
from swinkit.data.objects import rle
from swinkit.data.objects.annotations import is_background
from swinkit.data.stream import Input
from swinkit.inference.annotations.base import AnnotatedImage, Shape
from swinkit.inference.runner import Runner
from swinkit.tasks.predictor import Predictor
from swinkit.tasks.segment.drawing import overlay, percent, picture_of, with_legend
from swinkit.tasks.segment.inference import SegmentationError, Segmenter
from swinkit.tasks.segment.results import NO_DATA, Classes, Segmentation

OVERLAY_SIDES = (480, 2048)  # the least and the most that an overlay's long side is
MAX_LINES = 10


class Prediction(Predictor[Segmentation]):
    def __init__(
        self,
        runner: Runner,
        *,
        resize: int | None = None,
        tile: int | None = None,
        scales: float | Sequence[float] | None = None,
        flip: bool = False,
    ) -> None:
        self.runner = runner
        options: dict[str, Any] = {"resize": resize, "tile": tile, "scales": scales, "flip": flip}
        self.segmenter = Segmenter(runner.model, runner.loader.preprocessing, batch_size=runner.batch_size, **options)
        self.classes = Classes.of(runner.model, self.segmenter.classes)
        self.indices = {name: index for index, name in enumerate(self.classes.names)}

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Segmentation]:
        for (item,) in self.runner.read(self.runner.loader.load, inputs, batch_size=1):
            reason = item.reason
            if item.value is not None:
                try:
                    result = self._result(item.input, item.value, out, overwrite)
                except UnreadableImage as error:
                    reason = error.reason
                except SegmentationError as error:
                    reason = str(error)
            if reason is not None:
                log.error(f"{name_of(item.input.source)}: {reason}")
                result = Segmentation(item.input.path, error=reason)
            yield result

    def _result(self, item: Input, image: Tensor, out: Path | None, overwrite: bool) -> Segmentation:
        channels, height, width = image.shape
        georeference = read_georeference(item.path, (height, width), channels) if item.path else None
        with self.runner.computing():
            mask = self.segmenter(image).numpy().astype(np.int16 if len(self.indices) <= 2**15 else np.int32)
        if georeference and georeference.missing is not None:
            mask[georeference.missing] = NO_DATA
        file = out and out / f"{item.name}.mask.{'tif' if georeference else 'png'}"
        result = Segmentation(item.path, str(file) if file else None, self.classes.count(mask), mask)
        if out and file:
            with atomic_path(file, overwrite) as draft:
                if georeference:
                    self.classes.write_geotiff(draft, mask, georeference)
                else:
                    self.classes.write_png(draft, mask)
            picture = picture_of(image, int(np.clip(max(height, width), *OVERLAY_SIDES)))
            entries = [(name, self.classes.colours[self.indices[name]], area) for name, area in result.areas.items()]
            with atomic_path(out / f"{item.name}.overlay.jpg", overwrite) as draft:
                with_legend(overlay(picture, mask, self.classes.colours), entries).save(
                    draft, quality=90, subsampling=0
                )
        return result

    def header(self) -> list[str]:
        return ["path", "mask", "label", "value", "pixels", "area", "error"]

    def rows(self, result: Segmentation) -> list[list[Any]]:
        found: list[list[Any]] = [
            [name, self.classes.values[self.indices[name]], result.pixels[name], float(f"{area:.6g}")]
            for name, area in result.areas.items()
        ]
        return [[result.path, result.mask, *cells, result.error] for cells in found or [[None] * 4]]

    def lines(self, result: Segmentation) -> list[str]:
        lines = [f"{percent(area):>6}  {name}" for name, area in result.areas.items()]
        if len(lines) > MAX_LINES:
            lines[MAX_LINES - 1 :] = [f"and {len(lines) - MAX_LINES + 1} more classes"]
        return lines

    def classes_to_annotate(self) -> Sequence[str]:
        return self.classes.names

    def annotation(self, result: Segmentation) -> AnnotatedImage:
        labels = sorted(self.indices[name] for name in result.pixels if not is_background(name))
        masks = {label: rle.encode(np.equal(result.array, label)) for label in labels}
        return AnnotatedImage.of(result.path, [Shape(label, None, rle.box_of(m), m) for label, m in masks.items()])
