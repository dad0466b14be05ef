"""What `check` shows of classified images."""

from typing import Any

from PIL import Image

from swinkit.data.datasets import read_dataset
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import LabelledData, Samples
from swinkit.tasks.classify import results
from swinkit.tasks.classify.prediction import PICTURE_SIDE


def read(data: str) -> LabelledData:
    return read_dataset(data)


def describe(dataset: LabelledData) -> dict[str, Any]:
    """What the task adds to the report. "notes" are sentences for a terminal; the rest is for JSON alone."""
    return {"notes": [f"An image has {'several labels' if dataset.multi_label else 'one label'}."]}


def draw(dataset: LabelledData, samples: Samples, index: int, loader: ImageLoader) -> Image.Image:
    labels = tuple(results.Label(dataset.classes[label], label, 1.0) for label in samples.labels[index] if label >= 0)
    return results.draw(results.Classification(None, labels), loader.thumbnail(samples[index], PICTURE_SIDE))
