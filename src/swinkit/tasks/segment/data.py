"""What `check` shows of images with masks."""

from typing import Any

import numpy as np
from PIL import Image

from swinkit.data.masks.coding import IGNORED
from swinkit.data.masks.dataset import MaskDataset
from swinkit.data.masks.decoding import histogram
from swinkit.data.preprocess import ImageLoader
from swinkit.data.samples import Samples
from swinkit.tasks.drawing import picture_of
from swinkit.tasks.segment.drawing import overlay, percent, side_by_side, with_legend
from swinkit.tasks.segment.results import Classes

_SIDE = 640


def describe(dataset: MaskDataset) -> dict[str, Any]:
    pixels, total = dataset.pixels(dataset.masks).tolist(), int(dataset.sizes.prod(1).sum())
    classes = list(zip(dataset.classes, dataset.coding.ids, pixels, strict=True))
    sizes = dict.fromkeys(f"{width:,} x {height:,}" for height, width in (dataset.sizes.min(0), dataset.sizes.max(0)))
    shares = [f"  {value:>7}  {percent(count / total):>6}  {name}" for name, value, count in classes]
    ignored = total - sum(pixels)
    return {
        "notes": [
            f"The images are {' to '.join(sizes)} pixels.",
            "Each class's value in the masks, and its share of the pixels:",
            *shares,
            *([f"  {'':>7}  {percent(ignored / total):>6}  (ignored)"] if ignored else []),
        ],
        "values": {name: value for name, value, _ in classes},
        "pixels": {name: count for name, _, count in classes},
        "ignored_pixels": ignored,
        "unreadable": [{"path": error.name, "error": error.reason} for _, error in dataset.skipped],
    }


def draw(dataset: MaskDataset, samples: Samples, index: int, loader: ImageLoader) -> Image.Image:
    """The image, and beside it the same under its mask."""
    picture, mask = picture_of(loader.load(samples[index], _SIDE), _SIDE), dataset.mask(samples.rows[index])
    colours = Classes.named(dataset.classes, dataset.coding.ids).colours
    present, pixels = histogram(mask)
    entries = [
        (dataset.classes[present[at]], colours[present[at]], pixels[at] / mask.size)
        for at in np.argsort(-pixels)
        if present[at] != IGNORED
    ]
    return with_legend(side_by_side(picture, overlay(picture, mask, colours)), entries)
