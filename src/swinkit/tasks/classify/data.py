"""Reading images with classes, and what `check` shows of them."""

from typing import Any

from PIL import Image

from swinkit.data.datasets import read_dataset
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import LabelledData, Samples
from swinkit.tasks.classify.drawing import PICTURE_SIDE, draw_labels
from swinkit.tasks.classify.results import Label


def read(path: str) -> LabelledData:
    return read_dataset(path)


def recognises(path: str) -> bool:
    """Any folder of folders passes for classes, so that is no evidence. Classification is the default instead."""
    return False


def describe(dataset: LabelledData) -> dict[str, Any]:
    return {"notes": [f"An image has {'several labels' if dataset.multi_label else 'one label'}."]}


def draw(dataset: LabelledData, samples: Samples, index: int, loader: ImageLoader) -> Image.Image:
    labels = tuple(Label(dataset.classes[label], label, 1.0) for label in samples.labels[index] if label >= 0)
    return draw_labels(labels, loader.thumbnail(samples[index], PICTURE_SIDE))
