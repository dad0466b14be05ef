"""What `check` shows of images with classes."""

from typing import Any

from PIL import Image

from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import LabelledData, Samples
from swinkit.tasks.classify.drawing import PICTURE_SIDE, draw_labels
from swinkit.tasks.classify.results import Label


def describe(dataset: LabelledData) -> dict[str, Any]:
    return {"notes": [f"An image has {'several labels' if dataset.multi_label else 'one label'}."]}


def draw(dataset: LabelledData, samples: Samples, index: int, loader: ImageLoader) -> Image.Image:
    labels = tuple(Label(dataset.classes[label], label, 1.0) for label in samples.labels[index] if label >= 0)
    return draw_labels(labels, loader.thumbnail(samples[index], PICTURE_SIDE))
