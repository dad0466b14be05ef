"""The objects in each of many images, at the scale that suits it: whole and in batches, or in tiles."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit.data.images import Source, UnreadableImage, name_of
from swinkit.data.readers.base import Size
from swinkit.data.scenes import OpenImage, Scene, TensorImage
from swinkit.data.stream import Input, Outcome
from swinkit.data.tensors import normalize
from swinkit.data.windows import WindowedImage
from swinkit.inference.runner import NOT_FINITE, Runner
from swinkit.models.heads.detection.boxes import have_area
from swinkit.models.heads.detection.detector import MIN_SCORE
from swinkit.tasks.detect.inference import (
    Detections,
    PreparedImage,
    detect,
    encode_mask,
    run_model,
    to_image_pixels,
    usual_factor,
    usual_size,
)
from swinkit.tasks.detect.merging import Merged, Pieces, demote_parts, merge, reconcile
from swinkit.tasks.detect.tiles import detect_in_tiles
from swinkit.tasks.scale import InferenceError, ScaleChoice, ScaleChooser, scaled_size

Opener = Callable[[Source], AbstractContextManager[OpenImage]]


class _Plan(NamedTuple):
    scale: ScaleChoice
    size: Size  # that the image is scaled to
    tile: Size | None


class _Postponed(NamedTuple):
    """An image that runs alone. It is read when its turn comes, so that only one is in memory."""

    plan: _Plan
    open: Callable[[], AbstractContextManager[OpenImage]]


class ObjectFinder:
    """`resize` and `tile` are as in `ScaleChooser`. With `keeps_limit`, the detection limit is never raised."""

    def __init__(
        self,
        runner: Runner,
        *,
        min_score: float | None = None,
        max_detections: int | None = None,
        resize: int | None = None,
        tile: int | None = None,
        keeps_limit: bool = False,
    ) -> None:
        if min_score is not None and not 0 <= min_score <= 1:
            raise UsageError(f"min_score must be from 0 to 1, not {min_score}.")
        if max_detections is not None and not (isinstance(max_detections, int) and max_detections >= 1):
            raise UsageError(f"max_detections must be a whole number from 1, not {max_detections!r}.")
        self.runner, self.preprocessing = runner, runner.loader.preprocessing
        self._given_min_score, self.max_detections = min_score, max_detections
        self.min_score = getattr(runner.model.config, "min_score", MIN_SCORE) if min_score is None else min_score
        self._wanted = 0 if keeps_limit else max_detections or math.inf
        usual = partial(usual_factor, self.preprocessing)
        self.chooser = ScaleChooser(
            runner.model, self.preprocessing, usual, resize=resize, tile=tile, can_try_both=True
        )

    def run(self, inputs: Iterable[Input], open: Opener | None = None) -> Iterator[Outcome[Detections]]:
        """Each input's detections, or its error. Failures are logged."""
        runner = self.runner
        for batch in runner.read(partial(self._read, open or partial(WindowedImage, loader=runner.loader)), inputs):
            whole = [item.value for item in batch if isinstance(item.value, PreparedImage)]
            with runner.computing():
                whole = [PreparedImage(image.to(runner.device, runner.dtype), size) for image, size in whole]
                found = iter(detect(runner.model, whole, self._given_min_score, self._wanted))
            for item in batch:
                name = name_of(item.input.source)
                try:
                    read = item.unwrap()
                    detections = self._run_alone(name, read) if isinstance(read, _Postponed) else next(found)
                    if detections is None:
                        raise InferenceError(NOT_FINITE)
                except (UnreadableImage, InferenceError) as error:
                    failure = UnreadableImage(name, error.reason)
                    log.error(str(failure))
                    yield Outcome(item.input, error=failure)
                else:
                    yield Outcome(item.input, detections.select(slice(self.max_detections)))

    def _read(self, open: Opener, source: Source) -> PreparedImage | _Postponed:
        with open(source) as image:
            try:
                plan = self._plan(image)
            except InferenceError as error:
                raise UnreadableImage(name_of(source), str(error)) from None
            if plan.tile is None and not plan.scale.is_unsure and plan.size == self._usual_size(image.size):
                self.chooser.tell(name_of(source), image.size, plan.scale, None)
                pixels = Scene(image, self.preprocessing).resized(plan.size)
                return PreparedImage(self._normalized(pixels), image.size)
            if isinstance(source, str):
                return _Postponed(plan, partial(open, source))
            return _Postponed(plan, TensorImage.of(image).open)  # the caller may reuse its buffer

    def _plan(self, image: OpenImage) -> _Plan:
        scale = self.chooser.choose(image.size, image)
        is_usual = self.chooser.resize is None and scale.factor == usual_factor(self.preprocessing, image.size)
        size = self._usual_size(image.size) if is_usual else scaled_size(image.size, scale.factor)
        return _Plan(scale, size, None if is_usual and not self.chooser.tile else self.chooser.tile_for(size))

    def _usual_size(self, size: Size) -> Size:
        return usual_size(size, self.preprocessing, self.chooser.fixed_size)

    def _run_alone(self, name: str, postponed: _Postponed) -> Detections:
        scale, size, tile = postponed.plan
        with postponed.open() as image, self.runner.computing():
            self.chooser.tell(name, image.size, scale, tile)
            scene = Scene(image, self.preprocessing)
            # A part of an object scores less than the whole, and is needed to complete it.
            floor = min(self.min_score, max(self.min_score / 2, MIN_SCORE)) if tile else None
            find = partial(self._find_pieces, floor=floor)
            objects = list(detect_in_tiles(find, scene, size, tile or size, self.min_score, self.runner.batch_size))
            if scale.is_unsure:
                objects = reconcile(objects, self._whole_pass(scene, size))
            found = self._detections(objects, size, scene.size)
        found = demote_parts(found) if tile else found
        return found.select(found.scores >= self.min_score)

    def _whole_pass(self, scene: Scene, size: Size) -> list[Merged]:
        """The objects of the scene as a photo, in the pixels of `size`."""
        shrunk = self._usual_size(scene.size)
        (pieces,) = self._find_pieces([scene.resized(shrunk)])
        boxes = to_image_pixels(torch.from_numpy(pieces.boxes), shrunk, size).numpy()
        return merge(pieces._replace(boxes=boxes), self.min_score)[0]

    def _find_pieces(self, tiles: Sequence[Tensor], floor: float | None = None) -> list[Pieces]:
        """What each tile holds, as if it had no neighbours. `floor` is as in `run_model`."""
        images = [self._normalized(tile).to(self.runner.device, self.runner.dtype) for tile in tiles]
        found = []
        for output in run_model(self.runner.model, images, self.min_score, self._wanted, floor):
            if output is None:
                raise InferenceError(NOT_FINITE)
            output = {name: rows[have_area(output["boxes"])] for name, rows in output.items()}
            boxes = output["boxes"].double().numpy()
            masks = output.get("masks", torch.empty(len(boxes), 0, 0)).half().numpy()
            views = np.broadcast_to([-np.inf, -np.inf, np.inf, np.inf], boxes.shape)
            found.append(Pieces(boxes, output["scores"].float().numpy(), output["labels"].numpy(), views, masks))
        return found

    def _normalized(self, pixels: Tensor) -> Tensor:
        return normalize(pixels.clamp(0, 1) if pixels.is_floating_point() else pixels, self.preprocessing)

    def _detections(self, objects: list[Merged], seen: Size, size: Size) -> Detections:
        def in_image(boxes: np.ndarray) -> Tensor:
            return to_image_pixels(torch.from_numpy(boxes), seen, size)

        objects = sorted(objects, key=lambda each: -each.score)
        masks = None
        if getattr(self.runner.model.config, "masks", False):
            masks = [
                encode_mask(torch.from_numpy(each.parts.masks), in_image(each.parts.boxes), size) for each in objects
            ]
        boxes = in_image(np.reshape([each.box for each in objects], (-1, 4))).numpy()
        scores = np.array([each.score for each in objects], np.float32)
        return Detections(size, boxes, scores, np.array([each.label for each in objects], np.int64), masks)
