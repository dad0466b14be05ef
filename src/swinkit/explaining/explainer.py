"""From images to explanations and their pictures."""

import math
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from swinkit._errors import SwinkitError, UsageError
from swinkit._files import NotWritten
from swinkit._log import log
from swinkit.data.images import Source, UnreadableImage, name_of
from swinkit.data.stream import Input
from swinkit.explaining import drawing
from swinkit.explaining.frame import Frame
from swinkit.explaining.probe import Probe, ProbeOutput
from swinkit.explaining.results import Attention, Explanation
from swinkit.inference.runner import Runner
from swinkit.models import Backbone, backbone_of
from swinkit.tasks import TASKS
from swinkit.tasks.classify.results import scores_of
from swinkit.tasks.drawing import save_picture
from swinkit.tasks.matching import class_names, match_classes

NO_GRADIENTS = "An ONNX file gives no gradients, so it cannot be explained. Use the model that it was exported from."


class _Photo(NamedTuple):
    input: torch.Tensor
    frame: Frame
    point: tuple[int, int] | None  # the chosen pixel, in the input
    thumbnail: Image.Image | None


class Explainer:
    """Validates its options when it is made, and computes each batch when its results are asked for."""

    def __init__(self, runner: Runner, label: str | int | None, pixel: Sequence[int] | None) -> None:
        model = runner.model
        if (task := TASKS[model.task]).name != "classify":
            raise UsageError(f"explain takes a classifier, and this is a {task.noun} model. Try predict --out.")
        if not any(isinstance(part, Backbone) for part in model.modules()):
            raise UsageError(NO_GRADIENTS)
        if pixel is not None and not backbone_of(model).config.windows:
            raise UsageError("pixel shows a Swin's windows, and this model has none. A ViT's rollout needs no option.")
        self.runner, self.names = runner, class_names(model)
        self.index = None if label is None else _find_class(label, model)
        self.pixel = None if pixel is None else _check_pixel(pixel)
        self.probe = Probe(model, attention=pixel is not None)

    def results(self, inputs: Iterable[Input], out: Path | None, overwrite: bool) -> Iterator[Explanation]:
        """One for each input, in order. Failures are logged."""
        for item in self.runner.map(lambda source: self._read(source, out is not None), self._probe, inputs):
            result = Explanation(item.input.path, error=item.reason)
            try:
                if item.value:
                    result = self._result(item.input, *item.value, out, overwrite)
            except NotWritten as error:
                log.error(str(error))
                result = Explanation(item.input.path, error=error.reason)
            yield result

    def _read(self, source: Source, to_draw: bool) -> _Photo:
        x, size, seen = self.runner.loader.prepare_with_box(source)
        frame = Frame(size, seen, (x.shape[1], x.shape[2]))
        point = self.pixel and frame.to_input(*self.pixel)
        if self.pixel and not point:
            left, top, right, bottom = (math.ceil(edge - 0.5) for edge in seen)
            raise UnreadableImage(
                name_of(source),
                f"the model does not see pixel {self.pixel[0]},{self.pixel[1]}: of its {size[1]} x {size[0]} pixels, "
                f"it sees x from {left} to {right - 1} and y from {top} to {bottom - 1}",
            )
        return _Photo(x, frame, point, self.runner.loader.thumbnail(source, drawing.SIDE) if to_draw else None)

    def _probe(self, photos: list[_Photo]) -> Iterator[tuple[_Photo, ProbeOutput] | None]:
        x = torch.stack([photo.input for photo in photos]).to(self.runner.device, self.runner.dtype)
        outputs = self.probe.read(x, self.index, [photo.point for photo in photos if photo.point])
        for photo, output in zip(photos, outputs, strict=True):
            yield (photo, output) if output.logits.isfinite().all() and np.isfinite(output.heat.values).all() else None

    def _result(
        self, given: Input, photo: _Photo, output: ProbeOutput, out: Path | None, overwrite: bool
    ) -> Explanation:
        _, frame, point, thumbnail = photo
        logits, index, heat, rollout, blocks = output
        label, score = self.names[index], float(scores_of(logits, self.runner.model.multi_label)[index])
        pictures = {}
        if out and thumbnail:
            stem = out / given.name
            pictures[f"{stem}.png"] = drawing.draw_heat(thumbnail, frame, heat, label, score)
            if rollout:
                pictures[f"{stem}.rollout.png"] = drawing.draw_rollout(thumbnail, frame, rollout)
            if self.pixel:
                pictures[f"{stem}.attention.png"] = drawing.draw_attention(thumbnail, frame, blocks, self.pixel)
        for path, picture in pictures.items():
            save_picture(picture, Path(path), overwrite)
        return Explanation(
            given.path,
            label,
            index,
            score,
            peak=frame.peak(heat) if heat.values.any() else None,
            seen=frame.seen,
            attention=tuple(Attention(attention, frame, frame.window(attention, point)) for attention in blocks)
            if point
            else (),
            pictures=tuple(pictures),
            _frame=frame,
            _heat=heat,
            _rollout=rollout,
        )


def _find_class(label: str | int, model: Backbone) -> int:
    """An int is an index. So is a number in text, unless a class has that name."""
    names = class_names(model)
    if isinstance(label, bool) or not isinstance(label, str | Integral):
        raise UsageError(f"label takes one class, by its name, synset or index, not {label!r:.60}.")
    if isinstance(label, str):
        label = label.strip()
        if names.count(label) == 1:
            return names.index(label)
        if not label.isdecimal() or label in (*names, *(model.label_ids or ())):
            try:
                return int(match_classes([label], model)[0])
            except SwinkitError as error:
                raise UsageError(str(error)) from None
    if not 0 <= int(label) < len(names):
        raise UsageError(f"The model has no class {label}. Its indices run from 0 to {len(names) - 1}.")
    return int(label)


def _check_pixel(pixel: Sequence[int]) -> tuple[int, int]:
    values = tuple(pixel) if isinstance(pixel, Iterable) else ()
    if len(values) != 2 or not all(isinstance(value, Integral) and int(value) >= 0 for value in values):
        raise UsageError(f"pixel takes x and y, as whole numbers from 0 at the top left, not {pixel!r:.60}.")
    return int(values[0]), int(values[1])
