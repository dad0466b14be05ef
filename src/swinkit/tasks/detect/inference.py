"""From images to detections in the images' own pixels. Shared by validation, `eval` and `predict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swinkit.data.images import Source
from swinkit.data.objects import rle
from swinkit.data.readers.base import Size
from swinkit.data.stream import Input, Outcome
from swinkit.data.tensors import fit_within, normalize, resize_to_float
from swinkit.inference.runner import Runner
from swinkit.models import Preprocessing
from swinkit.models.heads.detection.detector import MIN_SCORE
from swinkit.models.heads.detection.masks import paste_masks


class PreparedImage(NamedTuple):
    image: Tensor  # resized and normalised
    size: Size  # of the image that it was made from


@dataclass(frozen=True)
class Detections:
    """One image's detections, best first."""

    size: Size
    boxes: np.ndarray  # (N, 4): xyxy
    scores: np.ndarray
    labels: np.ndarray
    masks: list[rle.Rle] | None = None  # if the model gives masks

    def __len__(self) -> int:
        return len(self.scores)

    def select(self, which: Any) -> "Detections":
        """The detections that a mask or some indices pick."""
        rows = np.arange(len(self))[which]
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        return Detections(self.size, self.boxes[rows], self.scores[rows], self.labels[rows], masks)


def prepare(image: Tensor, preprocessing: Preprocessing, fixed_size: Size | None = None) -> PreparedImage:
    """`fixed_size` is all that a model exported for one size can take."""
    own = image.shape[1], image.shape[2]
    size = fit_within(own, preprocessing.size)
    if fixed_size and (size[0] > fixed_size[0] or size[1] > fixed_size[1]):
        size = fit_within(own, fixed_size, any_orientation=False)
    return PreparedImage(normalize(resize_to_float(image, size, preprocessing.interpolation), preprocessing), own)


def detect(model: Any, images: Sequence[PreparedImage], min_score: float = MIN_SCORE) -> list[Detections | None]:
    """The images are on the model's device. None stands for an output that is not finite.

    Only images of one size run together. Attention would see padding, so results would depend on the batch.
    """
    outputs: dict[int, Mapping[str, Tensor]] = {}
    for shape in {each.image.shape for each in images}:
        alike = [index for index, each in enumerate(images) if each.image.shape == shape]
        batch = torch.stack([images[index].image for index in alike])
        outputs.update(zip(alike, model(batch, min_score=min_score, paste=False), strict=True))
    return [_to_detections(outputs[index], each) for index, each in enumerate(images)]


def detect_all(
    runner: Runner,
    inputs: Iterable[Input],
    *,
    min_score: float = MIN_SCORE,
    load: Callable[[Source], Tensor] | None = None,
) -> Iterator[Outcome[Detections]]:
    """Each input's detections, or its error. Failures are logged."""

    def read(source: Source) -> PreparedImage:
        image = (load or runner.loader.load)(source)
        return prepare(image, runner.loader.preprocessing, getattr(runner.model, "fixed_size", None))

    def compute(images: list[PreparedImage]) -> list[Detections | None]:
        images = [PreparedImage(image.to(runner.device, runner.dtype), size) for image, size in images]
        return detect(runner.model, images, min_score)

    return runner.map(read, compute, inputs)


def _to_detections(output: Mapping[str, Tensor], source: PreparedImage) -> Detections | None:
    if not all(values.isfinite().all() for values in output.values()):
        return None
    output = {name: values.cpu() for name, values in output.items()}
    sides = torch.tensor(source.size[::-1]).repeat(2)
    boxes = (output["boxes"].float() / torch.tensor(source.image.shape[:0:-1]).repeat(2)).clamp(0, 1) * sides
    masks = None
    if "masks" in output:
        masks = [_encode_mask(mask, box, source.size) for mask, box in zip(output["masks"], boxes, strict=True)]
    return Detections(source.size, boxes.numpy(), output["scores"].float().numpy(), output["labels"].numpy(), masks)


def _encode_mask(mask: Tensor, box: Tensor, size: Size) -> rle.Rle:
    """Paste a box's probabilities into the image, as RLE. RLE is column-major, so the paste is transposed."""
    columns = paste_masks(mask.T[None], box[None, [1, 0, 3, 2]], size[::-1])[0]
    return rle.encode(columns.numpy().T.view(np.uint8))
