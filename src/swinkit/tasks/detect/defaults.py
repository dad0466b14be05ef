"""A detector's default image size, head and training options."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from swinkit._errors import SwinkitError
from swinkit._log import log
from swinkit._numbers import round_to_two_digits
from swinkit.data.objects.annotations import Annotations
from swinkit.data.readers.base import Size
from swinkit.data.samples import Samples
from swinkit.data.tensors import fit_within
from swinkit.models import BackboneConfig
from swinkit.models.heads import config_class, dense_config
from swinkit.models.heads.detection.detector import Detector, DetectorConfig
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.recipes import freezable_stages

DEFAULT_HEAD = "rcnn"
_CROP_SCALE = 0.7


class _Budget(NamedTuple):
    """What a device can afford."""

    object_side: int  # the pixels across that small objects should have
    short_sides: tuple[int, int]  # where objects are large: the image's own short side, kept within these
    image_pixels: int
    crop_pixels: int  # of a training image
    images_to_see: int
    epochs: tuple[int, int]  # least and most


_CPU = _Budget(20, (256, 256), 2_000_000, 250_000, 1_400, (3, 50))
_GPU = _Budget(32, (512, 800), 8_000_000, 1_100_000, 20_000, (12, 100))
_CPU_WITH_MASKS = _CPU._replace(short_sides=(320, 320), images_to_see=1_900)  # masks need more than boxes


@dataclass(frozen=True)
class DatasetStats:
    """What the training split's images and objects are like."""

    images: int
    size: Size  # of a typical image, the short side first
    elongation: float  # the long side over the short, at the 90th percentile
    small: float  # the side of a small object, over its image's short side
    large: float  # the share of its image's width or height that a large object spans
    most_objects: int  # in one image, at the 99th percentile
    masks: bool

    @staticmethod
    def of(annotations: Annotations, train: Samples) -> "DatasetStats":
        rows = np.repeat(np.arange(len(annotations.sizes)), np.diff(annotations.starts))
        used = annotations.within(train.rows) & ~(annotations.crowd | annotations.difficult)
        if not used.any():
            raise SwinkitError("The train split has no objects to learn from. Crowds and difficult ones do not count.")
        rows, labels, boxes = rows[used], annotations.labels[used], annotations.boxes[used]
        sides, frames = boxes[:, 2:] - boxes[:, :2], annotations.sizes[rows, ::-1]
        short, long = np.sort(annotations.sizes[train.rows]).T
        # Each class counts the same in AP, so it does here, unless it has too few objects to judge by.
        weights = 1 / np.bincount(labels)[labels].clip(min=20)
        small = np.quantile(np.sqrt(sides.prod(1)) / frames.min(1), 0.1, weights=weights, method="inverted_cdf")
        return DatasetStats(
            images=len(train),
            size=(round(np.median(short)), round(np.median(short) * np.median(long / short))),
            elongation=float(np.quantile(long / short, 0.9)),
            small=float(small),
            large=float(np.quantile((sides / frames).max(1), 0.95)),
            most_objects=math.ceil(np.quantile(np.unique(rows, return_counts=True)[1], 0.99)),
            masks=bool(annotations.has_mask[used].any()),
        )


def image_size(stats: DatasetStats, options: FlatOptions, on_cpu: bool) -> Size:
    """Just large enough for the small objects, within the device's budget."""
    budget, (short, long) = _budget(stats, on_cpu), stats.size
    needed = min(budget.object_side / stats.small, 2 * short)  # more than doubling an image shows nothing new
    takes_small_crops = _crops(options) and not config_class("detect", options.head or DEFAULT_HEAD).scales_with_input
    pixels = budget.image_pixels if takes_small_crops else 2 * budget.crop_pixels
    affordable = math.sqrt(pixels * short / long)
    side = 32 * max(round(min(max(needed, np.clip(short, *budget.short_sides)), affordable) / 32), 1)
    size = side, 32 * math.ceil(side * stats.elongation / 32)
    if side < 0.6 * needed:
        log.warning(
            f"Images are scaled to fit {size[0]} x {size[1]}, where small objects are only {stats.small * side:.0f} "
            "pixels across. To find more of them, raise --size. Very large TIFFs are cut into blocks instead."
        )
    return size


def use_light_heads(stats: DatasetStats, on_cpu: bool) -> bool:
    """The paper's heads need many images, and the time to train on them."""
    return on_cpu or stats.images < 5_000


def new_head(backbone: BackboneConfig, stats: DatasetStats, head: str, size: Size, light: bool) -> DetectorConfig:
    config = dense_config(head, backbone, 1, light=light)
    is_tiny = stats.small * min(fit_within(stats.size, size)) < 2 * config.min_stride
    return replace(config, min_stride=4 if is_tiny else config.min_stride)


def detector_defaults(options: FlatOptions, model: Detector, stats: DatasetStats, on_cpu: bool) -> FlatOptions:
    budget, images, augments = _budget(stats, on_cpu), stats.images, options.augment != "none"
    needs = model.config.training_needs
    length = 1 if model.source else needs.length
    epochs = round(length * budget.images_to_see * (5 if options.scratch else 1) / images)
    least, most = (round(length * limit) for limit in budget.epochs)
    options = options.with_defaults(**needs.options).with_defaults(
        head=model.config.head,
        head_width=model.config.width,
        size=model.preprocessing.size,
        epochs=min(max(epochs, least), most),
        batch_size=2 if on_cpu or images < 200 else 4,
        freeze=freezable_stages(options, model) // 2 if on_cpu else 0,  # the time saved goes into more steps
    )
    # A short run has no time to overfit, and must spend its steps on its fresh heads.
    is_long = options.epochs * images >= 5_000
    if _crops(options):
        affordable = budget.crop_pixels / math.prod(fit_within(stats.size, options.size))
        # A crop keeps up to twice this share, and must be able to hold a large object.
        share = 1 if model.config.scales_with_input else max(affordable / 1.5, stats.large**2)
        options = options.with_defaults(crop_scale=min(round_to_two_digits(share), _CROP_SCALE))
    if options.tune == "all" and not options.scratch:
        # Fresh heads need a high learning rate, but only those with norm layers are stable at it.
        light_lr = 2e-4 if model.source else 5e-4 if is_long else 1e-3
        head_lr = needs.head_lr * (light_lr if model.config.norm else needs.paper_lr)
        options = options.with_defaults(lr=min(1e-4, head_lr), head_lr=max(head_lr, options.lr or 0))
    return options.with_defaults(
        scales=(1.0, 1.0) if not augments else (0.65, 1.3) if is_long else (0.8, 1.2),
        rand_augment=5.0 if augments else 0.0,
        drop_path=None if is_long else 0.0,
        warmup_epochs=min(options.epochs / 20, round_to_two_digits(2_000 / images)),
    )


def _budget(stats: DatasetStats, on_cpu: bool) -> _Budget:
    return _GPU if not on_cpu else _CPU_WITH_MASKS if stats.masks else _CPU


def _crops(options: FlatOptions) -> bool:
    return options.augment in ("photo", "aerial")
