"""`predict` for a segmenter."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import NotWritten, atomic_path
from swinkit._log import log
from swinkit._progress import with_progress
from swinkit.data.geo import RASTER_TILE, read_georeference
from swinkit.data.images import UnreadableImage, name_of
from swinkit.data.objects.annotations import is_background
from swinkit.data.objects.patches import bounds_of
from swinkit.data.readers.base import MAX_PIXELS
from swinkit.data.scenes import OpenImage, Scene, read_ahead
from swinkit.data.stream import Input
from swinkit.inference.annotations.base import AnnotatedImage, Shape
from swinkit.inference.runner import Runner
from swinkit.tasks.drawing import picture_of, save_picture
from swinkit.tasks.predictor import Predictor
from swinkit.tasks.scale import InferenceError, scaled_size
from swinkit.tasks.segment.drawing import overlay, percent, with_legend
from swinkit.tasks.segment.inference import Segmenter
from swinkit.tasks.segment.masks import NO_DATA, PackedMask, PackedWindow, SampledMask, Sink
from swinkit.tasks.segment.results import Classes, Segmentation

OVERLAY_SIDES = (480, 2048)  # the least and the most that an overlay's long side is
MAX_LINES = 10
_MANY_WINDOWS = 256  # an image with more gets a progress bar of its own
MAX_PACKED_BYTES = 2**26  # that the result for an image of over MAX_PIXELS may hold of its mask


class Prediction(Predictor[Segmentation]):
    def __init__(
        self,
        runner: Runner,
        *,
        resize: int | None = None,
        tile: int | None = None,
        scales: float | Sequence[float] | None = None,
        flip: bool = False,
        probabilities: bool = False,
    ) -> None:
        self.runner, self.probabilities = runner, probabilities
        options: dict[str, Any] = {"resize": resize, "tile": tile, "scales": scales, "flip": flip}
        self.segmenter = Segmenter(runner.model, runner.loader.preprocessing, batch_size=runner.batch_size, **options)
        self.classes = Classes.of(runner.model, self.segmenter.classes)
        self.indices = {name: index for index, name in enumerate(self.classes.names)}

    @property
    def images_per_batch(self) -> int:
        return 1

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Segmentation]:
        if self.probabilities and out is None:
            raise UsageError("probabilities are written as a file beside the mask, so name a folder with --out too.")
        for (read,) in self.runner.read(partial(read_ahead, loader=self.runner.loader), inputs, batch_size=1):
            item = read.input
            try:
                open_image = read.unwrap()
                with open_image() as image:
                    result = self._result(item, image, out, overwrite)
            except (UnreadableImage, InferenceError, NotWritten) as error:
                log.error(f"{name_of(item.source)}: {error.reason}")
                result = Segmentation(item.path, error=error.reason)
            yield result

    def _result(self, item: Input, image: OpenImage, out: Path | None, overwrite: bool) -> Segmentation:
        georeference = read_georeference(item.path) if item.path and image.georeferenced else None
        if out is None:
            return Segmentation(item.path, None, *self._segment(item, image, []))
        is_raster = georeference is not None or math.prod(image.size) > MAX_PIXELS
        mask = out / f"{item.name}.mask.{'tif' if is_raster else 'png'}"
        probabilities = out / f"{item.name}.probabilities.tif" if self.probabilities else None
        long_side = int(np.clip(max(image.size), *OVERLAY_SIDES))
        sampled = SampledMask(image.size, scaled_size(image.size, long_side / max(image.size)))
        with ExitStack() as files:
            draft = files.enter_context(atomic_path(mask, overwrite))
            sinks: list[Sink] = [sampled.add]
            if is_raster:
                sinks.append(files.enter_context(self.classes.mask_writer(draft, image.size, georeference)))
            if probabilities:
                path = files.enter_context(atomic_path(probabilities, overwrite))
                sinks.append(files.enter_context(self.classes.probability_writer(path, image.size, georeference)))
            pixels, packed = self._segment(item, image, sinks)
            if packed and not is_raster:
                self.classes.write_png(draft, packed, has_gaps=sum(pixels.values()) < math.prod(image.size))
        result = Segmentation(
            item.path, str(mask), pixels, packed, probabilities=str(probabilities) if probabilities else None
        )
        self._write_overlay(image, sampled.array, result, out / f"{item.name}.overlay.jpg", overwrite)
        return result

    def _segment(
        self, item: Input, image: OpenImage, sinks: Sequence[Sink]
    ) -> tuple[dict[str, int], PackedMask | None]:
        """Pass each window of the mask to the sinks. Gives each class's pixels, and the mask unless it is too large."""
        counts, windows = np.zeros(len(self.classes.names) + 1, np.int64), []
        room = MAX_PACKED_BYTES if math.prod(image.size) > MAX_PIXELS else math.inf
        with self.runner.computing():
            found = self.segmenter.windows(image, name_of(item.source), self.probabilities)
            total = math.prod(math.ceil(side / RASTER_TILE) for side in image.size)
            for window in with_progress(found, total, "This scene") if total > _MANY_WINDOWS else found:
                counts += np.bincount(window.classes.ravel() - np.intp(NO_DATA), minlength=len(counts))
                for sink in sinks:
                    sink(window)
                if room >= 0:
                    windows.append(PackedWindow.of(window))
                    room -= len(windows[-1].data)
        return self.classes.ranked(counts[1:]), PackedMask(image.size, tuple(windows)) if room >= 0 else None

    def _write_overlay(
        self, image: OpenImage, mask: np.ndarray, result: Segmentation, path: Path, overwrite: bool
    ) -> None:
        shrunk = Scene(image, self.segmenter.preprocessing).resized(min(mask.shape, image.size))
        picture = picture_of(shrunk, max(mask.shape))
        entries = [(name, self.classes.colours[self.indices[name]], area) for name, area in result.areas.items()]
        save_picture(with_legend(overlay(picture, mask, self.classes.colours), entries), path, overwrite)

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
        if result.packed is None:
            raise SwinkitError(
                f"The mask of {result.path} has too many regions to outline. --out writes it as a raster."
            )
        masks = result.packed.encoded({self.indices[name] for name in result.pixels if not is_background(name)})
        return AnnotatedImage.of(
            result.path, [Shape(label, None, bounds_of(mask), mask) for label, mask in masks.items()]
        )
