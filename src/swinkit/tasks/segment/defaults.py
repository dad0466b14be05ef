"""A segmenter's default head, crop and training options."""

import math

import numpy as np

from swinkit._errors import UsageError
from swinkit._log import log
from swinkit._numbers import round_to_two_digits
from swinkit.data.blocks import MAP_SUFFIXES
from swinkit.data.samples import Samples
from swinkit.models import BackboneConfig
from swinkit.models.heads.base import SegmentationNetwork
from swinkit.models.heads.upernet import UperNetConfig
from swinkit.models.preprocessing import MAX_SIDE
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.recipes import freezable_stages
from swinkit.tasks.scale import MIN_TILE
from swinkit.tasks.segment.examples import crops_per_image, scale_factors

_CPU_CROP, _GPU_CROP = 224, 448


def new_head(backbone: BackboneConfig, classes: int, images: int, width: int | None, on_cpu: bool) -> UperNetConfig:
    """At the paper's width the head costs several times what Swin-T does, and only large data sets repay that."""
    if width is None:
        width = (64 if classes <= 32 else 128) if on_cpu else 256 if images < 5000 else 512
    return UperNetConfig.of_width(backbone, classes, width)


def crop_and_resize(
    options: FlatOptions, backbone: BackboneConfig, train: Samples, sizes: np.ndarray, on_cpu: bool
) -> tuple[tuple[int, int], int | None]:
    """The crop, which holds whole windows at every stage, and the short side that images are scaled to."""
    if options.resize and not MIN_TILE <= options.resize <= MAX_SIDE:
        raise UsageError(f"resize takes 0, or a side from {MIN_TILE} to {MAX_SIDE:,} pixels, not {options.resize}.")
    unit = backbone.crop_multiple
    side = unit * max(round((_CPU_CROP if on_cpu else _GPU_CROP) / unit), 1)
    resize, usual = options.resize, int(np.median(sizes.min(1)))
    # Large photos can be shrunk. Maps and slides, which come as TIFF, have a physical scale that must be kept.
    has_scale = options.augment == "aerial" or not isinstance(train[0], str) or train[0].lower().endswith(MAP_SUFFIXES)
    if resize is None and not has_scale and usual > 3 * min(options.size or (side,)):
        resize = max(3 * min(options.size or (side,)) // 2, MIN_TILE)
        log.info(
            f"The images are scaled from a short side of about {usual:,} to {resize}. --resize 0 keeps them as is."
        )
    typical = np.median(sizes * scale_factors(sizes, resize)[:, None], 0)
    height, width = (min(side, 32 * math.ceil(length / 32)) for length in typical.tolist())
    return options.size or (height, width), resize or None


def segmenter_defaults(
    options: FlatOptions, model: SegmentationNetwork, sizes: np.ndarray, head_is_trained: bool, on_cpu: bool
) -> FlatOptions:
    preprocessing = model.preprocessing
    crops = int(crops_per_image(sizes, preprocessing.size, preprocessing.resize).sum())
    stages = freezable_stages(options, model) if on_cpu and options.augment == "photo" else 0
    options = options.with_defaults(
        size=preprocessing.size,
        resize=preprocessing.resize or 0,
        head_width=model.config.width,
        epochs=_epochs(crops, options.scratch, on_cpu),
        batch_size=4 if on_cpu else 8,
        freeze=stages // 2,  # saves a third of the cost; early stages suit any photo
        scales={"photo": (0.75, 1.5), "none": (1.0, 1.0)}.get(options.augment, (0.8, 1.25)),
        rand_augment=0.0 if options.augment == "none" else 5.0,
        dice=1.0,
    )
    if options.epochs * crops < 20_000:  # too short a run to overfit
        options = options.with_defaults(drop_path=0.0)
    if options.scratch:
        return options.with_defaults(lr=5e-4)
    if options.tune == "all":
        options = options.with_defaults(lr=1e-4)
    if options.tune == "head" and options.lr:
        return options
    # Adam moves every weight alike, so a layer with fewer inputs needs a higher rate to change as much.
    rate = 3e-3 * math.sqrt(64 / max(model.config.width, 64)) / (4 if head_is_trained else 1)
    return options.with_defaults(head_lr=round_to_two_digits(rate))


def _epochs(crops: int, scratch: bool, on_cpu: bool) -> int:
    to_see, least, most = (5000, 1, 50) if on_cpu else (40_000, 10, 200)
    return min(max(round(to_see / crops), least), most) * (4 if scratch else 1)
