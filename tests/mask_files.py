"""Made-up images with masks."""

import numpy as np
from PIL import Image

from swinkit.data.layouts.choosing import read_data
from swinkit.data.options import DataOptions

NAMES = ("ground", "green", "blue")


def read_masks(path, ignore_index=None, classes=None):
    return read_data(path, "segment", DataOptions(ignore_index=ignore_index), model_classes=classes)


def blocks(values, seed=0, shape=(24, 32)):
    """Blocks of 4 x 4 pixels, in which each of the values occurs."""
    count = shape[0] * shape[1] // 16
    cells = np.random.default_rng(seed).permutation(np.resize(np.arange(len(values)), count))
    return np.array(values)[cells.reshape(shape[0] // 4, -1).repeat(4, 0).repeat(4, 1)]


def save(path, content, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = Image.fromarray(content.astype(np.uint8) if content.dtype == np.int64 else content)
    content.save(path, **options)
    return path


def with_palette(indices, colours):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colours, np.uint8).tobytes())
    return image


def photo_of(classes, seed=0):
    """Noise, brighter in the channel of each pixel's class."""
    noise = np.random.default_rng(seed).integers(0, 60, (*classes.shape, 3))
    return noise + 180 * (classes[..., None] == np.arange(3))


def write_masks(root, *masks, names=None, suffix=".png"):
    """Unsplit data: these masks, under blank images."""
    for index, mask in enumerate(masks):
        size = mask.size if isinstance(mask, Image.Image) else mask.shape[1::-1]
        save(root / "images" / f"{index}.png", Image.new("RGB", size))
        save(root / "masks" / f"{index}{suffix}", mask)
    if names is not None:
        (root / "classes.txt").write_text("\n".join(names), encoding="utf-8")
    return str(root)


def write_scenes(root, values=(0, 1, 2, 9), names=NAMES, shape=(24, 32), **splits):
    """Data that can be learnt. A fourth value is for unlabelled pixels."""
    for split, count in (splits or {"train": 6, "val": 3}).items():
        for index in range(count):
            classes = blocks(range(len(values)), index + 100 * len(split), shape)
            save(root / "images" / split.replace("all", "") / f"{index}.png", photo_of(classes, index))
            save(root / "masks" / split.replace("all", "") / f"{index}.png", np.array(values)[classes])
    if names:
        (root / "classes.txt").write_text("\n".join(names), encoding="utf-8")
    return root
