"""A classifier's default training options."""

import math

from swinkit.models import Backbone
from swinkit.tasks.options import FlatOptions
from swinkit.tasks.recipes import freezable_stages

TINY = 64  # the side up to which images have no margin to crop away


def classifier_defaults(options: FlatOptions, model: Backbone, images: int, on_cpu: bool) -> FlatOptions:
    size = model.preprocessing.size
    if options.scratch and max(size) <= TINY:
        options = _small_from_scratch(options, model, images)
    options = options.with_defaults(
        size=size,
        epochs=default_epochs(images, options.scratch, on_cpu),
        batch_size=default_batch_size(images, max(size), on_cpu),
        freeze=frozen_stages(freezable_stages(options, model), images) if on_cpu and options.augment == "photo" else 0,
        label_smoothing=0.0 if model.multi_label else 0.1,
    )
    # Strong regularisation pays only in a long run from fresh weights.
    is_long, crops = options.scratch and options.epochs >= 50, options.augment in ("photo", "aerial")
    if crops and options.crop_padding is None:
        options = options.with_defaults(crop_scale=0.7 if max(size) <= TINY else 0.25 if is_long else 0.5)
    if crops and is_long:
        options = options.with_defaults(mixup=0.8, cutmix=1.0, erasing=0.25)
    if options.augment != "none" and options.epochs >= 10:
        options = options.with_defaults(rand_augment=9.0 if is_long else 5.0)
    if options.teacher is not None:
        options = options.with_defaults(distill="soft", distill_weight=0.5)
    if options.distill == "soft":
        options = options.with_defaults(temperature=2.0)
    return options


def _small_from_scratch(options: FlatOptions, model: Backbone, images: int) -> FlatOptions:
    """Tuned on CIFAR-10. A run that sets AdamW or a learning rate, as a resumed one does, keeps its own optimiser."""
    if options.optimizer != "adamw" and options.lr is None:
        options = options.with_defaults(
            optimizer="muon",
            lr=5e-3,
            weight_decay=0.2,
            bias_table_lr=0.05 if model.bias_tables() else None,
            schedule="linear",
            batch_size=min(64, default_batch_size(images, TINY, True)),
        )
    if options.augment in ("photo", "aerial") and options.crop_scale is None:
        is_short = options.epochs is not None and options.epochs < 5  # large shifts help only in longer runs
        options = options.with_defaults(crop_padding=min(model.preprocessing.size) // (16 if is_short else 8))
    return options


def default_epochs(images: int, scratch: bool, on_cpu: bool) -> int:
    if scratch:
        return 30 if on_cpu else 100
    images_to_see, least = (750, 3) if on_cpu else (5000, 5)
    return min(max(round(images_to_see / images), least), 30)


def default_batch_size(images: int, side: int, on_cpu: bool) -> int:
    fits = 128 if side <= TINY else (64 if side <= 256 else 16) // (4 if on_cpu else 1)
    gives_enough_steps = 2 ** int(math.log2(max(images / 24, 8)))
    return min(fits, gives_enough_steps)


def frozen_stages(stages: int, images: int) -> int:
    """Pretrained early stages suit any photo. Training them is most of the cost, and overfits on few images."""
    return max(stages - 1, 0) if images < 500 else stages // 2 if images < 2000 else 0
