"""What `check` shows of images with numbers."""

from typing import Any

from PIL import Image

from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import LabelledData, Samples
from swinkit.tasks.regress.drawing import PICTURE_SIDE, draw_values
from swinkit.tasks.regress.results import format_value


def describe(dataset: LabelledData) -> dict[str, Any]:
    columns = {
        name: {"min": values.min(), "max": values.max(), "mean": values.mean(), "std": values.std()}
        for name, values in zip(dataset.classes, next(iter(dataset.splits.values())).numbers.T, strict=True)
    }
    sentence = "In training, {name} runs from {min} to {max}, with a mean of {mean} and a standard deviation of {std}."
    notes = [
        sentence.format(name=name, **{key: format_value(value) for key, value in row.items()})
        for name, row in columns.items()
    ]
    return {"columns": columns, "notes": notes}


def draw(dataset: LabelledData, samples: Samples, index: int, loader: ImageLoader) -> Image.Image:
    values = dict(zip(dataset.classes, samples.numbers[index].tolist(), strict=True))
    return draw_values(values, loader.thumbnail(samples[index], PICTURE_SIDE))
