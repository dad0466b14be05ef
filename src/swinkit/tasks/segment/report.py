"""A segmenter's part of the training report."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from swinkit.data.images import UnreadableImage
from swinkit.data.masks.augment import resize_mask
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.tasks.drawing import Colour, picture_of
from swinkit.tasks.segment.drawing import overlay, side_by_side, with_legend
from swinkit.tasks.segment.metrics import Confusion
from swinkit.tasks.trainable import Picture, Section

_SIDE = 340  # three panels fill the page's width
_WORST = 12
_COLUMNS = {"pixels": "Pixels", "iou": "IoU", "dice": "Dice", "precision": "Precision", "recall": "Recall"}


class MaskPreview(NamedTuple):
    """A small copy of a predicted mask. Those of thousands of images take little room."""

    width: int
    packed: bytes

    @staticmethod
    def of(mask: Tensor) -> "MaskPreview":
        scale = min(_SIDE / max(mask.shape), 1)
        small = resize_mask(mask, [max(round(side * scale), 1) for side in mask.shape])
        return MaskPreview(small.shape[1], zlib.compress(small.short().numpy().tobytes(), 1))

    def mask(self) -> np.ndarray:
        return np.frombuffer(zlib.decompress(self.packed), np.int16).reshape(-1, self.width)


class ImageScore(NamedTuple):
    position: int  # in its split
    confusion: Confusion
    loss: float  # summed over its labelled pixels
    prediction: MaskPreview


def class_table(figures: dict[str, Any]) -> Section:
    rows = [[name, *(row[key] for key in _COLUMNS)] for name, row in figures["per_class"].items()]
    rows.sort(key=lambda row: 2 if row[2] is None else row[2])
    return Section("Classes", "The lowest IoU first.", header=["Class", *_COLUMNS.values()], rows=rows)


def confusions(confusion: Confusion, classes: Sequence[str]) -> Section:
    totals, _, _ = confusion.totals(len(classes))
    rows: list[list[Any]] = [
        [classes[true], classes[predicted], pixels, pixels / int(totals[true])]
        for true, predicted, pixels in zip(*(column.tolist() for column in confusion), strict=True)
        if true != predicted
    ]
    rows.sort(key=lambda row: -row[3])
    header = ["True", "Predicted", "Pixels", "Share of the true class"]
    return Section("Largest confusions", "" if rows else "There are none.", header=header, rows=rows[:12])


def worst_images(
    images: Sequence[ImageScore], data: MaskDataset, samples: Samples, loader: ImageLoader, colours: Sequence[Colour]
) -> Section:
    ranked = sorted((score, at) for at, one in enumerate(images) if (score := one.confusion.image_score()) is not None)
    pictures = []
    for score, at in ranked[:_WORST]:
        position, confusion, _, prediction = images[at]
        try:
            picture, truth = picture_of(loader.load(samples[position], _SIDE), _SIDE), data.mask(samples.rows[position])
        except UnreadableImage:  # it has changed since it was scored
            continue
        strip = side_by_side(picture, overlay(picture, truth, colours), overlay(picture, prediction.mask(), colours))
        true, predicted, right = confusion.totals(len(data.classes))
        shown = [index for index in np.lexsort((-predicted, -true)) if true[index] or predicted[index]]
        entries = [(data.classes[index], colours[index], true[index] / true.sum()) for index in shown]
        caption = f"mean IoU {score:.3f}, pixel accuracy {right.sum() / true.sum():.3f}"
        pictures.append(Picture(with_legend(strip, entries), [caption, samples.name(position)]))
    note = (
        "The image, the truth and the prediction, with the lowest mean IoU of the true classes first. "
        "The legend gives each class's true share, and unlabelled pixels are left bare. Wrong masks show up here."
    )
    return Section("Worst images", note, pictures=pictures)
