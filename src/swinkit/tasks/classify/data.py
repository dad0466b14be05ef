"""What `check` shows of images with classes."""

from typing import Any

from PIL import Image, ImageDraw

from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import LabelledData, Samples
from swinkit.tasks.classify.drawing import PICTURE_SIDE
from swinkit.tasks.drawing import draw_text

_MAX_LABELS, _LINE = 20, 26


def describe(dataset: LabelledData) -> dict[str, Any]:
    return {"notes": [f"An image has {'several labels' if dataset.multi_label else 'one label'}."]}


def draw(dataset: LabelledData, samples: Samples, index: int, loader: ImageLoader) -> Image.Image:
    names = [dataset.classes[label] for label in samples.labels[index] if label >= 0] or ["(no label)"]
    if len(names) > _MAX_LABELS:
        names[_MAX_LABELS - 1 :] = [f"and {len(names) - _MAX_LABELS + 1} more"]
    picture = loader.thumbnail(samples[index], PICTURE_SIDE)
    width = max(picture.width, 360)
    page = Image.new("RGB", (width, picture.height + _LINE * len(names) + 8), "white")
    page.paste(picture, ((width - picture.width) // 2, 0))
    for row, name in enumerate(names):
        draw_text(ImageDraw.Draw(page), (10, picture.height + 4 + _LINE * row + _LINE // 2), name, width - 20)
    return page
