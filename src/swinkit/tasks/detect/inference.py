"""From images to detections in the images' own pixels. Shared by validation, `eval` and `predict`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from swinkit.data.objects import rle
from swinkit.data.objects.patches import Patch, encode_spans, spans_of
from swinkit.data.readers.base import Size
from swinkit.data.tensors import fit_within, normalize, resize_to_float
from swinkit.models import Preprocessing
from swinkit.models.heads.detection.detector import MIN_SCORE
from swinkit.models.heads.detection.masks import paste_in_box

# A head misses objects well before its detection limit, so the limit is kept this many times the number found.
_ROOM = 4
_MOST_BELOW_MIN_SCORE = 1600  # scores under MIN_SCORE raise the limit only this far: nearly every anchor has one

Output = Mapping[str, Tensor]  # the model's, for one image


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
        """The detections that a mask, a slice or some indices pick."""
        rows = np.arange(len(self))[which]
        masks = None if self.masks is None else [self.masks[row] for row in rows]
        return Detections(self.size, self.boxes[rows], self.scores[rows], self.labels[rows], masks)


def usual_size(size: Size, preprocessing: Preprocessing, fixed_size: Size | None = None) -> Size:
    """What training scales an image to. `fixed_size` is all that a model exported for one size can take."""
    fitted = fit_within(size, preprocessing.size, round_side=preprocessing.round_side)
    if fixed_size and (fitted[0] > fixed_size[0] or fitted[1] > fixed_size[1]):
        return fit_within(size, fixed_size, any_orientation=False)
    return fitted


def usual_factor(preprocessing: Preprocessing, size: Size) -> float:
    """By which training scales an image of this size."""
    return min(limit / side for limit, side in zip(sorted(preprocessing.size), sorted(size), strict=True))


def prepare(image: Tensor, preprocessing: Preprocessing, fixed_size: Size | None = None) -> PreparedImage:
    own = image.shape[1], image.shape[2]
    resized = resize_to_float(image, usual_size(own, preprocessing, fixed_size), preprocessing.interpolation)
    return PreparedImage(normalize(resized, preprocessing), own)


def detect(
    model: Any, images: Sequence[PreparedImage], min_score: float | None = None, wanted: float = 0
) -> list[Detections | None]:
    """The images are on the model's device. None stands for an output that is not finite."""
    outputs = zip(run_model(model, [each.image for each in images], min_score, wanted), images, strict=True)
    clip = getattr(model.config, "clips_boxes", True)
    return [None if output is None else _to_detections(output, each, clip) for output, each in outputs]


def run_model(
    model: Any, images: Sequence[Tensor], min_score: float | None, wanted: float, floor: float | None = None
) -> list[Output | None]:
    """Each image's output on the CPU, or None if not finite. The detection limit grows to find `wanted` objects.

    A `min_score` of None is the model's own. Detections from `floor` up to `min_score` are given too, as far as there
    is room for them. Only images of one size run together: attention would see padding, and the batch would matter.
    """
    outputs: dict[int, Output] = {}
    lowest = min_score if floor is None else floor
    run = partial(model, paste=False, **{} if lowest is None else {"min_score": lowest})
    for shape in {image.shape for image in images}:
        alike = [index for index, image in enumerate(images) if image.shape == shape]
        batch = torch.stack([images[index] for index in alike])
        outputs.update(zip(alike, run(batch), strict=True))
    results: list[Output | None] = []
    least = min_score or 0
    for index, image in enumerate(images):
        output, limit = outputs[index], getattr(model.config, "max_detections", np.inf)
        while len(scores := output["scores"][output["scores"] >= least]) < wanted and _is_crowded(scores, limit):
            limit *= _ROOM
            (output,) = run(image[None], max_detections=limit)
        is_finite = all(values.isfinite().all() for values in output.values())
        results.append({name: values.cpu() for name, values in output.items()} if is_finite else None)
    return results


def _is_crowded(scores: Tensor, limit: float) -> bool:
    return bool((scores >= MIN_SCORE).sum() > limit / _ROOM) or len(scores) == limit < _MOST_BELOW_MIN_SCORE


def to_image_pixels(boxes: Tensor, seen: Sequence[int], size: Size, clip: bool = True) -> Tensor:
    """Boxes in an image of this `size`, from those in the pixels at which the model saw it."""
    shares = boxes / torch.tensor(seen[::-1]).repeat(2)
    return (shares.clamp(0, 1) if clip else shares) * torch.tensor(size[::-1]).repeat(2)


def encode_mask(masks: Tensor, boxes: Tensor, size: Size) -> rle.Rle:
    """One object's mask, from the probabilities over the boxes of its parts."""
    patches = (paste_in_box(mask, box, size) for mask, box in zip(masks, boxes.tolist(), strict=True))
    spans = [spans_of(Patch(rows.start, columns.start, inside.numpy()), size[0]) for rows, columns, inside in patches]
    return encode_spans(spans, size)


def _to_detections(output: Output, source: PreparedImage, clip: bool) -> Detections:
    boxes, masks = to_image_pixels(output["boxes"].float(), source.image.shape[1:], source.size, clip), None
    if "masks" in output:
        masks = [encode_mask(*pair, source.size) for pair in zip(output["masks"][:, None], boxes[:, None], strict=True)]
    return Detections(source.size, boxes.numpy(), output["scores"].float().numpy(), output["labels"].numpy(), masks)
